"""A rank's tensor memory, from the config alone. Imports no torch."""

from dataclasses import dataclass, replace

from ..model.shape import SHORT_CONTEXT, chunk_rows
from .config import Config
from .layout import micro_batch, reshards, shard_size
from .ramp import rows_at

LEDGER = {"master weights": 4, "first moment": 4, "second moment": 4, "gradients": 4}  # bytes a parameter
# The CUDA context, NCCL's buffers and the allocator's fragmentation take the rest of a card.
USABLE_SHARE = 0.9


@dataclass(frozen=True)
class Memory:
    """Bytes on one rank."""

    state: int
    working_weights: int  # gathered or cast to 16 bits
    activations: int  # kept for backward
    loss: int
    peak: int  # less than their sum, where they do not all exist at once


def _block_activations(config: Config, size: int) -> int:
    """Bytes a token that one block keeps for backward, with `size` bytes a value."""
    shape, on_cpu = config.model, config.launch.device == "cpu"
    rotated = shape.qkv_width - shape.kv_heads * shape.head_dim
    # Two norms' inputs and outputs, q, k and v, attention's output, gate and up, and their product.
    kept = size * (5 * shape.width + shape.qkv_width + 3 * shape.mlp_width)
    products = on_cpu and size == 2 and config.precision != "fp16" and shape.seq_len <= SHORT_CONTEXT
    if products:
        kept += size * shape.heads * shape.seq_len
    elif on_cpu and size == 2:
        kept += 2 * shape.qkv_width + 4 * shape.width  # attention runs in fp32
    if shape.qk_norm or not (config.compile or products):
        kept += size * rotated
    if not config.compile:
        kept += size * shape.mlp_width  # the SiLU, which compiled code recomputes
        if on_cpu:  # its norm is not one kernel, and keeps two fp32 values
            kept += (8 - size) * (2 * shape.width + shape.qk_norm * rotated)
    return kept


def rank_memory(config: Config) -> Memory:
    shape, shards, sharded = config.model, shard_size(config), config.launch.ranks > 1
    rows = rows_at(config, config.largest_batch)
    passes = -(-config.largest_batch // (rows * config.launch.ranks))
    tokens, size = rows * shape.seq_len, 4 if config.precision == "fp32" else 2
    block, table = shape.block_matmul_parameters, shape.padded_vocab * shape.width
    tables = table if shape.tie_embeddings else 2 * table
    held = -(-shape.parameters // shards)
    recompute = config.parallel.activation_checkpointing

    one_block = tokens * _block_activations(config, size)
    stream = tokens * shape.width * size
    activations = (shape.depth - 1) * stream + one_block if recompute else shape.depth * one_block
    if sharded:
        working = size * (tables + block * (min(3, shape.depth) if reshards(config) else shape.depth))
    else:
        working = (4 - size) * block * (1 if recompute else shape.depth)

    logits = min(tokens, chunk_rows(shape.padded_vocab, config.launch.device)) * shape.padded_vocab
    softmax = logits * (2 * size + (0 if config.compile or size == 4 else 4))
    product = logits * size + table * (size + (4 if config.launch.device == "cpu" and size == 2 else 0))
    loss = table * (4 + (0 if sharded else 4 - size)) + max(softmax, product)

    # Gradients exist from the second pass on; in a first pass they grow as activations are freed.
    earlier = 4 * held if passes > 1 else 0
    scratch = 3 * tokens * shape.mlp_width * size + block * (size + (8 if sharded else 4))
    kept = activations - (one_block if recompute else 0)
    moments = (
        earlier + working + kept + 4 * stream + loss,  # at the loss
        earlier + working + activations + stream + table * (size if sharded else 4) + scratch,  # in the last block
        4 * held + (tables * (size + 4) if sharded else 4 * table * (1 + (passes > 1 or tables == table))),
    )
    return Memory(sum(LEDGER.values()) * held, working, activations, loss, 12 * held + max(moments))


def fits(config: Config, card_bytes: float) -> bool:
    return rank_memory(config).peak <= USABLE_SHARE * card_bytes


def with_micro_batch(config: Config, rows: int) -> Config:
    return replace(config, train=replace(config.train, micro_batch_size=rows))


def largest_micro_batch(config: Config, card_bytes: float) -> int:
    """The most sequences a pass that fit, with accumulation; 0 if not even one does."""
    low, high = 0, 2**16
    while low < high:
        rows = (low + high + 1) // 2
        trial = replace(config.train, micro_batch_size=rows, batch_size=2 * rows * config.launch.ranks)
        low, high = (rows, high) if fits(replace(config, train=trial), card_bytes) else (low, rows - 1)
    return low


def out_of_memory_advice(config: Config) -> str:
    _, rows = micro_batch(config)
    changes = [f"train.micro_batch_size={rows // 2}"] if rows > 1 else []
    if not config.parallel.activation_checkpointing:
        changes.append("parallel.activation_checkpointing=true")
    if shard_size(config) < config.launch.ranks:
        changes.append("parallel.sharding=full")
    if config.launch.ranks > 1 and not reshards(config):
        changes.append("parallel.reshard_after_forward=true")
    changes.append("more ranks (launch.nproc)")
    return f"out of memory. Resume with {', or '.join(changes)}; `widthwise plan` says what fits."
