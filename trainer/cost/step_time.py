"""An estimate of a step's time on a GPU, by which tuning ranks its choices. Imports no torch.

It is good only for ranking. Its rates are round assumptions, but for those that `widthwise check` has measured.
"""

import itertools
import statistics

from ..config import Config
from .hardware import Card
from .layout import rank_positions, shard_size
from .strategy import Stage, context_traffic, recomputed_flops, stages, strategy, traffic

_UNKNOWN_CARD_TFLOPS = 300
_SHARE_OF_PEAK = 0.5  # of the card's rate, that a pass reaches
_PRODUCT_SHARE_OF_PEAK = 0.7  # and that one large product does
_FLOPS_PER_BYTE = 300  # the card's rate over its memory's, so that memory traffic can be counted as FLOPs
_BYTES_PER_WEIGHT = 10  # moved in each pass, to measure a weight's gradient and add it up
_HOST_SECONDS = 1e-3  # to launch one block's kernels
_EXPOSED = 0.2  # the share of the shorter of computing and traffic that the longer does not hide


def step_seconds(config: Config, card: Card) -> float:
    """Return a step's estimated time. For a ramp, that is the run's average for as many tokens as its first batch."""
    times = [
        _stage_seconds(config, stage, card) * config.train.batch_size / stage.batch_size for stage in stages(config)
    ]
    return statistics.fmean(times, weights=_stage_tokens(config))


def _stage_tokens(config: Config) -> list[float]:
    """Return the tokens at each of `stages`. A batch that follows the noise scale is taken to spend as many at each."""
    if not config.ramp.schedule:
        return [1.0] * len(stages(config))
    total = config.train.steps * config.batch_tokens
    starts = [(0.0, config.train.batch_size), *config.ramp.schedule, (total, 0)]
    tokens_by_size = {stage.batch_size: 0.0 for stage in stages(config)}
    for (start, size), (end, _) in itertools.pairwise(starts):
        tokens_by_size[size] += max(0, min(end, total) - start)  # a sweep's proxy may end before a stage begins
    return list(tokens_by_size.values())


def _stage_seconds(config: Config, stage: Stage, card: Card) -> float:
    """Return the time of one step at that stage, in which computing and FSDP2's traffic mostly overlap."""
    peak_flops = (card.tflops or _UNKNOWN_CARD_TFLOPS) * 1e12
    if card.matmul_flops:
        peak_flops = card.matmul_flops / _PRODUCT_SHARE_OF_PEAK
    node_ranks = config.launch.nproc or 1
    context_link = card.link if node_ranks % config.context_ranks == 0 else min(card.link, card.network)
    sent = traffic(config, stage.passes)

    # A small pass takes as long as the host needs to launch its kernels.
    pass_seconds = max(_pass_flops(config, stage) / peak_flops, _HOST_SECONDS * config.model.depth)
    unpacking = _FLOPS_PER_BYTE * 2 * sent.all_gather / peak_flops  # FSDP2 reads and writes what it gathers once more
    computing = stage.passes * pass_seconds + unpacking
    computing += context_traffic(config, stage) / context_link  # nothing hides context parallelism's exchanges

    sending = _sending_seconds(config, stage, card)
    return max(computing, sending) + _EXPOSED * min(computing, sending)


def _sending_seconds(config: Config, stage: Stage, card: Card) -> float:
    """Return the time of one step's collectives for FSDP2. An all-reduce sends its tensor twice."""
    sent = traffic(config, stage.passes)
    slowest_link = card.link if config.launch.nodes == 1 else min(card.link, card.network)
    shard_link = card.link if shard_size(config) <= (config.launch.nproc or 1) else slowest_link
    return (sent.all_gather + sent.reduce_scatter) / shard_link + 2 * sent.all_reduce / slowest_link


def waiting_seconds(config: Config, card: Card, seconds_per_sequence: float) -> float:
    """Return how long the whole run waits for its collectives, if it would otherwise take that long for a sequence.

    That time is taken to hold the usual share of traffic that is not hidden, so only a slower network adds to it.
    """
    waiting = 0.0
    for stage, share in zip(stages(config), _stage_shares(config), strict=True):
        computing = stage.batch_size * seconds_per_sequence
        steps = share * config.train.steps * config.train.batch_size / stage.batch_size
        waiting += steps * max(0.0, _sending_seconds(config, stage, card) - (1 - _EXPOSED) * computing)
    return waiting


def _stage_shares(config: Config) -> list[float]:
    tokens = _stage_tokens(config)
    return [one / sum(tokens) for one in tokens]


def _pass_flops(config: Config, stage: Stage) -> float:
    """Return the work of one pass, padding included, as the FLOPs that the card's peak rate does in that time."""
    shape = config.model
    # Each norm, rotation and activation that is repeated reads and writes its 16-bit values.
    repeated_width = 2 * shape.width + shape.qkv_width + 2 * shape.mlp_width
    repeated_bytes = strategy(config).recomputed_blocks * 4 * repeated_width
    per_token = (shape.flops_per_token + recomputed_flops(config)) / _SHARE_OF_PEAK + _FLOPS_PER_BYTE * repeated_bytes
    per_pass = _FLOPS_PER_BYTE * _BYTES_PER_WEIGHT * shape.parameters
    return stage.rows * rank_positions(config) * per_token + per_pass
