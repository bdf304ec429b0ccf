"""This rank's place among the ranks. Accelerate owns the process state."""

import os
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from ..config import LaunchConfig
from ..errors import RunError

_CONNECTING_ELEMENTS = 2**24  # enough for NCCL to choose the algorithms that it has for large tensors
# torch 2.13 has renamed these two.
all_gather_flat = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_flat = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


@dataclass(frozen=True)
class World:
    """This rank's number and device, and the collectives over all ranks. `World()` is a single CPU process."""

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
        """The number of parts into which each batch is divided."""
        return self.size // self.context_size

    def own_positions(self, seq_len: int) -> slice:
        """Return the positions of each sequence that this rank takes."""
        length = seq_len // self.context_size
        start = self.rank % self.context_size * length
        return slice(start, start + length)

    def over_context(self, values: Tensor) -> Tensor:
        """Return the values summed over the ranks that split the same sequences. The argument stays as it is."""
        if self.context_size == 1:
            return values
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.context_group)
        return total

    def claim_device(self) -> None:
        """Make this rank's GPU the current one. Call it in each new thread, or CUDA opens a context on the first."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def connect(self, group: dist.ProcessGroup | None, with_all_to_all: bool = False) -> None:
        """Run each collective once on a group of GPUs, before the model is built. None is the group of all ranks.

        NCCL takes its buffers at their first use, and fails if PyTorch has by then cached all of the memory.
        """
        if self.device.type != "cuda" or self.size == 1:
            return
        ranks = dist.get_world_size(group)
        whole = torch.zeros(ranks, _CONNECTING_ELEMENTS // ranks, device=self.device)
        part = torch.zeros_like(whole[0])
        dist.all_reduce(whole, group=group)
        all_gather_flat(whole.view(-1), part, group=group)
        reduce_scatter_flat(part, whole.view(-1), group=group)
        if with_all_to_all:
            dist.all_to_all_single(torch.empty_like(whole), whole, group=group)

    def sum(self, values: Tensor) -> Tensor:
        """Sum the values over all ranks, in place and with no host read, and return them."""
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def max(self, values: Tensor) -> Tensor:
        """Take the values' maxima over all ranks, in place and with no host read, and return them."""
        if self.size > 1:
            dist.all_reduce(values, dist.ReduceOp.MAX)
        return values

    def gather_bytes(self, own: bytes) -> list[bytes]:
        """Return every rank's bytes, in the order of the ranks. It uses the storage group, and no GPU."""
        if self.size == 1:
            return [own]
        # Each rank fills its own place in a table of zeros, so a sum gathers: first the lengths, and then the bytes.
        lengths = torch.zeros(self.size, dtype=torch.int64)
        lengths[self.rank] = len(own)
        dist.all_reduce(lengths, group=self.storage_group)
        table = torch.zeros(self.size, int(lengths.max()) + 1, dtype=torch.uint8)
        table[self.rank, : len(own)] = torch.tensor(list(own), dtype=torch.uint8)
        dist.all_reduce(table, group=self.storage_group)
        return [row[:length].numpy().tobytes() for row, length in zip(table, lengths, strict=True)]


def join(launch: LaunchConfig) -> World:
    """Connect this process to the other ranks of the launch, and return its place among them."""
    from accelerate import PartialState

    on_cpu = launch.device == "cpu"
    timeout = timedelta(seconds=launch.timeout)
    if launch.ranks > 1:
        state = PartialState(cpu=on_cpu, backend="gloo" if on_cpu else "nccl", timeout=timeout)
    else:
        state = PartialState(cpu=on_cpu)
    if state.num_processes != launch.ranks:
        raise RunError(f"{launch.ranks} ranks were launched, but this one sees {state.num_processes}")

    # Accelerate's own CPU device is cpu:0, which safetensors rejects.
    device = torch.device("cpu") if on_cpu else torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    storage_group = dist.new_group(backend="gloo", timeout=timeout) if launch.ranks > 1 else None
    world = World(state.process_index, state.num_processes, device, storage_group)
    world.claim_device()
    world.connect(None)
    return world
