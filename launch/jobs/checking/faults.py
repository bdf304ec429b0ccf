"""What a job does about its machines and kernels: the short check, fallbacks, and counting hardware faults."""

from collections import Counter
from collections.abc import Callable

from ....trainer import fallback
from ....trainer.checks.result import Result
from ....trainer.config import Config
from ....trainer.cost import hardware
from ....trainer.cost.memory import out_of_memory_advice
from ....trainer.run.failure import HARDWARE, Blamed, Failure
from ....trainer.run.folder import RunFolder
from ....trainer.run.recorder import Recorder
from ...stored.checkpoints import newest_step
from ..nodes.group import NodeGroup
from .bad_nodes import BadNode, NodeFailed, Strikes
from .findings import Findings, fallbacks_in
from .launching import run_checks


def checks_first(config: Config, on_gpus: bool) -> bool:
    """Whether work with this config begins with a check."""
    return config.check.enabled is True or (config.check.enabled == "auto" and on_gpus)


class Faults:
    """`gpus` is the ranks' CUDA_VISIBLE_DEVICES. A fallback changes the run's stored config."""

    def __init__(self, folder: RunFolder, nodes: NodeGroup, gpus: str | None, stopping: Callable[[], bool]) -> None:
        self._folder = folder
        self._nodes = nodes
        self._gpus = gpus
        self._stopping = stopping
        self._strikes = Strikes(folder, folder.config().launch.nodes)
        self._blamed: Counter[str] = Counter()  # crashes, by the fast path that they point to

    def bad_node(self) -> BadNode | None:
        return self._strikes.bad_node()

    def check(self, crashes: int) -> Failure | None:
        """Make the short check, if it is due. `crashes` counts those since the last new checkpoint.

        Only a device that computes wrongly, twice, keeps the ranks from starting.
        """
        config = self._folder.config()
        recurs = crashes > 1 and config.check.enabled is not False  # which makes it worth its time on a CPU too
        if not (recurs or checks_first(config, config.launch.device == "cuda")):
            return None
        findings = Findings(config, self._folder.corpus())
        place = self._nodes.place(self._gpus)
        for suspect, found in findings.fallbacks:
            self._give_way(suspect, f"an earlier check found that on {found}")
        if place in findings.places and not crashes:
            return None

        while True:
            results, cause = run_checks(self._folder, self._nodes, self._gpus, self._stopping, short=True)
            self._record(results, cause)
            if not cause:
                findings.note(results, place, full=False)
            if node := self.bad_node():
                return NodeFailed(node)
            if not _hardware_faults(results) or self._stopping():
                return None

    def _record(self, results: list[Result], cause: str | None) -> None:
        step = newest_step(self._folder)
        counts = Counter(result.status.replace("_", " ") for result in results)
        message = "the short check: " + ", ".join(f"{count} {status}" for status, count in counts.items())
        rows = [{"name": result.name, "status": result.status, "message": result.message} for result in results]
        record = Recorder(self._folder)
        record.event("check", step, f"{message}; it ended early, since {cause}" if cause else message, checks=rows)

        faults = _hardware_faults(results)
        for host, fault in faults.items():
            record.event("hardware_fault", step, fault, host=host, alert=True)
        for result in results:
            if result.status in ("warned", "failed") and not result.fallbacks and result.message not in faults.values():
                record.event("check_warning", step, f"{result.name}: {result.message}", alert=True)
        for suspect, found in fallbacks_in(results):
            self._give_way(suspect, f"the check found that on {found}")

    def _give_way(self, suspect: str, cause: str) -> bool:
        config = self._folder.config()
        card = hardware.installed_card() if config.launch.device == "cuda" else None
        found = fallback.give_way(config, suspect, card)
        if found:
            fallback.store(found, cause, newest_step(self._folder), self._folder, Recorder(self._folder))
        return found is not None

    def gave_way(self, failure: Failure, is_last_chance: bool) -> bool:
        """Take the fallback that a crash calls for, if it calls for one.

        A GPU may report an error far from its cause, so a fast path is given up only when it is blamed again.
        """
        if not isinstance(failure, Blamed) or failure.suspect == HARDWARE:
            return False
        self._blamed[failure.suspect] += 1
        is_sure = failure.suspect in (fallback.MEMORY, fallback.SHARP) or self._blamed[failure.suspect] > 1
        return (is_sure or is_last_chance) and self._give_way(failure.suspect, _first_sentence(failure.message))

    def weighed(self, failure: Failure) -> Failure:
        """What a crash amounts to, if it led to no fallback. A hardware fault is counted against its node."""
        if not isinstance(failure, Blamed):
            return failure
        if failure.suspect == fallback.MEMORY:
            return Failure(out_of_memory_advice(self._folder.config()), final=True)
        if failure.suspect == HARDWARE:
            step = newest_step(self._folder)
            Recorder(self._folder).event("hardware_fault", step, failure.message, host=failure.host, alert=True)
            if node := self.bad_node():
                return NodeFailed(node)
        return failure


def _hardware_faults(results: list[Result]) -> dict[str, str]:
    """The first fault of each node. One check that finds several counts once."""
    failed = [result for result in reversed(results) if result.status == "failed" and result.suspect == HARDWARE]
    return {host: result.message for result in failed for host in result.hosts}


def _first_sentence(message: str) -> str:
    return message.partition(". ")[0].rstrip(".")
