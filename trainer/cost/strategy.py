"""What a rank keeps between passes, what it computes twice, and the traffic that follows. Imports no torch."""

import math
from typing import Literal, NamedTuple

from ..config import Config
from ..config.batch_sizes import last_step, planned, stage_sizes
from .layout import rank_positions, reshards, rows_at, shard_size, tunable_degrees


class Strategy(NamedTuple):
    """The `parallel` section with nothing left open. What is unset and not tuned saves memory but repeats no work."""

    reshard_after_forward: bool
    reshard_after_backward: bool
    reduce_each_micro_batch: bool
    recompute: bool | Literal["selective"]
    recomputed_blocks: int


def strategy(config: Config) -> Strategy:
    asked, depth = config.parallel, config.model.depth
    recompute = asked.activation_checkpointing
    if recompute is None:
        recompute = asked.checkpointed_blocks is not None
    return Strategy(
        reshard_after_forward=reshards(config),
        reshard_after_backward=asked.reshard_after_backward is not False,
        reduce_each_micro_batch=asked.reduce_each_micro_batch is not False,
        recompute=recompute,
        recomputed_blocks=min(depth, asked.checkpointed_blocks or depth) if recompute else 0,
    )


def memory_savers(config: Config) -> list[tuple[str, int | str]]:
    """The keys that could still be changed to save memory, and to what, from the one that costs the least time."""
    how, sharded = strategy(config), shard_size(config) > 1
    several = any(stage.passes > 1 for stage in stages(config))
    savers: list[tuple[bool, str, int | str]] = [
        (shard_size(config) < config.launch.ranks, "sharding", "full"),
        (sharded and several and not how.reduce_each_micro_batch, "reduce_each_micro_batch", True),
        (sharded and not how.reshard_after_forward, "reshard_after_forward", True),
        (sharded and several and not how.reshard_after_backward, "reshard_after_backward", True),
        (how.recompute is not True, "activation_checkpointing", True),
        (0 < how.recomputed_blocks < config.model.depth, "checkpointed_blocks", config.model.depth),
    ]
    higher = [degree for degree in tunable_degrees(config) if degree > config.context_ranks]
    savers += [(True, "context", degree) for degree in higher[:1]]
    return [(f"parallel.{key}", value) for applies, key, value in savers if applies]


def recomputed_flops(config: Config) -> int:
    """A token's, in matrix products that backward repeats."""
    shape, how = config.model, strategy(config)
    forward = 2 * shape.block_matmul_parameters + 4 * shape.query_width * shape.seq_len
    return how.recomputed_blocks * forward if how.recompute is True else 0


class Stage(NamedTuple):
    """One of a run's batch sizes, as each rank takes it."""

    batch_size: int
    passes: int
    rows: int

    def padding(self, ranks: int) -> float:
        """The share of all rows that hold no sequence."""
        return 1 - self.batch_size / (ranks * self.passes * self.rows)


def stages(config: Config) -> list[Stage]:
    """From the smallest batch to the largest; one, without a ramp."""
    rows = {size: rows_at(config, size) for size in stage_sizes(config)}
    return [Stage(size, math.ceil(size / (rows[size] * config.data_ranks)), rows[size]) for size in rows]


def padding(config: Config) -> float:
    """Its share of the whole run's rows. A batch that follows the noise scale is taken to stay at its first size."""
    sizes, by_size = planned(config), {stage.batch_size: stage for stage in stages(config)}
    ends = [*(first for first, _ in sizes.stages[1:]), last_step(config, sizes) + 1]
    steps = [(end - first, by_size[size]) for (first, size), end in zip(sizes.stages, ends, strict=True)]
    rows = config.data_ranks * sum(count * stage.passes * stage.rows for count, stage in steps)
    return 1 - sum(count * stage.batch_size for count, stage in steps) / rows


class Traffic(NamedTuple):
    """Bytes of the whole tensors in one rank's collectives, in one step."""

    all_gather: int
    reduce_scatter: int
    all_reduce: int


def traffic(config: Config, passes: int) -> Traffic:
    shape, shards, how = config.model, shard_size(config), strategy(config)
    between_replicas = 4 * shape.parameters // shards if shards < config.launch.ranks else 0
    if shards == 1:
        return Traffic(0, 0, between_replicas)
    gathered = shape.parameters * (passes if how.reshard_after_backward else 1)
    if how.reshard_after_forward:  # backward gathers all blocks but the last again
        gathered += passes * (shape.depth - 1) * shape.block_matmul_parameters
    reduced = shape.parameters * (passes if how.reduce_each_micro_batch else 1)
    return Traffic(gathered * (4 if config.precision == "fp32" else 2), 4 * reduced, between_replicas)


def exchanged(config: Config, stage: Stage) -> int:
    """Bytes in one rank's all-to-alls around attention, in one step: forward, backward, and any recomputation."""
    if config.context_ranks == 1:
        return 0
    shape, size = config.model, 4 if config.precision == "fp32" else 2
    times = 2 * shape.depth + strategy(config).recomputed_blocks
    return stage.passes * stage.rows * rank_positions(config) * times * size * (shape.qkv_width + shape.query_width)
