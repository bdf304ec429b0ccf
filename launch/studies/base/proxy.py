"""From the model that the user wants to a proxy, and from the proxy's best rate back."""

import math
from dataclasses import dataclass, replace

from ....model.shape import Shape
from ....trainer.config import Config
from ....trainer.config.batch_sizes import suited_batch
from ....trainer.errors import UserError
from ...config import scaled
from ...config.sections import SweepConfig

_TOKENS_A_PARAMETER = 20
_FEWEST_STEPS = 1000
_NARROWEST, _NARROWEST_FOR_MUON = 64, 128  # Muon's best learning rate drifts most under the second
_WIDEST = 256  # of a proxy, unless the user asks
_TESTED_TOKENS, _TESTED_BATCH = 30, 4
_EXPONENTS = (-0.3, 0.7)  # of the best learning rate, in tokens and in batch


@dataclass(frozen=True)
class Correction:
    """A factor on the proxy's best learning rate."""

    what: str
    rule: str
    factor: float


def with_depth_transfer(target: Config, sweep: SweepConfig) -> Config:
    """A shallower proxy says nothing about the target unless both follow CompleteP."""
    if sweep.depth in (None, target.model.depth) or target.model.base_depth:
        return target
    if target.model.parametrization != "mup":
        raise UserError("sweep.depth needs model.parametrization=mup")
    return replace(target, model=replace(target.model, base_depth=sweep.depth))


def derive_proxy(target: Config, sweep: SweepConfig) -> Config:
    """The narrow, short run with the target's recipe on which the learning rate is tuned."""
    if "adamw_lr" in sweep.knobs and not target.optim.is_muon:
        raise UserError("the knob adamw_lr is for optim=muon; under AdamW, that learning rate is optim.lr itself")
    narrow = _proxy_shape(target, sweep)
    sequences, batch_size = _usual_length(target, narrow)
    if sweep.steps:
        batch_size = target.train.batch_size
    batch_size = sweep.batch_size or batch_size
    proxy = resized(replace(target, model=narrow), sweep.steps or max(1, sequences // batch_size), batch_size)
    if target.eval.tokens == scaled.eval_tokens(target):  # the wide model's validation would outweigh a trial
        proxy = replace(proxy, eval=replace(proxy.eval, tokens=scaled.eval_tokens(proxy)))
    return proxy


def _proxy_shape(target: Config, sweep: SweepConfig) -> Shape:
    shape = target.model
    unit = shape.width_step
    narrowest = _NARROWEST_FOR_MUON if target.optim.is_muon else _NARROWEST
    usual = min(shape.width, max(2 * shape.head_dim, narrowest, min(_WIDEST, shape.width // 4)))
    width = sweep.width or math.ceil(usual / unit) * unit
    depth = sweep.depth or shape.depth
    if width % unit:
        raise UserError(
            f"sweep.width={width} must be a multiple of {unit}, because the proxy keeps the target's head size "
            f"and query-to-KV ratio; try {math.ceil(width / unit) * unit}"
        )
    if width > shape.width or depth > shape.depth:
        raise UserError(f"the proxy must not be larger than the target, of width {shape.width} and depth {shape.depth}")
    return replace(shape, width=width, depth=depth)


def _usual_length(target: Config, narrow: Shape) -> tuple[int, int]:
    """The sequences that a proxy of that shape trains on, and its batch size."""
    sequences = target.train.steps * target.train.batch_size
    if target.train.steps <= _FEWEST_STEPS:  # a short run keeps its batch and length, so that nothing needs correcting
        return sequences, target.train.batch_size
    sequences = min(sequences, _TOKENS_A_PARAMETER * narrow.parameters // narrow.seq_len)
    suited = suited_batch(sequences * narrow.seq_len) // narrow.seq_len
    return sequences, int(max(1, min(target.train.batch_size, sequences // _FEWEST_STEPS, suited)))


def resized(config: Config, steps: int, batch_size: int) -> Config:
    """The same recipe at another length and batch size. What is planned in tokens keeps its share of the run."""
    train, ramp = config.train, config.ramp
    batch_ratio = batch_size / train.batch_size
    token_ratio = batch_ratio * steps / train.steps
    tokens = train.steps * config.batch_tokens
    phases = tuple((when if when < 1 else when / tokens, weights) for when, weights in config.data.phases or ())
    stages = tuple(
        (max(1.0, when * token_ratio), max(1, round(size * batch_ratio))) for when, size in ramp.schedule or ()
    )
    largest = ramp.max_batch_size and max(batch_size, round(ramp.max_batch_size * batch_ratio))
    # The same share of the run, but a short one still gets the steps that Adam needs to settle.
    warmup = config.schedule.warmup or 0
    warmup = max(round(warmup * steps / train.steps), min(warmup, 100, steps // 5))
    return replace(
        config,
        data=replace(config.data, phases=phases or None),
        train=replace(train, steps=steps, batch_size=batch_size),
        ramp=replace(ramp, schedule=stages or None, max_batch_size=largest),
        schedule=replace(config.schedule, warmup=warmup),
    )


def corrections(proxy: Config, target: Config, sweep: SweepConfig | None = None) -> list[Correction]:
    """The corrections for what muP does not cover, without those that are 1. docs/transfer.md has the evidence."""
    batch = target.train.batch_size / proxy.train.batch_size
    tokens = batch * target.train.steps / proxy.train.steps
    follows_width = target.model.parametrization == "standard" and not target.optim.is_muon
    width = target.model.width / proxy.model.width if follows_width else 1.0
    of_tokens, of_batch = _EXPONENTS
    if sweep and sweep.tokens_exponent is not None:
        of_tokens = sweep.tokens_exponent
    if sweep and sweep.batch_exponent is not None:
        of_batch = sweep.batch_exponent
    every = [
        Correction(f"the batch is {batch:.3g}x the proxy's", f"lr ~ batch^{of_batch:g}", batch**of_batch),
        Correction(f"the tokens are {tokens:.3g}x the proxy's", f"lr ~ tokens^{of_tokens:g}", tokens**of_tokens),
        Correction(f"the width is {width:.3g}x the proxy's", "lr ~ 1 / width, without muP", 1 / width),
    ]
    return [correction for correction in every if abs(correction.factor - 1) > 1e-9]


def beyond_evidence(proxy: Config, target: Config) -> list[str]:
    """A caution for each way in which the target lies further from the proxy than the corrections were tested."""
    cautions = []
    batch = target.train.batch_size / proxy.train.batch_size
    if batch * target.train.steps / proxy.train.steps > 2 * _TESTED_TOKENS or batch > 2 * _TESTED_BATCH:
        cautions.append(
            f"The corrections were tested up to {_TESTED_TOKENS}x the proxy's tokens and {_TESTED_BATCH}x its batch, "
            "and this target lies well beyond. A longer proxy (sweep.steps, sweep.batch_size) is surer."
        )
    narrow = proxy.model.width < min(_NARROWEST_FOR_MUON, target.model.width)
    if target.optim.is_muon and (narrow or target.model.width > 4 * proxy.model.width):
        cautions.append(
            "Muon's best learning rate has fallen with the width: by 1.9x from 64 to 512, and 1.4x from 128. "
            f"Err on the low side, or use sweep.width={max(_NARROWEST_FOR_MUON, 2 * proxy.model.width)} or more."
        )
    return cautions
