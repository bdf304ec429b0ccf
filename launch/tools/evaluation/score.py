"""`widthwise eval`: loss, perplexity and bits per byte."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ....model.decoder import Decoder
from ....model.loss import IGNORE
from ....trainer import evaluate
from ....trainer.checkpoint import Checkpoint
from ....trainer.config import Config, Trait
from ....trainer.cost.layout import micro_batch
from ....trainer.data.loading.batches import Sequences
from ....trainer.data.tokens.cache.shards import Shards
from ....trainer.data.tokens.chats import packing
from ....trainer.data.tokens.opening import inputs
from ....trainer.data.tokens.prepare import prepare, tokenized
from ....trainer.errors import UserError
from ....trainer.parallel.world import World
from ....trainer.run.corpus import Split
from ...config import unused
from ...config.compose import default_values
from ...config.inherit import learned_template
from ...config.request import override_values
from ...stored.tokens import corpus_of
from ...terminal.output import printable, say
from ...terminal.table import table
from ..loading import ChosenModel, choose_model, load_model
from .positions import in_ranges, within_documents

_READING = (
    *("format", "encoding", "text_column", "separator", "quoted", "skip_lines", "config", "val_split"),
    *("document_separator", "bad_characters", "token_type", "as_is"),
)


def _figures(nats: float, tokens: float, size: float) -> dict[str, float]:
    loss = nats / tokens
    bits = nats / math.log(2) / size if size else math.nan
    return {"loss": loss, "perplexity": math.exp(loss) if loss < 700 else math.inf, "bits_per_byte": bits}


def _own_splits(chosen: ChosenModel, config: Config) -> list[Split]:
    """What the run validated on, or would have with these settings."""
    if not chosen.run:
        raise UserError(f"{chosen.name} has no validation text of its own; name some with data.val=")
    saved, theirs = chosen.config, chosen.run.corpus()
    like_saved = replace(config.data, mask_documents=saved.data.mask_documents)
    is_same = replace(like_saved, cache=saved.data.cache) == saved.data
    if is_same and {split.packed for split in theirs.vals} <= {0, config.model.seq_len}:
        corpus = corpus_of(chosen.run, saved, replace(saved, data=like_saved))
    else:
        corpus = replace(prepare(config.data, chosen.tokenizer, config.model.seq_len), phases=theirs.phases)
    if config.data.val_fraction != saved.data.val_fraction and not saved.data.val:
        say("warning: another data.val_fraction holds out other text, and the run may have trained on that")
    return list(corpus.vals_at(Checkpoint(chosen.path).progress().tokens // saved.model.seq_len))


def _by_position(model: Decoder, sequences: Sequences, ids: np.ndarray, world: World) -> np.ndarray:  # [2, T]
    """The summed loss, and the count of scored tokens."""
    batch = sequences.share(ids, len(ids), world)
    with evaluate.inference(model):
        losses = model(*next(batch.to(world.device).micro_batches())).token_loss.double().cpu().numpy()
    ends = [sequences.example(index)[2] for index in ids.tolist()]
    positions = within_documents(np.stack([np.pad(one, (0, sequences.seq_len - len(one))) for one in ends]))
    terms = (losses, batch.targets[0].numpy() != IGNORE)
    return np.stack([np.bincount(positions.ravel(), term.ravel(), sequences.seq_len) for term in terms])


def score(name: str, overrides: tuple[str, ...] = (), step: int | None = None) -> dict[str, Any]:
    """On the sequences that the run validated on or, given data.val, on all of that."""
    return score_model(choose_model(name, step), overrides)


def score_model(chosen: ChosenModel, overrides: tuple[str, ...]) -> dict[str, Any]:
    changes, tokenizer = override_values(overrides), chosen.tokenizer
    defaults = {}
    if other_text := changes.get("data.val") is not None:  # how the run's own files were read says nothing about it
        defaults = {f"data.{key}": value for key, value in default_values()["data"].items() if key in _READING}
        defaults["data.chat_template"] = chosen.run and learned_template(chosen.run)
    config = chosen.changed(defaults | changes, Trait.EVAL, "eval")
    unused.warn_of_idle(config, changes.keys())
    seq_len = config.model.seq_len
    splits = tokenized(inputs(config.data, "val"), tokenizer, seq_len) if other_text else _own_splits(chosen, config)
    unused.warn_without_chats(splits, changes.keys())
    model, world = load_model(chosen.path, config)
    model.document_end = end = tokenizer.end if config.data.mask_documents else None
    rows, by_position = micro_batch(config)[1], np.zeros((2, seq_len))
    sources: list[dict[str, Any]] = []
    for split in splits:
        for warning in packing.warnings_of(split.name, Shards(Path(split.folder)).manifest) if split.packed else ():
            say(printable(f"warning: {warning}"))
        tail = other_text or not split.sequences(seq_len)
        sequences = Sequences(split, seq_len, tail=tail, vocab_size=tokenizer.vocab_size, document_end=end)
        whole = other_text and "eval.tokens" not in changes
        ids = evaluate.spread_ids(sequences, 2**62 if whole else config.eval.tokens // len(splits))
        own, size = np.zeros_like(by_position), 0
        for some in tqdm(np.split(ids, range(rows, len(ids), rows)), desc=f"Scoring {split.name}", delay=2):
            own += _by_position(model, sequences, some, world)
            size += tokenizer.bytes_in(np.concatenate([sequences.scored(index) for index in some.tolist()]))
        nats, tokens = float(own[0].sum()), int(own[1].sum())
        by_position += own
        counts = {"tokens": tokens, "bytes": size}
        sources.append({"name": split.name, "share": split.share, **_figures(nats, tokens, size), **counts})
    loss = sum(one["share"] * one["loss"] for one in sources)
    bytes_a_token = sum(one["share"] * one["bytes"] / one["tokens"] for one in sources)
    totals = {key: sum(one[key] for one in sources) for key in ("tokens", "bytes")}
    return {
        **chosen.about,
        **_figures(loss, 1, bytes_a_token),
        **totals,
        "sources": sources,
        "context": chosen.config.model.max_context,
        "by_position": in_ranges(*by_position),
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
    where = "Source" if result["step"] is None else f"At step {result['step']:,}"
    return table([where, "loss", "perplexity", "bits per byte", "tokens"], rows)
