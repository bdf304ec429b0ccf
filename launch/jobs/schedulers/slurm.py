"""Slurm, through its own commands: the job script, submitting it, the queue, and requeueing."""

import math
import os
import re
import shlex
import sys
import time
import uuid
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ....trainer import files
from ....trainer.config import Config, LaunchConfig
from ....trainer.cost import host_memory
from ....trainer.errors import UserError
from ....trainer.run.folder import RunFolder
from ...terminal.output import say
from ..record import JobRecord, write_record
from . import slurm_commands as commands
from .slurm_commands import RejectedError, SilentError

LOG = "logs/job.log"
_USUAL_GRACE = 300
_OURS = ("job-name", "nodes", "ntasks", "ntasks-per-node", "output", "chdir", "signal", "no-requeue", "array", "wrap")


class Queued(NamedTuple):
    state: str
    name: str
    reason: str


def _seconds(limit: str) -> int:
    found = re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", limit)
    if not found:
        raise UserError(f"launch.time={limit} should be minutes, or as 12:00:00 or 2-00:00:00")
    days, *parts = (int(part or 0) for part in found.groups())
    units = (3600, 60, 1) if found[1] or found[4] else (60, 1, 0)
    return 86400 * days + sum(part * unit for part, unit in zip(parts, units, strict=True))


def gpus_a_node(launch: LaunchConfig) -> int:
    if not (found := re.fullmatch(r"(?:[\w.-]+:)?(\d+)", launch.gpus or "0")):
        raise UserError(f"launch.gpus={launch.gpus} should be a count, or a type and a count, as in h100:8")
    return int(found[1])


def placed(launch: LaunchConfig) -> LaunchConfig:
    """What can be settled on a login node. The rest is settled where the job starts."""
    gpus = gpus_a_node(launch)
    by_option = any(re.match("--gpus|--gres.*gpu", option) for option in launch.options)
    if by_option and not (gpus or launch.nproc):
        raise UserError("launch.options asks for GPUs, so give launch.nproc, the ranks per node; or use launch.gpus=N")
    if launch.device == "cuda" and not (gpus or by_option):
        raise UserError("launch.device=cuda, but no GPUs are asked of Slurm; add launch.gpus=N")
    if gpus and (launch.nproc or 0) > gpus:
        raise UserError(f"launch.nproc={launch.nproc}, but launch.gpus asks for {gpus} per node")
    if launch.memory and not re.fullmatch(r"\d+[KMGT]?", launch.memory, re.I):
        raise UserError(f"launch.memory={launch.memory} should be as 200G, or 0 for all of a node's")
    device = "cuda" if gpus and launch.device == "auto" else launch.device
    launch = replace(launch, nproc=launch.nproc or gpus or 1, device=device)
    _directives(launch, "name", Path())
    return launch


def grace_seconds(launch: LaunchConfig) -> int:
    """From Slurm's warning to the time limit."""
    limit = _seconds(launch.time) if launch.time else None
    grace = launch.grace or min(_USUAL_GRACE, max(1, (limit or 10**6) // 4))
    if limit and grace >= limit:
        raise UserError(f"launch.grace={grace} seconds leaves nothing of launch.time={launch.time}")
    return grace


def with_memory(config: Config) -> LaunchConfig:
    """Asking for what a node needs, but no more than the partition's nodes have."""
    launch = config.launch
    if launch.memory or any(re.match(r"--mem(-per|\b(?!-))", option) for option in launch.options):
        return launch
    needed = math.ceil(host_memory.node_bytes(config) / 2**20)
    where = [f"--partition={launch.partition}"] if launch.partition else []
    where += [option.replace(" ", "=", 1) for option in launch.options if option.startswith("--clusters")]
    try:
        listing = commands.ask_once("sinfo", "--noheader", "--exact", "--format=%m %P", *where, seconds=15)
    except UserError:
        listing = ""
    rows = re.findall(r"^(\d+)\+? (\S+)", listing, re.M)
    sizes = [int(size) for size, partition in rows if launch.partition or partition.endswith("*")]
    if sizes and max(sizes) <= 1:  # a cluster that does not count memory refuses any request for it
        return launch
    if sizes and needed > max(sizes):
        say(f"warning: a node may need {needed:,} MB of memory, and has {max(sizes):,}; asking for all")
        needed = 0
    return replace(launch, memory=f"{needed}M" if needed else "0")


def _directives(launch: LaunchConfig, name: str, folder: Path) -> list[str]:
    grace, gpus, log = grace_seconds(launch), gpus_a_node(launch), str(folder / LOG)
    values = {
        "job-name": name,
        "partition": launch.partition,
        "account": launch.account,
        "nodes": launch.nodes,
        "ntasks-per-node": 1,
        "gpus-per-node": launch.gpus if gpus else None,
        "cpus-per-task": launch.cpus or 4 * gpus or (launch.nproc or 1) * (launch.threads or 1),
        "mem": launch.memory,
        "time": launch.time,
        "signal": f"USR1@{grace}",
        # Slurm reads % in a file's name as a pattern, unless the name has a backslash.
        "output": log.replace("\\", "\\\\") if "\\" in log else log.replace("%", "%%"),
        "open-mode": "append",
    }
    lines = []
    for option in (*(f"--{k}={v}" for k, v in values.items() if v is not None), "--requeue", *launch.options):
        if not (found := re.fullmatch(r"--([a-z][a-z-]*)(?:[= ]([^\0-\x1f]*))?", option)):
            raise UserError(f"{option!r} should be one long option of sbatch on one line, such as --qos=high")
        if found[1] in _OURS and option in launch.options:
            raise UserError(f"launch.options cannot hold --{found[1]}, which the job depends on; see launch.nodes")
        value = found[2]
        if value and not re.fullmatch(r"[\w@%+=:,./-]+", value):  # sbatch reads this line, and no shell does
            value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
        lines.append(f"#SBATCH --{found[1]}" + ("" if value is None else f"={value}"))
    return lines


def _job_name(folder: Path) -> str:
    """With a mark of its own, because Slurm reuses ids."""
    return f"{re.sub(r'[^A-Za-z0-9_.-]+', '_', folder.name)[:40]}-{uuid.uuid4().hex[:6]}"


def script(launch: LaunchConfig, folder: Path, name: str | None = None) -> str:
    node = shlex.join([sys.executable, "-P", "-m", "widthwise.launch.jobs.entry", str(folder), "--slurm"])
    lines = [
        "#!/bin/bash",
        *_directives(launch, name or _job_name(folder), folder),
        "",
        f"cd {shlex.quote(os.getcwd())}",
        "unset ${!SLURM_CPU_BIND@} ${!SLURM_MEM_PER_@}  # of a job that this one may have been submitted from",
        "set -e",
        *launch.setup,
        "set +e",
        "",
        "# The job saves on these signals, so the shell must outlive them.",
        f"trap {shlex.quote(shlex.join(['touch', str(RunFolder(folder).requeue_request)]))} USR1",
        "trap : TERM",
        f'srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --export=ALL --wait=0 --kill-on-bad-exit=0 {node} &',
        "while wait $!; status=$?; kill -0 $! 2>/dev/null; do :; done",
        f'[ "$status" = 0 ] || {node} --after',
        "exit $status",
    ]
    return "\n".join(lines) + "\n"


def _submitted(name: str, script_text: str, folder: RunFolder) -> str:
    """The job's id, and its cluster after a semicolon. A submission that timed out may have arrived."""
    options = re.findall(r"^#SBATCH --([a-z-]+)", script_text, re.M)
    environment = commands.environment(options)
    if ignored := sorted(name for name in os.environ.keys() - environment.keys() if name.startswith("SBATCH_")):
        say(f"Ignoring {', '.join(ignored)}; the job's options come from launch.* and launch.options.")
    for pause in (*commands.PAUSES, None):
        try:
            return commands.ask_once("sbatch", "--parsable", "logs/job.sh", cwd=folder.path, env=environment).split()[
                -1
            ]
        except SilentError:
            time.sleep(pause or 0)
            if found := commands.ask("squeue", "--noheader", "--all", "--format=%i", f"--name={name}").split():
                return found[0]
    raise RejectedError("Slurm did not answer, and has not taken the job; try again")


def submit(folder: RunFolder, launch: LaunchConfig) -> str:
    """Returns the job's id. The caller holds the folder's lock."""
    name = _job_name(folder.path)
    files.write_text(folder.logs / "job.sh", text := script(launch, folder.path, name))
    job, _, cluster = _submitted(name, text, folder).partition(";")
    write_record(folder, JobRecord(logged=True, slurm_id=job, slurm_name=name, slurm_cluster=cluster or None))
    return job


def queue_key(record: JobRecord) -> str:
    """In the answer of `queue`."""
    return f"{record.slurm_id};{record.slurm_cluster}" if record.slurm_cluster else str(record.slurm_id)


def _on(cluster: str | None) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []


def queue(jobs: Collection[str]) -> dict[str, Queued] | None:
    """Those of the jobs that have not ended, or None if Slurm cannot be asked. An id may end in ;CLUSTER."""
    found: dict[str, Queued] = {}
    for suffix in {job.partition(";")[2] for job in jobs}:
        ids = ",".join(job.partition(";")[0] for job in jobs if job.partition(";")[2] == suffix)
        try:
            listing = commands.ask_once(
                "squeue", "--noheader", "--all", "--format=%i|%T|%j|%r", f"--jobs={ids}", *_on(suffix)
            )
        except UserError as error:
            if "Invalid job id" not in str(error):
                return None
            continue
        rows = (line.split("|", 3) for line in listing.splitlines())
        found |= {f"{row[0]};{suffix}" if suffix else row[0]: Queued(*row[1:]) for row in rows if len(row) == 4}
    return found


def cancel_if_waiting(record: JobRecord) -> None:
    name = f"--name={record.slurm_name}"
    commands.ask("scancel", "--state=PENDING", name, *_on(record.slurm_cluster), str(record.slurm_id))


def why_requeue(job: str, signalled: bool) -> str | None:
    """For a job that has just saved and stopped. One that was cancelled has no reason."""
    shown = commands.ask_once("scontrol", "show", "job", job)
    facts = dict(reversed(re.findall(r"(?:^|\s)(JobState|Reason|Restarts|PreemptTime)=(\S+)", shown)))
    if facts["Restarts"] != os.environ.get("SLURM_RESTART_COUNT", "0"):
        return None  # Slurm has requeued it already
    if facts.get("PreemptTime", "None") != "None":
        return "preempted"
    timed_out = facts["Reason"] == "TimeLimit" or (signalled and facts["JobState"] == "RUNNING")
    return "at the time limit" if timed_out else None


def requeue(job: str) -> None:
    commands.ask_once("scontrol", "requeue", job)
