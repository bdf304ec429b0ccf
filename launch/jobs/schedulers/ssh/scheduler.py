"""The hosts of launch.hosts as a scheduler. The job is a process here, the keeper, which starts and replaces nodes."""

import shlex
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from .....trainer.config import Config, LaunchConfig
from .....trainer.errors import UserError
from .....trainer.run.folder import RunFolder
from ....config.machine import require_whole_shards
from ....processes import python_module, start_detached
from ....terminal.output import printable, say
from ... import container
from ...record import LOG, JobRecord, mark_running, read_record, write_record
from ...this_machine import to_train_here
from ..base import JobRejectedError, nodes_for_trial
from ..local import Local
from . import session

_ENGINE = "ssh"
_KEEPER = "widthwise._src.launch.jobs.keeper"
_CONNECTIONS_AT_ONCE = 8  # sshd drops some of over 10, which matters where all go through one jump host


def usable_hosts(launch: LaunchConfig) -> list[str]:
    return [host for host in launch.hosts or () if host not in launch.exclude]


def obstacles(hosts: list[str], launch: LaunchConfig, shared: list[Path]) -> dict[str, str | None]:
    """For each host, why it cannot be a node now, or None."""
    with ThreadPoolExecutor(_CONNECTIONS_AT_ONCE) as pool:
        return dict(zip(hosts, pool.map(lambda host: session.obstacle(host, launch, shared), hosts), strict=True))


class Ssh(Local):
    runs_here = False

    def place(self, config: Config) -> Config:
        launch = config.launch
        if (count := len(usable_hosts(launch))) < launch.nodes:
            besides = " besides those in launch.exclude" if launch.exclude else ""
            has = f"launch.hosts has {count}{besides}"
            raise UserError(f"the run has launch.nodes={launch.nodes}, but {has}; add a host, or lower launch.nodes")
        container.wrapper_of(launch)  # to refuse a bad one before anything is made
        if launch.nproc:
            require_whole_shards(config)
        return config

    def launch_of_trial(self, launch: LaunchConfig, ranks: int, threads: int | None) -> LaunchConfig:
        """As a detached job, it waits for free GPUs on its hosts."""
        nodes = nodes_for_trial(ranks, launch.nproc or ranks)
        return replace(launch, nproc=ranks // nodes, nodes=nodes, port=None, threads=threads, detach=True)

    def trials_at_once(self, launch: LaunchConfig, ranks: int) -> int:
        """How many GPUs a host has cannot be seen from here, so it takes one trial unless launch.nproc says."""
        per_host = launch.nproc or ranks
        if ranks <= per_host:
            return max(1, len(usable_hosts(launch)) * (per_host // ranks))
        return max(1, len(usable_hosts(launch)) // nodes_for_trial(ranks, per_host))

    def launch_in_slot(self, launch: LaunchConfig, slot: int) -> LaunchConfig:
        hosts = usable_hosts(launch)
        first = slot * launch.nodes % len(hosts)
        return replace(launch, hosts=(*hosts[first:], *hosts[:first]))

    def script(self, config: Config, folder: Path) -> str:
        launch = config.launch
        hosts = usable_hosts(launch)
        spares = " ".join(hosts[launch.nodes :]) or "none"
        variables = " ".join(session.forwarded_variables()) or "none"
        parts = [f"# Spare hosts: {spares}\n# Forwarded variables: {variables}\n"]
        for node, host in enumerate(hosts[: launch.nodes]):
            ssh = shlex.join(session.command(host, launch))
            parts.append(f"# Node {node}: {ssh}\n{session.script(launch, folder, host, node)}")
        return "\n".join(parts)

    def attaches(self, launch: LaunchConfig) -> bool:
        return False

    def is_followed(self, launch: LaunchConfig) -> bool:
        return not launch.detach

    def submit(self, folder: RunFolder) -> JobRecord:
        _require_enough_hosts(folder)
        keeper = start_detached(python_module(_KEEPER, str(folder.path)), folder.path / LOG)
        record = replace(JobRecord.of_process(keeper, logged=True), engine=_ENGINE)
        write_record(folder, record)
        mark_running(folder)
        return record

    def has_started(self, record: JobRecord) -> bool:
        return record.engine == _ENGINE

    def begin_job(self, folder: RunFolder, record: JobRecord) -> JobRecord:
        """The record stays the keeper's, which outlives this node."""
        folder.write_config(to_train_here(folder.config()))
        return replace(read_record(folder) or record, waiting=None)

    def grace_seconds(self, launch: LaunchConfig) -> float:
        return session.grace_seconds(launch)

    def may_requeue_after_fault(self, folder: RunFolder, step: int) -> bool:
        return True  # the keeper counts the tries

    def can_replace(self, launch: LaunchConfig, host: str) -> bool:
        return len(set(usable_hosts(launch)) - {host}) >= launch.nodes


def _require_enough_hosts(folder: RunFolder) -> None:
    """A mistake in the hosts is told while someone is at the terminal. Later, the job waits for a host."""
    launch = folder.config().launch
    shared = [folder.path / "config.yaml", Path(folder.corpus().trains[0].folder)]
    try:
        found = obstacles(usable_hosts(launch), launch, [path for path in shared if path.exists()])
    except UserError as error:
        raise JobRejectedError(str(error)) from None
    causes = [printable(cause) for cause in found.values() if cause]
    if len(found) - len(causes) < launch.nodes:
        raise JobRejectedError("\n".join([f"too few hosts can be used for launch.nodes={launch.nodes}:", *causes]))
    for cause in causes:
        say(f"warning: {cause}")
