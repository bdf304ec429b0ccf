"""How a config divides its work: shards a copy, and rows a pass. Imports no torch."""

import math
from dataclasses import replace

from ..config import Config
from ..config.batch_sizes import stage_sizes

_SHORTEST_PART = 4096


def shard_size(config: Config) -> int:
    """The ranks that share one copy of the training state."""
    if config.parallel.sharding == "hybrid":
        return config.parallel.shard_size or config.launch.nproc or 1
    return config.launch.ranks if config.parallel.sharding == "full" else 1


def rank_positions(config: Config) -> int:
    """Of each sequence."""
    return config.model.seq_len // config.context_ranks


def context_degrees(config: Config) -> list[int]:
    """The values of parallel.context that divide the key-value heads, the ranks and the length."""
    length = config.model.seq_len // (16 if config.precision == "fp8" else 1)
    most = math.gcd(config.model.kv_heads, config.launch.ranks, length)
    return [degree for degree in range(1, most + 1) if most % degree == 0]


def tunable_degrees(config: Config) -> list[int]:
    """Those that may be chosen unasked. A shorter part would leave a GPU's matrix products too small."""
    return [n for n in context_degrees(config) if n == 1 or config.model.seq_len // n >= _SHORTEST_PART]


def reshards(config: Config) -> bool:
    """Whether a block's gathered weights are freed after forward, and gathered again for backward."""
    asked = config.parallel.reshard_after_forward
    return config.model.parameters > 2e9 if asked == "auto" else bool(asked)


def micro_batch(config: Config, batch_size: int | None = None) -> tuple[int, int]:
    """Passes a step and rows a pass, on each rank. Rows beyond the global batch are unscored padding."""
    shape = config.model
    # By default about 16 GB of activations on a GPU, and 2 GB on a CPU.
    activations = 2**29 if config.launch.device == "cuda" else 2**25
    tokens = min(2**16, activations // (shape.width * shape.depth))
    most = config.train.micro_batch_size or max(1, tokens // rank_positions(config))
    each = math.ceil((batch_size or config.train.batch_size) / config.data_ranks)
    passes = math.ceil(each / most)
    return passes, math.ceil(each / passes)


def splits_batches(config: Config) -> bool:
    """Whether the noise scale needs an occasional batch split, because a step has only one part."""
    return config.noise.enabled and config.data_ranks * micro_batch(config)[0] == 1


def rows_at(config: Config, batch_size: int) -> int:
    """Rows a pass. A compiled ramp has one shape for each stage on a GPU, and one in all where compiling is slow."""
    if config.compile is not True or not config.ramp.on:
        return micro_batch(config, batch_size)[1]
    if config.parallel.tune and config.launch.device == "cuda":
        # A last batch that was cut short takes the shape of a stage.
        stage = next((size for size in stage_sizes(config) if size >= batch_size), batch_size)
        config = replace(config, train=replace(config.train, batch_size=stage))
    rows = micro_batch(config)[1]
    return math.ceil(rows / 2) if splits_batches(config) else rows
