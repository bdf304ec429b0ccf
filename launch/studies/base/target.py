"""A study's target, the run that it was made for: writing its config, and training it."""

import shlex
from contextlib import ExitStack
from pathlib import Path

import yaml

from ....trainer import files
from ....trainer.config import Config, Trait, flatten, keys_with
from ....trainer.config.parsing import later_keys
from ....trainer.errors import RunError
from ....trainer.run.folder import RunFolder
from ...config.compose import composed
from ...config.config_file import as_config_file
from ...config.request import Request, Values
from ...config.resolve import config_from
from ...jobs.state import standing_now
from ...runs.new_folder import numbered
from ...runs.resume import resume
from ...runs.train import Summary, train
from ...stored.find import DAMAGE
from ...stored.study_folder import StudyFolder
from ...terminal.output import say
from ..kinds import Result
from . import process

# What a study tunes. With the incidental keys, this is all that a target's file may change when a study is repeated.
_TUNED = (
    *("optim.lr", "optim.embedding_lr_mult", "optim.adamw_lr_mult", "optim.weight_decay", "schedule.warmup"),
    *("model.init_std", "model.input_mult", "model.output_mult"),
)


def _run_described_by(config_file: str) -> Values:
    """The keys of a target's file that say which run it is: the model, its data and its length."""
    values = files.finite(later_keys(Config)) | flatten(yaml.safe_load(config_file))
    free = {*_TUNED, *keys_with(Trait.INCIDENTAL)}
    return {key: value for key, value in values.items() if key not in free}


def _may_replace(path: Path, config_file: str) -> bool:
    try:
        return _run_described_by(path.read_text("utf-8")) == _run_described_by(config_file)
    except FileNotFoundError:
        return True
    except (*DAMAGE, yaml.YAMLError):  # the user has been editing it
        return False


def write_target(target: Config, study: Path) -> Result:
    """Write the target's config into the study. Returns the result's `config`, its path, and `command`.

    Several targets can share a proxy, and so a study. A command that was printed must go on training the model that it
    was printed for, so another target gets another file: target.yaml, target-2.yaml and so on.
    """
    text = as_config_file(target)
    name = next(name for name in numbered("target") if _may_replace(study / f"{name}.yaml", text))
    files.write_text(study / f"{name}.yaml", text)
    command = f"widthwise train --config-dir {shlex.quote(str(study))} --config-name {name}"
    return {"command": command, "config": str(study / f"{name}.yaml")}


def launched_target(study: StudyFolder) -> RunFolder | None:
    """The run that the study's latest command has itself launched. To stop the study is to stop this run too."""
    path = (study.saved().get("launch") or {}).get("dir")
    return study.target_at(path) if path else None


def is_its_target(run: RunFolder, study: StudyFolder, config_name: str) -> bool:
    """Whether a run in the folder that the target's config names is that target, and not merely a namesake."""
    if "study" in run.summary():
        return study.owns(run)
    # Earlier releases did not link them.
    theirs, ours = run.config(), config_from(composed(Request((), str(study.path), config_name)))
    return (theirs.model, theirs.data.train) == (ours.model, ours.data.train)


def train_target(study: StudyFolder, config_name: str, earlier: RunFolder | None = None) -> Summary:
    """Train the config of that name in the study, or go on with `earlier` if that is a run of it."""

    def note_launch(run: RunFolder | None) -> None:
        study.update(launch={"config": config_name, "dir": str(run.path) if run else None})

    if earlier and earlier.holds_run and is_its_target(earlier, study, config_name):
        study.link_target(earlier)
        note_launch(earlier)
        run = standing_now(earlier)
        return earlier.summary() | {"slurm_id": run["slurm_id"]} if run["alive"] else resume(str(earlier.path))

    # Until the target has a folder of its own, it is the study that `stop` finds alive.
    with ExitStack() as study_lock:
        study_lock.enter_context(study.job.locked())
        note_launch(None)

        def hand_over(run: RunFolder) -> None:
            note_launch(run)
            if study.job.halt_request.exists():
                run.update_summary(status="stopped", dir=str(run.path), steps=run.config().train.steps)
                raise RunError(f"stopped before the target began; `widthwise resume {shlex.quote(str(study.path))}`")
            study_lock.close()

        return train(Request((), str(study.path), config_name), hand_over)


def resume_target(study: StudyFolder) -> Summary | None:
    """Go on with the target of a finished study that was to train it. None if it was not."""
    saved = study.saved()
    launch = saved.get("launch")
    if "launch" not in saved and saved.get("request", {}).get("settings", {}).get("launch"):
        # An earlier release kept no record of the launch. Only a target with a fixed folder can be found.
        path = saved["result"]["target"].get("dir") if "config" in saved["result"] else None
        launch = {"config": "target", "dir": path} if path else None
    if not launch:
        return None
    with study.job.locked():
        process.take_charge(study)
    earlier = launched_target(study) or (RunFolder(Path(launch["dir"])) if launch["dir"] else None)
    if earlier and not earlier.holds_run:
        say(f"Its target is no longer in {earlier.path}. To train it again: {saved['result']['command']}")
        return None
    return train_target(study, launch["config"], earlier)
