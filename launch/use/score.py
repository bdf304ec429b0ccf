"""`widthwise eval`: loss, perplexity and bits per byte."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from tqdm import tqdm

from ...trainer import evaluate
from ...trainer.checkpoint import Checkpoint
from ...trainer.config import Trait, keys_with
from ...trainer.data.batches import Sequences
from ...trainer.data.prepare import inputs, tokenized
from ...trainer.parallel.layout import micro_batch
from ..config.compose import Request, compose, override_values
from ..config.resolve import overridden
from ..stored import corpus_of, find_run, whole_checkpoint
from ..terminal.table import table
from .loading import ONE_DEVICE, for_inference, load_model, step_of

_READING = (
    *("format", "encoding", "text_column", "separator", "quoted", "skip_lines", "config", "val_split"),
    *("document_separator", "bad_characters", "token_type", "as_is"),
)


def _figures(nats: float, tokens: float, size: float) -> dict[str, float]:
    loss = nats / tokens
    bits = nats / math.log(2) / size if size else math.nan
    return {"loss": loss, "perplexity": math.exp(loss) if loss < 700 else math.inf, "bits_per_byte": bits}


def score(name: str, overrides: tuple[str, ...] = (), step: int | None = None) -> dict[str, Any]:
    """On the sequences that the run validated on or, given data.val, on all of that."""
    folder, changes = find_run(name), override_values(overrides)
    saved, tokenizer, other_text = folder.config(), folder.tokenizer(), "data.val" in changes
    # How the run's own files were read says nothing about another.
    defaults = {f"data.{key}": value for key, value in compose(Request())["data"].items() if key in _READING}
    config = overridden(
        saved, ONE_DEVICE | (defaults if other_text else {}) | changes, keys_with(Trait.EVAL), "in eval"
    )
    config, path = for_inference(config, "precision" in changes), whole_checkpoint(folder, step, "--step")
    if other_text:
        splits = tokenized(inputs(config.data, "val"), tokenizer)
    else:
        corpus = corpus_of(folder, saved, replace(config, data=replace(saved.data, cache=config.data.cache)))
        splits = list(corpus._vals_at(Checkpoint(path).progress().tokens // saved.model.seq_len))
    model, world = load_model(path, config)
    model.document_end = tokenizer.end if config.data.mask_documents else None
    rows = micro_batch(config)[1]
    sources: list[dict[str, Any]] = []
    for split in splits:
        tail = other_text or not split.sequences(config.model.seq_len)
        sequences = Sequences(split, config.model.seq_len, tail=tail, vocab_size=tokenizer.vocab_size)
        whole = other_text and "eval.tokens" not in changes
        ids = evaluate.spread_ids(sequences, 2**62 if whole else config.eval.tokens // len(splits))
        nats, tokens, size = 0.0, 0, 0
        for some in tqdm(np.split(ids, range(rows, len(ids), rows)), desc=f"Scoring {split.name}", delay=2):
            nats += evaluate.summed_loss(model, sequences, some, len(some), world)
            targets = np.concatenate([sequences.read(index)[1:] for index in some.tolist()])
            tokens, size = tokens + len(targets), size + tokenizer.bytes_in(targets)
        counts = {"tokens": tokens, "bytes": size}
        sources.append({"name": split.name, "share": split.share, **_figures(nats, tokens, size), **counts})
    loss = sum(one["share"] * one["loss"] for one in sources)
    bytes_a_token = sum(one["share"] * one["bytes"] / one["tokens"] for one in sources)
    totals = {key: sum(one[key] for one in sources) for key in ("tokens", "bytes")}
    return {
        "dir": str(folder.path),
        "step": step_of(path),
        **_figures(loss, 1, bytes_a_token),
        **totals,
        "sources": sources,
    }


def describe_score(result: dict[str, Any]) -> str:
    shown = [*result["sources"], {**result, "name": "all"}] if len(result["sources"]) > 1 else result["sources"]
    rows = [
        [
            one["name"],
            f"{one['loss']:.4f}",
            f"{one['perplexity']:,.2f}",
            f"{one['bits_per_byte']:.4f}",
            f"{one['tokens']:,}",
        ]
        for one in shown
    ]
    return table([f"At step {result['step']:,}", "loss", "perplexity", "bits per byte", "tokens"], rows)
