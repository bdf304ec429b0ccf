"""How a config divides its work among ranks and passes. Imports no torch.

A pass is the forward and backward of one micro-batch, and a row is one sequence in it.
"""

import math
from dataclasses import replace

from ..config import Config
from ..config.batch_sizes import stage_sizes

_SHORTEST_PART = 4096  # positions of a split sequence; fewer would leave a GPU's matrix products too small
_FP8_MULTIPLE = 16  # fp8 products need sizes that are multiples of this
_RESHARD_ABOVE = 2e9  # parameters, from which reshard_after_forward=auto is true
_UNIT_PARAMETERS = 2**25  # up to which blocks share one of FSDP2's units
_FEWEST_UNITS = 3  # so that most of the traffic still overlaps with other blocks' work

MOST_PASS_TOKENS = 2**16  # more in one pass gain nothing
# The default micro-batch has this many tokens x width x depth: about 16 GB of activations on a GPU, and 2 GB on a CPU.
_GPU_ACTIVATIONS = 2**29
_CPU_ACTIVATIONS = 2**25


def value_bytes(config: Config) -> int:
    """Return the size of one activation, or of one gathered weight."""
    return 4 if config.precision == "fp32" else 2


def shard_size(config: Config) -> int:
    """Return the number of ranks that share one copy of the training state."""
    if config.parallel.sharding == "hybrid":
        return config.parallel.shard_size or config.launch.nproc or 1
    return 1 if config.parallel.sharding == "replicated" else config.launch.ranks  # until it is tuned, auto is full


def rank_positions(config: Config) -> int:
    """Return how many positions of each sequence one rank takes."""
    return config.model.seq_len // config.context_ranks


def context_degrees(config: Config) -> list[int]:
    """Return the possible values of parallel.context: those that divide the key-value heads, ranks and length."""
    if config.model.architecture:  # its attention is not ours to split
        return [1]
    length = config.model.seq_len
    if config.precision == "fp8":
        length //= _FP8_MULTIPLE
    most = math.gcd(config.model.kv_heads, config.launch.ranks, length)
    return [degree for degree in range(1, most + 1) if most % degree == 0]


def tunable_degrees(config: Config) -> list[int]:
    """Return the values of parallel.context that may be chosen unasked, because they leave each rank a long part."""
    length = config.model.seq_len
    return [degree for degree in context_degrees(config) if degree == 1 or length // degree >= _SHORTEST_PART]


def reshards(config: Config) -> bool:
    """Whether a block's gathered weights are freed after forward, and gathered again for backward."""
    asked = config.parallel.reshard_after_forward
    if asked == "auto":
        return config.model.parameters > _RESHARD_ABOVE
    return bool(asked)


def blocks_in_a_unit(config: Config) -> int:
    """Return how many neighbouring blocks are gathered and reduced together.

    Each unit costs the host about two milliseconds in a pass, which a small block's work on a GPU does not hide.
    """
    shape = config.model
    if shape.architecture or reshards(config):  # another model may skip a block, and resharding is there to save memory
        return 1
    return max(1, min(_UNIT_PARAMETERS // shape.block_matmul_parameters, shape.depth // _FEWEST_UNITS))


def _default_most_rows(config: Config) -> int:
    activations = _GPU_ACTIVATIONS if config.launch.device == "cuda" else _CPU_ACTIVATIONS
    tokens = min(MOST_PASS_TOKENS, activations // (config.model.width * config.model.depth))
    return max(1, tokens // rank_positions(config))


def micro_batch(config: Config, batch_size: int | None = None) -> tuple[int, int]:
    """Return each rank's passes in a step, and its rows in a pass. Rows beyond the batch are unscored padding."""
    most_rows = config.train.micro_batch_size or _default_most_rows(config)
    rank_rows = math.ceil((batch_size or config.train.batch_size) / config.data_ranks)
    passes = math.ceil(rank_rows / most_rows)
    rows = math.ceil(rank_rows / passes)  # as even as can be, for the least padding
    return passes, rows


def splits_batches(config: Config) -> bool:
    """Whether the noise scale needs an occasional batch split, because a step has only one part."""
    passes, _ = micro_batch(config)
    return config.noise.enabled and config.data_ranks * passes == 1


def rows_at(config: Config, batch_size: int) -> int:
    """Return the rows in a pass, for a batch of that size.

    Each new number of rows is compiled anew. So a compiled ramp has one for each stage on a GPU, and on a CPU, where
    compiling is slow, one for the whole run.
    """
    if config.compile is not True or not config.ramp.on:
        _, rows = micro_batch(config, batch_size)
        return rows
    if config.parallel.tune and config.launch.device == "cuda":
        # A last batch that was cut short takes the shape of a stage.
        stage_size = next((size for size in stage_sizes(config) if size >= batch_size), batch_size)
        config = replace(config, train=replace(config.train, batch_size=stage_size))
    _, rows = micro_batch(config)
    # If some steps must be halved to measure the noise scale, all are, so that they keep one shape.
    return math.ceil(rows / 2) if splits_batches(config) else rows
