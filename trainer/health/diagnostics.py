"""Why a step spiked, and how each layer is moving. Every rank must call those with tensors together."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.loading.batches import Loader, Sequences
from ..optim import AdamW
from ..parallel.world import World
from ..tokenizer import Tokenizer

_SHOWN = 3
_EXCERPT = 200  # tokens
_MEMORY = 0.7
_COUNTED_TOKENS, _COUNTED_SEQUENCES = 2**20, 1024


def by_layer(norms: dict[str, float]) -> dict[str, float]:
    """Norms by parameter, joined into `blocks.3.mlp` and the like."""
    parts = defaultdict(list)
    for name, norm in norms.items():
        parts[".".join(name.removesuffix(".weight").split(".")[:3]).removesuffix("_norm")].append(norm)
    return {layer: math.hypot(*values) for layer, values in parts.items()}


def follow_layers(usual: dict[str, float], now: dict[str, float]) -> dict[str, float]:
    """The running mean of each layer's gradient norm, after one more reading."""
    return {layer: _MEMORY * usual.get(layer, norm) + (1 - _MEMORY) * norm for layer, norm in now.items()}


def grown_layers(usual: dict[str, float], now: dict[str, float]) -> list[dict[str, Any]]:
    growth = {
        layer: (norm / usual[layer] if usual.get(layer) else 0.0) if math.isfinite(norm) else math.inf
        for layer, norm in now.items()
    }
    worst = sorted(growth, key=lambda layer: -growth[layer])[:_SHOWN]
    return [{"layer": layer, "grad_norm": now[layer], "growth": growth[layer]} for layer in worst]


def worst_sequences(
    row_losses: Tensor, ids: np.ndarray, sequences: Sequences, tokenizer: Tokenizer, world: World
) -> list[dict[str, Any]]:
    """The batch's highest losses, from each rank's summed loss a row."""
    losses = row_losses.new_zeros(len(ids))
    own = losses[world.data_rank :: world.data_size]
    counts = [
        len(sequences.scored(index)) if sequences.split_of(index).packed else sequences.seq_len
        for index in ids[world.data_rank :: world.data_size].tolist()
    ]
    own.copy_(row_losses[: len(own)] / row_losses.new_tensor(counts))
    worst = world.sum(losses).nan_to_num(math.inf, math.inf).topk(min(_SHOWN, len(ids)))
    return [
        {
            "sequence": (index := int(ids[row])),
            "loss": loss,
            "source": sequences.source(index),
            "excerpt": tokenizer.decode(sequences.read(index)[:_EXCERPT]),
        }
        for loss, row in zip(worst.values.tolist(), worst.indices.tolist(), strict=True)
    ]


def unigram_loss(loader: Loader, cursor: int) -> float:
    """The entropy of the tokens' frequencies, in the sequences from that cursor on."""
    sequences = loader.sequences
    count = min(_COUNTED_SEQUENCES, sequences.count, math.ceil(_COUNTED_TOKENS / sequences.seq_len))
    ids = loader.ids(cursor, count).tolist()
    read = [sequences.scored(one) if sequences.split_of(one).packed else sequences.read(one) for one in ids]
    counts = np.bincount(np.concatenate(read))
    shares = counts[counts > 0] / counts.sum()
    return float(-(shares * np.log(shares)).sum())


@torch.no_grad()
def update_ratios(optimizer: AdamW, weight_norms: dict[str, float]) -> dict[str, float]:
    """Each layer's last update over its weight, as metrics. Norm gains would swamp it, and are left out."""
    updates, matrices = optimizer.update_norms(), [n for n, p in optimizer.parameters.items() if p.ndim > 1]
    moved, size = (by_layer({name: norms[name] for name in matrices}) for norms in (updates, weight_norms))
    return {f"update_ratio/{layer}": moved[layer] / size[layer] for layer in moved if size[layer]}
