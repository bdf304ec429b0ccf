"""Validation loss and text samples. Every rank must call these together."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
import torch.nn.functional as F

from ..model.decoder import Decoder
from ..model.loss import IGNORE
from .data.batches import Batch, Sequences
from .parallel import fsdp
from .parallel.world import World
from .tracking.corpus import Split

_SHORTEST_PADDED = 256


@contextmanager
def _inference(model: Decoder) -> Iterator[None]:
    if model.fp8:
        model.fp8.begin_step()  # a resumed run may have no scales yet
    # Eager, because a second graph would take longer to compile than these passes take to run.
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yield
    fsdp.release(model)


def spread_ids(sequences: Sequences, most_tokens: int) -> np.ndarray:
    """All of the split, or evenly spaced sequences of it if it is longer than `most_tokens`."""
    count = min(sequences.count, max(1, most_tokens // sequences.seq_len))
    return np.arange(count) * sequences.count // count


def _summed_loss(model: Decoder, batch: Batch, world: World) -> float:
    total = torch.zeros((), dtype=torch.float64, device=world.device)
    with _inference(model):
        for tokens, targets in zip(*batch, strict=True):
            total += model(tokens, targets).token_loss.sum(dtype=torch.float64)
    return world.sum(total).item()


def summed_loss(model: Decoder, sequences: Sequences, ids: np.ndarray, rows: int, world: World) -> float:
    return _summed_loss(model, sequences.share(ids, rows, world).to(world.device), world)


def _batch_loss(model: Decoder, batch: Batch, world: World) -> float:
    """The mean over the scored tokens, as a step reports it. It may be called between a step's backward and update."""
    maxima = model.fp8.seen if model.fp8 else None
    total = _summed_loss(model, batch, world)
    if model.fp8 and maxima is not None:
        model.fp8.seen = maxima
    return total / max(1, world.sum((batch.targets != IGNORE).sum()).item())


def validation_loss(model: Decoder, sequences: Sequences, most_tokens: int, rows: int, world: World) -> float:
    ids = spread_ids(sequences, most_tokens)
    return summed_loss(model, sequences, ids, rows, world) / (len(ids) * sequences.seq_len)


def validation_metrics(
    model: Decoder,
    sources: Sequence[Sequences],
    most_tokens: int,
    rows: int,
    world: World,
    splits: Sequence[Split] = (),
) -> dict[str, float]:
    """Each source's loss, where there are several, and their mean by share: that of `splits`, if they are given."""
    losses = {
        split: validation_loss(model, one, most_tokens // len(sources), rows, world)
        for split, one in zip(splits or [one.splits[0] for one in sources], sources, strict=True)
    }
    each = {f"val/loss/{split.name}": loss for split, loss in losses.items() if len(sources) > 1}
    return {"val/loss": sum(split.share * loss for split, loss in losses.items()), **each}


def generate(
    model: Decoder,
    prompt: list[int],
    length: int,
    vocab: int,
    seed: int,
    world: World,
    temperature: float = 0.7,
    top_k: int | None = None,
    stop: int | None = None,
) -> list[int]:
    """Up to `length` more tokens, drawn from the first `vocab` ids, and ending before `stop`."""
    random = torch.Generator(world.device).manual_seed(seed)
    tokens = torch.tensor([prompt], device=world.device)
    top_k = min(vocab, top_k or vocab) if temperature else 1
    with _inference(model), _unmasked(model):
        for _ in range(length):
            logits = _next_logits(model, tokens)[:, :vocab].float().nan_to_num(0, 0, 0)
            logits[logits < logits.topk(top_k).values[:, -1:]] = -torch.inf
            chosen = torch.multinomial((logits / (temperature or 1)).softmax(-1), 1, generator=random)
            if stop is not None and chosen.item() == stop:
                break
            tokens = torch.cat((tokens, chosen), dim=1)
    return tokens[0, len(prompt) :].tolist()


def _next_logits(model: Decoder, tokens: torch.Tensor) -> torch.Tensor:  # [1, any length] -> [1, V]
    seen = tokens[:, -model.shape.seq_len :]
    length = seen.shape[1]
    if seen.is_cuda:  # cuDNN plans anew for each shape; attention is causal, so padding at the end changes nothing
        padded = min(model.shape.seq_len, max(_SHORTEST_PADDED, 1 << (length - 1).bit_length()))
        seen = F.pad(seen, (0, padded - length))
    return model(seen)[:, length - 1]


@contextmanager
def _unmasked(model: Decoder) -> Iterator[None]:
    """The fused kernel would compile anew for each length."""
    end, model.document_end = model.document_end, None
    try:
        yield
    finally:
        model.document_end = end
