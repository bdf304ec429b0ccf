"""Putting a job in Slurm's queue, finding it there, and taking it out."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from .....trainer import files
from .....trainer.config import LaunchConfig
from .....trainer.errors import UserError
from .....trainer.run.folder import RunFolder
from ....stored.find import DAMAGE
from ....terminal.output import say
from ...record import JobRecord, read_record, write_record
from . import commands, job_script, relay
from .commands import RejectedError, SilentError


class Queued(NamedTuple):
    state: str
    name: str
    reason: str


Queue = dict[str, Queued] | None  # by `queue_key`; None if Slurm could not be asked


def _sbatch(name: str, script_text: str, folder: RunFolder) -> str:
    """Returns the job's id, and its cluster after a semicolon."""
    options = re.findall(r"^#SBATCH --([a-z-]+)", script_text, re.M)
    environment = commands.environment(options)
    if ignored := sorted(name for name in os.environ.keys() - environment.keys() if name.startswith("SBATCH_")):
        say(f"Ignoring {', '.join(ignored)}; the job's options come from launch.* and launch.options.")
    for pause in (*commands.PAUSES, 0):
        try:
            answer = commands.ask_once("sbatch", "--parsable", relay.SCRIPT, cwd=folder.path, env=environment)
            return answer.split()[-1]
        except SilentError:  # the submission may have arrived all the same
            time.sleep(pause)
            if ids := commands.ask("squeue", "--noheader", "--all", "--format=%i", f"--name={name}").split():
                return ids[0]
    raise RejectedError("Slurm did not answer, and has not taken the job; try again")


def submit(folder: RunFolder, launch: LaunchConfig) -> str:
    """Returns the job's id. The caller holds the folder's lock."""
    name = job_script.job_name(folder.path)
    text = job_script.script(launch, folder.path, name)
    files.write_text(folder.path / relay.SCRIPT, text)
    job, _, cluster = _sbatch(name, text, folder).partition(";")
    write_record(folder, JobRecord(logged=True, slurm_id=job, slurm_name=name, slurm_cluster=cluster or None))
    return job


def _key(job: str | None, cluster: str | None) -> str:
    return f"{job};{cluster}" if cluster else str(job)


def queue_key(record: JobRecord) -> str:
    """The job's id, and after a semicolon its cluster, if that is not the usual one."""
    return _key(record.slurm_id, record.slurm_cluster)


def _on(cluster: str | None) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []


def queue(jobs: Collection[str]) -> Queue:
    """Those of the jobs that have not ended. Each is given by its `queue_key`."""
    ids_by_cluster = defaultdict(list)
    for key in jobs:
        job, _, cluster = key.partition(";")
        ids_by_cluster[cluster].append(job)
    queued = {}
    for cluster, ids in ids_by_cluster.items():
        options = ("--noheader", "--all", "--format=%i|%T|%j|%r", f"--jobs={','.join(ids)}", *_on(cluster))
        try:
            listing = commands.ask_once("squeue", *options)
        except UserError as error:
            if "Invalid job id" in str(error):  # all have ended, and Slurm has forgotten them
                continue
            return None
        for line in listing.splitlines():
            job, *facts = line.split("|", 3)
            if len(facts) == len(Queued._fields):
                queued[_key(job, cluster)] = Queued(*facts)
    return queued


def queue_of(folders: Sequence[RunFolder]) -> Queue:
    """The jobs of those runs, as far as they are in the queue and the runs have not finished."""
    jobs = []
    for folder in folders:
        with suppress(*DAMAGE):
            record = read_record(folder)
            if record and record.slurm_id and folder.summary()["status"] != "finished":
                jobs.append(queue_key(record))
    return queue(jobs)


def cancel_if_waiting(record: JobRecord) -> None:
    name = f"--name={record.slurm_name}"
    commands.ask("scancel", "--state=PENDING", name, *_on(record.slurm_cluster), str(record.slurm_id))


def why_requeue(job: str, signalled: bool) -> str | None:
    """Why a job that has just saved and stopped should be requeued. None if it was cancelled."""
    shown = relay.ask("show", job)
    facts = dict(reversed(re.findall(r"(?:^|\s)(JobState|Reason|Restarts|PreemptTime)=(\S+)", shown)))
    if facts["Restarts"] != os.environ.get("SLURM_RESTART_COUNT", "0"):
        return None  # Slurm has requeued it already
    if facts.get("PreemptTime", "None") != "None":
        return "preempted"
    timed_out = facts["Reason"] == "TimeLimit" or (signalled and facts["JobState"] == "RUNNING")
    return "at the time limit" if timed_out else None


def requeue(job: str) -> None:
    relay.ask("requeue", job)


def requeue_without(job: str, hosts: Sequence[str]) -> None:
    """Requeue the job, and add those to the nodes that it keeps off."""
    relay.ask("exclude", job, _with_those_excluded(job, hosts))


def renew(job: str, folder: RunFolder, hosts: Sequence[str]) -> str:
    """Submit the job's script again, to start when it ends and to keep off those nodes too. Returns the new id."""
    answer = relay.ask("renew", job, _with_those_excluded(job, hosts), folder.path)
    return answer.split()[-1].partition(";")[0]


def _with_those_excluded(job: str, hosts: Sequence[str]) -> str:
    """The hosts as a node list, after any that the job keeps off already."""
    before = re.findall(r"\bExcNodeList=(?!\(null\))(\S+)", relay.ask("show", job))
    return ",".join([*before[:1], *hosts])
