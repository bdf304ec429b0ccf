"""Slurm, through its own commands: the job script, submitting it, the queue, and requeueing."""

import os
import re
import shlex
import subprocess
import sys
import uuid
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ...trainer import files
from ...trainer.config import LaunchConfig
from ...trainer.errors import UserError
from ...trainer.tracking.folder import RunFolder
from .record import JobRecord, write_record

LOG = "logs/job.log"
_USUAL_GRACE = 300
_OURS = ("job-name", "nodes", "ntasks", "ntasks-per-node", "output", "chdir", "signal", "no-requeue", "array", "wrap")


class RejectedError(UserError):
    """One of Slurm's commands is missing, or said no."""


class Queued(NamedTuple):
    state: str
    name: str
    reason: str


def _ask(*command: str, cwd: Path | None = None) -> str:
    """Raises a UserError with Slurm's own words."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, timeout=120, stdin=subprocess.DEVNULL)
    except FileNotFoundError:
        raise RejectedError(f"there is no {command[0]} here; use a cluster's login node, or launch=local") from None
    except subprocess.TimeoutExpired:
        raise UserError(f"{command[0]} did not answer") from None
    if done.returncode:
        raise RejectedError(f"Slurm refused: {done.stderr.strip()}")
    return done.stdout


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
        "set -e",
        *launch.setup,
        "set +e",
        "",
        "# The job saves on these signals, so the shell must outlive them.",
        f"trap {shlex.quote(shlex.join(['touch', str(RunFolder(folder).requeue_request)]))} USR1",
        "trap : TERM",
        f'srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --export=ALL --wait=0 --kill-on-bad-exit=0 {node} &',
        "while wait $!; status=$?; kill -0 $! 2>/dev/null; do :; done",
        "exit $status",
    ]
    return "\n".join(lines) + "\n"


def submit(folder: RunFolder, launch: LaunchConfig) -> str:
    """Returns the job's id. The caller holds the folder's lock."""
    name = _job_name(folder.path)
    files.write_text(folder.logs / "job.sh", script(launch, folder.path, name))
    job = _ask("sbatch", "--parsable", "logs/job.sh", cwd=folder.path).split()[-1].partition(";")[0]
    write_record(folder, JobRecord(logged=True, slurm_id=job, slurm_name=name))
    return job


def queue(jobs: Collection[str]) -> dict[str, Queued] | None:
    """Those of the jobs that have not ended, or None if Slurm cannot be asked."""
    try:
        listing = _ask("squeue", "--noheader", "--format=%i|%T|%j|%r", f"--jobs={','.join(jobs)}") if jobs else ""
    except UserError as error:
        return {} if "Invalid job id" in str(error) else None
    rows = (line.split("|", 3) for line in listing.splitlines())
    return {row[0]: Queued(*row[1:]) for row in rows if len(row) == 4}


def cancel_if_waiting(record: JobRecord) -> None:
    _ask("scancel", "--state=PENDING", f"--name={record.slurm_name}", str(record.slurm_id))


def why_requeue(job: str, signalled: bool) -> str | None:
    """For a job that has just saved and stopped. One that was cancelled has no reason."""
    facts = dict(
        re.findall(r"(?:^|\s)(JobState|Reason|Restarts|PreemptTime)=(\S+)", _ask("scontrol", "show", "job", job))
    )
    if facts["Restarts"] != os.environ.get("SLURM_RESTART_COUNT", "0"):
        return None  # Slurm has requeued it already
    if facts.get("PreemptTime", "None") != "None":
        return "preempted"
    timed_out = facts["Reason"] == "TimeLimit" or (signalled and facts["JobState"] == "RUNNING")
    return "at the time limit" if timed_out else None


def requeue(job: str) -> None:
    _ask("scontrol", "requeue", job)
