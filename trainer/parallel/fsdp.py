"""FSDP2: how the model is laid over the ranks. One rank needs none of it."""

import math
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from ...model.decoder import Decoder
from ...model.interface import LanguageModel
from ..config import Config
from ..cost.layout import blocks_in_a_unit, shard_size
from ..cost.strategy import Strategy, strategy
from .world import World


class _Sharding(NamedTuple):
    plan: Strategy
    inner_units: list[FSDPModule]  # one module of each unit but the model's own, so that no pass has to search for them


_SHARDINGS: WeakKeyDictionary[nn.Module, _Sharding] = WeakKeyDictionary()  # of the models that are sharded


class _HeadUnit(nn.Module):
    """A module around the head's matrix. FSDP2 gathers and reduces by module, and the head is a bare parameter."""

    def __init__(self, head: nn.Parameter) -> None:
        super().__init__()
        self.weight = head

    def forward(self, x: Tensor, output: Callable[[Tensor, Tensor], Any]) -> Any:
        return output(x, self.weight)

    def _save_to_state_dict(self, *_: Any, **__: Any) -> None:
        """Do nothing, so that a state dict has the matrix only once, as the decoder's `head`."""

    _load_from_state_dict = _save_to_state_dict


def _device_mesh(config: Config, world: World) -> DeviceMesh:
    """Return a mesh of shards or, if the ranks hold several copies of the model, of replicas by shards."""
    shards = shard_size(config)
    if shards == world.size:
        return init_device_mesh(world.device.type, (shards,), mesh_dim_names=("shard",))
    replicas = world.size // shards
    mesh = init_device_mesh(world.device.type, (replicas, shards), mesh_dim_names=("replica", "shard"))
    for group in mesh.get_all_groups():  # a new group does not inherit the timeout
        group.set_timeout(timedelta(seconds=config.launch.timeout))
    return mesh


def shard(model: LanguageModel, config: Config, world: World) -> None:
    """Shard the model in place. An FSDP2 unit is a block or a few small ones, our untied head, or all the rest."""
    if world.size == 1:
        return
    mesh = _device_mesh(config, world)
    for group in mesh.get_all_groups():
        world.connect(group, with_all_to_all=config.optim.is_muon)
    plan = strategy(config)
    policy = MixedPrecisionPolicy(model.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)

    blocks = list(model.blocks)
    together = blocks_in_a_unit(config)
    units: list[Any] = blocks[::together]
    for first in range(0, len(blocks), together):
        # Backward needs the last block at once, so freeing it would only cost a second gather.
        reshard = plan.reshard_after_forward and first + together < len(blocks)
        fully_shard(blocks[first : first + together], mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)
    if isinstance(model, Decoder) and model.head is not None:
        # As a unit apart from the embedding, it is gathered during the blocks' forward and reduced in their backward.
        model.head_unit = _HeadUnit(model.head)
        model.head = None  # or the root unit would take it too
        fully_shard(model.head_unit, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
        units.append(model.head_unit)
    fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
    _SHARDINGS[model] = _Sharding(plan, units)
    if isinstance(model, Decoder) and isinstance(model.head_unit, _HeadUnit):
        model.head = model.head_unit.weight  # so the parameter keeps its name


def before_micro_batch(model: nn.Module, last: bool) -> None:
    """Set what FSDP2 does after this pass. The last reduces all and frees the weights; others follow the strategy."""
    if not isinstance(model, FSDPModule):
        return
    if model not in _SHARDINGS:  # the caller has sharded it
        model.set_requires_all_reduce(last)
        return
    plan, inner_units = _SHARDINGS[model]
    for unit in (model, *inner_units):
        unit.set_reshard_after_backward(last or plan.reshard_after_backward, recurse=False)
        unit.set_requires_gradient_sync(last or plan.reduce_each_micro_batch, recurse=False)
        unit.set_requires_all_reduce(last, recurse=False)


def release(model: nn.Module) -> None:
    """Free the gathered weights after a forward pass that has no backward."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def shard_count(tensor: Tensor) -> int:
    """Return the number of ranks over which one copy of the tensor is divided."""
    return tensor.device_mesh.shape[-1] if isinstance(tensor, DTensor) else 1


def held_rows(tensor: Tensor) -> range:
    """Return the rows of the whole tensor that this rank holds. The last ranks may hold fewer, or none."""
    rows = len(tensor)
    if not isinstance(tensor, DTensor):
        return range(rows)
    rows_per_shard = math.ceil(rows / shard_count(tensor))
    start = rows_per_shard * tensor.device_mesh.get_local_rank("shard")
    return range(min(start, rows), min(start + rows_per_shard, rows))


def is_first_copy(tensor: Tensor, world: World) -> bool:
    """Whether this rank is in the first replica. That is true on exactly one of the ranks that hold the same rows."""
    return world.rank < shard_count(tensor)
