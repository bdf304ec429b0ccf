"""FSDP2: how the model is laid over the ranks. One rank needs none of it."""

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from ..model.decoder import Decoder
from .config import Config
from .layout import reshards, shard_size
from .world import World


def shard(model: Decoder, config: Config, world: World) -> None:
    if world.size == 1:
        return
    shards = shard_size(config)
    if shards == world.size:
        mesh = init_device_mesh(world.device.type, (shards,), mesh_dim_names=("shard",))
    else:
        sizes = (world.size // shards, shards)
        mesh = init_device_mesh(world.device.type, sizes, mesh_dim_names=("replica", "shard"))
    policy = MixedPrecisionPolicy(model.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for block in model.blocks:
        # Backward needs the last block at once, so freeing it would only cost a second gather.
        reshard = reshards(config) and block is not model.blocks[-1]
        fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)
    fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=False)


def before_micro_batch(model: nn.Module, last: bool) -> None:
    """Shards are reduced on every pass, so gradients stay sharded; replicas only on the last."""
    if isinstance(model, FSDPModule):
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
    each = -(-len(tensor) // mesh.shape[-1])
    start = each * mesh.get_local_rank("shard")
    return range(min(start, len(tensor)), min(start + each, len(tensor)))


def is_first_copy(tensor: Tensor, world: World) -> bool:
    """True on exactly one of the ranks that hold the same rows."""
    return world.rank < (tensor.device_mesh.shape[-1] if isinstance(tensor, DTensor) else 1)
