"""From a config to a sharded, initialised model and its optimizer."""

import math

import torch

from ..model import fp8
from ..model.adopted.model import Adopted
from ..model.anatomy import ArchitectureError
from ..model.decoder import Decoder
from ..model.interface import LanguageModel
from ..model.parametrization import NETWORK, as_hidden_matrix, hidden_matrices, is_token_table, role_of, rule_for
from ..model.shape import Shape
from .config import Config
from .cost.optimizer_cost import orthogonalizes_in_bf16
from .cost.strategy import strategy
from .errors import UserError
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


def meta_model(shape: Shape, dtype: torch.dtype = torch.float32) -> LanguageModel:
    """Return the model on the meta device. Raises a UserError if it cannot be built, or a parameter has no role."""
    try:
        with META:
            model = Adopted(shape, dtype) if shape.architecture else Decoder(shape, dtype)
        for name, _ in model.named_parameters():
            role_of(name, shape)
    except ArchitectureError as error:
        raise UserError(f"the model {shape.module or shape.config or 'cannot be built'}: {error}") from None
    return model


def source_change(shape: Shape) -> str | None:
    """Return a warning if the code of the user's module is no longer what the run was set up with."""
    if not (shape.module and shape.architecture):
        return None
    from ..model.adopted.of_user import source_hash

    then, now = str(shape.architecture.source_hash), source_hash(shape.module)
    if now == then:
        return None
    return f"the source of {shape.module} has changed since this run began, from the hash {then[:12]} to {now[:12]}"


def empty_model(config: Config, world: World) -> LanguageModel:
    """Return the sharded model, with memory for its weights but no values in them.

    It is built on the meta device and sharded there, so a rank allocates only its own rows.
    """
    model = meta_model(config.model, DTYPES[config.precision])
    _use_activation_checkpointing(model, config)
    if config.precision == "fp8":
        with META:
            _use_fp8(model, config)
    context_parallel.split_sequences(model, world)
    if config.compile is True:
        model.compile_parts()
    fsdp.shard(model, config, world)
    if world.size > 1:
        _report_each_block(model)
    return model.allocated(world.device)


def _use_activation_checkpointing(model: LanguageModel, config: Config) -> None:
    plan = strategy(config)
    # The first blocks are chosen, since backward reaches them last, when most other activations are freed.
    for block in model.blocks[: plan.recomputed_blocks]:
        block.recompute = plan.recompute  # type: ignore[assignment]


def _use_fp8(model: LanguageModel, config: Config) -> None:
    if config.fp8.scaling == "delayed":
        model.fp8 = fp8.DelayedScaling(model, config.fp8.history, config.fp8.emulate)
    else:
        fp8.use_dynamic_scaling(model, config.fp8.emulate)


def _report_each_block(model: LanguageModel) -> None:
    """Report progress after each block, so a rank that hangs in one is seen to be behind those that wait for it."""
    for block in model.blocks:
        block.register_forward_hook(lambda *_: phase.advance(), prepend=True)


@torch.no_grad()
def initialise(model: LanguageModel, seed: int) -> None:
    """Give this rank's rows their initial values, which do not depend on the number of ranks."""
    for name, weight in model.named_parameters():
        values = model.initial_rows(name, weight.shape, fsdp.held_rows(weight), seed)
        local(weight).copy_(values)
    model.reset_buffers()


def _mup_factors(model: LanguageModel, config: Config) -> dict[str, Factors]:
    """Return each parameter's factors on the learning rate, the weight decay and eps."""
    factors = {}
    for name, weight in model.named_parameters():
        rule = rule_for(name, model.shape, config.optim.is_muon)
        lr_mult = config.optim.embedding_lr_mult if is_token_table(name, model.shape) else 1.0
        gain = _gain_if_transposed(name, weight.shape, model.shape) if config.optim.is_muon else 1.0
        factors[name] = Factors(rule.lr * lr_mult * gain, rule.weight_decay / gain, rule.eps)
    return factors


def _gain_if_transposed(name: str, size: torch.Size, shape: Shape) -> float:
    """Muon's gain takes a matrix's rows for its outputs. Return the correction for one that is stored turned."""
    weight = shape.architecture and shape.architecture.weight(name.removeprefix(NETWORK))
    is_turned = weight and weight.role == "hidden" and weight.is_transposed
    return math.sqrt(size[-1] / size[-2]) if is_turned else 1.0


def _muon_splits(model: LanguageModel) -> dict[str, tuple[int, ...]]:
    """Return the rows of each projection of each hidden matrix."""
    known = {} if model.shape.architecture else hidden_matrices(model.shape)
    return {
        name: (known.get(name) or as_hidden_matrix(weight.shape)).splits
        for name, weight in model.named_parameters()
        if role_of(name, model.shape) == "hidden"
    }


def build_optimizer(model: LanguageModel, config: Config) -> AdamW:
    """Return the optimizer that `optim.algorithm` names. Each is an `AdamW` or a subclass of it."""
    optimizer = _optimizer_of_kind(model, config)
    if "fused_adamw" in config.train.avoid:
        optimizer.fused = False
    return optimizer


def _optimizer_of_kind(model: LanguageModel, config: Config) -> AdamW:
    optim = config.optim
    factors = _mup_factors(model, config)
    beta1 = 0.0 if optim.algorithm == "sgd" else optim.beta1
    betas = (beta1, optim.beta2)
    if optim.is_muon:
        splits = _muon_splits(model)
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
            normalize=optim.muon_normalize,
            dtype=torch.bfloat16 if orthogonalizes_in_bf16(config) else torch.float32,
        )
    kind = _ELEMENTWISE_OPTIMIZERS[optim.algorithm]
    return kind(model.named_parameters(), optim.lr, betas, optim.eps, optim.weight_decay, factors=factors)
