"""A study's target, the run that it was made for: writing its config, and training it."""

import shlex
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import Any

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
    """The keys of a target's file that say which run it is: the model, its data, its length and its name."""
    values = files.finite(later_keys(Config)) | flatten(yaml.safe_load(config_file))
    free = {*_TUNED, *keys_with(Trait.INCIDENTAL)}
    name = Path(values.get("run.dir") or "").name or values.get("run.name")
    return {key: value for key, value in values.items() if key not in free} | {"name": name}


def _may_replace(path: Path, config_file: str) -> bool:
    try:
        return _run_described_by(path.read_text("utf-8")) == _run_described_by(config_file)
    except FileNotFoundError:
        return True
    except (*DAMAGE, yaml.YAMLError):  # the user has been editing it
        return False


def _command_for(study: Path, config_name: str) -> str:
    return f"widthwise train --config-dir {shlex.quote(str(study))} --config-name {config_name}"


def write_target(target: Config, study: Path) -> Result:
    """Write the target's config into the study. Returns the result's `config`, its path, and `command`.

    Several targets can share a proxy, and so a study. A command that was printed must go on training the model that it
    was printed for, so another target gets another file: target.yaml, target-2.yaml and so on.
    """
    text = as_config_file(target)
    name = next(name for name in numbered("target") if _may_replace(study / f"{name}.yaml", text))
    files.write_text(study / f"{name}.yaml", text)
    return {"command": _command_for(study, name), "config": str(study / f"{name}.yaml")}


def launched_target(study: StudyFolder) -> RunFolder | None:
    """The run that the study has itself launched, last. A namesake of it lacks that launch's id."""
    launch = study.saved().get("launch") or {}
    run = study.target_at(launch["dir"]) if launch.get("dir") else None
    return run if run and run.summary().get("study_launch") == launch["id"] else None


def _is_trained_from(run: RunFolder, study: StudyFolder, config_name: str) -> bool:
    """Whether the run is of the study's config of that name, and does not merely lie in the folder that that names."""
    if study.has_linked_a_target:
        return study.owns(run) and run.summary().get("study_config") == config_name
    # Earlier releases did not link them.
    theirs = run.config()
    ours = config_from(composed(Request((), str(study.path), config_name)))
    return (theirs.model, theirs.data, theirs.seed) == (ours.model, ours.data, ours.seed)


def train_target(
    study: StudyFolder, config_name: str, earlier: RunFolder | None = None, overrides: tuple[str, ...] = ()
) -> Summary:
    """Train the config of that name in the study, or go on with `earlier` if that is a run of it."""
    launch = {"config": config_name, "id": uuid.uuid4().hex, "dir": None}

    def note_launch(run: RunFolder) -> None:
        run.update_summary(study_launch=launch["id"])
        study.update(launch=launch | {"dir": str(run.path)})

    if earlier and earlier.holds_run and _is_trained_from(earlier, study, config_name):
        run = standing_now(earlier)
        if run["alive"]:  # its summary is its job's to write
            return earlier.summary() | {"slurm_id": run["slurm_id"]}
        study.link_target(earlier, config_name)
        note_launch(earlier)
        return resume(str(earlier.path), overrides)

    # Until the target has a folder of its own, it is the study that `stop` finds alive.
    with ExitStack() as study_lock:
        study_lock.enter_context(study.job.locked())
        study.update(launch=launch)

        def hand_over(run: RunFolder) -> None:
            note_launch(run)
            if study.job.halt_request.exists():
                run.update_summary(status="stopped", dir=str(run.path), steps=run.config().train.steps)
                raise RunError(f"stopped before the target began; `widthwise resume {shlex.quote(str(study.path))}`")
            study_lock.close()

        return train(Request(overrides, str(study.path), config_name), hand_over)


def recorded_launch(saved: dict[str, Any]) -> dict[str, Any] | None:
    """The `config` and the `dir` of the target that a finished study has launched, from its study.json."""
    if "launch" in saved:
        return dict(saved["launch"])
    # An earlier release kept no record of it. Only a target with a fixed folder can be found.
    was_to_launch = saved.get("request", {}).get("settings", {}).get("launch") and "config" in saved["result"]
    path = saved["result"]["target"].get("dir") if was_to_launch else None
    return {"config": "target", "dir": path} if path else None


def resume_target(study: StudyFolder, launch: dict[str, Any], overrides: tuple[str, ...]) -> Summary | None:
    """Go on with the target of that `recorded_launch`, with those overrides. None if it is gone."""
    with study.job.locked():
        process.take_charge(study)
    if not launch["dir"]:  # the study was cut off before the target had a folder
        return train_target(study, launch["config"], overrides=overrides)
    earlier = launched_target(study) if "id" in launch else RunFolder(Path(launch["dir"]))
    if not (earlier and earlier.holds_run):
        command = _command_for(study.path, launch["config"])
        say(f"Its target is no longer in {launch['dir']}. To train it again: {command}")
        return None
    return train_target(study, launch["config"], earlier, overrides)
