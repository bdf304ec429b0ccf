"""A job on several nodes. Node 0 decides, and the others start and end their ranks at its word.

They find it through a file in the run folder, which every node must see.
"""

import socket
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from ....trainer import files
from ....trainer.config import LaunchConfig
from ....trainer.errors import RunError, UserError
from ....trainer.run.failure import Failure
from ....trainer.run.folder import RunFolder
from ....trainer.run.phase import Phase
from .. import gpus
from ..network import Meeting, free_port, own_address
from ..rank_status import RankStatus
from ..ranks import Ranks
from ..record import LOG
from ..schedulers import scheduler_for
from .link import Link

VERSION = 1
_NOTICE = ".node-0.json"
_LONGEST_SILENCE = 120.0
_ANSWER_SECONDS = 10.0
_SCHEDULED_JOIN_SECONDS = 600.0  # a scheduler starts all nodes at once


def _patience(timeout: float) -> float:
    """Under the timeout, so that a lost node is named before the ranks' own errors hide it."""
    return min(_LONGEST_SILENCE, max(2.0, timeout / 2))


class NodeLost(Failure):
    """Only a new allocation can bring the node back."""


class NodeGroup:
    """Node 0's view of the others. With one node it opens nothing."""

    def __init__(self, folder: RunFolder, launch: LaunchConfig) -> None:
        self._launch, self._notice, self._name = launch, folder.path / _NOTICE, uuid.uuid4().hex
        self._links: dict[int, Link] = {}
        self._orders: dict[str, Any] = {"launch": 0}

    def gather(self, give_up: Callable[[], bool]) -> Failure | None:
        """Wait until every node has called in."""
        launch = self._launch
        if launch.nodes == 1:
            return None
        try:
            self._address = own_address(launch.address)
            server = socket.create_server((self._address, launch.port or 0))
        except (OSError, UserError) as error:
            return Failure(f"node 0 cannot listen (launch.address, launch.port): {error}", final=True)
        by_hand = scheduler_for(launch).runs_here
        wait = launch.timeout if by_hand else min(launch.timeout, _SCHEDULED_JOIN_SECONDS)
        callers, deadline = [], time.monotonic() + wait
        with server:
            server.settimeout(0.2)
            place = {"address": self._address, "port": server.getsockname()[1]}
            files.write_json(self._notice, VERSION, {**place, "job": self._name, "timeout": launch.timeout})
            while missing := [node for node in range(1, launch.nodes) if node not in self._links]:
                if give_up():
                    return None
                if time.monotonic() > deadline:
                    fix = f"start the same command there with launch.node_rank={missing[0]}, or use launch.nodes=1"
                    fix = fix if by_hand else f"see {LOG}"
                    return NodeLost(f"node {missing[0]} did not join within {wait:g} s; {fix}", final=True)
                with suppress(TimeoutError):
                    callers.append(Link(server.accept()[0], {}, _patience(launch.timeout)))
                for link in [link for link in callers if link.theirs or link.lost]:
                    callers.remove(link)
                    self._admit(link, missing)
        return None

    def _admit(self, link: Link, missing: list[int]) -> None:
        node = link.theirs.get("node")
        if link.theirs.get("job") == self._name and node in missing and node not in self._links:
            self._links[node], link.ours = link, self._orders
        else:
            link.ours = {"over": f"launch.node_rank={node} is taken, or not under launch.nodes={self._launch.nodes}"}
            link.close()

    def next_launch(self) -> Meeting | None:
        if not self._links:
            return None
        port = self._launch.port + 1 if self._launch.port else free_port(self._address)
        self._orders.update(launch=self._orders["launch"] + 1, port=port)
        return Meeting(self._address, port, 0)

    @property
    def stopping(self) -> bool:
        return any(link.theirs.get("stopping") for link in self._links.values())

    def trouble(self) -> Failure | None:
        for node, link in self._links.items():
            if link.lost:
                fix = (
                    "; resume when it is back, or with fewer launch.nodes"
                    if scheduler_for(self._launch).runs_here
                    else ""
                )
                host = f" ({link.theirs['host']})" if "host" in link.theirs else ""
                return NodeLost(f"node {node} {link.lost}{host}{fix}", True)
        for node, link in self._links.items():
            launch, message, final = link.theirs.get("failure") or (None, "", False)
            if launch == self._orders["launch"]:
                return Failure(f"node {node}: {message}", final)
        return None

    def statuses(self, own_ranks: Ranks) -> list[RankStatus]:
        """Ask every node's ranks what they are doing. A node that does not answer in time is left out."""
        question = self._orders.get("question", 0) + 1
        self._orders["question"] = question
        statuses = own_ranks.statuses()
        deadline = time.monotonic() + _ANSWER_SECONDS
        for link in self._links.values():
            while link.theirs.get("answered") != question and not link.lost and time.monotonic() < deadline:
                time.sleep(0.1)
            if link.theirs.get("answered") == question:
                for rank, host, phase, position, place in link.theirs["statuses"]:
                    statuses.append(RankStatus(rank, host, Phase(phase), position, place))
        return statuses

    def dismiss(self, why: str) -> None:
        self._orders["over"] = why
        for link in self._links.values():
            link.close()
        self._notice.unlink(missing_ok=True)


def _call_in(folder: RunFolder, node: int, timeout: float, stopping: Callable[[], bool]) -> tuple[Link, str]:
    deadline, cause = time.monotonic() + timeout, ""
    while time.monotonic() < deadline and not (stopping() and not folder.requeue_request.exists()):
        try:  # the notice may be absent, or left by a job that was killed
            notice = files.read_json(folder.path / _NOTICE, VERSION)
            connection = socket.create_connection((notice["address"], notice["port"]), timeout=5)
            ours = {"node": node, "job": notice["job"], "host": socket.gethostname()}
            return Link(connection, ours, _patience(notice["timeout"])), notice["address"]
        except OSError as error:
            cause = str(error)
            time.sleep(0.5)
    raise RunError(
        f"node {node} did not find node 0 ({cause}); node 0 must have started and got its GPUs, and "
        f"{folder.path} must be on storage that they share"
    )


def _cards(held: ExitStack, launch: LaunchConfig) -> str | None:
    """Free ones, for CUDA_VISIBLE_DEVICES. This node cannot wait for them, since node 0 holds its own by now."""
    if launch.device != "cuda" or not scheduler_for(launch).runs_here:
        return None
    taken = held.enter_context(gpus.claimed(gpus.visible(), launch.nproc or 1))
    if launch.detach and not taken:
        raise RunError(f"it lacks {launch.nproc} free GPUs; resume when it has them")
    return ",".join(taken) if taken else None


def follow(folder: RunFolder, node: int, timeout: float, stopping: Callable[[], bool]) -> dict[str, Any]:
    """Be that node until the job ends, and return the run's summary."""
    link, address = _call_in(folder, node, timeout, stopping)
    ranks, cards, launch, held = None, None, 0, ExitStack()
    try:
        while not link.lost and "over" not in (orders := link.theirs):
            if orders.get("launch", 0) != launch:
                if ranks:
                    ranks.end()
                settings, meeting = folder.config().launch, Meeting(address, orders["port"], node)
                first, launch = not launch, orders["launch"]
                try:
                    cards = _cards(held, settings) if first else cards
                    ranks = Ranks(folder, settings, cards, meeting)
                except RunError as error:
                    link.ours["failure"] = [launch, str(error), True]
            link.ours["stopping"] = stopping()
            if ranks and orders.get("question") != link.ours.get("answered"):
                link.ours.update(statuses=ranks.statuses(), answered=orders["question"])
            if ranks and not ranks.running(wait=0) and not ranks.succeeded:
                ranks.end()
                link.ours["failure"], ranks = [launch, *ranks.failure()], None
            time.sleep(0.1)
    finally:
        if ranks:
            ranks.end()
        held.close()
        link.close()
    if "over" not in link.theirs:
        raise RunError(f"node 0 {link.lost}, so node {node} has ended its ranks; resume the run")
    if not launch and link.theirs["over"]:
        raise RunError(link.theirs["over"])
    return folder.summary()
