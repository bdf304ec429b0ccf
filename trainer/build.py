"""From a config to a sharded, initialised model and its optimizer."""

from typing import cast

import torch

from ..model import fp8
from ..model.decoder import Block, Decoder
from ..model.init import initial_rows
from ..model.parametrization import hidden_matrices, rule_for
from .config import Config
from .cost.optimizer_cost import orthogonalizes_in_bf16
from .cost.strategy import strategy
from .optim import AdamW, Factors, Muon
from .optim.ancestors import AdamL2, Momentum
from .optim.shards import local
from .parallel import context_parallel, fsdp
from .parallel.world import World
from .run import phase

META = torch.device("meta")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}
_MOMENTUM_WARMUP = 300  # Muon's, in steps


def empty_model(config: Config, world: World) -> Decoder:
    """Built on the meta device and sharded first, so a rank allocates only its own rows."""
    with META:
        model = Decoder(config.model, DTYPES[config.precision])
        how = strategy(config)
        for block in model.blocks[: how.recomputed_blocks]:  # backward reaches these last, when most else is freed
            cast(Block, block).recompute = how.recompute
        if config.precision == "fp8":
            if config.fp8.scaling == "delayed":
                model.fp8 = fp8.DelayedScaling(model, config.fp8.history, config.fp8.emulate)
            else:
                fp8.use_dynamic_scaling(model, config.fp8.emulate)
    context_parallel.split(model, world)
    if config.compile is True:
        model.compile_parts()
    fsdp.shard(model, config, world)
    if world.size > 1:
        _mark_each_block(model)
    return model.to_empty(device=world.device)


def _mark_each_block(model: Decoder) -> None:
    """So that a rank which hangs in a block is seen to be behind those that wait for it in the next gather."""
    for block in model.blocks:
        block.register_forward_hook(lambda *_: phase.advance(), prepend=True)


@torch.no_grad()
def initialise(model: Decoder, seed: int) -> None:
    for name, weight in model.named_parameters():
        local(weight).copy_(initial_rows(name, weight.shape, fsdp.held_rows(weight), model.shape, seed))
    for buffer in model.buffers():
        buffer.zero_()


def build_optimizer(model: Decoder, config: Config) -> AdamW:
    optim = config.optim
    factors = {}
    for name, _ in model.named_parameters():
        rule = rule_for(name, model.shape, optim.is_muon)
        extra = optim.embedding_lr_mult if name == "embedding" else 1.0
        factors[name] = Factors(rule.lr * extra, rule.weight_decay, rule.eps)
    betas = (0.0 if optim.algorithm == "sgd" else optim.beta1, optim.beta2)
    if optim.is_muon:
        splits = {name: rows for name, (rows, _) in hidden_matrices(model.shape).items()}
        return Muon(
            model.named_parameters(),
            splits.keys(),
            optim.lr,
            optim.muon_momentum,
            optim.weight_decay,
            adamw_lr_mult=optim.adamw_lr_mult,
            betas=betas,
            eps=optim.eps,
            factors=factors,
            splits=splits,
            momentum_warmup=_MOMENTUM_WARMUP,
            dtype=torch.bfloat16 if orthogonalizes_in_bf16(config) else torch.float32,
        )
    kind = {"adamw": AdamW, "adam_l2": AdamL2, "momentum": Momentum, "sgd": Momentum}[optim.algorithm]
    return kind(model.named_parameters(), optim.lr, betas, optim.eps, optim.weight_decay, factors=factors)
