"""From a launch's keys to the script that sbatch takes."""

import math
import os
import re
import shlex
import uuid
from dataclasses import replace
from pathlib import Path

from .....trainer.config import Config, LaunchConfig
from .....trainer.cost import host_memory
from .....trainer.errors import UserError
from .....trainer.run.folder import RunFolder
from ....processes import ENTRY, python_module
from ....terminal.output import say
from ... import container
from ...record import LOG
from ..base import USUAL_GRACE
from . import commands, relay

_CPUS_PER_GPU = 4
# The options that the job depends on, so that launch.options may not set them.
_OURS = ("job-name", "nodes", "ntasks", "ntasks-per-node", "output", "chdir", "signal", "no-requeue", "array", "wrap")
_OURS_OF_SRUN = re.compile(r"-[Nn].*|--(nodes|ntasks|ntasks-per-node|output|error|wait|kill-on-bad-exit|label)(=.*)?")
# Pyxis's options, and Slurm's own for containers. Given to sbatch, they would put the script itself inside.
_OF_A_CONTAINER = re.compile(r"--(no-)?container\b")
# All that a node's job reads of what Slurm sets.
_VARIABLES = ("SLURM_JOB_ID", "SLURM_JOB_NAME", "SLURM_NODEID", "SLURM_RESTART_COUNT", "SLURMD_NODENAME")
_SRUN = 'srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --export=ALL --wait=0 --kill-on-bad-exit=0'


def seconds_of(limit: str) -> int:
    """A time limit in any of sbatch's forms."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", limit)
    if not match:
        raise UserError(f"launch.time={limit} should be minutes, or as 12:00:00 or 2-00:00:00")
    days, first, second, third = (int(part or 0) for part in match.groups())
    begins_with_hours = match[1] or match[4]
    if begins_with_hours:
        return 86400 * days + 3600 * first + 60 * second + third
    return 60 * first + second


def gpus_a_node(launch: LaunchConfig) -> int:
    """The count in launch.gpus."""
    match = re.fullmatch(r"(?:[\w.-]+:)?(\d+)", launch.gpus or "0")
    if not match:
        raise UserError(f"launch.gpus={launch.gpus} should be a count, or a type and a count, as in h100:8")
    return int(match[1])


def asks_for_gpus_by_option(launch: LaunchConfig) -> bool:
    return any(re.match("--gpus|--gres.*gpu|--tres.*gpu", option) for option in launch.options)


def gets_no_gpu(launch: LaunchConfig) -> bool:
    """Whether it is certain to get none. A job that takes whole nodes gets whatever they have."""
    takes_whole_nodes = "--exclusive" in launch.options or "SBATCH_EXCLUSIVE" in os.environ
    return not (gpus_a_node(launch) or asks_for_gpus_by_option(launch) or takes_whole_nodes)


def cpus_a_node(launch: LaunchConfig) -> int:
    return launch.cpus or _CPUS_PER_GPU * gpus_a_node(launch) or (launch.nproc or 1) * (launch.threads or 1)


def _srun_options(launch: LaunchConfig) -> list[str]:
    """Those of launch.srun_options, and any for a container that stand in launch.options."""
    words = container.words_of("launch.srun_options", launch.srun_options)
    bare = next((word for word in words if not word.startswith("-")), None)
    if bare and not isinstance(launch.srun_options, str):
        raise UserError(f"launch.srun_options has {bare!r}; write --name=value, in quotes if it has a comma")
    moved = container.words_of("launch.options", list(filter(_OF_A_CONTAINER.match, launch.options)))
    words = [re.sub(r"^(--[\w-]+) +", r"\1=", word) for word in (*moved, *words)]
    if ours := next(filter(_OURS_OF_SRUN.fullmatch, words), None):
        raise UserError(f"launch.srun_options cannot hold {ours}, which the job depends on; see launch.nodes")
    return words


def placed(launch: LaunchConfig) -> LaunchConfig:
    """What can be settled on a login node. The rest is settled where the job starts."""
    gpus = gpus_a_node(launch)
    by_option = asks_for_gpus_by_option(launch)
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
    script(launch, Path())  # to refuse a bad option before anything is made
    return launch


def grace_seconds(launch: LaunchConfig) -> int:
    """The time from Slurm's warning to the time limit."""
    limit = seconds_of(launch.time) if launch.time else 0
    if not limit:
        return launch.grace or USUAL_GRACE
    grace = launch.grace or min(USUAL_GRACE, max(1, limit // 4))
    if grace >= limit:
        raise UserError(f"launch.grace={grace} seconds leaves nothing of launch.time={launch.time}")
    return grace


def _node_megabytes(launch: LaunchConfig) -> int | None:
    """The memory of the largest node of the job's partition, if Slurm says."""
    where = [f"--partition={launch.partition}"] if launch.partition else []
    where += [option.replace(" ", "=", 1) for option in launch.options if option.startswith("--clusters")]
    try:
        listing = commands.ask_once("sinfo", "--noheader", "--exact", "--format=%m %P", *where, seconds=15)
    except UserError:
        return None
    rows = re.findall(r"^(\d+)\+? (\S+)", listing, re.M)
    # A star marks the default partition.
    return max((int(size) for size, partition in rows if launch.partition or partition.endswith("*")), default=None)


def with_memory(config: Config) -> LaunchConfig:
    """The launch, asking for the memory that a node needs, but for no more than the partition's nodes have."""
    launch = config.launch
    if launch.memory or any(re.match(r"--mem(-per|\b(?!-))", option) for option in launch.options):
        return launch
    needed = math.ceil(host_memory.node_bytes(config) / 2**20)
    available = _node_megabytes(launch)
    if available is not None and available <= 1:  # a cluster that does not count memory refuses any request for it
        return launch
    if available is not None and needed > available:
        say(f"warning: a node may need {needed:,} MB of memory, and has {available:,}; asking for all")
        return replace(launch, memory="0")
    return replace(launch, memory=f"{needed}M")


def _directive(option: str, is_the_users: bool) -> str:
    match = re.fullmatch(r"--([a-z][a-z-]*)(?:[= ]([^\0-\x1f]*))?", option)
    if not match:
        raise UserError(f"{option!r} should be one long option of sbatch on one line, such as --qos=high")
    name, value = match.groups()
    if is_the_users and name in _OURS:
        raise UserError(f"launch.options cannot hold --{name}, which the job depends on; see launch.nodes")
    if value is None:
        return f"#SBATCH --{name}"
    if not re.fullmatch(r"[\w@%+=:,./-]*", value):  # sbatch reads this line, and no shell does
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH --{name}={value}"


def _directives(launch: LaunchConfig, name: str, folder: Path) -> list[str]:
    gpus = gpus_a_node(launch)
    log = str(folder / LOG)
    values = {
        "job-name": name,
        "partition": launch.partition,
        "account": launch.account,
        "nodes": launch.nodes,
        "ntasks-per-node": 1,
        "gpus-per-node": launch.gpus if gpus else None,
        "cpus-per-task": cpus_a_node(launch),
        "mem": launch.memory,
        "time": launch.time,
        "signal": f"USR1@{grace_seconds(launch)}",
        # Slurm reads % in a file's name as a pattern, unless the name has a backslash.
        "output": log.replace("\\", "\\\\") if "\\" in log else log.replace("%", "%%"),
        "open-mode": "append",
    }
    ours = [f"--{name}={value}" for name, value in values.items() if value is not None]
    lines = [_directive(option, is_the_users=False) for option in (*ours, "--requeue")]
    lines += [_directive(option, is_the_users=True) for option in launch.options if not _OF_A_CONTAINER.match(option)]
    if launch.exclude:  # sbatch takes only the last --exclude, so this one has the user's too
        theirs = [option[len("--exclude=") :] for option in launch.options if re.match("--exclude[= ]", option)]
        lines.append(_directive(f"--exclude={','.join([*theirs[-1:], *launch.exclude])}", is_the_users=False))
    return lines


def job_name(folder: Path) -> str:
    """The folder's name with a mark of its own, because Slurm reuses ids."""
    return f"{re.sub(r'[^A-Za-z0-9_.-]+', '_', folder.name)[:40]}-{uuid.uuid4().hex[:6]}"


def script(launch: LaunchConfig, folder: Path, name: str | None = None) -> str:
    is_contained = container.is_asked_for(launch) or _srun_options(launch)
    lines = [
        "#!/bin/bash",
        *_directives(launch, name or job_name(folder), folder),
        "",
        f"cd {shlex.quote(os.getcwd())}",
        "unset ${!SLURM_CPU_BIND@} ${!SLURM_MEM_PER_@}  # of a job that this one may have been submitted from",
        "set -e",
        *launch.setup,
        "set +e",
        "",
        "# The job saves on these signals, so the shell must outlive them.",
        f"trap {container.touching(RunFolder(folder).requeue_request)} USR1",
        "trap : TERM",
        *(_nodes_in_containers(launch, folder) if is_contained else _nodes(folder)),
        "exit $status",
    ]
    return "\n".join(lines) + "\n"


def _nodes(folder: Path) -> list[str]:
    """The lines that run the job on every node and, if it ends with an error, once more here to clean up."""
    node = shlex.join(python_module(ENTRY, str(folder), "--slurm"))
    return [
        f"{_SRUN} {node} &",
        "while wait $!; status=$?; kill -0 $! 2>/dev/null; do :; done",
        f'[ "$status" = 0 ] || {node} --after',
    ]


def _nodes_in_containers(launch: LaunchConfig, folder: Path) -> list[str]:
    """As `_nodes`, for a job that may see none of Slurm's commands, on hosts that may have no Python."""
    srun = " ".join([_SRUN, *map(shlex.quote, _srun_options(launch))])
    return [
        "",
        *container.node_function(launch, folder, (*_VARIABLES, relay.VARIABLE, "CUDA_VISIBLE_DEVICES")),
        *relay.shell_lines(folder),
        "",
        'node="$(declare -f on_node); on_node --slurm"',
        f'relaying {srun} bash -c "$node"',
        "status=$?",
        f'[ "$status" = 0 ] || relaying {srun} --nodes=1 --ntasks=1 --relative=0 bash -c "$node --after"',
    ]
