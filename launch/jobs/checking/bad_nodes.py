"""Counts the hardware faults of each node, from the run's events, and says what follows from them."""

from collections import Counter
from typing import NamedTuple

from ....trainer.run.failure import Failure
from ....trainer.run.folder import RunFolder

_STRIKES = 2


class BadNode(NamedTuple):
    """A node whose GPU has failed twice."""

    host: str
    last_fault: str  # in words
    is_everywhere: bool  # most nodes have failed, so no one node is the cause

    @property
    def message(self) -> str:
        if self.is_everywhere:
            return (
                "most nodes have failed alike, so the cause is the software and not a GPU. Run `widthwise check` "
                f"with this run's settings, or try another torch or driver. The last fault: {self.last_fault}"
            )
        return f"{self.host} has failed twice; the last time, {self.last_fault}"


class NodeFailed(Failure):
    """Starting again on the same nodes would not do."""

    node: BadNode

    def __new__(cls, node: BadNode) -> "NodeFailed":
        failure = super().__new__(cls, node.message, True)
        failure.node = node
        return failure


class Strikes:
    """A run that has failed starts with a clean record when it is resumed, since someone has then looked at it."""

    def __init__(self, folder: RunFolder, nodes: int) -> None:
        self._events = folder.events
        self._nodes = nodes
        self._faults: Counter[str] = Counter()
        self._last_fault: dict[str, str] = {}
        self._dealt_with: set[str] = set()
        self._read()

    def _read(self) -> None:
        for event in self._events.new_rows():
            kind, host = event.get("kind"), event.get("host")
            if kind == "failed":
                self._faults.clear()
                self._dealt_with.clear()
            elif kind == "hardware_fault" and host:
                self._faults[host] += 1
                self._last_fault[host] = event["message"]
                self._dealt_with.discard(host)  # the scheduler has put the run there again
            elif kind == "excluded":
                self._dealt_with.add(event["host"])

    def bad_node(self) -> BadNode | None:
        """A node that has failed twice, and that the run has not left."""
        self._read()
        twice = [host for host, faults in self._faults.items() if faults >= _STRIKES]
        is_everywhere = len(twice) > 1 and len(self._faults) > self._nodes / 2
        host = next((host for host in twice if host not in self._dealt_with), None)
        return BadNode(host, self._last_fault[host], is_everywhere) if host else None
