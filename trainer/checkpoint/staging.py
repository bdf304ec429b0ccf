"""A rank's part of a checkpoint: which tensors are its to write, their copy in host memory, and their file."""

import hashlib
import json
import math
import os
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..optim.shards import local
from ..parallel import fsdp
from ..parallel.world import World

# PyTorch rounds each pinned allocation up to a power of two, so memory is taken in blocks of such a size.
_BLOCK_BYTES = 2**28
_POLL_SECONDS = 0.005

# A safetensors file is the length of its JSON header, that header, and then the tensors' bytes.
_LENGTH_BYTES = 8
_HEADER_ALIGNMENT = 8
_TYPES = {torch.float64: "F64", torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16", torch.int64: "I64"}


class Part(NamedTuple):
    """This rank's rows of one tensor, in host memory."""

    dtype: torch.dtype
    shape: list[int]
    first_row: int
    pieces: list[Tensor]  # its bytes, in order


def tensors_to_write(tensors: dict[str, Tensor], world: World) -> dict[str, Tensor]:
    """Return the tensors of which this rank writes its rows.

    Replicas hold the same rows, so they divide the sharded tensors: each, largest first, goes to the replica that has
    the least so far. Rank 0 writes those that are not sharded.
    """
    own = {}
    loads_by_shards: dict[int, list[int]] = {}  # for each way of sharding, the elements that each replica has so far
    for name in sorted(tensors, key=lambda name: (-tensors[name].numel(), name)):
        tensor = tensors[name]
        shards = fsdp.shard_count(tensor)
        loads = loads_by_shards.setdefault(shards, [0] * (world.size // shards))
        replica = loads.index(min(loads)) if isinstance(tensor, DTensor) else 0
        loads[replica] += tensor.numel()
        if world.rank // shards == replica:
            own[name] = tensor
    return own


class Staging:
    """Copies tensors to host memory, from where they are written while training goes on.

    On a GPU the memory is pinned and kept, and the copy is queued behind the step, so the host does not wait.
    """

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._blocks: list[Tensor] = []
        self._copied: Any = None  # the CUDA event that follows the last copy

    def copy(self, tensors: dict[str, Tensor]) -> dict[str, Part]:
        """Start copying this rank's rows of the tensors. Call `wait` before reading the parts that it returns."""
        blocks = self._blocks_for(sum(local(tensor).nbytes for tensor in tensors.values()))
        parts = {}
        used = 0  # bytes, counted through all blocks
        for name, tensor in tensors.items():
            rows = local(tensor).detach()
            uncopied = rows.flatten().view(torch.uint8) if rows.numel() else rows.new_empty(0)
            pieces = []
            while len(uncopied):  # a tensor may run over the end of a block
                block_index, start = divmod(used, len(blocks[0]))
                piece = blocks[block_index][start : start + len(uncopied)]
                piece.copy_(uncopied[: len(piece)], non_blocking=True)
                pieces.append(piece)
                uncopied = uncopied[len(piece) :]
                used += len(piece)
            parts[name] = Part(rows.dtype, list(rows.shape), fsdp.held_rows(tensor).start, pieces)
        if self._on_gpu:
            self._copied = torch.cuda.Event()
            self._copied.record()
        return parts

    def _blocks_for(self, total_bytes: int) -> list[Tensor]:
        """Return equal blocks of host memory with room for that many bytes."""
        if sum(len(block) for block in self._blocks) >= total_bytes:
            return self._blocks
        block_bytes = min(_BLOCK_BYTES, 2 ** total_bytes.bit_length())
        count = math.ceil(total_bytes / block_bytes)
        blocks = [torch.empty(block_bytes, dtype=torch.uint8, pin_memory=self._on_gpu) for _ in range(count)]
        if self._on_gpu:  # pinning is slow, so the next save uses them again
            self._blocks = blocks
        return blocks

    def wait(self) -> None:
        """Block until the last copy has arrived. The writer's thread calls this."""
        while self._copied is not None and not self._copied.query():
            time.sleep(_POLL_SECONDS)


def _header(parts: dict[str, Part], order: list[str]) -> bytes:
    """Return the start of a safetensors file with the parts in that order. Its metadata is each part's first row."""
    header: dict[str, Any] = {"__metadata__": {name: str(part.first_row) for name, part in parts.items()}}
    start = 0
    for name in order:
        part = parts[name]
        stop = start + sum(len(piece) for piece in part.pieces)
        header[name] = {"dtype": _TYPES[part.dtype], "shape": part.shape, "data_offsets": [start, stop]}
        start = stop
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % _HEADER_ALIGNMENT)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def write(path: Path, parts: dict[str, Part]) -> dict[str, Any]:
    """Write a safetensors file and return its fingerprint. It is hashed on the way, which that library cannot do."""
    order = sorted(parts, key=lambda name: -parts[name].dtype.itemsize)  # widest first, so that each is aligned
    contents: list[Any] = [_header(parts, order)]
    contents += [piece.numpy().data for name in order for piece in parts[name].pieces]

    digest = hashlib.sha256()
    with path.open("wb") as file:
        for content in contents:
            digest.update(content)
            file.write(content)
        file.flush()
        os.fsync(file.fileno())
    return {"bytes": sum(len(content) for content in contents), "sha256": digest.hexdigest()}
