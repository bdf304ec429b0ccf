"""Chooses the sharding, the micro-batch, when to gather and reduce, and how to save memory. Imports no torch.

For the keys that the user left unset, it lists the combinations, drops those that memory.py says do not fit, and takes
the one that step_time.py says is the fastest. `parallel.chosen` records which keys it set.
"""

import bisect
import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from ..config import Config
from . import memory
from .hardware import Card
from .layout import MOST_PASS_TOKENS, rank_positions, tunable_degrees
from .step_time import step_seconds
from .strategy import stages, strategy

MICRO_BATCH = "train.micro_batch_size"
AFTER_FORWARD = "parallel.reshard_after_forward"
AFTER_BACKWARD = "parallel.reshard_after_backward"
EACH_PASS = "parallel.reduce_each_micro_batch"
RECOMPUTE = "parallel.activation_checkpointing"
BLOCKS = "parallel.checkpointed_blocks"
CONTEXT = "parallel.context"
SHARDING = "parallel.sharding"

# Each key that tuning may set, and its value while it is unset.
UNSET: dict[str, Any] = {
    MICRO_BATCH: None,
    AFTER_FORWARD: "auto",
    AFTER_BACKWARD: None,
    EACH_PASS: None,
    RECOMPUTE: None,
    BLOCKS: None,
    CONTEXT: None,
    SHARDING: "auto",
}
_SWITCHES = (AFTER_FORWARD, AFTER_BACKWARD, EACH_PASS)  # true saves memory, and false saves traffic

_MEMORY_ERROR = 1.05  # of the formula, which a choice leaves room for if it can
_SMALL_ON_CPU = 2**28  # parameters of which a rank can hold whole copies
# Recomputing, splitting sequences and filling the whole card must each gain this share of a step to be chosen.
_MARGIN = 0.01
_AFTER_RUNNING_OUT = 0.75  # the share of the memory besides the training state that the next choice may use
_NO_CARD = Card("cpu", marks=(), memory_gib=1024, tflops=0.1, capability=(0, 0))  # to rank a CPU's choices by


def with_values(config: Config, values: dict[str, Any]) -> Config:
    """Return the config with those keys changed, each given as section.key."""
    for key, value in values.items():
        section, leaf = key.split(".")
        changed_section = replace(getattr(config, section), **{leaf: value})
        config = replace(config, **{section: changed_section})
    return config


def value_of(config: Config, key: str) -> Any:
    """Return the value of a key that is given as section.key."""
    section, leaf = key.split(".")
    return getattr(getattr(config, section), leaf)


def _is_unset(config: Config, key: str) -> bool:
    return value_of(config, key) == UNSET[key]


def with_choices_unset(config: Config, keys: Collection[str] = UNSET) -> Config:
    """Return the config with what tuning chose for those keys unset again. What the user set stays."""
    chosen = config.parallel.chosen
    changes = {key: UNSET[key] for key in chosen if key in keys}
    changes["parallel.chosen"] = tuple(key for key in chosen if key not in keys)
    return with_values(config, changes)


def with_least_memory(config: Config) -> Config:
    """Return the config with each of FSDP2's unset switches set to save memory."""
    return with_values(config, {key: True for key in _SWITCHES if _is_unset(config, key)})


def tuned(config: Config, card: Card | None) -> Config:
    """Return the config with its unset keys chosen for that card, or for a CPU. Earlier choices stand if they fit."""
    if card and not memory.fits(config, card.memory_gib * 2**30):
        config = with_choices_unset(config)
    open_keys = _open_keys(config)
    choice = _fastest(config, open_keys, card) if card else _for_cpu(config, open_keys)
    return _noted_as_chosen(choice, config)


def leaner(config: Config, card: Card | None) -> Config | None:
    """Return the fastest choice that needs clearly less memory than this one, which has run out of it.

    Only keys that the user left to tuning change. None if no choice of those needs less.
    """
    if not config.parallel.tune:
        return None
    used = memory.rank_memory(config)
    room = (used.state + _AFTER_RUNNING_OUT * (used.peak - used.state)) / memory.USABLE_SHARE
    unset = with_choices_unset(config)
    choices = [one for one in _choices(unset, _open_keys(unset), room) if memory.rank_memory(one).peak < used.peak]
    if not choices:
        return None
    if fitting := [choice for choice in choices if memory.fits(choice, room)]:
        best = min(fitting, key=lambda choice: _cost(choice, card or _NO_CARD))
    else:
        best = min(choices, key=lambda choice: memory.rank_memory(choice).peak)
    return _noted_as_chosen(best, unset)


def _noted_as_chosen(choice: Config, config: Config) -> Config:
    """Return the choice, with the keys in which it differs from `config` added to parallel.chosen."""
    chosen = [key for key in UNSET if key in config.parallel.chosen or value_of(choice, key) != value_of(config, key)]
    return with_values(choice, {"parallel.chosen": tuple(chosen)})


def _open_keys(config: Config) -> set[str]:
    """Return the keys that are to be chosen."""
    keys = {key for key in UNSET if _is_unset(config, key)}
    keys.discard(BLOCKS)  # it is chosen only along with RECOMPUTE
    if config.parallel.checkpointed_blocks:  # that asks for recomputation
        keys.discard(RECOMPUTE)
    if config.parallel.chosen:  # an earlier choice not to split has left it unset
        keys.discard(CONTEXT)
    launch = config.launch
    if launch.nodes == 1 or launch.device != "cuda" or launch.ranks % (config.parallel.shard_size or 1):
        keys.discard(SHARDING)
    return keys


def _for_cpu(config: Config, open_keys: set[str]) -> Config:
    """Choose by a rule. A CPU's memory is shared with other programs, and its micro-batch is sized for the cache."""
    is_large = config.model.parameters > _SMALL_ON_CPU
    rule = {
        AFTER_FORWARD: strategy(config).reshard_after_forward,
        AFTER_BACKWARD: is_large,
        EACH_PASS: is_large,
        RECOMPUTE: False,
    }
    return with_values(config, {key: value for key, value in rule.items() if key in open_keys})


def _fastest(config: Config, open_keys: set[str], card: Card) -> Config:
    """Return the fastest choice that fits the card or, if none does, the one that needs the least memory."""
    card_bytes = card.memory_gib * 2**30
    # If the user set the micro-batch and a smaller one would fit, recomputation would only hide that it is too large.
    has_users_micro_batch = RECOMPUTE in open_keys and MICRO_BATCH not in open_keys
    if has_users_micro_batch and memory.largest_micro_batch(with_least_memory(config), card_bytes) > 0:
        config = with_values(config, {RECOMPUTE: False})
        open_keys = open_keys - {RECOMPUTE}

    for room, fits in ((card_bytes / _MEMORY_ERROR, memory.fits_with_its_cache), (card_bytes, memory.fits)):
        choices = list(_choices(config, open_keys, room))
        fitting = [choice for choice in choices if fits(choice, room)]
        if fitting:
            return min(fitting, key=lambda choice: _cost(choice, card))
    return min(choices, key=lambda choice: memory.rank_memory(choice).peak)


def _cost(config: Config, card: Card) -> float:
    """Return the step's time, with small penalties that break near-ties in favour of the simpler choice."""
    penalties = memory.rank_memory(config).peak / (card.memory_gib * 2**30)
    if strategy(config).recompute:
        penalties += 1
    if config.context_ranks > 1:
        penalties += 1
    return step_seconds(config, card) * (1 + _MARGIN * penalties)


def _choices(config: Config, open_keys: set[str], room: float) -> Iterator[Config]:
    """Yield the config with each combination of values for the open keys that is worth trying in `room` bytes."""
    if SHARDING in open_keys:
        for sharding in ("full", "hybrid"):
            yield from _choices(with_values(config, {SHARDING: sharding}), open_keys - {SHARDING}, room)
        return
    if CONTEXT in open_keys:  # it comes next, because the possible micro-batches depend on it
        for degree in tunable_degrees(config):
            split = with_values(config, {CONTEXT: degree if degree > 1 else None})
            yield from _choices(split, open_keys - {CONTEXT}, room)
        return

    options: dict[str, list[Any]] = {key: [False, True] for key in _SWITCHES if key in open_keys}
    if MICRO_BATCH in open_keys:
        options[MICRO_BATCH] = _micro_batches(config)
    for values in itertools.product(*options.values()):
        choice = with_values(config, dict(zip(options, values, strict=True)))
        if RECOMPUTE in open_keys:
            yield from _recomputation_choices(choice, room)
        else:
            yield choice


def _micro_batches(config: Config) -> list[int]:
    """Return the sizes that divide a rank's rows at some stage most evenly, one for each number of passes."""
    most_rows = max(1, MOST_PASS_TOKENS // rank_positions(config))
    sizes = set()
    for stage in stages(config):
        rank_rows = math.ceil(stage.batch_size / config.data_ranks)
        for rows in range(1, min(most_rows, rank_rows) + 1):
            passes = math.ceil(rank_rows / rows)
            sizes.add(math.ceil(rank_rows / passes))
    return sorted(sizes)


def _recomputation_choices(config: Config, room: float) -> Iterator[Config]:
    """Yield the config with no recomputation and, if that does not fit, with each kind of it."""
    plain = with_values(config, {RECOMPUTE: False})
    yield plain
    if not memory.fits_with_its_cache(plain, room):
        yield _on_fewest_blocks(config, "selective", room)
        yield _on_fewest_blocks(config, True, room)


def _on_fewest_blocks(config: Config, kind: bool | str, room: float) -> Config:
    """Return the config with that kind of recomputation on as few blocks as fit in `room`, or else on all."""
    depth = config.model.depth

    def on_blocks(count: int) -> Config:
        return with_values(config, {RECOMPUTE: kind, BLOCKS: count if count < depth else None})

    def is_enough(count: int) -> bool:
        return memory.fits_with_its_cache(on_blocks(count), room)

    return on_blocks(bisect.bisect_left(range(depth), True, lo=1, key=is_enough))
