"""An export's model card. It names sources and runs, but no folder of the machine that trained it."""

from pathlib import Path

import yaml

from ....trainer.checkpoint import Checkpoint
from ....trainer.config import Config
from ....trainer.data.loading.mixture import Order, cursor_after
from ....trainer.run.folder import RunFolder
from ....trainer.run.lineage import lineage_of
from ....trainer.run.lines import step_rows
from ....trainer.run.standing import standing, task_scores
from ...stored.run_at_step import RunAtStep
from ...terminal.output import printable


def _as_text(name: object) -> str:
    """A user's name for something, where Markdown reads nothing into it."""
    return "`" + " ".join(printable(str(name)).replace("`", "'").replace("|", "\\|").split()) + "`"


def _table(*rows: tuple[str, ...]) -> str:
    lines = [rows[0], ("---",) * len(rows[0]), *rows[1:]]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _data(folder: RunFolder, config: Config, checkpoint: Checkpoint) -> str:
    corpus, progress, seq_len = folder.corpus(), checkpoint.progress(), config.model.seq_len
    place, lineage = (progress.first_sample, folder.recovery().skipped), lineage_of(folder.path)
    order, begun = Order(corpus, seq_len, config.seed, *place), lineage.tokens // seq_len if lineage else 0
    read = order.read_before(progress.cursor) - order.read_before(cursor_after(begun, *place))
    rows = [
        (_as_text(one.name), "conversations" if one.packed else "text", f"{count * seq_len:,}", f"{count / whole:.2f}")
        for one, count, whole in zip(corpus.trains, read.tolist(), order.counts, strict=True)
    ]
    return _table(("Source", "Kind", "Tokens read in this run", "Epochs"), *rows)


def _settings(run: RunAtStep) -> str:
    config = run.config
    shape, optim, schedule = config.model, run.optim, config.schedule
    scaling = f", {shape.rope_scaling} x {shape.rope_factor:g}" if shape.rope_scaling else ""
    return _table(
        ("Setting", "Value"),
        ("Width, depth", f"{shape.width}, {shape.depth}"),
        ("Heads, key-value heads", f"{shape.heads}, {shape.kv_heads}"),
        ("Context in training", f"{shape.seq_len:,}"),
        ("RoPE", f"base {shape.rope_base:,.0f}{scaling}"),
        ("Batch", f"{config.batch_tokens:,} tokens" + (" at first, and then larger" if config.ramp.on else "")),
        ("Optimizer", f"{optim.algorithm}, weight decay {optim.weight_decay:g}"),
        ("Peak learning rate", f"{optim.lr:.3g}, under {shape.parametrization} parametrization"),
        ("Schedule", f"{schedule.kind}, with {schedule.warmup or 0:g} steps of warm-up"),
        ("Precision, seed", f"{config.precision}, {config.seed}"),
    )


def _scores(folder: RunFolder, step: int) -> str:
    """Only those of the exported step."""
    events, summary = folder.events.rows(), folder.summary()
    rows = (*standing(step_rows(folder.metrics.new_rows()), events), *task_scores(folder.metrics, events))
    found = {key: value for row in rows if row["step"] == step for key, value in row.items() if value is not None}
    scores = {key: value for key, value in found.items() if key.startswith(("val/", "tasks/"))}
    if not scores:
        return "None was measured for these weights."
    scores |= {"val/loss before training": summary["initial_val_loss"]} if summary.get("initial_val_loss") else {}
    listed = _table(("Score", "Value"), *((_as_text(key), f"{value:.4f}") for key, value in scores.items()))
    return f"{listed}\n\nLosses are in nats per token, on the run's validation data."


def card(folder: RunFolder, checkpoint: Checkpoint, source: str | None, architecture: str, parameters: int) -> str:
    config, progress, lineage = folder.config(), checkpoint.progress(), lineage_of(folder.path)
    run = RunAtStep.of(folder, checkpoint, trained_with=True)
    front = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["widthwise"]}
    front |= {"base_model": source} if source and "/" in source else {}
    story = f"A {architecture} of {parameters:,} parameters, trained with Widthwise on {progress.tokens:,} tokens "
    story += f"in {progress.step:,} steps."
    if lineage:
        story += f" The first {lineage.tokens:,} of them were in the run {_as_text(Path(lineage.parent).name)}."
    if (begun := config.model.init_from or config.train.branch_from) and Path(begun).name.startswith("step-"):
        story += f" It began from a checkpoint of the run {_as_text(Path(begun).parent.parent.name)}."
    if source:
        story += f" It descends from {_as_text(source)}, whose licence still applies."
    if averaged := folder.summary().get("averaged"):
        story += f" Its weights are the mean of {len(averaged)} checkpoints."
    return (
        f"---\n{yaml.safe_dump(front)}---\n\n# {_as_text(config.run.name or folder.path.name)}\n\n{story}\n\n"
        f"## Data\n\n{_data(folder, config, checkpoint)}\n\n## Settings\n\n{_settings(run)}\n\n"
        f"## Scores\n\n{_scores(folder, progress.step)}\n"
    )
