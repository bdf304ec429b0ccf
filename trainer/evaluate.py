"""Validation loss and text samples. Every rank must call these together."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from ..model.decoder import Decoder
from . import parallel
from .data.batches import Sequences
from .world import World


@contextmanager
def _inference(model: Decoder) -> Iterator[None]:
    if model.fp8:
        model.fp8.begin_step()  # a resumed run may have no scales yet
    # Eager, because a second graph would take longer to compile than these passes take to run.
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yield
    parallel.release(model)


def validation_loss(model: Decoder, sequences: Sequences, most_tokens: int, rows: int, world: World) -> float:
    """The mean over the split, or over evenly spaced sequences of it if it is longer than `most_tokens`."""
    count = min(sequences.count, max(1, most_tokens // sequences.seq_len))
    ids = np.arange(count) * sequences.count // count
    total = torch.zeros((), dtype=torch.float64, device=world.device)
    with _inference(model):
        for tokens, targets in zip(*sequences.share(ids, rows, world).to(world.device), strict=True):
            total += model(tokens, targets).token_loss.sum(dtype=torch.float64)
    return world.sum(total).item() / (count * sequences.seq_len)


def generate(
    model: Decoder, prompt: list[int], length: int, vocab: int, seed: int, world: World, temperature: float = 0.7
) -> list[int]:
    """`length` more tokens, drawn from the first `vocab` ids."""
    random = torch.Generator(world.device).manual_seed(seed)
    tokens = torch.tensor([prompt], device=world.device)
    with _inference(model):
        for _ in range(length):
            logits = model(tokens[:, -model.shape.seq_len :])[:, -1, :vocab].float().nan_to_num(0, 0, 0)
            chosen = torch.multinomial((logits / temperature).softmax(-1), 1, generator=random)
            tokens = torch.cat((tokens, chosen), dim=1)
    return tokens[0, len(prompt) :].tolist()
