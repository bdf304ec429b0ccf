"""Overrides that change nothing are named. They are not refused, since scripts give one list to several commands."""

from collections.abc import Collection, Iterable, Iterator

from ...trainer.config import Config, LaunchConfig, keys_of
from ...trainer.data.sources.find import is_on_hub, list_sources
from ...trainer.run.corpus import Split
from ..terminal.output import say

# Each command's own section, with the commands that read it.
_READ_BY = {
    "auto": ("auto",),
    "plan": ("plan", "auto"),
    "bench": ("bench",),
    "sweep": ("sweep", "auto"),
    "ladder": ("ladder", "auto"),
    "coord_check": ("coord-check",),
    "transfer": ("transfer",),
    "critical_batch": ("critical-batch",),
    "ablate": ("ablate",),
}
# The commands that train no run, with the beginnings of all the keys that they read.
_READS = {
    "workspace": ("wandb.project", "wandb.entity"),
    "prepare": ("data", "model", "experiment", "train.steps", "train.tokens", "train.epochs", "train.b"),
}
_OF_A_JOB = ("run.name", "run.dir", "wandb", "checkpoint", "profile", "forecast", "train.stop_after")
_OF_A_TARGET = (
    *("run.name", "run.dir", "train.stop_after", "eval.sample_", "eval.prompt", "eval.task", "checkpoint.keep"),
    *("health.max_rewinds", "forecast", "parallel.shard_size", "parallel.context", "launch.nodes"),
)
_OF_RANKS = ("parallel", *(key for key in keys_of(LaunchConfig, "launch.") if key != "launch.device"))
# The other commands, with the beginnings of the keys that they set by themselves, or have no use for.
_PASSES_OVER = {
    "plan": ("run", "wandb", "log", "profile", "forecast", "health", "seed"),
    "bench": (*_OF_A_JOB, "run", "eval.task", "eval.sample_", "launch.detach"),
    "coord-check": (*_OF_A_TARGET, "model.width", "train.steps", "train.tokens", "eval", "checkpoint", "health"),
    "transfer": (*_OF_A_TARGET, "model.width", "model.parametrization", "model.base_depth", "launch.nproc"),
    "ablate": _OF_A_TARGET,
    "eval": _OF_RANKS,
    "sample": _OF_RANKS,
    "critical-batch": ("parallel.shard_size", "parallel.context", "launch.nodes"),
}


def warn_of_foreign(command: str, keys: Collection[str], has_file: bool = False) -> None:
    """Of the typed keys that this command never reads. `plan` reads a study's only with a budget."""
    may_have_budget = has_file or any(key.startswith("auto.") for key in keys)
    for key in sorted(keys):
        if readers := _READ_BY.get(key.partition(".")[0]):
            if command not in readers and not (command == "plan" and may_have_budget and "auto" in readers):
                say(f"warning: {key} has no effect on `{command}`; it is for `{readers[0]}`")
        elif not key.startswith(_READS.get(command, ("",))) or key.startswith(_PASSES_OVER.get(command, ())):
            say(f"warning: {key} has no effect on `{command}`")


def _needs(config: Config) -> Iterator[tuple[bool, str, str]]:
    """Whether a condition holds, the keys that count only if it does, and the condition in words."""
    model, data, is_mup = config.model, config.data, config.model.parametrization == "mup"
    from_scratch = not (model.init_from or config.train.branch_from)
    yield from_scratch, "model.init_std model.scale_residual_init", "on weights that are trained already"
    yield is_mup, "model.base_width model.base_head_dim model.without", "without model.parametrization=mup"
    yield data.tokenizer == "bpe", "data.vocab_size", "without data.tokenizer=bpe"
    yield data.tokenizer not in ("bytes", "bpe"), "data.end_token", f"on data.tokenizer={data.tokenizer}"
    yield bool(data.train) and not data.val, "data.val_fraction data.hold_out", "where nothing is held out"
    listed = (*list_sources(data, "train"), *list_sources(data, "val"))
    yield any(is_on_hub(one.path) for one in listed), "data.max_tokens", "without a hub data set"
    yield config.precision == "fp8", "fp8.scaling fp8.history fp8.emulate", "without precision=fp8"
    yield config.precision != "fp8" or config.fp8.scaling == "delayed", "fp8.history", "without fp8.scaling=delayed"
    yield config.schedule.kind == "wsd", "schedule.decay_fraction", "without schedule=wsd"
    yield config.ramp.follow, "ramp.multiple ramp.max_batch_size", "without ramp.follow=true"
    yield config.noise.enabled, "noise.preconditioned noise.every noise.window", "with noise.enabled=false"
    yield config.parallel.sharding == "hybrid", "parallel.shard_size", "without parallel.sharding=hybrid"
    yield bool(config.train.branch_from), "train.branch_v_scale", "without train.branch_from"
    yield bool(config.eval.tasks), "eval.task_path eval.task_limit eval.task_shots", "without eval.tasks"
    yield bool(config.checkpoint.keep_every), "checkpoint.keep_as", "without checkpoint.keep_every"
    yield config.launch.device != "cpu", "train.attention", "on a CPU"
    yield config.launch.nodes > 1, "launch.address launch.port", "on one node"
    yield config.health.enabled, "health.patience health.max_rewinds health.skip_batches", "with health.enabled=false"
    yield config.wandb.mode != "disabled", "wandb.project wandb.entity wandb.checkpoints", "with wandb.mode=disabled"


def warn_without_chats(splits: Iterable[Split], keys: Collection[str]) -> None:
    if "data.chat_template" in keys and not any(split.packed for split in splits):
        say("warning: data.chat_template has no effect on plain text")


def warn_of_idle(config: Config, keys: Collection[str]) -> None:
    """Of the typed keys that the rest of this config leaves without effect."""
    for holds, dependents, why in _needs(config):
        for key in () if holds else sorted(set(dependents.split()).intersection(keys)):
            say(f"warning: {key} has no effect {why}")
