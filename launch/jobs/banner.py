"""The banner that a launch prints before its first step."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...trainer.batch.progress import Progress
from ...trainer.checkpoint import Checkpoint
from ...trainer.config import Config
from ...trainer.cost import hardware, memory
from ...trainer.data.loading.mixture import Order, cursor_after
from ...trainer.data.tokens.cache.shards import Shards
from ...trainer.data.tokens.chats import packing
from ...trainer.data.tokens.findings import warnings_of
from ...trainer.run.corpus import Corpus, Split
from ...trainer.run.folder import RunFolder
from ...trainer.run.lineage import lineage_of
from ..config import feasible
from ..config.advice import describe_decay
from ..config.feasible import MANY_EPOCHS
from ..config.layout_text import describe_optimizer, describe_passes, describe_sharding, describe_strategy
from ..config.warnings import hazards, recipe_warnings
from ..health.band import band_of


class _SourceUse(NamedTuple):
    """How much a run reads of one source, in sequences, if no batches are skipped from now on."""

    split: Split
    read_at_start: int  # by its parent, if it is a branch
    read_at_end: int


def banner(config: Config, folder: RunFolder) -> str:
    """The run, its model, its data and how it takes a step, and then any warnings."""
    launch = config.launch
    corpus = folder.corpus()
    uses = _source_uses(config, folder)
    lines = [
        f"Run    {folder.path}",
        f"Model  {_model_in_words(config, folder)}",
        f"Optim  {describe_optimizer(config)}",
        f"Decay  {describe_decay(config)}",
        *(f"Data   {_use_in_words(use, uses, config.model.seq_len)}" for use in uses),
        *_phase_lines(config, corpus),
        f"Batch  {config.train.batch_size} on {launch.ranks} x {launch.device}, each taking {describe_passes(config)}",
        *([f"Shards {describe_sharding(config)}"] if launch.nodes > 1 else []),
        f"Step   {describe_strategy(config)}",
    ]
    warnings = _data_warnings(config, corpus, uses)
    warnings += hazards(config, hardware.has_bf16(launch.device))
    if launch.device == "cuda" and not memory.fits(config, hardware.installed_card().memory_gib * 2**30):
        needed = memory.rank_memory(config).peak / 1e9
        warnings.append(
            f"this needs about {needed:.1f} GB on each GPU, and may not fit. `widthwise plan` says what does."
        )
    if band := band_of(folder, config):
        lines.append(f"Loss   forecast to end at {band[-1].loss:.3f}, within {band[-1].low:.3f} to {band[-1].high:.3f}")
    elif config.forecast.curve and not lineage_of(folder.path):
        warnings.append("the forecast was made for another model, data, length or schedule, so the run ignores it.")
    return "\n".join([*lines, *(f"warning: {warning}" for warning in warnings)])


def warnings_from_afar(config: Config, folder: RunFolder) -> list[str]:
    """Those of the banner's warnings that can be given before the job has its machines."""
    of_data = _data_warnings(config, folder.corpus(), _source_uses(config, folder))
    return [*of_data, *recipe_warnings(config), *feasible.gpu_warnings(config)]


def _data_warnings(config: Config, corpus: Corpus, uses: list[_SourceUse]) -> list[str]:
    warnings = [warning for use in uses for warning in _warnings_about(use, config, is_mixed=len(uses) > 1)]
    if config.data.val:
        for split in corpus.vals:
            warnings += warnings_of(split.name, Shards(Path(split.folder)).manifest)
    return list(dict.fromkeys(warnings))


def _model_in_words(config: Config, folder: RunFolder) -> str:
    words = f"{config.model.parameters:,} parameters, {config.model.parametrization}, {config.precision}"
    if lineage := lineage_of(folder.path):
        return f"{words}, from {lineage.parent} at step {lineage.step:,}"
    if config.model.architecture:
        words = f"{config.model.architecture.name}, {words}"
    if config.model.init_from:
        return f"{words}, from {config.model.init_from} at optim.lr={config.optim.lr:.3g}"
    return words


def _progress_at_start(config: Config, folder: RunFolder) -> Progress:
    origin = Checkpoint(folder.origin)
    if origin.exists and lineage_of(folder.path):  # `widthwise branch`, which goes on with its parent's step count
        return origin.progress()
    if origin.exists and config.train.branch_from:  # which counts steps from 0, but reads on in the data
        return Progress(first_sample=origin.progress().cursor)
    return Progress()


def _source_uses(config: Config, folder: RunFolder) -> list[_SourceUse]:
    corpus = folder.corpus()
    start = _progress_at_start(config, folder)
    skipped = folder.recovery().skipped
    order = Order(corpus, config.model.seq_len, config.seed, start.first_sample, skipped)

    def sequences_read(trained: int) -> np.ndarray:
        """Of each source, by the time that the run has trained on that many in all."""
        return order.read_before(cursor_after(trained, start.first_sample, skipped))

    at_start = sequences_read(start.tokens // config.model.seq_len)
    at_end = sequences_read(config.train.steps * config.train.batch_size)
    return list(map(_SourceUse, corpus.trains, at_start.tolist(), at_end.tolist()))


def _use_in_words(use: _SourceUse, all_uses: list[_SourceUse], seq_len: int) -> str:
    split = use.split
    manifest = Shards(Path(split.folder)).manifest
    sequences = split.sequences(seq_len)
    if split.packed:
        parts = [packing.describe_packing(manifest)]
    else:
        parts = [f"{split.tokens:,} tokens ({split.tokens - 1 - sequences * seq_len} left over at the end)"]
    if split.earlier:  # an ancestor read some of it at another context length, and that part is left out
        parts.append(f"the {split.tokens / (split.stop - split.start):.0%} that was not read before")
    parts.append(f"{use.read_at_end / sequences:.2f} epochs")
    if use.read_at_start:
        parts.append(f"{use.read_at_start / sequences:.2f} of them before the branch")
    words = ", ".join(parts)

    if len(all_uses) > 1:
        read = use.read_at_end - use.read_at_start
        share = read / max(1, sum(other.read_at_end - other.read_at_start for other in all_uses))
        words = f"{split.name}, {100 * share:.3g}% of the mixture: {words}; the run reads {read * seq_len:,} tokens"
    if manifest.get("empty_documents"):
        words += f", {manifest['empty_documents']:,} empty documents left out"
    return words


def _warnings_about(use: _SourceUse, config: Config, is_mixed: bool) -> Iterator[str]:
    name = use.split.name or "the text"
    epochs = use.read_at_end / use.split.sequences(config.model.seq_len)
    if epochs > MANY_EPOCHS:
        fix = "Lower its weight, or add text." if is_mixed else "Add text, or shorten the run."
        yield f"{name} will be repeated {epochs:,.1f} times, and the model may learn it by heart. {fix}"
    yield from warnings_of(name, Shards(Path(use.split.folder)).manifest)


def _phase_lines(config: Config, corpus: Corpus) -> Iterator[str]:
    if len(corpus.phases) < 2:
        return
    for phase in corpus.phases:
        shares = (f"{split.name} {100 * share:.3g}%" for split, share in zip(corpus.trains, phase.shares, strict=True))
        yield f"Phase  from {phase.first * config.model.seq_len:,} tokens: {', '.join(shares)}"
