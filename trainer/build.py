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
# The dtype of the arithmetic. Under fp8, all but the blocks' projections is in bf16.
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}
_MOMENTUM_WARMUP = 300  # Muon's, in steps
_ELEMENTWISE_OPTIMIZERS = {"adamw": AdamW, "adam_l2": AdamL2, "momentum": Momentum, "sgd": Momentum}


def empty_model(config: Config, world: World) -> Decoder:
    """Return the sharded model, with memory for its weights but no values in them.

    It is built on the meta device and sharded there, so a rank allocates only its own rows.
    """
    with META:
        model = Decoder(config.model, DTYPES[config.precision])
        _use_activation_checkpointing(model, config)
        if config.precision == "fp8":
            _use_fp8(model, config)
    context_parallel.split_sequences(model, world)
    if config.compile is True:
        model.compile_parts()
    fsdp.shard(model, config, world)
    if world.size > 1:
        _report_each_block(model)
    return model.to_empty(device=world.device)


def _use_activation_checkpointing(model: Decoder, config: Config) -> None:
    plan = strategy(config)
    # The first blocks are chosen, since backward reaches them last, when most other activations are freed.
    for block in model.blocks[: plan.recomputed_blocks]:
        cast(Block, block).recompute = plan.recompute


def _use_fp8(model: Decoder, config: Config) -> None:
    if config.fp8.scaling == "delayed":
        model.fp8 = fp8.DelayedScaling(model, config.fp8.history, config.fp8.emulate)
    else:
        fp8.use_dynamic_scaling(model, config.fp8.emulate)


def _report_each_block(model: Decoder) -> None:
    """Report progress after each block, so a rank that hangs in one is seen to be behind those that wait for it."""
    for block in model.blocks:
        block.register_forward_hook(lambda *_: phase.advance(), prepend=True)


@torch.no_grad()
def initialise(model: Decoder, seed: int) -> None:
    """Give this rank's rows their initial values, which do not depend on the number of ranks."""
    for name, weight in model.named_parameters():
        values = initial_rows(name, weight.shape, fsdp.held_rows(weight), model.shape, seed)
        local(weight).copy_(values)
    for buffer in model.buffers():
        buffer.zero_()


def _mup_factors(model: Decoder, config: Config) -> dict[str, Factors]:
    """Return each parameter's factors on the learning rate, the weight decay and eps."""
    factors = {}
    for name, _ in model.named_parameters():
        rule = rule_for(name, model.shape, config.optim.is_muon)
        lr_mult = config.optim.embedding_lr_mult if name == "embedding" else 1.0
        factors[name] = Factors(rule.lr * lr_mult, rule.weight_decay, rule.eps)
    return factors


def build_optimizer(model: Decoder, config: Config) -> AdamW:
    """Return the optimizer that `optim.algorithm` names. Each is an `AdamW` or a subclass of it."""
    optimizer = _optimizer_of_kind(model, config)
    if "fused_adamw" in config.train.avoid:
        optimizer.fused = False
    return optimizer


def _optimizer_of_kind(model: Decoder, config: Config) -> AdamW:
    optim = config.optim
    factors = _mup_factors(model, config)
    beta1 = 0.0 if optim.algorithm == "sgd" else optim.beta1
    betas = (beta1, optim.beta2)
    if optim.is_muon:
        splits = {name: matrix.splits for name, matrix in hidden_matrices(model.shape).items()}
        return Muon(
            model.named_parameters(),
            matrices=splits.keys(),
            lr=optim.lr,
            momentum=optim.muon_momentum,
            weight_decay=optim.weight_decay,
            adamw_lr_mult=optim.adamw_lr_mult,
            betas=betas,
            eps=optim.eps,
            factors=factors,
            splits=splits,
            momentum_warmup=_MOMENTUM_WARMUP,
            dtype=torch.bfloat16 if orthogonalizes_in_bf16(config) else torch.float32,
        )
    kind = _ELEMENTWISE_OPTIMIZERS[optim.algorithm]
    return kind(model.named_parameters(), optim.lr, betas, optim.eps, optim.weight_decay, factors=factors)
