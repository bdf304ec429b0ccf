"""This rank's place among the ranks. Accelerate owns the process state."""

import os
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from ..config import LaunchConfig
from ..errors import RunError


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    # Checkpoints agree on their own gloo group, so that they can do so from a background thread.
    storage_group: dist.ProcessGroup | None = None
    context_size: int = 1  # neighbouring ranks that split the same sequences
    context_group: dist.ProcessGroup | None = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def data_rank(self) -> int:
        """Which part of each batch this rank reads. Ranks that split the same sequences share it."""
        return self.rank // self.context_size

    @property
    def data_size(self) -> int:
        """The number of those parts."""
        return self.size // self.context_size

    def own_positions(self, seq_len: int) -> slice:
        length = seq_len // self.context_size
        return slice(self.rank % self.context_size * length, (self.rank % self.context_size + 1) * length)

    def over_context(self, values: Tensor) -> Tensor:
        """Summed over the ranks that split the same sequences. The argument stays as it is."""
        if self.context_size > 1:
            dist.all_reduce(values := values.clone(memory_format=torch.contiguous_format), group=self.context_group)
        return values

    def claim_device(self) -> None:
        """Call in each new thread, or CUDA opens a context on the first card."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def sum(self, values: Tensor) -> Tensor:
        """In place, and with no host read."""
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def max(self, values: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(values, dist.ReduceOp.MAX)
        return values

    def gather_bytes(self, own: bytes) -> list[bytes]:
        """Every rank's bytes, over the storage group."""
        if self.size == 1:
            return [own]
        lengths = torch.zeros(self.size, dtype=torch.int64)
        lengths[self.rank] = len(own)
        dist.all_reduce(lengths, group=self.storage_group)
        table = torch.zeros(self.size, int(lengths.max()) + 1, dtype=torch.uint8)
        table[self.rank, : len(own)] = torch.tensor(list(own), dtype=torch.uint8)
        dist.all_reduce(table, group=self.storage_group)
        return [row[:length].numpy().tobytes() for row, length in zip(table, lengths, strict=True)]


def join(launch: LaunchConfig) -> World:
    from accelerate import PartialState

    on_cpu = launch.device == "cpu"
    timeout = timedelta(seconds=launch.timeout)
    if launch.ranks > 1:
        state = PartialState(cpu=on_cpu, backend="gloo" if on_cpu else "nccl", timeout=timeout)
    else:
        state = PartialState(cpu=on_cpu)
    if state.num_processes != launch.ranks:
        raise RunError(f"{launch.ranks} ranks were launched, but this one sees {state.num_processes}")
    # Accelerate's CPU device is cpu:0, which safetensors rejects.
    device = torch.device("cpu") if on_cpu else torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    group = dist.new_group(backend="gloo", timeout=timeout) if launch.ranks > 1 else None
    world = World(state.process_index, state.num_processes, device, group)
    world.claim_device()
    return world
