"""From the model that the user wants to a proxy, and from the proxy's best rate back."""

import math
from dataclasses import dataclass, replace

from ...trainer.config import Config
from ...trainer.errors import UserError
from ..config import _scaled
from ..config.sections import SweepConfig

_TOKENS_A_PARAMETER = 20
_FEWEST_STEPS = 1000
_LENGTH_EXPONENT = -0.32


@dataclass(frozen=True)
class Correction:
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
    if "adamw_lr" in sweep.knobs and not target.optim._is_muon:
        raise UserError("the knob adamw_lr is for optim=muon; under AdamW, that learning rate is optim.lr itself")
    shape, unit = target.model, target.model.width_step
    usual = min(shape.width, max(2 * shape.head_dim, 64, min(256, shape.width // 4)))
    width, depth = sweep.width or math.ceil(usual / unit) * unit, sweep.depth or shape.depth
    if width % unit:
        raise UserError(
            f"sweep.width={width} must be a multiple of {unit}, because the proxy keeps the target's head size "
            f"and query-to-KV ratio; try {math.ceil(width / unit) * unit}"
        )
    if width > shape.width or depth > shape.depth:
        raise UserError(f"the proxy must not be larger than the target, of width {shape.width} and depth {shape.depth}")
    narrow = replace(shape, width=width, depth=depth)
    # A short run keeps its batch and length, so that nothing needs correcting.
    steps = min(target.train.steps, _FEWEST_STEPS)
    budget = min(target.train.steps * target.train.batch_size, _TOKENS_A_PARAMETER * narrow.parameters // shape.seq_len)
    if target.train.steps <= _FEWEST_STEPS:
        budget = target.train.steps * target.train.batch_size
    batch = sweep.batch_size or (
        target.train.batch_size if sweep.steps else min(target.train.batch_size, max(1, budget // steps))
    )
    steps = sweep.steps or max(1, budget // batch)
    warmup = target.schedule.warmup or 0
    total = target.train.steps * target.batch_tokens
    phases = tuple((when if when < 1 else when / total, weights) for when, weights in target.data.phases or ())
    proxy = replace(
        target,
        model=narrow,
        data=replace(target.data, phases=phases or None),
        train=replace(target.train, steps=steps, batch_size=batch),
        # The same share of the run, but a short proxy still gets the steps that Adam needs to settle.
        schedule=replace(
            target.schedule, warmup=max(round(warmup * steps / target.train.steps), min(warmup, 100, steps // 5))
        ),
    )
    if target.eval.tokens == _scaled.eval_tokens(target):  # the wide model's validation would outweigh a trial
        proxy = replace(proxy, eval=replace(proxy.eval, tokens=_scaled.eval_tokens(proxy)))
    return proxy


def corrections(proxy: Config, target: Config) -> list[Correction]:
    """What muP does not cover. Each is a rule of thumb, and is only listed where it is not 1."""
    batch = target.train.batch_size / proxy.train.batch_size
    tokens = batch * target.train.steps / proxy.train.steps
    follows_width = target.model.parametrization == "standard" and not target.optim._is_muon
    width = target.model.width / proxy.model.width if follows_width else 1.0
    found = [
        Correction(f"the batch is {batch:.3g}x the proxy's", "lr ~ sqrt(batch), below the critical batch", batch**0.5),
        Correction(
            f"the tokens are {tokens:.3g}x the proxy's", f"lr ~ tokens^{_LENGTH_EXPONENT}", tokens**_LENGTH_EXPONENT
        ),
        Correction(f"the width is {width:.3g}x the proxy's", "lr ~ 1 / sqrt(width), without muP", width**-0.5),
    ]
    return [correction for correction in found if abs(correction.factor - 1) > 1e-9]
