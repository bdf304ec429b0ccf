"""A rank's tensor memory, from the config alone. Imports no torch.

It counts what is alive at the few moments of a step that can be the peak, and takes the largest. Throughout, `size`
is the bytes of one activation: 4 in fp32, and otherwise 2.
"""

import bisect
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...model.shape import SHORT_CONTEXT, chunk_rows
from ..config import Config, RampConfig
from .layout import blocks_in_a_unit, context_degrees, rank_positions, shard_size, value_bytes
from .optimizer_cost import muon_cost, stored_bytes
from .strategy import Stage, memory_savers, stages, strategy

LEDGER = {"master weights": 4, "first moment": 4, "second moment": 4, "gradients": 4}  # bytes a parameter
# The CUDA context, NCCL's buffers and the allocator's fragmentation take the rest of a card.
USABLE_SHARE = 0.9

_FP32 = 4  # bytes
_WHOLE_LOGITS_COPIES = 3  # in fp32: the logits, their softmax and their gradient
_MOST_ROWS = 2**16  # that `largest_micro_batch` tries


@dataclass(frozen=True)
class Memory:
    """The bytes that one rank needs, by their use."""

    state: int  # its part of the weights, the moments and the gradients
    working_weights: int  # gathered or cast to 16 bits
    activations: int  # kept for backward
    loss: int
    peak: int  # less than their sum, where they do not all exist at once
    whole_gradients: int = 0  # beyond this rank's own part, where they are reduced once a step
    reserved: int = 0  # the peak, with what the allocator keeps for one of FSDP2's streams and cannot lend to others


def _attention_weights(config: Config) -> int:
    """Return the bytes of one token's attention weights in one block. Only the GPU's plain kernel holds them."""
    is_plain = config.train.attention == "math" and config.launch.device == "cuda" and not config.data.mask_documents
    return _FP32 * config.model.heads * config.model.seq_len if is_plain else 0


def _block_activations(config: Config, size: int) -> int:
    """Return the bytes that one block keeps of one token for backward, if it recomputes nothing."""
    shape = config.model
    if shape.architecture:
        costs = shape.architecture.costs
        at = (shape.width, shape.seq_len)
        return size * costs.activations.at(*at) + costs.other_bytes.at(*at) + _attention_weights(config)
    on_cpu = config.launch.device == "cpu"
    query_and_key_width = shape.query_width + shape.kv_width

    # Two norms' inputs and outputs, q, k and v, attention's output, gate and up, and their product.
    kept = size * (4 * shape.width + shape.query_width + shape.qkv_width + 3 * shape.mlp_width)

    # What attention keeps besides depends on its route; see model/attend.py.
    by_matmuls = on_cpu and size == 2 and config.precision != "fp16" and shape.seq_len <= SHORT_CONTEXT
    if by_matmuls:
        kept += size * shape.heads * shape.seq_len
    elif on_cpu and size == 2:
        kept += 2 * shape.qkv_width + 4 * shape.query_width  # attention runs in fp32
    kept += _attention_weights(config)

    if config.context_ranks > 1:  # attention keeps what it received, and the next projection what came back
        kept += size * shape.query_width
        if shape.qk_norm:
            kept += size * shape.qkv_width
    elif shape.qk_norm or not on_cpu or not (config.compile or by_matmuls):
        kept += size * query_and_key_width  # they are kept both before and after RoPE

    if not config.compile:
        kept += size * shape.mlp_width  # the SiLU, which compiled code recomputes
        if on_cpu and size == 2:  # its norm is not one kernel, and keeps two fp32 values
            normed_width = 2 * shape.width + (query_and_key_width if shape.qk_norm else 0)
            kept += (2 * _FP32 - size) * normed_width
    if config.precision == "fp8" and not config.fp8.emulate:
        kept -= shape.width + shape.mlp_width  # the projections' inputs take one byte, but attention's output is copied
    return kept


def _recomputed_block_activations(config: Config, size: int) -> int:
    """Return the bytes that a block keeps of one token under activation checkpointing."""
    shape = config.model
    kept_width = shape.width  # its input
    is_selective = strategy(config).recompute == "selective"
    if is_selective and shape.architecture:
        kept_width += shape.architecture.costs.products.at(shape.width, shape.seq_len)
    elif is_selective:  # and the results of attention and the projections
        kept_width += shape.qkv_width + shape.query_width + 2 * shape.mlp_width
        kept_width += shape.width if config.compile else 2 * shape.width
    return size * kept_width


class _Activations(NamedTuple):
    """The bytes of a pass's activations, at three moments. Backward goes from the last block to the first."""

    at_loss: int
    in_last_block: int
    in_first_block: int


def _activations(config: Config, tokens: int, size: int) -> _Activations:
    depth = config.model.depth
    recomputed_blocks = strategy(config).recomputed_blocks
    full_block = tokens * _block_activations(config, size)
    lean_block = tokens * _recomputed_block_activations(config, size)

    at_loss = recomputed_blocks * lean_block + (depth - recomputed_blocks) * full_block
    in_last_block = at_loss
    if recomputed_blocks == depth:  # the last block must make its activations again while all others are still kept
        in_last_block += full_block - lean_block
    return _Activations(at_loss, in_last_block, in_first_block=full_block)


def _loss(config: Config, tokens: int, size: int) -> int:
    """Return the bytes that the loss needs for the head's gradient and for one chunk; see model/loss.py."""
    shape = config.model
    table = shape.padded_vocab * shape.width
    if shape.architecture and not shape.architecture.is_head_plain:  # it has no chunks
        return _FP32 * table + tokens * shape.vocab_size * (2 * size + _WHOLE_LOGITS_COPIES * _FP32)
    logits = min(tokens, chunk_rows(shape.padded_vocab, config.launch.device)) * shape.padded_vocab

    head = _FP32 * table  # its gradient
    if config.launch.ranks == 1:
        head += _cast_bytes(size) * table

    # The softmax holds the logits and their gradient. Then the products hold that gradient alone.
    in_softmax = 2 * size * logits
    if size == 2 and not config.compile:
        in_softmax += _FP32 * logits
    in_products = size * logits
    if size == 2 and config.launch.device == "cpu":  # it has no product that adds into fp32
        in_products += (size + _FP32) * table
    return head + max(in_softmax, in_products)


def _cast_bytes(size: int) -> int:
    """Return the size of a weight's working copy on a lone rank. In fp32 it needs none."""
    return 0 if size == _FP32 else size


def _scratch(config: Config, tokens: int, size: int) -> int:
    """Return what one block's backward needs for a moment: the gradients of its activations and of its weights."""
    shape = config.model
    mlp_copies = 2
    if not config.compile:
        mlp_copies += 1
    if config.precision == "fp8":
        mlp_copies += 1
    per_token = size * (mlp_copies * shape.mlp_width + shape.width) + _attention_weights(config)
    per_weight = size if config.launch.ranks > 1 else size + _FP32
    return tokens * per_token + shape.block_matmul_parameters * per_weight


class _Weights(NamedTuple):
    """The bytes of working copies of weights, and of gradients in transit, at the moments of a pass."""

    working: int  # the copies that the forward pass leaves
    at_loss: int
    in_last_block: int
    in_first_block: int
    at_embedding: int


def _weights_with_fsdp(config: Config, several_passes: bool, size: int) -> _Weights:
    shape = config.model
    plan = strategy(config)
    block = shape.block_matmul_parameters
    table = shape.padded_vocab * shape.width
    head = 0 if shape.tie_embeddings else table
    stay_gathered = several_passes and not plan.reshard_after_backward

    gathered_blocks = 1 if plan.reshard_after_forward else shape.depth
    working = size * (table + head + block * gathered_blocks)

    # Backward begins. The head's gradient is on its way to the other ranks or, if it is tied, waits for the embedding.
    head_gradient = size * table if shape.tie_embeddings else _FP32 * head
    in_last_block = working + head_gradient
    if plan.reshard_after_forward:
        in_last_block += size * block  # the next block is prefetched
    if not stay_gathered:
        in_last_block -= size * head

    # Backward ends, with one unit's gradient or the embedding's being reduced.
    unit = block * blocks_in_a_unit(config)
    still_gathered = size * (shape.parameters if stay_gathered else table + unit)
    return _Weights(
        working=working,
        at_loss=working + size * head,
        in_last_block=in_last_block,
        in_first_block=still_gathered + _FP32 * unit,
        at_embedding=still_gathered + (size + _FP32) * table,
    )


def _weights_on_one_rank(config: Config, several_passes: bool, size: int) -> _Weights:
    shape = config.model
    table_gradient = _FP32 * shape.padded_vocab * shape.width
    # A block keeps its 16-bit weights for backward, unless it casts them again there.
    cast_blocks = shape.depth - strategy(config).recomputed_blocks
    if config.precision == "fp8" and config.compile:
        cast_blocks = 0
    working = _cast_bytes(size) * (
        shape.parameters if shape.architecture else shape.block_matmul_parameters * cast_blocks
    )
    embedding_gradients = 2 if several_passes or shape.tie_embeddings else 1  # one may have to be added to another
    return _Weights(
        working=working,
        at_loss=working,
        in_last_block=working + table_gradient,
        in_first_block=0,
        at_embedding=embedding_gradients * table_gradient,
    )


def _stage_memory(config: Config, stage: Stage) -> Memory:
    """Return a rank's memory at one of the run's batch sizes."""
    shape = config.model
    size = value_bytes(config)
    tokens = stage.rows * rank_positions(config)
    several_passes = stage.passes > 1
    has_fsdp = config.launch.ranks > 1

    # The weights, moments and gradients of this rank's own parameters.
    own_parameters = math.ceil(shape.parameters / shard_size(config))
    stored = own_parameters * stored_bytes(config) // shape.parameters
    own_gradients = _FP32 * own_parameters

    # Gradients that are reduced only once a step are whole until then.
    whole_gradients = 0
    if has_fsdp and several_passes and not strategy(config).reduce_each_micro_batch:
        whole_gradients = _FP32 * (shape.parameters - own_parameters)
    gradients = own_gradients + whole_gradients
    # They exist from the second pass on. In a first pass, they grow as the activations are freed.
    earlier_gradients = gradients if several_passes else 0

    activations = _activations(config, tokens, size)
    loss = _loss(config, tokens, size)
    scratch = _scratch(config, tokens, size)
    around_last_norm = 3 * tokens * shape.width * size
    if has_fsdp:
        weights = _weights_with_fsdp(config, several_passes, size)
    else:
        weights = _weights_on_one_rank(config, several_passes, size)

    at_loss = earlier_gradients + weights.at_loss + activations.at_loss + around_last_norm + loss
    in_last_block = earlier_gradients + weights.in_last_block + activations.in_last_block + scratch
    in_first_block = gradients + weights.in_first_block + activations.in_first_block + scratch
    at_embedding = gradients + weights.at_embedding
    in_optimizer = own_gradients + muon_cost(config).scratch
    peak = stored + max(at_loss, in_last_block, in_first_block, at_embedding, in_optimizer)

    # FSDP2 makes the gradients on a stream of their own, which keeps their memory even while there are none.
    idle = own_gradients if has_fsdp and not several_passes and config.launch.device == "cuda" else 0
    return Memory(
        state=stored + own_gradients,
        working_weights=weights.working,
        activations=activations.at_loss,
        loss=loss,
        peak=peak,
        whole_gradients=whole_gradients,
        reserved=max(peak, stored + idle + max(at_loss, in_last_block)),
    )


def rank_memory(config: Config) -> Memory:
    """Return a rank's memory, at whichever of the run's batch sizes needs the most."""
    return max((_stage_memory(config, stage) for stage in stages(config)), key=lambda memory: memory.peak)


def fits(config: Config, card_bytes: float) -> bool:
    """Whether a rank's peak fits in the usable share of a card of that size."""
    return rank_memory(config).peak <= USABLE_SHARE * card_bytes


def fits_with_its_cache(config: Config, card_bytes: float) -> bool:
    """Whether it fits, and so does all that the allocator keeps. If not, each step waits while that is given back."""
    return fits(config, card_bytes) and rank_memory(config).reserved <= card_bytes


def with_micro_batch(config: Config, rows: int) -> Config:
    return replace(config, train=replace(config.train, micro_batch_size=rows))


def largest_micro_batch(config: Config, card_bytes: float) -> int:
    """Return the most sequences in a pass that fit, with gradient accumulation, or 0 if not even one does."""

    def is_too_large(rows: int) -> bool:
        two_passes = replace(config.train, micro_batch_size=rows, batch_size=2 * rows * config.data_ranks)
        return not fits(replace(config, train=two_passes, ramp=RampConfig()), card_bytes)

    # The index of the first size that is too large is the number of sizes that fit.
    return bisect.bisect_left(range(1, _MOST_ROWS + 1), True, key=is_too_large)


def out_of_memory_advice(config: Config) -> str:
    """Return the message for a run that ran out of memory, with the changes that would save some."""
    rows = max(stage.rows for stage in stages(config))
    changes = []
    if rows > 1:
        changes.append(f"train.micro_batch_size={rows // 2}")
    changes += [f"{key}={str(value).lower()}" for key, value in memory_savers(config)]
    higher_degrees = [degree for degree in context_degrees(config) if degree > config.context_ranks]
    if rows == 1 and higher_degrees:
        changes.append(f"parallel.context={higher_degrees[0]}")
    changes.append("more ranks (launch.nproc)")
    return f"out of memory. Resume with {', or '.join(changes)}; `widthwise plan` says what fits."
