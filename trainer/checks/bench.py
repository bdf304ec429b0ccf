"""What a check is given: the run, its rank's device, the other ranks, and a way to say what is under test."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..build import DTYPES
from ..config import Config
from ..cost.hardware import Place, place_of
from ..parallel.world import World, join
from ..run.folder import RunFolder
from .result import Result, Status

_STORE_SECONDS = 86400  # deadlines are kept by the process above


class UnderTest(NamedTuple):
    what: str  # in words
    suspect: str | None  # the fast path that it is


class Peers:
    """The ranks' line to each other through the launcher's store, which needs no GPU, no NCCL and no shared folder."""

    def __init__(self, ranks: int, prefix: str) -> None:
        self.rank = int(os.environ.get("RANK", 0))
        self.size = ranks
        self._gathered = 0
        self.store: dist.Store = dist.HashStore()
        if ranks > 1:
            address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            client = dist.TCPStore(address, port, is_master=False, timeout=timedelta(seconds=_STORE_SECONDS))
            self.store = dist.PrefixStore(prefix, client)

    def gather(self, own: Any) -> list[Any]:
        """Return every rank's value, in the order of the ranks. It travels as JSON."""
        self._gathered += 1
        self.store.set(f"{self._gathered}/{self.rank}", json.dumps(own))
        return [json.loads(self.store.get(f"{self._gathered}/{rank}")) for rank in range(self.size)]


@dataclass
class Bench:
    name: str  # of the check
    config: Config
    folder: RunFolder
    masked: bool  # whether the run has document masks
    short: bool  # whether this is the short form
    grace: float | None  # the seconds between a scheduler's warning and its time limit
    attempt: str  # a name that the ranks share for this try of this check
    announce: Callable[[UnderTest | None], None] = lambda _: None

    @cached_property
    def peers(self) -> Peers:
        return Peers(self.config.launch.ranks, self.attempt)

    @property
    def on_gpu(self) -> bool:
        return self.config.launch.device == "cuda"

    @property
    def local_rank(self) -> int:
        return int(os.environ.get("LOCAL_RANK", 0))

    @property
    def place(self) -> Place:
        return place_of(int(os.environ.get("RANK", 0)), self.config.launch.device, self.local_rank)

    @cached_property
    def device(self) -> torch.device:
        device = torch.device("cuda", self.local_rank) if self.on_gpu else torch.device("cpu")
        World(device=device).claim_device()
        return device

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.config.precision]

    @property
    def past_a_threshold(self) -> Status:
        """The status of a number that is out of bounds. No GPU has confirmed the bounds, so there it only warns."""
        return "warned" if self.on_gpu else "failed"

    def result(self, status: Status, message: str, suspect: str | None = None, **facts: Any) -> Result:
        return Result(self.name, status, message, suspect, facts=facts)

    def synchronize(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize(self.device)

    @contextmanager
    def testing(self, what: str, suspect: str | None = None) -> Iterator[None]:
        """An error or a hang in this context is the fault of `what`. Anywhere else, it is the check's own."""
        self.announce(UnderTest(what, suspect))
        yield
        self.synchronize()  # a GPU reports an error only once it is waited for
        self.announce(None)

    def join(self) -> World:
        """Connect to the other ranks as the trainer does, in a process group that no other check has used."""
        launch = self.config.launch
        if launch.ranks > 1:
            store = dist.PrefixStore("group", self.peers.store)
            World(device=self.device).claim_device()
            dist.init_process_group(
                "nccl" if self.on_gpu else "gloo", store=store, rank=self.peers.rank, world_size=launch.ranks
            )
        return join(launch)
