"""A run's resolved settings, as frozen dataclasses. conf/config.yaml has the defaults and their meanings.

Each key is declared here once: its type, its bounds, and its traits, such as whether a resume may change it.
A key added after a release needs a default here that keeps older run folders behaving as they did.
"""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Annotated, Literal

from annotated_types import Ge, Gt, Le, Lt, MinLen
from pydantic import ConfigDict, Field, with_config

from ...model.parametrization import ParameterScaling, hidden_rule, usual_rate
from ...model.shape import Count, Positive, Shape, Text, Trait
from .rules import RunSize, untuned_rate

NonNegative = Annotated[float, Ge(0)]
Whole = Annotated[int, Ge(0)]
Beta = Annotated[float, Ge(0), Lt(1)]
Share = Annotated[float, Gt(0), Le(1)]

_DEFAULT_BATCH_GROWTH = 8  # times the first batch, up to which a ramp follows the noise scale

# A decorator that makes parsing refuse unknown keys and non-finite numbers, in that class and in those that it holds.
strictly = with_config(ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True))


@dataclass(frozen=True)
class RunConfig:
    root: Annotated[str, Trait.TEXT]
    name: Text
    dir: Text


Format = Literal["text", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "tokens"]
_TokenType = Literal["uint8", "uint16", "uint32", "int32", "int64"]
_BadCharacters = Literal["refuse", "replace"]


@dataclass(frozen=True)
class Source:
    """One entry of data.train or data.val. What it leaves unset comes from the `data` section."""

    path: str
    weight: NonNegative | None = None
    name: str | None = None
    format: Format | None = None
    encoding: str | None = None
    text_column: str | None = None
    separator: str | None = None
    quoted: bool | None = None
    skip_lines: Whole | None = None
    config: str | None = None
    split: str | None = None
    max_tokens: Count | None = None
    document_separator: str | None = None
    bad_characters: _BadCharacters | None = None
    token_type: _TokenType | None = None
    as_is: bool | None = None
    verify: bool | None = None
    control_tokens: bool | None = None


Sources = str | Annotated[tuple[str | Source, ...], MinLen(1)] | None


@strictly
@dataclass(frozen=True)
class DataConfig:
    """The `data` section. A resume or a branch may change where the data is, if its tokens stay the same."""

    train: Annotated[Sources, Trait.TEXT | Trait.RESUME | Trait.BRANCH]
    val: Annotated[Sources, Trait.TEXT | Trait.RESUME | Trait.BRANCH | Trait.EVAL]
    val_fraction: Annotated[float, Gt(0), Lt(1), Trait.RESUME | Trait.BRANCH | Trait.EVAL]
    tokenizer: Annotated[str, Trait.TEXT | Trait.FIXED]
    encoding: Annotated[str, Trait.EVAL]
    text_column: Annotated[str | None, Trait.TEXT | Trait.EVAL]
    cache: Annotated[str | None, Trait.TEXT | Trait.RESUME | Trait.BRANCH | Trait.EVAL | Trait.INCIDENTAL]
    weights: tuple[NonNegative, ...] | None = None
    format: Annotated[Format | None, Trait.EVAL] = None
    separator: Annotated[str | None, Trait.TEXT | Trait.EVAL] = None
    quoted: Annotated[bool, Trait.EVAL] = True
    skip_lines: Annotated[Whole, Trait.EVAL] = 0
    config: Annotated[str | None, Trait.TEXT | Trait.EVAL] = None
    split: Annotated[str, Trait.TEXT] = "train"
    val_split: Annotated[str, Trait.TEXT | Trait.RESUME | Trait.BRANCH | Trait.EVAL] = "validation"
    max_tokens: Annotated[Count | None, Trait.EVAL] = None
    vocab_size: Annotated[int, Ge(258), Trait.FIXED] = 8192  # of a tokenizer that is trained on the data
    end_token: Annotated[str | None, Trait.TEXT | Trait.FIXED] = None
    mask_documents: Annotated[bool, Trait.EVAL] = False
    # Each phase is (where it begins, the sources' weights in order or by name).
    phases: tuple[tuple[Positive, tuple[NonNegative, ...] | dict[str, NonNegative]], ...] | None = None
    document_separator: Annotated[str | None, Trait.TEXT | Trait.EVAL] = None
    bad_characters: Annotated[_BadCharacters, Trait.EVAL] = "refuse"
    token_type: Annotated[_TokenType | None, Trait.EVAL] = None
    as_is: Annotated[bool, Trait.EVAL] = True
    verify: Annotated[bool, Trait.EVAL] = False
    hold_out: Literal["auto", "spread", "end"] = "end"
    start_token: Annotated[str | None, Trait.TEXT | Trait.EVAL | Trait.SAMPLE] = None
    chat_template: Annotated[str | None, Trait.TEXT | Trait.EVAL | Trait.SAMPLE] = None
    control_tokens: Annotated[bool, Trait.EVAL] = False


FastPath = Literal[
    "cudnn", "flash", "efficient", "flex", "cpu_attention", "fused_adamw", "sharp", "expandable_segments"
]


@dataclass(frozen=True)
class TrainConfig:
    steps: Annotated[Count, Trait.RESUME]
    tokens: Annotated[Count | None, Trait.RESUME]
    batch_size: Count
    micro_batch_size: Annotated[Count | None, Trait.RESUME | Trait.BRANCH | Trait.EVAL]
    stop_after: Annotated[Count | None, Trait.RESUME]
    attention: Annotated[Literal["auto", "cudnn", "flash", "efficient", "math"], Trait.RESUME]
    branch_from: Annotated[str | None, Trait.TEXT | Trait.FIXED] = None
    branch_v_scale: Annotated[Positive, Trait.FIXED] = 1.0
    until_loss: float | None = None
    # (first step, batch size) of the stages that a branch's parent went through.
    earlier_batches: Annotated[tuple[tuple[Count, Whole], ...] | None, Trait.FIXED] = None
    epochs: Positive | None = None
    avoid: Annotated[tuple[FastPath, ...], Trait.ANY_COMMAND | Trait.INCIDENTAL] = ()


@dataclass(frozen=True)
class NoiseConfig:
    enabled: bool = False
    preconditioned: bool = False
    every: Count = 8
    window: Count | None = None


@dataclass(frozen=True)
class RampConfig:
    schedule: tuple[tuple[Positive, Count], ...] | None = None  # (tokens trained on, the batch size from then on)
    follow: bool = False
    multiple: Positive = 1.0
    max_batch_size: Count | None = None
    lr_exponent: Annotated[float, Ge(0), Le(1)] = 0.5

    @property
    def on(self) -> bool:
        return bool(self.schedule or self.follow)


MUON_KEYS = ("muon_momentum", "adamw_lr_mult", "muon_normalize")  # of `OptimConfig`; no other optimizer reads them


@dataclass(frozen=True)
class OptimConfig:
    algorithm: Annotated[Literal["adamw", "muon", "adam_l2", "momentum", "sgd"], Trait.FIXED]
    lr: Annotated[Positive, Trait.RESUME]
    embedding_lr_mult: Positive
    beta1: Beta
    beta2: Annotated[Beta, Trait.RESUME]
    eps: Positive
    weight_decay: Annotated[NonNegative, Trait.RESUME]
    clip: Annotated[NonNegative | None, Trait.RESUME]
    muon_momentum: Beta = 0.95
    adamw_lr_mult: Positive = 0.5
    muon_normalize: bool = False

    def __post_init__(self) -> None:
        product = self.lr * self.largest_lr_mult * self.weight_decay
        if product >= 1:
            raise ValueError(f"optim.lr x optim.weight_decay is {product:g} and must be under 1; lower one")
        for key in MUON_KEYS:
            is_default = getattr(self, key) == getattr(OptimConfig, key)
            if not self.is_muon and not is_default:
                raise ValueError(f"optim.{key} has no effect on {self.algorithm}; add optim=muon, or leave it unset")

    @property
    def is_muon(self) -> bool:
        return self.algorithm == "muon"

    @property
    def largest_lr_mult(self) -> float:
        """The largest factor that this section's keys put on any parameter's learning rate."""
        mult = max(1.0, self.embedding_lr_mult)
        if self.is_muon:
            mult *= self.adamw_lr_mult
        return max(1.0, mult)


@dataclass(frozen=True)
class ScheduleConfig:
    kind: Literal["cosine", "wsd"]
    warmup: NonNegative | None
    floor: Annotated[float, Ge(0), Le(1)]
    decay_fraction: Share
    decay: Literal["linear", "sqrt"] = "linear"
    # A branch's own warm-up: (its first step, its last step, the share of the peak rate that it starts from).
    rewarmup: Annotated[tuple[NonNegative, NonNegative, NonNegative] | None, Trait.FIXED] = None

    def __post_init__(self) -> None:
        if self.kind == "cosine" and self.decay != "linear":
            raise ValueError(f"schedule.decay={self.decay} is the shape of a cooldown, so it needs schedule=wsd")


@dataclass(frozen=True)
class ParallelConfig:
    sharding: Annotated[Literal["auto", "full", "hybrid", "replicated"], Trait.RETUNE]
    shard_size: Annotated[Count | None, Trait.RETUNE]
    reshard_after_forward: bool | Literal["auto"]
    activation_checkpointing: bool | Literal["selective"] | None
    checkpointed_blocks: Annotated[Count | None, Trait.INCIDENTAL] = None
    reshard_after_backward: Annotated[bool | None, Trait.INCIDENTAL] = None
    reduce_each_micro_batch: Annotated[bool | None, Trait.INCIDENTAL] = None
    tune: Annotated[bool, Trait.INCIDENTAL | Trait.RETUNE] = False
    chosen: Annotated[tuple[str, ...], Trait.INCIDENTAL] = ()  # the keys that tuning set, and may set again
    context: Annotated[Count | None, Trait.INCIDENTAL | Trait.RETUNE] = 1


@dataclass(frozen=True)
class EvalConfig:
    every: Whole | None
    tokens: Annotated[Count, Trait.BRANCH | Trait.EVAL]
    sample_tokens: Whole
    prompt: Text
    sample_every: Whole | None = None
    tasks: Annotated[tuple[str, ...], Trait.INCIDENTAL] = ()
    task_path: Annotated[str | None, Trait.TEXT | Trait.INCIDENTAL] = None
    task_limit: Annotated[Count | None, Trait.INCIDENTAL] = None
    task_shots: Annotated[Whole | None, Trait.INCIDENTAL] = None


@dataclass(frozen=True)
class CheckpointConfig:
    every: Whole | None
    minutes: Positive | None
    keep: Count
    keep_every: Count | None = None
    keep_as: Literal["full", "weights"] = "full"


@dataclass(frozen=True)
class LogConfig:
    every: Count
    layers_every: Whole | None


@dataclass(frozen=True)
class HealthConfig:
    enabled: bool
    patience: Annotated[int, Ge(10)]
    max_rewinds: Whole
    skip_batches: Whole
    forget_after: Whole
    lr_factor: Share
    clip_factor: Share
    lower_beta2: bool


@dataclass(frozen=True)
class WandbConfig:
    mode: Annotated[Literal["auto", "online", "offline", "disabled"], Trait.RESUME]
    project: Annotated[str, Trait.TEXT | Trait.RESUME]
    entity: Annotated[str | None, Trait.TEXT | Trait.RESUME]
    group: Annotated[str | None, Trait.RESUME]
    checkpoints: Annotated[Literal["none", "last", "all"], Trait.RESUME] = "none"


@dataclass(frozen=True)
class Fp8Config:
    scaling: Annotated[Literal["dynamic", "delayed"], Trait.FIXED]
    history: Annotated[Count, Trait.FIXED]
    emulate: bool


@dataclass(frozen=True)
class ProfileConfig:
    steps: Whole | tuple[Count, Count] | None


@dataclass(frozen=True)
class ForecastConfig:
    curve: tuple[tuple[Count, Positive, Positive, Positive], ...] | None = None
    made_for: Text = None


@dataclass(frozen=True)
class ChecksConfig:
    enabled: bool | Literal["auto"] = "auto"
    deadline: Annotated[float, Gt(0), Le(86400)] | None = None


@dataclass(frozen=True)
class LaunchConfig:
    device: Annotated[Literal["auto", "cpu", "cuda"], Trait.RETUNE]
    nproc: Annotated[Count | None, Trait.RETUNE]
    nodes: Annotated[Count, Trait.RETUNE]
    threads: Count | None
    timeout: Positive
    max_restarts: Whole
    detach: bool = False
    address: Text = None
    port: Annotated[int, Ge(1), Lt(65535)] | None = None
    node_rank: Whole = 0
    engine: Literal["local", "slurm", "ssh"] = "local"
    partition: Text = None
    account: Text = None
    gpus: Annotated[str | None, Trait.RETUNE] = None
    cpus: Count | None = None
    time: Text = None
    grace: Annotated[int, Ge(1), Le(65535)] | None = None
    setup: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    dry_run: bool = False
    memory: Text = None
    exclude: tuple[Annotated[str, Field(pattern=r"^[\w.,@:%\[\]-]+$")], ...] = ()  # each is a word in a command
    hosts: Annotated[tuple[str, ...] | None, Trait.TEXT] = None
    wrapper: Annotated[str | tuple[str, ...] | None, Trait.TEXT] = None
    python: Text = None
    srun_options: Annotated[str | tuple[str, ...], Trait.TEXT] = ()

    @property
    def ranks(self) -> int:
        return (self.nproc or 1) * self.nodes


@strictly
@dataclass(frozen=True)
class Config:
    """All the settings of one run. `model` is a `Shape`, and each other section has its class above."""

    seed: Annotated[int, Ge(0), Lt(2**63)]
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16", "fp8"], Trait.EVAL | Trait.SAMPLE | Trait.RETUNE]
    compile: Annotated[bool | Literal["auto"], Trait.RESUME | Trait.BRANCH | Trait.RETUNE]
    deterministic: Annotated[bool, Trait.RESUME]
    run: Annotated[RunConfig, Trait.INCIDENTAL]
    model: Annotated[Shape, Trait.FIXED]
    data: DataConfig
    train: TrainConfig
    optim: OptimConfig
    schedule: ScheduleConfig
    parallel: Annotated[ParallelConfig, Trait.ANY_COMMAND]
    eval: Annotated[EvalConfig, Trait.RESUME]
    checkpoint: Annotated[CheckpointConfig, Trait.RESUME | Trait.INCIDENTAL]
    health: Annotated[HealthConfig, Trait.RESUME]
    log: Annotated[LogConfig, Trait.RESUME | Trait.INCIDENTAL]
    wandb: Annotated[WandbConfig, Trait.BRANCH | Trait.INCIDENTAL]
    launch: Annotated[LaunchConfig, Trait.ANY_COMMAND | Trait.INCIDENTAL]
    fp8: Fp8Config
    profile: Annotated[ProfileConfig, Trait.RESUME | Trait.INCIDENTAL]
    noise: Annotated[NoiseConfig, Trait.RESUME | Trait.INCIDENTAL] = field(default_factory=NoiseConfig)
    ramp: RampConfig = field(default_factory=RampConfig)
    forecast: Annotated[ForecastConfig, Trait.RESUME | Trait.INCIDENTAL] = field(default_factory=ForecastConfig)
    check: Annotated[ChecksConfig, Trait.RESUME | Trait.BRANCH | Trait.INCIDENTAL] = field(default_factory=ChecksConfig)

    @property
    def largest_batch(self) -> int:
        """The most sequences that a batch of this run can have."""
        first = self.train.batch_size
        if self.ramp.follow:
            return max(first, self.ramp.max_batch_size or _DEFAULT_BATCH_GROWTH * first)
        scheduled = [size for _, size in self.ramp.schedule or ()]
        return max([first, *scheduled])

    @property
    def usual_lr(self) -> float | None:
        """The size of a good learning rate. None is known for SGD, whose steps follow the gradient's size."""
        if self.optim.algorithm in ("sgd", "momentum"):
            return None
        return usual_rate(self.model, self.optim.is_muon)

    @property
    def _ramp_stages(self) -> list[tuple[float, float]]:
        """Each planned stage's share of the tokens, and its batch size over the first one."""
        tokens = self.train.steps * self.batch_tokens
        stages = [(0.0, self.train.batch_size), *(self.ramp.schedule or ())]
        starts = [min(1.0, when / tokens) for when, _ in stages]
        shares = [end - start for start, end in pairwise([*starts, 1.0])]
        return [(share, size / self.train.batch_size) for share, (_, size) in zip(shares, stages, strict=True)]

    @property
    def size(self) -> RunSize:
        """The run as the published rules see it. A planned ramp counts with the batch that takes the most tokens."""
        _, growth = max(self._ramp_stages)
        tokens = self.train.steps * self.batch_tokens
        return RunSize(
            self.model.active_parameters, self.model.width, tokens, growth * self.batch_tokens, self.optim.is_muon
        )

    @property
    def untuned_lr(self) -> float:
        """The optim.lr that published runs suggest, under AdamW or Muon."""
        of_the_ramp: float = (self.size.batch_tokens / self.batch_tokens) ** self.ramp.lr_exponent
        return untuned_rate(self.size) / self._hidden_rule.lr / of_the_ramp

    @property
    def safe_lr(self) -> float | None:
        """What a learning rate that is far too high is cut to. Long runs take more than `usual_lr`."""
        if self.usual_lr is None:
            return None
        return self.untuned_lr if self.optim.is_muon else max(self.usual_lr, self.untuned_lr)

    @property
    def _hidden_rule(self) -> ParameterScaling:
        return hidden_rule(self.model, self.optim.is_muon)

    @property
    def hidden_lr(self) -> float:
        """The peak learning rate that the hidden matrices really get."""
        return self.optim.lr * self._hidden_rule.lr

    @property
    def hidden_weight_decay(self) -> float:
        """The weight decay that the hidden matrices really get."""
        return self.optim.weight_decay * self._hidden_rule.weight_decay

    @property
    def decay_exposure(self) -> float:
        """All steps' decay of a hidden weight at the peak learning rate, over optim.lr x optim.weight_decay."""
        hidden = self._hidden_rule
        # A larger batch takes fewer steps, at a higher learning rate.
        of_the_ramp = sum(share * growth ** (self.ramp.lr_exponent - 1) for share, growth in self._ramp_stages)
        return float(hidden.lr * hidden.weight_decay * self.train.steps * of_the_ramp)

    @property
    def decay_timescale(self) -> float:
        """The share of the run that a hidden weight remembers. With no decay, it is infinite."""
        forgotten = self.optim.lr * self.optim.weight_decay * self.decay_exposure
        return 1 / forgotten if forgotten else math.inf

    @property
    def largest_decay(self) -> float:
        """The share of a weight that one step's decay removes, over optim.lr, for the parameter where it is most."""
        hidden = self._hidden_rule
        return self.optim.weight_decay * max(self.optim.largest_lr_mult, hidden.lr * hidden.weight_decay)

    @property
    def batch_varies(self) -> bool:
        """Whether the batch size changes. If so, `train.steps` is a length, and not the number of the last step."""
        return self.ramp.on or bool(self.train.earlier_batches)

    @property
    def data_ranks(self) -> int:
        """The number of ranks that read different sequences, as `World.data_size` counts them."""
        return max(1, self.launch.ranks // self.context_ranks)

    @property
    def context_ranks(self) -> int:
        """The number of ranks that split each sequence between them."""
        return self.parallel.context or 1

    @property
    def batch_tokens(self) -> int:
        """The tokens in a batch of the first size."""
        return self.train.batch_size * self.model.seq_len
