"""How parameters lie over ranks, and sums over all of their parts."""

import math
from collections.abc import Collection

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

_DOT_CHUNK = 2**20  # a longer fp32 dot product loses accuracy


def local(tensor: Tensor) -> Tensor:
    """Return this rank's part of the tensor, as a plain tensor that shares its storage."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def squared_norms(tensors: list[Tensor], device: torch.device) -> Tensor:
    """Return each plain tensor's sum of squares, in float64 on `device`, with no host read."""
    if all(tensor.is_cuda and tensor.device == device and tensor.element_size() >= 4 for tensor in tensors):
        return torch.stack(torch._foreach_norm(tensors)).double().square()
    return torch.stack([_dot_with_itself(tensor).to(device) for tensor in tensors]).double()


def _dot_with_itself(tensor: Tensor) -> Tensor:
    """Return the sum of squares by BLAS, which on a CPU is both faster and more accurate than `norm`."""
    flat = tensor.reshape(-1)
    if flat.element_size() < 4:
        flat = flat.float()
    if len(flat) <= _DOT_CHUNK:
        return flat.dot(flat)
    return torch.stack([chunk.dot(chunk) for chunk in flat.split(_DOT_CHUNK)]).sum()


def _shard_count(parameter: Tensor) -> int:
    """Return the number of different parts into which the parameter is divided, on a mesh of any shape."""
    if not isinstance(parameter, DTensor):
        return 1
    axes = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
    return math.prod(size for size, placement in axes if not placement.is_replicate())


class Spread:
    """The ranks that hold a set of parameters. Plain tensors among sharded ones count as replicated."""

    def __init__(self, parameters: Collection[Tensor]) -> None:
        self.device = next(iter(parameters)).device
        meshes = [parameter.device_mesh for parameter in parameters if isinstance(parameter, DTensor)]
        self.ranks = 1
        self._groups: list[dist.ProcessGroup | None] = []  # a reduction over each in turn covers all the ranks
        if meshes:
            mesh = max(meshes, key=lambda mesh: mesh.size())
            self.ranks = mesh.size()
            if self.ranks == dist.get_world_size():
                self._groups.append(None)  # the default group, which needs only one reduction
            else:
                self._groups.extend(mesh.get_all_groups())

        # A part that several ranks hold must enter a sum over ranks only once, so each gives its share of it.
        shares = [_shard_count(parameter) / self.ranks for parameter in parameters]
        self.shares = torch.tensor(shares, dtype=torch.float64, device=self.device)

    def sum(self, values: Tensor) -> list[float]:
        """Return the values summed over the ranks, with one reduction and one host read."""
        return self._reduce(values, dist.ReduceOp.SUM)

    def max(self, values: Tensor) -> list[float]:
        """Return the values' maxima over the ranks, with one reduction and one host read."""
        return self._reduce(values, dist.ReduceOp.MAX)

    def _reduce(self, values: Tensor, op: dist.ReduceOp.RedOpType) -> list[float]:
        for group in self._groups:
            dist.all_reduce(values, op, group)
        return values.tolist()
