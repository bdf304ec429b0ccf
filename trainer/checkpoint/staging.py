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
_TYPES = {torch.float64: "F64", torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16", torch.int64: "I64"}


class Part(NamedTuple):
    dtype: torch.dtype
    shape: list[int]
    first_row: int
    pieces: list[Tensor]  # its bytes, in order


def share_of(tensors: dict[str, Tensor], world: World) -> dict[str, Tensor]:
    """Replicas hold the same rows, so they divide the tensors: each, largest first, goes to the least loaded."""
    own, loads = {}, dict[int, list[int]]()
    for name in sorted(tensors, key=lambda name: (-tensors[name].numel(), name)):
        shards = tensor.device_mesh.shape[-1] if isinstance(tensor := tensors[name], DTensor) else 1
        load = loads.setdefault(shards, [0] * (world.size // shards))
        writer = load.index(min(load)) if isinstance(tensor, DTensor) else 0
        load[writer] += tensor.numel()
        if world.rank // shards == writer:
            own[name] = tensor
    return own


class Staging:
    """On a GPU the memory is pinned and kept, and the copy is queued behind the step, so the host does not wait."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._blocks: list[Tensor] = []
        self._copied: Any = None

    def copy(self, tensors: dict[str, Tensor]) -> dict[str, Part]:
        total = sum(local(tensor).nbytes for tensor in tensors.values())
        size = min(_BLOCK_BYTES, 2 ** total.bit_length())
        blocks = self._blocks
        if sum(map(len, blocks)) < total:
            count = math.ceil(total / size)
            blocks = [torch.empty(size, dtype=torch.uint8, pin_memory=self._on_gpu) for _ in range(count)]
        self._blocks = blocks if self._on_gpu else []
        parts, used = {}, 0
        for name, tensor in tensors.items():
            rows, pieces = local(tensor).detach(), []
            rest = rows.flatten().view(torch.uint8) if rows.numel() else rows.new_empty(0)
            while len(rest):
                block, start = divmod(used, len(blocks[0]))
                piece = blocks[block][start : start + len(rest)]
                pieces.append(piece.copy_(rest[: len(piece)], non_blocking=True))
                rest, used = rest[len(piece) :], used + len(piece)
            parts[name] = Part(rows.dtype, list(rows.shape), fsdp.held_rows(tensor).start, pieces)
        if self._on_gpu:
            self._copied = torch.cuda.Event()
            self._copied.record()
        return parts

    def wait(self) -> None:
        """In the writer's thread."""
        while self._copied is not None and not self._copied.query():
            time.sleep(0.005)


def write(path: Path, parts: dict[str, Part]) -> dict[str, Any]:
    """A safetensors file, hashed as it is written, which that library cannot do. Returns its fingerprint."""
    header: dict[str, Any] = {"__metadata__": {name: str(part.first_row) for name, part in parts.items()}}
    ordered, size = sorted(parts.items(), key=lambda pair: -pair[1].dtype.itemsize), 0  # so that each is aligned
    for name, part in ordered:
        start, size = size, size + sum(map(len, part.pieces))
        header[name] = {"dtype": _TYPES[part.dtype], "shape": part.shape, "data_offsets": [start, size]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    digest = hashlib.sha256()
    contents: list[Any] = [len(text).to_bytes(8, "little"), text]
    contents += [piece.numpy().data for _, part in ordered for piece in part.pieces]
    with path.open("wb") as file:
        for content in contents:
            digest.update(content)
            file.write(content)
        file.flush()
        os.fsync(file.fileno())
    return {"bytes": 8 + len(text) + size, "sha256": digest.hexdigest()}
