"""Going on from a model at another context length: its RoPE, its batch, and its place in the schedule."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...model.shape import ROPE_KEYS
from ...trainer.batch import ramp
from ...trainer.batch.progress import Progress
from ...trainer.config import Config
from ...trainer.errors import UserError
from ..terminal.output import say

KEYS = ("seq_len", "max_len", *ROPE_KEYS)  # of the model, which a run that goes on from it may change


def _changes_rope(before: Mapping[str, Any], asked: Mapping[str, Any]) -> bool:
    same = {key: tuple(value) if isinstance(value, list) else value for key, value in asked.items()}
    return any(same.get(key, before[key]) != before[key] for key in ROPE_KEYS)


def is_extension(before: Mapping[str, Any], after: Mapping[str, Any]) -> bool:
    """Whether going from one model's keys to the other's changes RoPE, or goes further with a RoPE that is scaled.

    A longer context alone is no extension, so that it trains as it did in the first release.
    """
    return _changes_rope(before, after) or bool(before["rope_scaling"] and after["seq_len"] > before["seq_len"])


def model_keys(before: Mapping[str, Any], asked: Mapping[str, Any]) -> dict[str, Any]:
    """All of `KEYS` for the new run, given the source model's and those that the user set."""
    keys = {key: asked.get(key, before[key]) for key in KEYS}
    numbers = (keys["seq_len"], keys["rope_factor"] or 1, keys["rope_original_len"] or 1)
    if not all(isinstance(number, int | float) and number > 0 for number in numbers):
        return keys  # for the config's own check to refuse

    context = max(before["seq_len"], before["max_len"] or 0)  # that the source model handles
    stretches_further = bool(asked.get("rope_scaling")) and keys["seq_len"] > context
    implied: dict[str, Any]
    if not (stretches_further or _changes_rope(before, asked)):
        implied = {"max_len": before["max_len"] if keys["seq_len"] == before["seq_len"] else context}
        return keys | implied | dict(asked)

    implied = {"max_len": None}
    has_new_scaling = keys["rope_scaling"] != before["rope_scaling"]
    if has_new_scaling:
        implied |= dict.fromkeys(("rope_factor", "rope_original_len", "rope_turns", "rope_gain"))
    if keys["rope_scaling"]:
        original = asked.get("rope_original_len") or before["rope_original_len"] or context
        usual_factor = keys["seq_len"] / original if has_new_scaling or stretches_further else before["rope_factor"]
        factor = asked.get("rope_factor") or usual_factor
        if factor <= 1:
            raise UserError(
                f"model.rope_scaling stretches a context of {original:,}, so it needs a longer model.seq_len, "
                "or a model.rope_factor over 1"
            )
        max_len = context if factor == before["rope_factor"] else round(factor * original)
        implied |= {"rope_original_len": original, "rope_factor": factor, "max_len": max_len}
    return keys | implied | dict(asked)


def batch_size(tokens: int, seq_len: int) -> int:
    """The number of sequences of `seq_len` that make a batch of that many tokens."""
    size = max(1, round(tokens / seq_len))
    if size * seq_len != tokens:
        say(f"warning: a batch of {tokens:,} tokens is not whole sequences of {seq_len:,}; it gets {size * seq_len:,}")
    return size


def with_batch(saved: Config, progress: Progress, size: int, seq_len: int) -> Config:
    """The same schedule over the same tokens, counted in steps of the new batch."""
    sizes = progress.sizes(saved)
    scale = saved.batch_tokens / (size * seq_len)  # new steps for each old one
    earlier = sizes.then(progress.step + 1, size).stages
    rewarmup = saved.schedule.rewarmup
    steps = math.ceil(saved.train.steps * scale)
    return replace(
        saved,
        model=replace(saved.model, seq_len=seq_len),
        train=replace(saved.train, batch_size=size, steps=steps, earlier_batches=earlier),
        optim=replace(saved.optim, lr=saved.optim.lr * ramp.rate_factor(saved, sizes.at(progress.step + 1))),
        schedule=replace(
            saved.schedule,
            warmup=round((saved.schedule.warmup or 0) * scale),
            rewarmup=rewarmup and (rewarmup[0] * scale, rewarmup[1] * scale, rewarmup[2]),
        ),
        ramp=replace(saved.ramp, schedule=None, follow=False, max_batch_size=None),
    )


def at_length(saved: Config, progress: Progress, seq_len: int, size: int | None) -> tuple[Config, Progress]:
    """The parent as it would stand if its tokens had come in sequences of `seq_len`, which is how a run counts.

    `size` is the batch size from here on. By default it keeps a batch's tokens.
    """
    step = progress.step
    size = size or batch_size(progress.sizes(saved).at(step + 1) * saved.model.seq_len, seq_len)
    config = with_batch(saved, progress, size, seq_len)

    # Give the past steps batch sizes that add up to the sequences trained on: the last few take one more.
    trained = progress.tokens // seq_len
    past_size, remainder = divmod(trained, max(1, step))
    stages = {1: past_size, step + 1 - remainder: past_size + 1, step + 1: size}  # by first step
    is_constant = set(stages.values()) == {size} or (past_size, remainder) == (size, 0)
    train = replace(config.train, earlier_batches=None if is_constant else tuple(stages.items()))
    return replace(config, train=train), replace(progress, cursor=trained, first_sample=0, grown=[])
