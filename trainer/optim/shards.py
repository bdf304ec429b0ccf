"""How parameters lie over ranks, and sums over all of their parts."""

import math
from collections.abc import Collection

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

_DOT_CHUNK = 2**20  # a longer fp32 dot product loses accuracy


def local(tensor: Tensor) -> Tensor:
    """This rank's part, sharing its storage."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def squared_norms(tensors: list[Tensor], device: torch.device) -> Tensor:
    """Each plain tensor's sum of squares, in float64 on `device`, with no host read."""
    if all(t.is_cuda and t.device == device and t.element_size() >= 4 for t in tensors):
        return torch.stack(torch._foreach_norm(tensors)).double().square()
    sums = []
    for tensor in tensors:
        # On a CPU, BLAS is both faster and more accurate than `norm`.
        flat = tensor.reshape(-1) if tensor.element_size() >= 4 else tensor.reshape(-1).float()
        if len(flat) <= _DOT_CHUNK:
            sums.append(flat.dot(flat).to(device))
        else:
            sums.append(torch.stack([part.dot(part) for part in flat.split(_DOT_CHUNK)]).sum().to(device))
    return torch.stack(sums).double()


class Spread:
    """The ranks that hold a set of parameters. Plain tensors among sharded ones count as replicated."""

    def __init__(self, parameters: Collection[Tensor]) -> None:
        self.device = next(iter(parameters)).device
        meshes = [p.device_mesh for p in parameters if isinstance(p, DTensor)]
        mesh = max(meshes, key=lambda mesh: mesh.size(), default=None)
        self.ranks = 1 if mesh is None else mesh.size()
        self._groups: list[dist.ProcessGroup | None] = []
        if mesh is not None:
            self._groups += [None] if self.ranks == dist.get_world_size() else mesh.get_all_groups()
        shares = [self._shards(p) / self.ranks for p in parameters]
        # A part that several ranks hold must enter a sum over ranks only once.
        self.shares = torch.tensor(shares, dtype=torch.float64, device=self.device)

    @staticmethod
    def _shards(parameter: Tensor) -> int:
        if not isinstance(parameter, DTensor):
            return 1
        sizes = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
        return math.prod(size for size, placement in sizes if not placement.is_replicate())

    def sum(self, values: Tensor) -> list[float]:
        """One reduction and one host read."""
        return self._reduce(values, dist.ReduceOp.SUM)

    def max(self, values: Tensor) -> list[float]:
        return self._reduce(values, dist.ReduceOp.MAX)

    def _reduce(self, values: Tensor, op: dist.ReduceOp.RedOpType) -> list[float]:
        for group in self._groups:
            dist.all_reduce(values, op, group)
        return values.tolist()
