"""What a launch says about itself before the first step."""

from pathlib import Path

from ...trainer.config import Config
from ...trainer.data.shards import Shards
from ...trainer.parallel import hardware, memory
from ...trainer.tracking.corpus import Split
from ...trainer.tracking.folder import RunFolder
from ..config._layout_text import describe_passes, describe_strategy
from ..config.warnings import hazards

_MANY_EPOCHS = 4


def _source(config: Config, split: Split, mixed: bool) -> tuple[str, list[str]]:
    seq_len, manifest = config.model.seq_len, Shards(Path(split.folder)).manifest
    tail = split.tokens - 1 - split.sequences(seq_len) * seq_len
    epochs = split.share * config.train.steps * config.train.batch_size / split.sequences(seq_len)
    line = f"{split.name}, {split.share:.1%} of the mixture: " if mixed else ""
    line += f"{split.tokens:,} tokens ({tail} left over at the end), {epochs:.2f} epochs"
    line += f", {manifest['empty_documents']:,} empty documents left out" if manifest.get("empty_documents") else ""
    name, warnings = split.name or "the text", []
    if epochs > _MANY_EPOCHS:
        fix = "Lower its weight, or add text." if mixed else "Add text, or shorten the run."
        warnings.append(f"{name} will be repeated {epochs:.1f} times, and the model may learn it by heart. {fix}")
    if unknown := manifest.get("unknown_tokens"):
        warnings.append(f"the tokenizer turns {unknown:,} pieces of {name} into its unknown token, losing their text.")
    return f"Data   {line}", warnings


def introduction(config: Config, folder: RunFolder) -> str:
    launch, splits = config.launch, folder.corpus().trains
    sources = [_source(config, split, len(splits) > 1) for split in splits]
    warnings = [warning for _, some in sources for warning in some] + hazards(config, hardware.has_bf16(launch.device))
    if launch.device == "cuda" and not memory.fits(config, hardware.installed_card().memory_gib * 2**30):
        needed = memory.rank_memory(config).peak / 1e9
        warnings.append(
            f"this needs about {needed:.1f} GB on each GPU, and may not fit. `widthwise plan` says what does."
        )
    begun = f", from {config.model.init_from} at optim.lr={config.optim.lr:.3g}" if config.model.init_from else ""
    lines = [
        f"Run    {folder.path}",
        f"Model  {config.model.parameters:,} parameters, {config.model.parametrization}, {config.precision}{begun}",
        *(line for line, _ in sources),
        f"Batch  {config.train.batch_size} on {launch.ranks} x {launch.device}, each taking {describe_passes(config)}",
        f"Step   {describe_strategy(config)}",
    ]
    return "\n".join([*lines, *(f"warning: {warning}" for warning in warnings)])
