"""FSDP2: how the model is laid over the ranks. One rank needs none of it."""

import math
from collections.abc import Callable
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from ...model.decoder import Decoder
from ..config import Config
from ..cost.layout import shard_size
from ..cost.strategy import Strategy, strategy
from .world import World

_STRATEGIES: WeakKeyDictionary[nn.Module, Strategy] = WeakKeyDictionary()  # of the models that are sharded


class _HeadUnit(nn.Module):
    """FSDP2 gathers and reduces by module, and the head is a bare parameter. This stands for it."""

    def __init__(self, head: nn.Parameter) -> None:
        super().__init__()
        self.weight = head

    def forward(self, x: Tensor, output: Callable[[Tensor, Tensor], Any]) -> Any:
        return output(x, self.weight)

    def _save_to_state_dict(self, *_: Any, **__: Any) -> None:
        """A state dict has the matrix once, as the decoder's `head`."""

    _load_from_state_dict = _save_to_state_dict


def shard(model: Decoder, config: Config, world: World) -> None:
    if world.size == 1:
        return
    shards = shard_size(config)
    if shards == world.size:
        mesh = init_device_mesh(world.device.type, (shards,), mesh_dim_names=("shard",))
    else:
        sizes = (world.size // shards, shards)
        mesh = init_device_mesh(world.device.type, sizes, mesh_dim_names=("replica", "shard"))
        for group in mesh.get_all_groups():  # a new group does not inherit it
            group.set_timeout(timedelta(seconds=config.launch.timeout))
    how = _STRATEGIES[model] = strategy(config)
    policy = MixedPrecisionPolicy(model.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for block in model.blocks:
        # Backward needs the last block at once, so freeing it would only cost a second gather.
        reshard = how.reshard_after_forward and block is not model.blocks[-1]
        fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)
    if model.head is not None:
        # Apart from the embedding, it is gathered under the blocks' forward and reduced under their backward.
        model.head_unit, model.head = _HeadUnit(model.head), None
        fully_shard(model.head_unit, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
    fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
    if isinstance(model.head_unit, _HeadUnit):
        model.head = model.head_unit.weight


def before_micro_batch(model: nn.Module, last: bool) -> None:
    """The last pass reduces everything and frees the weights. Earlier ones do what the strategy says."""
    if not isinstance(model, FSDPModule):
        return
    if how := _STRATEGIES.get(model):
        model.set_reshard_after_backward(last or how.reshard_after_backward)
        model.set_requires_gradient_sync(last or how.reduce_each_micro_batch)
    model.set_requires_all_reduce(last)


def release(model: nn.Module) -> None:
    """Free the gathered weights after a forward pass that has no backward."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def held_rows(tensor: Tensor) -> range:
    """The rows of the whole tensor that this rank holds."""
    if not isinstance(tensor, DTensor):
        return range(len(tensor))
    mesh = tensor.device_mesh
    each = math.ceil(len(tensor) / mesh.shape[-1])
    start = each * mesh.get_local_rank("shard")
    return range(min(start, len(tensor)), min(start + each, len(tensor)))


def is_first_copy(tensor: Tensor, world: World) -> bool:
    """True on exactly one of the ranks that hold the same rows."""
    return world.rank < (tensor.device_mesh.shape[-1] if isinstance(tensor, DTensor) else 1)
