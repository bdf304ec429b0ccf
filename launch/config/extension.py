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
    """Of two models' keys. A longer context alone is not one, so that it trains as it did in the first release."""
    return _changes_rope(before, after) or bool(before["rope_scaling"] and after["seq_len"] > before["seq_len"])


def model_keys(before: Mapping[str, Any], asked: Mapping[str, Any]) -> dict[str, Any]:
    """All of `KEYS`, given the source's and those that the user set."""
    keys = {key: asked.get(key, before[key]) for key in KEYS}
    context, seq_len = max(before["seq_len"], before["max_len"] or 0), keys["seq_len"]
    numbers = (seq_len, keys["rope_factor"] or 1, keys["rope_original_len"] or 1)
    if not all(isinstance(number, int | float) and number > 0 for number in numbers):
        return keys  # for the config's own check to refuse
    stretches_further = asked.get("rope_scaling") and seq_len > context
    if not (stretches_further or _changes_rope(before, asked)):
        return keys | {"max_len": before["max_len"] if seq_len == before["seq_len"] else context} | dict(asked)
    follows: dict[str, Any] = {"max_len": None}
    if keys["rope_scaling"] != before["rope_scaling"]:
        follows |= dict.fromkeys(("rope_factor", "rope_original_len", "rope_turns", "rope_gain"))
    if keys["rope_scaling"]:
        original = asked.get("rope_original_len") or before["rope_original_len"] or context
        is_stretched_anew = keys["rope_scaling"] != before["rope_scaling"] or stretches_further
        factor = asked.get("rope_factor") or (seq_len / original if is_stretched_anew else before["rope_factor"])
        if factor <= 1:
            raise UserError(
                f"model.rope_scaling stretches a context of {original:,}, so it needs a longer model.seq_len, "
                "or a model.rope_factor over 1"
            )
        follows |= {"rope_original_len": original, "rope_factor": factor}
        follows |= {"max_len": round(factor * original) if factor != before["rope_factor"] else context}
    return keys | follows | dict(asked)


def batch_size(tokens: int, seq_len: int) -> int:
    """The one that keeps a batch's tokens."""
    size = max(1, round(tokens / seq_len))
    if size * seq_len != tokens:
        say(f"warning: a batch of {tokens:,} tokens is not whole sequences of {seq_len:,}; it gets {size * seq_len:,}")
    return size


def with_batch(saved: Config, progress: Progress, size: int, seq_len: int) -> Config:
    """The same schedule over the same tokens, counted in steps of the new batch."""
    sizes, scale = progress.sizes(saved), saved.batch_tokens / (size * seq_len)
    earlier, rewarmup = sizes.then(progress.step + 1, size).stages, saved.schedule.rewarmup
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
    """The parent as it would stand if its tokens had come in sequences of `seq_len`, which is how a run counts."""
    step, trained = progress.step, progress.tokens // seq_len
    size = size or batch_size(progress.sizes(saved).at(step + 1) * saved.model.seq_len, seq_len)
    config, (each, more) = with_batch(saved, progress, size, seq_len), divmod(trained, max(1, step))
    stages = {1: each, step + 1 - more: each + 1, step + 1: size}  # the past steps' sizes add up to `trained`
    earlier = None if set(stages.values()) == {size} or (each, more) == (size, 0) else tuple(stages.items())
    config = replace(config, train=replace(config.train, earlier_batches=earlier))
    return config, replace(progress, cursor=trained, first_sample=0, grown=[])
