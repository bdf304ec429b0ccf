"""The data settings that follow from the sources: a tokenizer that token files record, and each stream's budget."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ...trainer.config import Config, DataConfig, Source
from ...trainer.data.sources.find import files_of, is_on_hub, list_sources, with_absolute_paths
from ...trainer.data.sources.inputs import Input
from ...trainer.data.sources.readers import text
from ...trainer.data.sources.readers.token_files import layout_of
from ...trainer.data.tokens.encode import bpe
from ...trainer.errors import UserError

_SPARE = 1.01  # a mixture's turns are not exact


def _tokenized_sources(data: DataConfig) -> list[Input]:
    """What cannot be read is left for `prepare` to name, since a plan needs no data."""
    found, data = [], replace(data, train=with_absolute_paths(data.train), val=with_absolute_paths(data.val))
    for key in ("train", "val"):
        for source in (one for one in list_sources(data, key) if not is_on_hub(one.path)):
            with suppress(UserError, OSError):
                one = Input(source, files_of(f"data.{key}", source)[0], Path())
                may_hold_ids = text.kind_of(one.paths[0], source.format) in ("parquet", "arrow", "jsonl")
                found += [one] if one.is_in_place or (may_hold_ids and one.begins_with_ids) else []
    return found


def tokenizer_for(data: DataConfig, is_named: Callable[[], bool]) -> str:
    """The default, bytes, must not be taken for the tokenizer of data that is tokenized already."""
    if data.tokenizer != "bytes" or not (found := _tokenized_sources(data)) or is_named():
        return data.tokenizer
    for one in (one for one in found if one.is_in_place):
        if recorded := layout_of(one.paths[0], one.source.token_type or "uint8", 0).tokenizer:
            return recorded
    raise bpe.tokenizer_needed_error(found[0].source)


def _shares(config: Config, listed: list[Source]) -> list[float]:
    """Of the whole run, over all its phases."""
    total, phases = config.train.steps * config.batch_tokens, config.data.phases or ()
    bounds = [0.0, *(when if when < 1 else when / total for when, _ in phases), 1.0]
    is_hub = [is_on_hub(one.path) for one in listed]
    first = [float(hub) if one.weight is None else one.weight for one, hub in zip(listed, is_hub, strict=True)]
    shares = [0.0] * len(listed)
    for index, weights in enumerate([first, *(weights for _, weights in phases)]):
        each = [weights.get(one.name or "", 0.0) for one in listed] if isinstance(weights, Mapping) else list(weights)
        for source, weight in enumerate(each[: len(listed)]):
            shares[source] += (bounds[index + 1] - bounds[index]) * weight / (sum(each) or 1)
    return shares


def with_budgets(config: Config) -> DataConfig:
    """With as many tokens for each hub data set as the run takes from it."""
    data, listed = config.data, list_sources(config.data, "train")
    if data.max_tokens or not any(is_on_hub(one.path) for one in (*listed, *list_sources(data, "val"))):
        return data
    needed = max(2**22, math.ceil(config.train.steps * config.batch_tokens / (1 - data.val_fraction)))
    budget = 2 ** needed.bit_length() if needed < 2**30 else needed  # so that runs of about one length share shards
    if len(listed) < 2 or not isinstance(data.train, tuple):
        return replace(data, max_tokens=budget)
    least = math.ceil(16 * (config.model.seq_len + 1) / data.val_fraction)  # so that some sequences are held out
    entries: list[str | Source] = []
    for given, one, share in zip(data.train, listed, _shares(config, listed), strict=True):
        if is_on_hub(one.path) and not one.max_tokens:
            tokens = max(least, math.ceil(_SPARE * share * budget))
            given = replace(Source(given) if isinstance(given, str) else given, max_tokens=tokens)
        entries.append(given)
    return replace(data, train=tuple(entries), max_tokens=budget)
