"""Which run another one began from.

A path cannot tell, since a run may be removed and another may take its name. So a run is known by the time of its
first event, which is kept wherever its folder goes, and a run that begins from it records that time in ancestry.json.
"""

import json
from pathlib import Path
from typing import Any

from ...trainer import files
from ...trainer.config import Config
from ...trainer.run.folder import RunFolder
from ...trainer.run.lineage import lineage_of
from .find import DAMAGE
from .study_folder import StudyFolder

VERSION = 1
_FILE = "ancestry.json"


def run_id(run: RunFolder) -> float | None:
    """The time of its first event. None if it has not begun, or is gone."""
    try:
        with run.events.path.open("rb") as events:
            return float(json.loads(events.readline())["time"])
    except DAMAGE:
        return None


def is_the_run_named(run: RunFolder, recorded_id: float | None, named_at: float | None) -> bool:
    """Whether `run` is the one that was at its path when another run or a study named it, at the time `named_at`.

    Earlier releases recorded no id. Then it is taken to be that run, unless it began later.
    """
    own_id = run_id(run)
    if own_id is None:
        return False
    if recorded_id is not None:
        return own_id == recorded_id
    return named_at is None or own_id < named_at


def _recorded(run: RunFolder) -> dict[str, Any]:
    path = run.path / _FILE
    return files.read_json(path, VERSION) if path.exists() else {}


def _source_of(config: Config) -> str | None:
    """The checkpoint or the open model that the config begins from."""
    return config.train.branch_from or config.model.init_from


def _parent_path(run: RunFolder, config: Config) -> Path | None:
    if lineage := lineage_of(run.path):
        return Path(lineage.parent)
    source = _source_of(config)
    return Path(source).parent.parent if source and Path(source).is_absolute() else None


def record_ancestry(run: RunFolder, config: Config) -> None:
    """For a run that is being made, while its parent is still the run at that path."""
    path = _parent_path(run, config)
    if path and path != run.path and RunFolder(path).holds_run:
        parent = RunFolder(path)
        files.write_json(run.path / _FILE, VERSION, {"parent_id": run_id(parent), "root": root_of(parent)})


def parent_of(run: RunFolder) -> RunFolder | None:
    """The run that it began from, if that is still where it was, or has moved along with it."""
    path = _parent_path(run, run.config())
    if path is None:
        return None
    parent_id = _recorded(run).get("parent_id")
    for candidate in map(RunFolder, (path, run.path.with_name(path.name or "none"))):
        if candidate != run and candidate.holds_run and is_the_run_named(candidate, parent_id, run_id(run)):
            return candidate
    return None


def root_of(run: RunFolder) -> str:
    """A text that all runs share whose weights descend from one initialization, or from one open model."""
    if root := _recorded(run).get("root"):
        return str(root)
    if parent := parent_of(run):
        return root_of(parent)
    lineage = lineage_of(run.path)
    if lineage and is_the_run_named(RunFolder(Path(lineage.root)), None, run_id(run)):
        return root_of(RunFolder(Path(lineage.root)))
    return _source_of(run.config()) or (lineage.root if lineage else f"the run begun at {run_id(run)}")


def was_studied(run: RunFolder, study: StudyFolder) -> bool:
    """Whether the study branched from this run, which is still where it was, or has moved along with the study."""
    result = study.saved().get("result") or {}
    if not isinstance(result.get("run"), str):
        return False
    named = Path(result["run"])
    if run.path.resolve() not in (named.resolve(), study.path.with_name(named.name).resolve()):
        return False
    return is_the_run_named(run, result.get("run_id"), (study.path / study.FILE).stat().st_mtime)
