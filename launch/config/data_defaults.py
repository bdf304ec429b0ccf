"""The data settings that follow from the sources: a tokenizer that token files record, and each stream's budget."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from ...trainer.config import Config, DataConfig, Source
from ...trainer.data.sources.find import files_of, is_on_hub, list_sources, with_absolute_paths
from ...trainer.data.sources.inputs import Input
from ...trainer.data.sources.readers import text
from ...trainer.data.sources.readers.token_files import layout_of
from ...trainer.data.tokens.encode import bpe
from ...trainer.errors import UserError

_SPARE = 1.01  # a mixture's turns are not exact


def _holds_token_ids(source: Input) -> bool:
    if source.is_in_place:
        return True
    kind = text.kind_of(source.paths[0], source.source.format)
    return kind in ("parquet", "arrow", "jsonl") and source.begins_with_ids


def _tokenized_sources(data: DataConfig) -> list[Input]:
    """The sources that hold token ids. What cannot be read is left for `prepare` to name."""
    data = replace(data, train=with_absolute_paths(data.train), val=with_absolute_paths(data.val))
    tokenized = []
    for key in ("train", "val"):
        for source in list_sources(data, key):
            if is_on_hub(source.path):
                continue
            with suppress(UserError, OSError):
                opened = Input(source, files_of(f"data.{key}", source)[0], Path())
                if _holds_token_ids(opened):
                    tokenized.append(opened)
    return tokenized


def tokenizer_for(data: DataConfig, is_named: Callable[[], bool]) -> str:
    """The tokenizer to use. The default, bytes, must not be taken for that of data which is tokenized already.

    `is_named` says whether the user has set data.tokenizer.
    """
    tokenized = _tokenized_sources(data) if data.tokenizer == "bytes" else []
    if not tokenized or is_named():
        return data.tokenizer
    for source in tokenized:
        if source.is_in_place:
            layout = layout_of(source.paths[0], source.source.token_type or "uint8", 0)
            if layout.tokenizer:
                return layout.tokenizer
    raise bpe.tokenizer_needed_error(tokenized[0].source)


def _shares(config: Config, sources: list[Source]) -> list[float]:
    """Each source's share of the whole run, over all its phases. Without weights, the streams count alike."""
    total = config.train.steps * config.batch_tokens
    phases = config.data.phases or ()
    starts = [when if when < 1 else when / total for when, _ in phases]
    first = [float(is_on_hub(source.path)) if source.weight is None else source.weight for source in sources]
    mixtures = [first, *(weights for _, weights in phases)]
    shares = [0.0] * len(sources)
    for (start, end), weights in zip(pairwise([0.0, *starts, 1.0]), mixtures, strict=True):
        if isinstance(weights, Mapping):
            weights = [weights.get(source.name or "", 0.0) for source in sources]
        for index, weight in enumerate(weights[: len(sources)]):
            shares[index] += (end - start) * weight / (sum(weights) or 1)
    return shares


def with_budgets(config: Config) -> DataConfig:
    """The data section, with as many tokens for each hub data set as the run takes from it."""
    data = config.data
    sources = list_sources(data, "train")
    if data.max_tokens or not any(is_on_hub(source.path) for source in (*sources, *list_sources(data, "val"))):
        return data
    needed = max(2**22, math.ceil(config.train.steps * config.batch_tokens / (1 - data.val_fraction)))
    budget = 2 ** needed.bit_length() if needed < 2**30 else needed  # so that runs of about one length share shards
    if len(sources) < 2 or not isinstance(data.train, tuple):
        return replace(data, max_tokens=budget)

    least = math.ceil(16 * (config.model.seq_len + 1) / data.val_fraction)  # so that some sequences are held out
    entries: list[str | Source] = []
    for entry, source, share in zip(data.train, sources, _shares(config, sources), strict=True):
        if is_on_hub(source.path) and not source.max_tokens:
            with_options = Source(entry) if isinstance(entry, str) else entry
            entry = replace(with_options, max_tokens=max(least, math.ceil(_SPARE * share * budget)))
        entries.append(entry)
    return replace(data, train=tuple(entries), max_tokens=budget)
