"""Overrides that change nothing are named. They are not refused, since scripts give one list to several commands."""

from collections.abc import Collection, Iterable, Iterator

from ...trainer.config import Config
from ...trainer.data.sources.find import is_on_hub, list_sources
from ...trainer.run.corpus import Split
from ..terminal.output import say


def _needs(config: Config) -> Iterator[tuple[bool, str, str]]:
    """Whether a condition holds, the keys that count only if it does, and the condition in words."""
    model, data, is_mup = config.model, config.data, config.model.parametrization == "mup"
    from_scratch = not (model.init_from or config.train.branch_from)
    yield (
        from_scratch,
        "model.init_std model.scale_residual_init model.zero_init",
        "on weights that are trained already",
    )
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
    yield config.launch.engine == "slurm", "launch.srun_options", "without launch=slurm"
    yield config.health.enabled, "health.patience health.max_rewinds health.skip_batches", "with health.enabled=false"
    yield config.wandb.mode != "disabled", "wandb.project wandb.entity wandb.checkpoints", "with wandb.mode=disabled"


def warn_without_chats(splits: Iterable[Split], keys: Collection[str]) -> None:
    if "data.chat_template" in keys and not any(split.packed for split in splits):
        say("warning: data.chat_template has no effect on plain text")


def warn_of_idle(config: Config, keys: Collection[str]) -> None:
    """Name each of the typed keys that the rest of this config leaves without effect."""
    for holds, dependents, why in _needs(config):
        if holds:
            continue
        for key in sorted(set(dependents.split()).intersection(keys)):
            say(f"warning: {key} has no effect {why}")
