"""The config sections that belong to a command, and are not saved with a run. conf/config.yaml explains each key."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal

from annotated_types import Ge, Gt, Le, MinLen

from ...model.shape import Count, Positive, Text
from ...trainer.config import Share, Whole, strictly


@strictly
@dataclass(frozen=True)
class PlanConfig:
    card: Text
    gpus: Count | None
    memory_gb: Positive | None
    tflops: Positive | None
    mfu: Share | None
    run: Text
    write_gb_per_s: Positive | None = None
    network_gb_per_s: Positive | None = None


@strictly
@dataclass(frozen=True)
class BenchConfig:
    rounds: Count
    warmup: Count
    compiled_baseline: bool
    fp8_steps: Whole
    optimizer_parameters: Whole


_Power = Annotated[float, Ge(-1), Le(1)] | None
Knob = Literal["init_std", "embedding_lr", "adamw_lr", "input_mult", "output_mult", "weight_decay", "warmup"]


@strictly
@dataclass(frozen=True)
class SweepConfig:
    dir: Text
    width: Count | None
    depth: Count | None
    steps: Count | None
    batch_size: Count | None
    lrs: Annotated[tuple[Positive, ...], MinLen(1)] | None
    points: Annotated[int, Ge(3)]
    factor: Annotated[float, Gt(1.01)]
    widen: Whole
    seeds: Count
    knobs: tuple[Knob, ...]
    knob_trials: Count
    nproc: Count
    parallel: Count | None
    correct: bool
    launch: bool
    tokens_exponent: _Power = None
    batch_exponent: _Power = None
    width_exponent: _Power = None
    choose_decay: bool = False
    start_by_rule: bool = False

    def keeping(self, user_keys: Collection[str]) -> "SweepConfig":
        """Without the rules for what the user has set. A decay that is a knob is there to be chosen."""
        keeps_decay = "optim.weight_decay" in user_keys and "weight_decay" not in self.knobs
        start_by_rule = self.start_by_rule and "optim.lr" not in user_keys
        return replace(self, choose_decay=self.choose_decay and not keeps_decay, start_by_rule=start_by_rule)


@strictly
@dataclass(frozen=True)
class LadderConfig:
    dir: Text
    shapes: Annotated[tuple[tuple[Count, Count], ...], MinLen(1)] | None
    tokens_per_parameter: Annotated[tuple[Positive, ...], MinLen(1)] | None
    nproc: Count
    parallel: Count | None
    tokens_exponent: _Power = None
    batch_exponent: _Power = None
    width_exponent: _Power = None
    choose_decay: bool = False


@strictly
@dataclass(frozen=True)
class AutoConfig:
    dir: Text = None
    gpu_hours: Annotated[float, Gt(0), Le(1e9)] | None = None
    flops: Annotated[float, Gt(0), Le(1e28)] | None = None
    minutes: Annotated[float, Gt(0), Le(1e7)] | None = None
    parameters: Annotated[float, Ge(1000), Le(1e13)] | None = None
    epochs: Positive = 4.0
    launch: bool = False
    nproc: Count = 1
    parallel: Count | None = None


@strictly
@dataclass(frozen=True)
class CheckConfig:
    dir: Text
    widths: Annotated[tuple[Count, ...], MinLen(4)] | None
    steps: Count
    seeds: Count


@strictly
@dataclass(frozen=True)
class TransferConfig:
    dir: Text
    widths: Annotated[tuple[Count, ...], MinLen(1)]
    depths: tuple[Count, ...]
    seeds: Count
    parallel: Count | None
    points: Annotated[int, Ge(3), Le(9)] = 5
    standard: bool = True
    targets: tuple[tuple[Positive, Positive] | tuple[Positive, Positive, Positive], ...] = ()
    decay_exponents: Annotated[tuple[Annotated[float, Ge(0), Le(1)], ...], MinLen(1)] = (0.0,)


@strictly
@dataclass(frozen=True)
class CriticalConfig:
    dir: Text
    step: Count | None
    batch_sizes: Annotated[tuple[Count, ...], MinLen(2)] | None
    steps: Annotated[int, Ge(16)] | None
    lr_exponent: Annotated[float, Ge(0), Le(1)]
    nproc: Count | None
    parallel: Count | None


Lever = Literal["no-warmup", "no-clipping", "beta2-0.999", "coupled-decay", "sgd", "momentum", "no-depth-init", "adamw"]


@strictly
@dataclass(frozen=True)
class AblateConfig:
    dir: Text
    levers: tuple[Lever, ...] | None
    sgd_lr_mult: Positive
    parallel: Count | None
    seeds: Count = 1


@strictly
@dataclass(frozen=True)
class CompareConfig:
    dir: Text = None
    arms: tuple[str, ...] = ()
    seeds: Count = 3
    tune: bool = True
    equal: Literal["compute", "tokens"] = "compute"
    widths: Annotated[tuple[Count, ...], MinLen(1)] | None = None
    nproc: Count = 1
    parallel: Count | None = None


@strictly
@dataclass(frozen=True)
class MixConfig:
    dir: Text = None
    runs: Count | None = None
    width: Count | None = None
    steps: Count | None = None
    epochs: Positive = 4.0
    seeds: Count = 3
    nproc: Count = 1
    parallel: Count | None = None


@dataclass(frozen=True)
class Sections:
    plan: PlanConfig
    bench: BenchConfig
    sweep: SweepConfig
    coord_check: CheckConfig
    transfer: TransferConfig
    critical_batch: CriticalConfig
    ablate: AblateConfig
    ladder: LadderConfig = LadderConfig(None, None, None, 1, None)
    auto: AutoConfig = field(default_factory=AutoConfig)
    compare: CompareConfig = field(default_factory=CompareConfig)
    mix: MixConfig = field(default_factory=MixConfig)
