"""Finding a run or a study, a run's checkpoint and its tokens again, for the commands that take a RUN."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ...trainer.checkpoint import Checkpoint
from ...trainer.config import Config
from ...trainer.data.tokens.prepare import prepare
from ...trainer.data.tokens.restore import restored
from ...trainer.errors import UserError
from ...trainer.run.corpus import Corpus
from ...trainer.run.folder import RunFolder
from ...trainer.run.lineage import lineage_of
from ..terminal.output import say

STUDY_VERSION = 1  # of study.json
DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError, ArithmeticError, UserError)
_DEPTH = 4


def find_run(name: str, root: str = "runs") -> RunFolder:
    """By its path, its path under `root`, or the name of its folder or its run.name, if only one there has it."""
    for path in (Path(name).expanduser(), Path(root) / name):
        if RunFolder(path).holds_run:
            return RunFolder(path.absolute())
    found = []
    for path in (path for path, is_run in walk(Path(root)) if is_run):
        with suppress(*DAMAGE):
            if name in (path.name, RunFolder(path).config().run.name):
                found.append(path)
    if len(found) > 1:
        raise UserError(f"several runs are called {name}: {', '.join(map(str, found[:8]))}; give its path")
    if not found:
        raise UserError(f"{name} is not a run folder, nor the name of one in {root}; `widthwise runs` lists them")
    return RunFolder(found[0].absolute())


def names_a_model(name: str) -> bool:
    """Whether it is the path of a model in transformers' format. A bare name means a run of that name, if any."""
    path = Path(name).expanduser()
    if not (path / "config.json").is_file() or RunFolder(path).holds_run:
        return False
    if is_shadowed := "/" not in name and RunFolder(Path("runs") / name).holds_run:
        say(f"Taking the run {name}; for the model in the folder of that name, write ./{name}")
    return not is_shadowed


def find_study(name: str) -> Path | None:
    """By its path, or by its name under runs/."""
    paths = (Path(name).expanduser(), Path("runs") / name)
    found = next((path for path in paths if (path / "study.json").is_file() or RunFolder(path).holds_run), None)
    return found.absolute() if found and (found / "study.json").is_file() else None


def find_folder(name: str) -> Path:
    """A run, a study, or a folder that holds some."""
    holding = (path for path in (Path(name).expanduser(), Path("runs") / name) if any(walk(path)))
    return (next(holding, None) or find_run(name).path).resolve()


def standing_steps(folder: RunFolder) -> list[int]:
    """The checkpoints that no decided rewind has abandoned."""
    back_to = folder.recovery().back_to
    return [step for step in folder.checkpoint_steps() if back_to is None or step <= back_to]


def full_checkpoints(folder: RunFolder) -> dict[int, Path]:
    """By rising step, those that training can go on from."""
    origin = {lineage.step: folder.origin} if (lineage := lineage_of(folder.path)) else {}
    return origin | {step: folder.checkpoint(step) for step in standing_steps(folder)}


def model_checkpoints(folder: RunFolder, own_line: bool = False) -> dict[int, Path]:
    """By rising step, all that hold weights. A model that finished before the run was extended keeps its step."""
    back_to = folder.recovery().back_to
    found = {step: path for step, path in folder.saved_in("milestones").items() if back_to is None or step <= back_to}
    found |= {step: folder.checkpoint(step) for step in standing_steps(folder)}
    return dict(sorted((found if own_line else found | folder.saved_in("finished")).items()))


def model_checkpoint(folder: RunFolder, asked: int | None, option: str) -> Path:
    """By default, the newest of the run as it now stands."""
    found = model_checkpoints(folder, own_line=asked is None) or full_checkpoints(folder)
    if not found:
        raise UserError(f"{folder.path} has no checkpoint yet")
    if asked is not None and asked not in found:
        raise UserError(f"there is no checkpoint of step {asked}; {option} can be {list(found)}")
    if (path := found[max(found) if asked is None else asked]).parent.name == "finished":
        say(f"Taking the model that finished at step {asked:,}, before the run was extended.")
    return path


def bytes_in(folder: Path) -> int:
    """A file with several hard links there counts once."""
    sizes = {}
    for here, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                found = os.lstat(os.path.join(here, name))
                sizes[found.st_ino] = found.st_size
    return sum(sizes.values())


def chosen_step(folder: RunFolder, asked: int | None, option: str) -> int:
    steps = standing_steps(folder)
    if not steps:
        raise UserError(f"{folder.path} has no checkpoint yet")
    if asked is not None and asked not in steps:
        raise UserError(f"there is no checkpoint of step {asked}; {option} can be {steps}")
    return steps[-1] if asked is None else asked


def corpus_of(folder: RunFolder, saved: Config, config: Config) -> Corpus:
    """The run's own shards if they are still there, or else the same tokens made again."""
    corpus = folder.corpus()
    if replace(config.data, cache=None) == replace(saved.data, cache=None):
        return restored(corpus, config.data, folder.tokenizer(), moved=config.data.cache != saved.data.cache)
    again = prepare(config.data, folder.tokenizer(), config.model.seq_len)
    for key, old, new in (("data.train", corpus.trains, again.trains), ("data.val", corpus.vals, again.vals)):
        if [(split.identity, split.share) for split in old] != [(split.identity, split.share) for split in new]:
            raise UserError(f"the text of {key} is not what this run began with; point {key}= at the original")
    return replace(again, phases=corpus.phases, readings=corpus.readings)


def whole_checkpoint(folder: RunFolder, asked: int | None, option: str) -> Path:
    path = model_checkpoint(folder, asked, option)
    if problem := Checkpoint(path).corruption():
        raise UserError(f"{path} is corrupt: {problem}; name another with {option}")
    if asked is None and folder.summary()["status"] != "finished":
        step = Checkpoint(path).progress().step
        say(f"warning: this run has not finished, and its newest checkpoint is of step {step:,}")
    return path


def walk(root: Path) -> Iterator[tuple[Path, bool]]:
    """Each run and study under `root`, and whether it is a run. Links are not followed."""
    for here, folders, names in os.walk(root):
        path, is_run = Path(here), "config.yaml" in names and "data.json" in names
        if is_run or "study.json" in names:
            yield path, is_run
        deep = is_run or len(path.relative_to(root).parts) >= _DEPTH
        folders[:] = [] if deep else sorted(name for name in folders if name[0] != ".")
