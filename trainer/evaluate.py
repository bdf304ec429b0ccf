"""Validation loss and text samples. Every rank must call these together."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from ..model.decoder import Decoder
from ..model.kv_cache import key_value_cache
from ..model.loss import IGNORE
from .data.loading.batches import Batch, Sequences
from .parallel import fsdp
from .parallel.world import World
from .run import phase
from .run.corpus import Split
from .run.phase import Phase


@contextmanager
def inference(model: Decoder) -> Iterator[None]:
    if model.fp8:
        model.fp8.begin_step()  # a resumed run may have no scales yet
    # Eager, because a second graph would take longer to compile than these passes take to run.
    with phase.during(Phase.EVALUATING), torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yield
    fsdp.release(model)


def spread_ids(sequences: Sequences, most_tokens: int) -> np.ndarray:
    """All of the split, or evenly spaced sequences of it if it is longer than `most_tokens`."""
    count = min(sequences.count, max(1, most_tokens // sequences.seq_len))
    return np.arange(count) * sequences.count // count


def _summed_loss(model: Decoder, batch: Batch, world: World) -> float:
    total = torch.zeros((), dtype=torch.float64, device=world.device)
    with inference(model):
        for inputs in batch.micro_batches():
            total += model(*inputs).token_loss.sum(dtype=torch.float64)
    return world.sum(total).item()


def summed_loss(model: Decoder, sequences: Sequences, ids: np.ndarray, rows: int, world: World) -> float:
    return _summed_loss(model, sequences.share(ids, rows, world).to(world.device), world)


def batch_loss(model: Decoder, batch: Batch, world: World) -> float:
    """The mean over the scored tokens, as a step reports it. It may be called between a step's backward and update."""
    maxima = model.fp8.seen if model.fp8 else None
    total = _summed_loss(model, batch, world)
    if model.fp8 and maxima is not None:
        model.fp8.seen = maxima
    return total / max(1, world.sum((batch.targets != IGNORE).sum()).item())


def validation_loss(model: Decoder, sequences: Sequences, most_tokens: int, rows: int, world: World) -> float:
    return batch_loss(model, sequences.share(spread_ids(sequences, most_tokens), rows, world).to(world.device), world)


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
    stop: int | Collection[int] | None = None,
) -> list[int]:
    """Up to `length` more tokens, drawn from the first `vocab` ids, and ending before any `stop`.

    When the context is full, it goes on from the newer half.
    """
    random, stops = torch.Generator(world.device).manual_seed(seed), [stop] if isinstance(stop, int) else stop
    room, top_k = min(model.shape.max_context, len(prompt) + length), min(vocab, top_k or vocab) if temperature else 1
    tokens = torch.tensor([prompt], device=world.device)
    unseen, seen = tokens[:, -room:], 0
    with inference(model), key_value_cache(model, room):
        for _ in range(length):
            if seen + unseen.shape[1] > room:
                unseen, seen = tokens[:, -max(1, room // 2) :], 0
            model.first_position, seen = seen, seen + unseen.shape[1]
            logits = model(unseen)[:, -1, :vocab].float().nan_to_num(0, 0, 0)
            logits[logits < logits.topk(top_k).values[:, -1:]] = -torch.inf
            unseen = torch.multinomial((logits / (temperature or 1)).softmax(-1), 1, generator=random)
            if stops and unseen.item() in stops:
                break
            tokens = torch.cat((tokens, unseen), dim=1)
    return tokens[0, len(prompt) :].tolist()


def opening_prompt(sequences: Sequences) -> list[int]:
    """A prompt from the first sequence: its first words, or a conversation up to the first answer."""
    tokens, targets, _ = sequences.example(0)
    return tokens[: int(np.argmax(targets != IGNORE)) + 1 if sequences.splits[0].packed else 24].tolist()
