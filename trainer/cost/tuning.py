"""Chooses the micro-batch, resharding, when to reduce, recomputation and the context's split. Imports no torch.

The estimate of time only ranks the choices. Its rates are round assumptions, which no GPU has checked.
"""

import bisect
import itertools
import math
import statistics
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from ..config import Config
from . import memory
from .hardware import Card
from .layout import rank_positions, shard_size, tunable_degrees
from .strategy import exchanged, recomputed_flops, stages, strategy, traffic

MICRO_BATCH, RECOMPUTE, BLOCKS = (
    "train.micro_batch_size",
    "parallel.activation_checkpointing",
    "parallel.checkpointed_blocks",
)
AFTER_FORWARD, AFTER_BACKWARD, EACH_PASS = (
    "parallel.reshard_after_forward",
    "parallel.reshard_after_backward",
    "parallel.reduce_each_micro_batch",
)
CONTEXT = "parallel.context"
_SWITCHES = (AFTER_FORWARD, AFTER_BACKWARD, EACH_PASS)  # true saves memory, and false saves traffic
UNSET: dict[str, Any] = dict.fromkeys((MICRO_BATCH, *_SWITCHES, RECOMPUTE, BLOCKS, CONTEXT)) | {AFTER_FORWARD: "auto"}

_MOST_TOKENS = 2**16  # in a pass; more gain nothing
_MEMORY_ERROR = 1.05  # of the formula, which a choice leaves room for if it can
_SMALL_ON_CPU = 2**28  # parameters of which a rank can hold whole copies

_SHARE_OF_PEAK = 0.5  # of the card's rate, that a pass reaches
_FLOPS_A_BYTE = 300  # the card's rate over its memory's
_BYTES_A_PASS = 10  # of each weight, to measure its gradient and add it up
_HOST_SECONDS = 1e-3  # to launch one block's kernels
_NETWORK = 25e9  # bytes a second, for each GPU
_EXPOSED = 0.2  # of the shorter of computing and traffic, which the longer does not hide
# Recomputing, splitting sequences and filling the whole card must each gain this share of a step to be chosen.
_MARGIN = 0.01


def with_values(config: Config, values: dict[str, Any]) -> Config:
    """With those keys changed, each given as section.key."""
    for key, value in values.items():
        section, leaf = key.split(".")
        config = replace(config, **{section: replace(getattr(config, section), **{leaf: value})})
    return config


def _value(config: Config, key: str) -> Any:
    section, leaf = key.split(".")
    return getattr(getattr(config, section), leaf)


def reopened(config: Config, keys: Collection[str] = UNSET) -> Config:
    """With what tuning chose for those keys unset again."""
    chosen = config.parallel.chosen
    others = tuple(key for key in chosen if key not in keys)
    return with_values(config, {key: UNSET[key] for key in chosen if key in keys} | {"parallel.chosen": others})


def _stage_tokens(config: Config) -> list[float]:
    """The tokens at each of `stages`. A batch that follows the noise scale is taken to spend as many at each."""
    if not config.ramp.schedule:
        return [1.0] * len(stages(config))
    total = config.train.steps * config.batch_tokens  # a sweep's proxy may end before a stage begins
    starts = [(0.0, config.train.batch_size), *config.ramp.schedule, (total, 0)]
    spans = [(size, max(0, min(end, total) - start)) for (start, size), (end, _) in itertools.pairwise(starts)]
    return [sum(tokens for size, tokens in spans if size == stage.batch_size) for stage in stages(config)]


def step_seconds(config: Config, card: Card) -> float:
    """Estimated, and for a ramp the time that the tokens of its first batch take, on average over the run."""
    shape, launch, how, shards = config.model, config.launch, strategy(config), shard_size(config)
    rate = (card.tflops or 300) * 1e12
    link = card.link if shards <= (launch.nproc or 1) else min(card.link, _NETWORK)
    # Each norm, rotation and activation that is repeated reads and writes its values.
    repeated_bytes = how.recomputed_blocks * 4 * (2 * shape.width + shape.qkv_width + 2 * shape.mlp_width)
    a_token = (shape.flops_per_token + recomputed_flops(config)) / _SHARE_OF_PEAK + _FLOPS_A_BYTE * repeated_bytes
    times, in_one_node = [], (launch.nproc or 1) % config.context_ranks == 0
    for stage in stages(config):
        a_pass = (
            stage.rows * rank_positions(config) * a_token + _FLOPS_A_BYTE * _BYTES_A_PASS * shape.parameters
        ) / rate
        sent = traffic(config, stage.passes)
        unpacking = _FLOPS_A_BYTE * 2 * sent.all_gather / rate  # FSDP2 copies what it gathers
        computing = stage.passes * max(a_pass, _HOST_SECONDS * shape.depth) + unpacking
        computing += exchanged(config, stage) / (card.link if in_one_node else min(card.link, _NETWORK))  # never hidden
        sending = (sent.all_gather + sent.reduce_scatter) / link + 2 * sent.all_reduce / _NETWORK
        seconds = max(computing, sending) + _EXPOSED * min(computing, sending)
        times.append(seconds * config.train.batch_size / stage.batch_size)
    return statistics.fmean(times, _stage_tokens(config))


def _cost(config: Config, card: Card) -> float:
    filled = memory.rank_memory(config).peak / (card.memory_gib * 2**30)
    return step_seconds(config, card) * (
        1 + _MARGIN * (filled + bool(strategy(config).recompute) + (config.context_ranks > 1))
    )


def _micro_batches(config: Config) -> list[int]:
    """Those that divide a rank's share of some stage most evenly, one for each number of passes."""
    most = max(1, _MOST_TOKENS // rank_positions(config))
    shares = {math.ceil(stage.batch_size / config.data_ranks) for stage in stages(config)}
    return sorted(
        {math.ceil(share / math.ceil(share / rows)) for share in shares for rows in range(1, min(most, share) + 1)}
    )


def _recomputing(config: Config, room: float) -> Iterator[Config]:
    """With no recomputation or, if that does not fit, each kind on the fewest blocks that do."""
    yield (plain := with_values(config, {RECOMPUTE: False}))
    depth = config.model.depth
    for kind in () if memory.fits(plain, room) else ("selective", True):

        def on(blocks: int, kind: object = kind) -> Config:
            return with_values(config, {RECOMPUTE: kind, BLOCKS: blocks if blocks < depth else None})

        yield on(bisect.bisect_left(range(depth), True, lo=1, key=lambda blocks: memory.fits(on(blocks), room)))


def _choices(config: Config, unset: list[str], room: float) -> Iterator[Config]:
    if CONTEXT in unset:
        others = [key for key in unset if key != CONTEXT]
        for degree in tunable_degrees(config):
            yield from _choices(with_values(config, {CONTEXT: degree if degree > 1 else None}), others, room)
        return
    options: dict[str, list[Any]] = {key: [False, True] for key in _SWITCHES if key in unset}
    if MICRO_BATCH in unset:
        options[MICRO_BATCH] = _micro_batches(config)
    for values in itertools.product(*options.values()):
        choice = with_values(config, dict(zip(options, values, strict=True)))
        yield from _recomputing(choice, room) if RECOMPUTE in unset else [choice]


def thriftiest(config: Config) -> Config:
    """With the switches that are unset all set to save memory."""
    return with_values(config, {key: True for key in _SWITCHES if _value(config, key) == UNSET[key]})


def _fastest(config: Config, unset: list[str], card: Card) -> Config:
    card_bytes = card.memory_gib * 2**30
    if RECOMPUTE in unset and MICRO_BATCH not in unset and memory.largest_micro_batch(thriftiest(config), card_bytes):
        # A smaller micro-batch would do, so recomputation would only hide that this one is too large.
        config, unset = with_values(config, {RECOMPUTE: False}), [key for key in unset if key != RECOMPUTE]
    for room in (card_bytes / _MEMORY_ERROR, card_bytes):
        choices = list(_choices(config, unset, room))
        if fitting := [choice for choice in choices if memory.fits(choice, room)]:
            return min(fitting, key=lambda choice: _cost(choice, card))
    return min(choices, key=lambda choice: memory.rank_memory(choice).peak)


def tuned(config: Config, card: Card | None) -> Config:
    """With the unset keys chosen for that card, or else for a CPU. An earlier choice stands while it fits."""
    if card and not memory.fits(config, card.memory_gib * 2**30):
        config = reopened(config)
    unset = [key for key in UNSET if _value(config, key) == UNSET[key] and key != BLOCKS]
    if config.parallel.checkpointed_blocks and RECOMPUTE in unset:
        unset.remove(RECOMPUTE)
    if config.parallel.chosen and CONTEXT in unset:  # an earlier choice was not to split
        unset.remove(CONTEXT)
    if card:
        choice = _fastest(config, unset, card)
    else:  # its memory is shared with other programs, and its micro-batch is sized for the cache
        large = config.model.parameters > _SMALL_ON_CPU
        rule = {AFTER_FORWARD: strategy(config).reshard_after_forward, AFTER_BACKWARD: large, EACH_PASS: large}
        choice = with_values(config, {key: value for key, value in (rule | {RECOMPUTE: False}).items() if key in unset})
    chosen = [key for key in UNSET if key in config.parallel.chosen or _value(choice, key) != _value(config, key)]
    return with_values(choice, {"parallel.chosen": tuple(chosen)})
