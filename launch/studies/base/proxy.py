"""From the model that the user wants to a proxy, and from the proxy's best rate back."""

import math
from dataclasses import dataclass, replace

from ....model.shape import Shape
from ....trainer.config import Config, rules
from ....trainer.config.rules import RunSize, suited_batch
from ....trainer.errors import UserError
from ...config import scaled
from ...config.sections import LadderConfig, SweepConfig

OwnPowers = SweepConfig | LadderConfig  # either may have the user's own powers for the corrections

_TOKENS_A_PARAMETER = 20
_FEWEST_STEPS = 1000
_NARROWEST, _NARROWEST_FOR_MUON = 64, 128  # Muon's best learning rate drifts most under the second
_WIDEST = 256  # of a proxy, unless the user asks
_TESTED_TOKENS, _TESTED_BATCH = 30, 4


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
    if target.model.architecture:
        raise UserError("sweep.depth needs depth transfer, which is only for our own decoder; leave it unset")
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
    sequences = min(sequences, _TOKENS_A_PARAMETER * narrow.active_parameters // narrow.seq_len)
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


def corrections(proxy: Config, target: Config, sweep: OwnPowers | None = None) -> list[Correction]:
    """The corrections for what muP does not cover, without those that are 1. docs/evidence.md has the evidence."""
    return corrections_between(proxy.size, target.size, target.model.parametrization == "standard", sweep)


def corrections_between(
    proxy: RunSize, target: RunSize, standard: bool, own: OwnPowers | None = None
) -> list[Correction]:
    """The same for any two runs. `standard` says that they do not use muP."""

    def by_power(what: str, verb: str, ratio: float, default: float) -> Correction:
        asked = getattr(own, f"{what}_exponent", None)
        power = default if asked is None else asked
        return Correction(f"the {what} {verb} {ratio:.3g}x the proxy's", f"lr ~ {what}^{power:g}", ratio**power)

    usual = target.powers
    of_width = usual.width if target.muon or standard else 0.0  # muP takes care of AdamW's
    every = [
        by_power("batch", "is", target.batch_tokens / proxy.batch_tokens, usual.batch),
        by_power("tokens", "are", target.tokens / proxy.tokens, usual.tokens),
        by_power("width", "is", target.width / proxy.width, of_width),
    ]
    if own is None or own.batch_exponent is None:  # a power that the user has measured holds as it is
        excess, of_proxy = rules.excess_batch(target), rules.excess_batch(proxy)
        what = f"the batch is {excess:.3g}x what suits its tokens, and the proxy's {of_proxy:.3g}x"
        factor = (excess / of_proxy) ** (usual.large_batch - usual.batch)
        every.append(Correction(what, f"above that, lr ~ batch^{usual.large_batch:g}", factor))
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
    return cautions
