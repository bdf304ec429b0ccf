"""A node other than the first. It starts and ends its ranks at node 0's word."""

import socket
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ....trainer import files
from ....trainer.config import LaunchConfig
from ....trainer.cost import hardware
from ....trainer.errors import RunError
from ....trainer.run.failure import Failure, as_list, report_failure
from ....trainer.run.folder import RunFolder
from .. import gpus
from ..network import Meeting, patience
from ..ranks import Ranks
from ..release import release
from ..schedulers import scheduler_for
from .link import Link
from .protocol import VERSION, notice_of

_SEEING_SECONDS = 20  # for a network file system to show a new folder


def follow(
    folder: RunFolder,
    node: int,
    timeout: float,
    stopping: Callable[[], bool],
    has_ended: Callable[[], bool] = lambda: False,
) -> dict[str, Any]:
    """Be that node until the job ends, and return the run's summary.

    `timeout` limits the wait for node 0, and so does `has_ended`, since node 0 may end before it ever listens.
    """
    link, address = _call_in(folder, node, timeout, lambda: stopping() or has_ended())
    follower = _Follower(folder, node, link, address)
    try:
        while not link.lost and "over" not in link.theirs:
            link.ours["stopping"] = stopping()
            follower.obey(link.theirs)
            time.sleep(0.1)
    finally:
        follower.close()
        link.close()
    if "over" not in link.theirs:
        raise RunError(f"node 0 {link.lost}, so node {node} has ended its ranks; resume the run")
    if link.theirs["over"] and not follower.launch:  # it was turned away, or the job failed before it began
        raise RunError(link.theirs["over"])
    return folder.summary()


def require_shared(folder: RunFolder, node: int) -> None:
    """For a node that a scheduler has started, when the run's folder was long since made."""
    deadline = time.monotonic() + _SEEING_SECONDS
    while not folder.holds_run:
        if time.monotonic() > deadline:
            message = (
                f"{folder.path} is not shared with node {node} ({hardware.host_name()}), which cannot see it. "
                "Put run.root on storage that all nodes, and any container, mount"
            )
            report_failure(message, final=True)
            raise RunError(message)
        time.sleep(0.5)


def _call_in(folder: RunFolder, node: int, timeout: float, stopping: Callable[[], bool]) -> tuple[Link, str]:
    """Returns the link to node 0, and that node's address."""
    deadline = time.monotonic() + timeout
    cause = ""
    while time.monotonic() < deadline:
        if stopping() and not folder.requeue_request.exists():  # a job that is to be requeued takes a step first
            break
        try:  # the notice may be absent, or left by a job that was killed
            notice = files.read_json(notice_of(folder), VERSION)
            connection = socket.create_connection((notice["address"], notice["port"]), timeout=5)
            ours = {"node": node, "job": notice["job"], "host": hardware.host_name(), "release": release()}
            return Link(connection, ours, patience(notice["timeout"])), notice["address"]
        except OSError as error:
            cause = str(error)
            time.sleep(0.5)
    raise RunError(
        f"node {node} did not find node 0 ({cause}); node 0 must have started and got its GPUs, and "
        f"{folder.path} must be on storage that they share"
    )


class _Follower:
    def __init__(self, folder: RunFolder, node: int, link: Link, address: str) -> None:
        self.launch = 0  # the number of the last one that was ordered
        self._folder = folder
        self._node = node
        self._link = link
        self._address = address
        self._ranks: Ranks | None = None
        self._gpus: str | None = None
        self._gpu_claim = ExitStack()

    def obey(self, orders: dict[str, Any]) -> None:
        if orders.get("launch", 0) != self.launch:
            self._launch_ranks(orders["launch"], orders["port"], orders.get("check"))
        ranks = self._ranks
        if not ranks:
            return
        if orders.get("question") != self._link.ours.get("answered"):
            self._link.ours.update(statuses=ranks.statuses(), answered=orders["question"])
        if not ranks.running(wait=0) and not ranks.succeeded:
            self._end_ranks()
            self._report(ranks.failure())

    def close(self) -> None:
        self._end_ranks()
        self._gpu_claim.close()

    def _launch_ranks(self, launch: int, port: int, check: list[str] | None) -> None:
        self._end_ranks()
        is_first = self.launch == 0
        self.launch = launch
        settings = self._folder.config().launch
        try:
            if is_first:
                self._claim_gpus(settings)
            self._ranks = Ranks(self._folder, settings, self._gpus, Meeting(self._address, port, self._node), check)
        except RunError as error:
            self._report(Failure(str(error), final=True))

    def _claim_gpus(self, settings: LaunchConfig) -> None:
        """This node cannot wait for free ones, since node 0 holds its own by now."""
        if settings.device != "cuda" or scheduler_for(settings).allots_gpus:
            return
        if taken := self._gpu_claim.enter_context(gpus.claimed(gpus.visible(), settings.nproc or 1)):
            self._gpus = ",".join(taken)
        elif settings.detach and scheduler_for(settings).runs_here:
            raise RunError(f"it lacks {settings.nproc} free GPUs; resume when it has them")

    def _end_ranks(self) -> None:
        if self._ranks:
            self._ranks.end()
            self._ranks = None

    def _report(self, failure: Failure) -> None:
        self._link.ours["failure"] = [self.launch, *as_list(failure)]
