"""How a config divides its work: shards a copy, and rows a pass. Imports no torch."""

import math
from dataclasses import replace

from ..config import Config
from ..config.batch_sizes import _stage_sizes


def shard_size(config: Config) -> int:
    """The ranks that share one copy of the training state."""
    if config.parallel.sharding == "hybrid":
        return config.parallel.shard_size or config.launch.nproc or 1
    return config.launch.ranks if config.parallel.sharding == "full" else 1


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
    most = config.train.micro_batch_size or max(1, tokens // shape.seq_len)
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
        stage = next((size for size in _stage_sizes(config) if size >= batch_size), batch_size)
        config = replace(config, train=replace(config.train, batch_size=stage))
    rows = micro_batch(config)[1]
    return math.ceil(rows / 2) if splits_batches(config) else rows
