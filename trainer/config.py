"""A run's resolved settings, as frozen dataclasses. conf/config.yaml has the defaults and their meanings.

A key added after a release needs a default here that keeps older run folders behaving as they did.
"""

import difflib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from functools import cache
from typing import Annotated, Any, Literal, TypeVar, cast

from annotated_types import Ge, Gt, Le, Lt, MinLen
from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config

from ..model.shape import Count, Positive, Shape
from .errors import UserError

NonNegative = Annotated[float, Ge(0)]
Whole = Annotated[int, Ge(0)]
Beta = Annotated[float, Ge(0), Lt(1)]
Share = Annotated[float, Gt(0), Le(1)]
T = TypeVar("T")

strictly = with_config(ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True))


@dataclass(frozen=True)
class RunConfig:
    root: str
    name: str | None
    dir: str | None


Format = Literal["text", "jsonl", "json", "csv", "tsv", "parquet", "arrow"]


@dataclass(frozen=True)
class Source:
    """One entry of data.train or data.val. What it leaves unset comes from the `data` section."""

    path: str
    weight: Positive | None = None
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


Sources = str | Annotated[tuple[str | Source, ...], MinLen(1)] | None


@strictly
@dataclass(frozen=True)
class DataConfig:
    train: Sources
    val: Sources
    val_fraction: Annotated[float, Gt(0), Lt(1)]
    tokenizer: str
    encoding: str
    text_column: str | None
    cache: str | None
    weights: tuple[Positive, ...] | None = None
    format: Format | None = None
    separator: str | None = None
    quoted: bool = True
    skip_lines: Whole = 0
    config: str | None = None
    split: str = "train"
    val_split: str = "validation"
    max_tokens: Count | None = None
    vocab_size: Annotated[int, Ge(258)] = 8192
    end_token: str | None = None
    mask_documents: bool = False


@dataclass(frozen=True)
class TrainConfig:
    steps: Count
    tokens: Count | None
    batch_size: Count
    micro_batch_size: Count | None
    stop_after: Count | None
    attention: Literal["auto", "cudnn", "flash", "efficient", "math"]
    branch_from: str | None = None
    branch_v_scale: Positive = 1.0
    until_loss: float | None = None


@dataclass(frozen=True)
class NoiseConfig:
    enabled: bool = False
    preconditioned: bool = False
    every: Count = 8
    window: Count | None = None


@dataclass(frozen=True)
class RampConfig:
    schedule: tuple[tuple[Positive, Count], ...] | None = None
    follow: bool = False
    multiple: Positive = 1.0
    max_batch_size: Count | None = None
    lr_exponent: Annotated[float, Ge(0), Le(1)] = 0.5

    @property
    def on(self) -> bool:
        return bool(self.schedule or self.follow)


@dataclass(frozen=True)
class OptimConfig:
    algorithm: Literal["adamw", "adam_l2", "momentum", "sgd"]
    lr: Positive
    embedding_lr_mult: Positive
    beta1: Beta
    beta2: Beta
    eps: Positive
    weight_decay: NonNegative
    clip: NonNegative | None

    def __post_init__(self) -> None:
        product = self.lr * max(1.0, self.embedding_lr_mult) * self.weight_decay
        if product >= 1:
            raise ValueError(f"optim.lr x optim.weight_decay is {product:g} and must be under 1; lower one")


@dataclass(frozen=True)
class ScheduleConfig:
    kind: Literal["cosine", "wsd"]
    warmup: NonNegative | None
    floor: Share
    decay_fraction: Share


@dataclass(frozen=True)
class ParallelConfig:
    sharding: Literal["full", "hybrid", "replicated"]
    shard_size: Count | None
    reshard_after_forward: bool | Literal["auto"]
    activation_checkpointing: bool | Literal["selective"] | None
    checkpointed_blocks: Count | None = None
    reshard_after_backward: bool | None = None
    reduce_each_micro_batch: bool | None = None
    tune: bool = False
    chosen: tuple[str, ...] = ()  # the keys that tuning set, and may set again


@dataclass(frozen=True)
class EvalConfig:
    every: Whole | None
    tokens: Count
    sample_tokens: Whole
    prompt: str | None
    sample_every: Whole | None = None


@dataclass(frozen=True)
class CheckpointConfig:
    every: Whole | None
    minutes: Positive | None
    keep: Count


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
    mode: Literal["auto", "online", "offline", "disabled"]
    project: str
    entity: str | None
    group: str | None
    checkpoints: Literal["none", "last", "all"] = "none"


@dataclass(frozen=True)
class Fp8Config:
    scaling: Literal["dynamic", "delayed"]
    history: Count
    emulate: bool


@dataclass(frozen=True)
class ProfileConfig:
    steps: Whole | tuple[Count, Count] | None


@dataclass(frozen=True)
class LaunchConfig:
    device: Literal["auto", "cpu", "cuda"]
    nproc: Count | None
    nodes: Count
    threads: Count | None
    timeout: Positive
    max_restarts: Whole
    detach: bool = False
    address: str | None = None
    port: Annotated[int, Ge(1), Lt(65535)] | None = None
    node_rank: Whole = 0
    engine: Literal["local", "slurm"] = "local"
    partition: str | None = None
    account: str | None = None
    gpus: str | None = None
    cpus: Count | None = None
    time: str | None = None
    grace: Annotated[int, Ge(1), Le(65535)] | None = None
    setup: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    dry_run: bool = False

    @property
    def ranks(self) -> int:
        return (self.nproc or 1) * self.nodes


@strictly
@dataclass(frozen=True)
class Config:
    seed: Annotated[int, Ge(0), Lt(2**63)]
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp8"]
    compile: bool | Literal["auto"]
    deterministic: bool
    run: RunConfig
    model: Shape
    data: DataConfig
    train: TrainConfig
    optim: OptimConfig
    schedule: ScheduleConfig
    parallel: ParallelConfig
    eval: EvalConfig
    checkpoint: CheckpointConfig
    health: HealthConfig
    log: LogConfig
    wandb: WandbConfig
    launch: LaunchConfig
    fp8: Fp8Config
    profile: ProfileConfig
    noise: NoiseConfig = field(default_factory=NoiseConfig)
    ramp: RampConfig = field(default_factory=RampConfig)

    @property
    def largest_batch(self) -> int:
        first = self.train.batch_size
        if self.ramp.follow:
            return max(first, self.ramp.max_batch_size or 8 * first)
        return max([first, *(size for _, size in self.ramp.schedule or ())])

    @property
    def batch_tokens(self) -> int:
        return self.train.batch_size * self.model.seq_len


def keys_of(kind: Any, prefix: str = "") -> list[str]:
    """The dotted keys of a config dataclass."""
    keys = []
    for one in fields(kind):
        key = prefix + one.name
        keys += keys_of(one.type, f"{key}.") if is_dataclass(one.type) else [key]
    return keys


def later_keys(kind: Any, prefix: str = "") -> dict[str, Any]:
    """The keys that were added after the first release, with the values that mean its behaviour."""
    found: dict[str, Any] = {}
    for one in fields(kind):
        if is_dataclass(one.type):
            found |= later_keys(one.type, f"{prefix}{one.name}.")
        elif one.default is not MISSING:
            found[prefix + one.name] = one.default
    return found


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in values.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value})
    return flat


_ELSEWHERE_CALLED = {
    "learning_rate": "lr",
    "hidden_size": "width",
    "layers": "depth",
    "context": "seq_len",
    "heads": "head_dim",
    "kv_heads": "kv_group",
}


def unknown_key(key: str, known: Iterable[str]) -> str:
    """The message for a key that does not exist, with the nearest ones that do."""
    known = list(known)
    leaf = key.rpartition(".")[2]
    leaf = _ELSEWHERE_CALLED.get(leaf, leaf)
    near = [k for k in known if k.rpartition(".")[2] == leaf] or difflib.get_close_matches(key, known, 1)
    hint = f"did you mean {' or '.join(near)}?" if near else "`widthwise train --cfg job` lists the keys"
    return f"there is no config key {key}; {hint}"


# Building one takes 20 ms, and the dashboard reads hundreds of configs.
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def parse(kind: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """Plain values into the dataclass `kind`, or a UserError that names each bad key."""
    try:
        return cast(T, _adapter(kind).validate_python(values))
    except ValidationError as invalid:
        keys = keys_of(kind, prefix)
        problems: dict[str, str] = {}
        for error in invalid.errors():
            path = prefix + ".".join(map(str, error["loc"]))
            key = next((k for k in keys if path.startswith(f"{k}.")), path)  # drop a union's branch
            if error["type"] == "unexpected_keyword_argument":
                problems[key] = unknown_key(key, keys) if key == path else f"{key} has no option {error['loc'][-1]}"
            elif error["type"] == "value_error":
                problems[key] = str(error["ctx"]["error"])
            elif error["type"] == "missing":
                problems[key] = f"{key} is not set" if key == path else f"an entry of {key} lacks {error['loc'][-1]}"
            else:
                wanted = error["msg"].removeprefix("Input ")
                before = problems.get(key)
                problems[key] = f"{before}, or {wanted}" if before else f"{key}={error['input']!r} {wanted}"
        raise UserError("\n".join(problems.values())) from None
