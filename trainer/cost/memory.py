"""A rank's tensor memory, from the config alone. Imports no torch."""

import math
from dataclasses import dataclass, replace

from ...model.shape import SHORT_CONTEXT, chunk_rows
from ..config import Config, RampConfig
from .layout import context_degrees, rank_positions, shard_size
from .optimizer_cost import muon_cost, stored_bytes
from .strategy import Stage, memory_savers, stages, strategy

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
    whole_gradients: int = 0  # beyond this rank's own part, where they are reduced once a step


def _attention_weights(config: Config) -> int:
    """Bytes a token. Only the plain kernel holds them."""
    plain = config.train.attention == "math" and config.launch.device == "cuda" and not config.data.mask_documents
    return 4 * config.model.heads * config.model.seq_len if plain else 0


def _block_activations(config: Config, size: int) -> int:
    """Bytes a token that one block keeps for backward, with `size` bytes a value."""
    shape, on_cpu = config.model, config.launch.device == "cpu"
    rotated = shape.qkv_width - shape.kv_heads * shape.head_dim
    # Two norms' inputs and outputs, q, k and v, attention's output, gate and up, and their product.
    kept = size * (4 * shape.width + shape.query_width + shape.qkv_width + 3 * shape.mlp_width)
    products = on_cpu and size == 2 and config.precision != "fp16" and shape.seq_len <= SHORT_CONTEXT
    if products:
        kept += size * shape.heads * shape.seq_len
    elif on_cpu and size == 2:
        kept += 2 * shape.qkv_width + 4 * shape.query_width  # attention runs in fp32
    if config.context_ranks > 1:  # attention keeps what it received, and the next projection what came back
        kept += size * (shape.query_width + (shape.qkv_width if shape.qk_norm else 0))
    elif shape.qk_norm or not on_cpu or not (config.compile or products):
        kept += size * rotated
    if not config.compile:
        kept += size * shape.mlp_width  # the SiLU, which compiled code recomputes
        if on_cpu:  # its norm is not one kernel, and keeps two fp32 values
            kept += (8 - size) * (2 * shape.width + shape.qk_norm * rotated)
    if config.precision == "fp8" and not config.fp8.emulate:
        kept -= shape.width + shape.mlp_width  # the projections' inputs take one byte, but attention's output is copied
    return kept + _attention_weights(config)


def _activations(config: Config, size: int) -> tuple[int, int, int]:
    """Bytes a token: kept by all blocks, then while backward is in the last block, and in the first."""
    shape, how, whole = config.model, strategy(config), _block_activations(config, size)
    lean = size * shape.width  # a recomputed block keeps its input
    if how.recompute == "selective":  # and here the results of attention and the projections
        lean += size * ((1 if config.compile else 2) * shape.width + 2 * shape.mlp_width)
        lean += size * (shape.query_width + shape.qkv_width)
    kept = how.recomputed_blocks * lean + (shape.depth - how.recomputed_blocks) * whole
    return kept, kept + (whole - lean) * (how.recomputed_blocks == shape.depth), whole


def _loss(config: Config, tokens: int, size: int) -> int:
    shape, on_cpu = config.model, config.launch.device == "cpu"
    table = shape.padded_vocab * shape.width
    logits = min(tokens, chunk_rows(shape.padded_vocab, config.launch.device)) * shape.padded_vocab
    softmax = logits * (2 * size + (0 if config.compile or size == 4 else 4))
    product = logits * size + (table * (size + 4) if on_cpu and size == 2 else 0)
    return table * (4 + (0 if config.launch.ranks > 1 else 4 - size)) + max(softmax, product)


def _scratch(config: Config, tokens: int, size: int) -> int:
    """What one block's backward needs for a moment: the gradients of its activations and of its weights."""
    shape = config.model
    mlp_copies = 2 + (not config.compile) + (config.precision == "fp8")
    a_token = size * (mlp_copies * shape.mlp_width + shape.width) + _attention_weights(config)
    return tokens * a_token + shape.block_matmul_parameters * (size if config.launch.ranks > 1 else size + 4)


def _stage_memory(config: Config, stage: Stage) -> Memory:
    shape, how, several = config.model, strategy(config), stage.passes > 1
    tokens, size = stage.rows * rank_positions(config), 4 if config.precision == "fp32" else 2
    block, table = shape.block_matmul_parameters, shape.padded_vocab * shape.width
    head = 0 if shape.tie_embeddings else table
    held, whole = math.ceil(shape.parameters / shard_size(config)), 0
    kept, in_last_block, in_first_block = (tokens * each for each in _activations(config, size))
    loss, scratch = _loss(config, tokens, size), _scratch(config, tokens, size)

    # Besides gradients and activations: at the loss, in backward's first block and its last, and at the embedding.
    if config.launch.ranks > 1:
        stay = several and not how.reshard_after_backward
        whole = 4 * (shape.parameters - held) if several and not how.reduce_each_micro_batch else 0
        working = size * (table + head + block * (1 if how.reshard_after_forward else shape.depth))
        left = size * (shape.parameters if stay else table + block)
        prefetched, freed = size * block * how.reshard_after_forward, size * head * (not stay)
        head_gradient = 4 * head or size * table  # on its way to the other ranks or, if tied, waiting
        weights = (working + size * head, working + prefetched - freed + head_gradient, left + 4 * block)
        at_embedding = left + table * (size + 4)
    else:
        cast = 0 if config.precision == "fp8" and config.compile else shape.depth - how.recomputed_blocks
        working = (4 - size) * block * cast
        weights = (working, working + 4 * table, 0)
        at_embedding = 4 * table * (1 + (several or not head))
    # Gradients exist from the second pass on; in a first pass they grow as activations are freed.
    gradients = 4 * held + whole
    earlier = gradients if several else 0
    moments = (
        earlier + weights[0] + kept + 3 * tokens * shape.width * size + loss,
        earlier + weights[1] + in_last_block + scratch,
        gradients + weights[2] + in_first_block + scratch,
        gradients + at_embedding,
        4 * held + muon_cost(config).scratch,
    )
    stored = held * stored_bytes(config) // shape.parameters
    return Memory(stored + 4 * held, working, kept, loss, stored + max(moments), whole)


def rank_memory(config: Config) -> Memory:
    """At the batch size of the run that needs the most."""
    return max((_stage_memory(config, stage) for stage in stages(config)), key=lambda memory: memory.peak)


def fits(config: Config, card_bytes: float) -> bool:
    return rank_memory(config).peak <= USABLE_SHARE * card_bytes


def with_micro_batch(config: Config, rows: int) -> Config:
    return replace(config, train=replace(config.train, micro_batch_size=rows))


def largest_micro_batch(config: Config, card_bytes: float) -> int:
    """The most sequences a pass that fit, with accumulation; 0 if not even one does."""
    low, high, steady = 0, 2**16, replace(config, ramp=RampConfig())
    while low < high:
        rows = (low + high + 1) // 2
        trial = replace(config.train, micro_batch_size=rows, batch_size=2 * rows * config.data_ranks)
        low, high = (rows, high) if fits(replace(steady, train=trial), card_bytes) else (low, rows - 1)
    return low


def out_of_memory_advice(config: Config) -> str:
    rows = max(stage.rows for stage in stages(config))
    changes = [f"train.micro_batch_size={rows // 2}"] if rows > 1 else []
    changes += [f"{key}={str(value).lower()}" for key, value in memory_savers(config)]
    if rows == 1 and (higher := [n for n in context_degrees(config) if n > config.context_ranks]):
        changes.append(f"parallel.context={higher[0]}")
    changes.append("more ranks (launch.nproc)")
    return f"out of memory. Resume with {', or '.join(changes)}; `widthwise plan` says what fits."
