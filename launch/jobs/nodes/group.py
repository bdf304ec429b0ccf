"""Node 0's side of a job on several nodes. protocol.py says what they tell each other."""

import os
import socket
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ....trainer import files
from ....trainer.config import LaunchConfig
from ....trainer.cost import hardware
from ....trainer.errors import UserError
from ....trainer.run.failure import Failure, failure_from, failure_in_log, likeliest_cause
from ....trainer.run.folder import RunFolder
from ....trainer.run.phase import Phase
from ..network import Meeting, free_port, own_address, patience
from ..rank_status import RankStatus
from ..ranks import Ranks
from ..record import LOG, log_size
from ..release import release
from ..schedulers import scheduler_for
from .link import Link
from .protocol import VERSION, notice_of

_ANSWER_SECONDS = 10.0
_SCHEDULED_JOIN_SECONDS = 600.0  # a scheduler starts all nodes at once


class NodeLost(Failure):
    """Only a new allocation can bring the node back."""


class NodeGroup:
    """Node 0's view of the others. With one node it opens nothing."""

    def __init__(self, folder: RunFolder, launch: LaunchConfig) -> None:
        self._launch = launch
        self._started_by_hand = scheduler_for(launch).runs_here
        self._notice = notice_of(folder)
        self._folder = folder
        self._job_name = uuid.uuid4().hex  # so that a caller who read an older notice is turned away
        self._links: dict[int, Link] = {}
        self._orders: dict[str, Any] = {"launch": 0}

    def gather(self, give_up: Callable[[], bool]) -> Failure | None:
        """Wait until every node has called in, or `give_up` says so. Returns what went wrong, if anything did."""
        launch = self._launch
        if launch.nodes == 1:
            return None
        try:
            self._address = own_address(launch.address)
            server = socket.create_server((self._address, launch.port or 0))
        except (OSError, UserError) as error:
            return Failure(f"node 0 cannot listen (launch.address, launch.port): {error}", final=True)

        wait = launch.timeout if self._started_by_hand else min(launch.timeout, _SCHEDULED_JOIN_SECONDS)
        deadline = time.monotonic() + wait
        callers = []  # that have not yet said who they are
        log_start = log_size(self._folder)
        with server:
            server.settimeout(0.2)
            place = {"address": self._address, "port": server.getsockname()[1]}
            files.write_json(self._notice, VERSION, {**place, "job": self._job_name, "timeout": launch.timeout})
            while missing := [node for node in range(1, launch.nodes) if node not in self._links]:
                if give_up():
                    return None
                if time.monotonic() > deadline:
                    return self._did_not_join(missing[0], wait)
                # A node that cannot see the run folder cannot call in. But the scheduler still brings its output here.
                if failure := failure_in_log(self._folder.path / LOG, log_start):
                    return failure
                with suppress(TimeoutError):
                    callers.append(Link(server.accept()[0], {}, patience(launch.timeout)))
                for link in [link for link in callers if link.theirs or link.lost]:
                    callers.remove(link)
                    self._admit(link, missing)
                # One that has gone meanwhile may be started again.
                self._links = {node: link for node, link in self._links.items() if not link.lost}
        return None

    def _did_not_join(self, node: int, seconds: float) -> Failure:
        fix = f"see {LOG}"
        if self._started_by_hand:
            fix = f"start the same command there with launch.node_rank={node}, or use launch.nodes=1"
            fix += f". If it was started, {self._notice.parent} is not shared with it"
        return NodeLost(f"node {node} did not join within {seconds:g} s; {fix}", final=True)

    def _admit(self, link: Link, missing: list[int]) -> None:
        node = link.theirs.get("node")
        if link.theirs.get("job") == self._job_name and node in missing and node not in self._links:
            self._links[node] = link
            link.ours = self._orders
        else:
            link.ours = {"over": f"launch.node_rank={node} is taken, or not under launch.nodes={self._launch.nodes}"}
            link.close()

    @property
    def hosts(self) -> list[str]:
        """The names of the nodes that have joined, from node 0 on."""
        return [hardware.host_name(), *(self._links[node].theirs.get("host", "") for node in sorted(self._links))]

    @property
    def releases(self) -> dict[str, str | None]:
        """The Widthwise on each node that has joined, by the node's name."""
        theirs = (self._links[node].theirs.get("release") for node in sorted(self._links))
        return dict(zip(self.hosts, [release(), *theirs], strict=True))

    def place(self, gpus: str | None) -> str:
        """A name for these nodes, with node 0's CUDA_VISIBLE_DEVICES."""
        return " ".join([*sorted(self.hosts), gpus or os.environ.get("CUDA_VISIBLE_DEVICES", "")])

    def next_launch(self, check: list[str] | None = None) -> Meeting | None:
        """Order the other nodes to start their ranks anew, to train or for that check. Returns where all meet."""
        if not self._links:
            return None
        port = self._launch.port + 1 if self._launch.port else free_port(self._address)
        self._orders.update(launch=self._orders["launch"] + 1, port=port, check=check)
        return Meeting(self._address, port, 0)

    @property
    def stopping(self) -> bool:
        """Whether another node has had a signal to stop."""
        return any(link.theirs.get("stopping") for link in self._links.values())

    def trouble(self) -> Failure | None:
        """A node that is lost, or else one whose ranks have failed in this launch."""
        for node, link in self._links.items():
            if link.lost:
                fix = (
                    "; resume when it is back, or with fewer launch.nodes"
                    if scheduler_for(self._launch).runs_here
                    else ""
                )
                host = f" ({link.theirs['host']})" if "host" in link.theirs else ""
                return NodeLost(f"node {node} {link.lost}{host}{fix}", final=True)
        failures = []
        for node, link in self._links.items():
            launch, message, *rest = link.theirs.get("failure") or (None, "")
            if launch == self._orders["launch"]:
                failures.append(failure_from(f"node {node}: {message}", *rest))
        return likeliest_cause(failures) if failures else None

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
        """Tell the other nodes that the job is over."""
        self._orders["over"] = why
        for link in self._links.values():
            link.close()
        self._notice.unlink(missing_ok=True)
