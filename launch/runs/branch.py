"""`widthwise branch`: a new run that goes on from another's checkpoint, as a resume of it would."""

import itertools
import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ...model.shape import ROPE_KEYS
from ...trainer.batch import ramp
from ...trainer.batch.progress import Progress
from ...trainer.checkpoint import Checkpoint
from ...trainer.config import Config, flatten
from ...trainer.data.loading.phases import replanned
from ...trainer.data.tokens.prepare import prepare, require_enough
from ...trainer.errors import UserError
from ...trainer.run.corpus import Corpus
from ...trainer.run.folder import RunFolder
from ...trainer.run.lineage import Lineage, lineage_of
from ...trainer.run.lines import Row, step_rows
from ...trainer.run.recorder import Recorder
from ...trainer.run.recovery import Recovery
from ...trainer.run.standing import standing
from ..config import unused
from ..jobs import scoring
from ..jobs.placement import placed
from ..jobs.schedulers import slurm
from ..stored.find import corpus_of, find_run, full_checkpoints
from ..terminal.output import say
from . import origin
from .branch_config import as_it_stood, at_new_length, branched, typed
from .train import join, launch, named_folder, require_unused

_CURVE_POINTS = 1000
_CURVE_KEYS = ("step", "tokens", "train/loss", "val/loss", "train/lr")
_NOT_NOTED = ("run.", "launch.", "parallel.chosen", "train.stop_after", "train.earlier_batches")


def _source(parent: RunFolder, step: int | None) -> tuple[int, Path]:
    found = full_checkpoints(parent)
    if step not in found and (step in parent.saved_in("milestones") or (not found and parent.saved_in("milestones"))):
        raise UserError("that checkpoint holds only weights, with no optimizer state; use train model.init_from=")
    if not found:
        raise UserError(f"{parent.path} has no checkpoint yet")
    if step is not None and step not in found:
        raise UserError(f"there is no checkpoint of step {step}; --step can be {list(found)}")
    return (step := max(found) if step is None else step), found[step]


def _named(config: Config, parent: RunFolder, step: int, asked: dict[str, Any]) -> Config:
    """Beside its parent, unless it is told otherwise."""
    run = config.run if "run.root" in asked else replace(config.run, root=str(parent.path.parent))
    if run.name or run.dir:
        return replace(config, run=run)
    stem = f"{parent.path.name}-from-{step}"
    names = (stem if number == 1 else f"{stem}-{number}" for number in itertools.count(1))
    return replace(config, run=replace(run, name=next(n for n in names if not Path(run.root, n).expanduser().exists())))


def _require_same_numbers(config: Config, saved: Config) -> None:
    """fp16 has a loss scale, and delayed fp8 a history of maxima, that no other precision's state holds."""
    pair = {config.precision, saved.precision}
    if len(pair) > 1 and "auto" not in pair and ("fp16" in pair or ("fp8" in pair and saved.fp8.scaling == "delayed")):
        raise UserError(
            f"precision is {saved.precision} in the parent, and cannot become {config.precision} in a branch"
        )


def _corpus(config: Config, parent: RunFolder, theirs_at: Progress, progress: Progress) -> tuple[Corpus, bool]:
    """And whether it is read as the parent would have read it. The two places differ at another model.seq_len."""
    saved, theirs, trained = parent.config(), parent.corpus(), progress.tokens // config.model.seq_len
    like_parent = replace(config.data, phases=saved.data.phases, mask_documents=saved.data.mask_documents)
    same_length = config.model.seq_len == saved.model.seq_len
    is_packed = any(split.packed for split in (*theirs.trains, *theirs.vals))
    if replace(like_parent, cache=saved.data.cache) == saved.data and (same_length or not is_packed):
        corpus = corpus_of(parent, saved, replace(saved, data=like_parent))
    else:
        corpus = prepare(config.data, parent.tokenizer(), config.model.seq_len)
    corpus = replace(corpus, readings=())
    require_enough(corpus, config.model.seq_len, config.train.batch_size)
    sources = [[(split.identity, split.share) for split in one.trains] for one in (corpus, theirs)]
    phases = config.data.phases or ()
    kept = phases == (saved.data.phases or ())[: len(phases)] and all(
        phase.number <= len(phases) for phase in theirs.phases if phase.first < trained
    )
    if sources[0] == sources[1] and kept and config.seed == saved.seed and same_length:
        return replanned(replace(corpus, phases=theirs.phases, readings=theirs.readings), config, trained), True
    return origin.continued_corpus(corpus, config, trained, parent, theirs_at), False


def _phases_begun(parent: RunFolder, progress: Progress) -> list[Any] | None:
    """A cooldown stays on the mixture in force. Later phases would move into it, as shares of a shorter run."""
    config = parent.config()
    begun = [phase.number for phase in parent.corpus().phases if phase.first <= progress.tokens // config.model.seq_len]
    return list(config.data.phases or ())[: max(begun, default=0)] or None


def _curve(parent: RunFolder, step: int) -> list[Row]:
    """Every validation, and an even share of the other rows."""
    earlier = lineage.curve if (lineage := lineage_of(parent.path)) else []
    own = standing(step_rows(parent.metrics.new_rows()), parent.events.rows())
    rows = [row for row in (*earlier, *own) if row["step"] <= step]
    stride = max(1, math.ceil(len(rows) / _CURVE_POINTS))
    kept = (row for index, row in enumerate(reversed(rows)) if index % stride == 0 or "val/loss" in row)
    return [{key: row[key] for key in _CURVE_KEYS if key in row} for row in kept][::-1]


def _lineage(parent: RunFolder, config: Config, progress: Progress) -> Lineage:
    before, after = flatten(asdict(parent.config())), flatten(asdict(config))
    changes = {
        key: [before[key], new] for key, new in after.items() if new != before[key] and not key.startswith(_NOT_NOTED)
    }
    root = older.root if (older := lineage_of(parent.path)) else str(parent.path)
    return Lineage(str(parent.path), progress.step, progress.tokens, root, changes, _curve(parent, progress.step))


def _warn_of_a_jump(saved: Config, before: Recovery, config: Config, after: Recovery, progress: Progress) -> None:
    def rate(one: Config, recovery: Recovery) -> float:
        return ramp.learning_rate(one, recovery, progress.position(one) + 1, progress.sizes(one).at(progress.step + 1))

    if (new := rate(config, after)) > 2 * (old := rate(saved, before)) and not config.schedule.rewarmup:
        steps = min(100, math.ceil((config.train.steps - progress.position(config)) / 10))
        say(f"warning: the learning rate jumps from {old:.3g} to {new:.3g}. schedule.warmup={steps} smooths that.")
    if config.schedule.rewarmup and config.schedule.rewarmup[1] > config.train.steps:
        say("warning: the warm-up is longer than the branch, which never reaches its schedule's learning rate.")


def _start_afresh(source: Checkpoint, progress: Progress, config: Config) -> None:
    """Losses at other positions are no baseline, so the branch's own copy of the state forgets them."""
    state = {key: value for key, value in source.state().items() if key not in ("hard_data", "noise")}
    detector = {"near_best": progress.step, "rewarming_until": progress.step + 2 * config.health.patience}
    source.restate(state | {"progress": asdict(progress), "detector": detector})


def branch(
    name: str, overrides: tuple[str, ...] = (), step: int | None = None, cooldown: bool | int = False
) -> dict[str, Any]:
    """`cooldown` is True for the usual length, or else its steps."""
    parent, asked = find_run(name), typed(overrides)
    step, path = _source(parent, step)
    place = asked.get("run.dir") or asked.get("run.root") or parent.path
    with origin.held(path, Path(str(place)).expanduser().absolute().parent) as source:
        if problem := source.corruption() if source else "it has just been deleted":
            raise UserError(f"{path} cannot be used: {problem}; name another with --step")
        assert source
        progress = theirs_at = source.progress()
        saved, inherited = as_it_stood(parent.config(), parent.recovery(), parent.events.rows(), step)
        if cooldown and saved.data.phases and not asked.keys() & {"data.phases", "data.weights", "data.train"}:
            asked["data.phases"] = _phases_begun(parent, progress)
        saved, progress, changes = at_new_length(saved, progress, asked)
        config = branched(saved, progress, changes, bool(cooldown), None if cooldown is True else cooldown or None)
        config = _named(config, parent, step, asked)
        unused.warn_of_idle(config, asked.keys())
        folder = RunFolder(named_folder(config) or Path())
        if config.launch.dry_run:
            return {"script": slurm.script(slurm.with_memory(placed(config)), folder.path)}
        if config.launch.node_rank:
            return join(folder, config.launch)
        require_unused(folder.path)
        _require_same_numbers(config := placed(config), saved)
        scoring.require_possible(config)
        if (config.train.stop_after or step + 1) <= step:
            raise UserError(f"train.stop_after={config.train.stop_after}, but the branch begins at step {step}")
        corpus, same_order = _corpus(config, parent, theirs_at, progress)
        # What lay ahead in the parent's order means nothing in another.
        skipped = [pair for pair in inherited.skipped if same_order or pair[0] < progress.cursor]
        if any(getattr(config.model, key) != getattr(parent.config().model, key) for key in ("seq_len", *ROPE_KEYS)):
            _start_afresh(source, progress, config)
            skipped = skipped if progress is theirs_at else []
        recovery = inherited.with_typed(asked.keys())
        recovery = replace(recovery, skipped=skipped, tries=0, last_trouble=0, rewinds=0, back_to=None)
        _warn_of_a_jump(saved, inherited, config, recovery, progress)
        lineage = _lineage(parent, config, progress)

        def prepare_folder(folder: RunFolder) -> None:
            lineage.write(folder.path)
            folder.write_recovery(recovery)
            folder.update_summary(step=step, tokens=progress.tokens, parent=lineage.parent, parent_step=step)
            notes = "".join(
                f", {key} {old} -> {new}" for key, (old, new) in lineage.changes.items() if key != "data.train"
            )
            notes += ", on other data" if "data.train" in lineage.changes else ""
            Recorder(folder).event("branch", step, f"branched from {parent.path.name}{notes}", parent=lineage.parent)

        return launch(config, corpus, source, prepare_folder)
