"""What a launch says about itself before the first step."""

from pathlib import Path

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
from ..config.layout_text import describe_optimizer, describe_passes, describe_strategy
from ..config.warnings import hazards
from ..health.band import band_of

_MANY_EPOCHS = 4


def _plan(config: Config, folder: RunFolder) -> tuple[np.ndarray, np.ndarray]:
    """Each source's sequences read at the run's start and at its end, if no batches are skipped from now on."""
    corpus, begun = folder.corpus(), Progress()
    if (origin := Checkpoint(folder.origin)).exists and lineage_of(folder.path):
        begun = origin.progress()
    elif origin.exists and config.train.branch_from:
        begun = Progress(first_sample=origin.progress().cursor)
    place = (begun.first_sample, folder.recovery().skipped)
    order, trained = Order(corpus, config.model.seq_len, config.seed, *place), begun.tokens // config.model.seq_len
    first, last = (cursor_after(count, *place) for count in (trained, config.train.steps * config.train.batch_size))
    return order.read_before(first), order.read_before(last)


def _phases(config: Config, corpus: Corpus) -> list[str]:
    lines = []
    for phase in corpus.phases if len(corpus.phases) > 1 else ():
        shares = (f"{split.name} {100 * share:.3g}%" for split, share in zip(corpus.trains, phase.shares, strict=True))
        lines.append(f"Phase  from {phase.first * config.model.seq_len:,} tokens: {', '.join(shares)}")
    return lines


def _source(config: Config, split: Split, before: int, after: int, share: float | None) -> tuple[str, list[str]]:
    """`share` is of all that the run reads, in a mixture."""
    seq_len, manifest, mixed = config.model.seq_len, Shards(Path(split.folder)).manifest, share is not None
    tail = split.tokens - 1 - split.sequences(seq_len) * seq_len
    epochs = after / split.sequences(seq_len)
    line = f"{split.name}, {100 * share:.3g}% of the mixture: " if share is not None else ""
    line += packing.in_words(manifest) if split.packed else f"{split.tokens:,} tokens ({tail} left over at the end)"
    line += f", the {split.tokens / (split.stop - split.start):.0%} that was not read before" if split.earlier else ""
    line += f", {epochs:.2f} epochs"
    line += f", {before / split.sequences(seq_len):.2f} of them before the branch" if before else ""
    line += f"; the run reads {(after - before) * seq_len:,} tokens" if mixed else ""
    line += f", {manifest['empty_documents']:,} empty documents left out" if manifest.get("empty_documents") else ""
    name, warnings = split.name or "the text", []
    if epochs > _MANY_EPOCHS:
        fix = "Lower its weight, or add text." if mixed else "Add text, or shorten the run."
        warnings.append(f"{name} will be repeated {epochs:.1f} times, and the model may learn it by heart. {fix}")
    warnings += warnings_of(name, manifest)
    return f"Data   {line}", warnings


def introduction(config: Config, folder: RunFolder) -> str:
    launch, corpus, (starts, ends) = config.launch, folder.corpus(), _plan(config, folder)
    shares = (ends - starts) / max(1, (ends - starts).sum()) if corpus.more_train else [None]
    sources = [_source(config, *source) for source in zip(corpus.trains, starts, ends, shares, strict=True)]
    warnings = [warning for _, some in sources for warning in some] + hazards(config, hardware.has_bf16(launch.device))
    if launch.device == "cuda" and not memory.fits(config, hardware.installed_card().memory_gib * 2**30):
        needed = memory.rank_memory(config).peak / 1e9
        warnings.append(
            f"this needs about {needed:.1f} GB on each GPU, and may not fit. `widthwise plan` says what does."
        )
    begun = f", from {config.model.init_from} at optim.lr={config.optim.lr:.3g}" if config.model.init_from else ""
    begun = f", from {lineage.parent} at step {lineage.step:,}" if (lineage := lineage_of(folder.path)) else begun
    lines = [
        f"Run    {folder.path}",
        f"Model  {config.model.parameters:,} parameters, {config.model.parametrization}, {config.precision}{begun}",
        f"Optim  {describe_optimizer(config)}",
        *(line for line, _ in sources),
        *_phases(config, corpus),
        f"Batch  {config.train.batch_size} on {launch.ranks} x {launch.device}, each taking {describe_passes(config)}",
        f"Step   {describe_strategy(config)}",
    ]
    if band := band_of(folder, config):
        lines.append(f"Loss   forecast to end at {band[-1].loss:.3f}, within {band[-1].low:.3f} to {band[-1].high:.3f}")
    elif config.forecast.curve and not lineage:
        warnings.append("the forecast was made for another model, data, length or schedule, so the run ignores it.")
    return "\n".join([*lines, *(f"warning: {warning}" for warning in warnings)])
