"""A study's folder: study.json, and the runs that were trained from its answer. Its trials are run folders in it."""

import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from ...trainer import files
from ...trainer.run.folder import RunFolder
from ...trainer.run.lines import Lines

STUDY_VERSION = 1  # of study.json
_writing = threading.Lock()  # trials run in threads


@dataclass(frozen=True)
class StudyFolder:
    FILE: ClassVar[str] = "study.json"

    path: Path

    @property
    def exists(self) -> bool:
        return (self.path / self.FILE).is_file()

    @property
    def job(self) -> RunFolder:
        """A study's process keeps its lock, its job.json and its stop request where a run's job does."""
        return RunFolder(self.path)

    def saved(self) -> dict[str, Any]:
        """The content of study.json."""
        return files.read_json(self.path / self.FILE, STUDY_VERSION)

    def update(self, **changes: Any) -> None:
        """Change those entries of study.json, and make the file if there is none."""
        with _writing:
            saved = self.saved() if self.exists else {}
            files.write_json(self.path / self.FILE, STUDY_VERSION, saved | changes)

    @property
    def _target_rows(self) -> Lines:
        return Lines(self.path / "targets.jsonl")

    def link_target(self, run: RunFolder, config_name: str) -> None:
        """Note in both folders that `run` is trained from the config file of that name in this study."""
        run.update_summary(study=str(self.path), study_config=config_name)
        with suppress(OSError):  # it may be a colleague's study
            self._target_rows.mend()
            self._target_rows.append({"dir": str(run.path)})

    @property
    def has_linked_a_target(self) -> bool:
        return self._target_rows.path.exists()

    def owns(self, run: RunFolder) -> bool:
        """Whether `run` is a target of this study, and not another run that has since taken a target's name."""
        named = run.summary().get("study")
        if not named:
            return False
        moved_together = run.path.with_name(Path(named).name)
        return self.path.resolve() in (Path(named).resolve(), moved_together.resolve())

    def target_at(self, path: str) -> RunFolder | None:
        """The target that was linked at that path. It may have moved along with the study."""
        places = (Path(path), self.path.with_name(Path(path).name))
        return next((run for run in map(RunFolder, places) if run.holds_run and self.owns(run)), None)

    def targets(self) -> list[RunFolder]:
        """The runs that were trained from its answer and still exist, oldest first."""
        runs = (self.target_at(row["dir"]) for row in self._target_rows.rows())
        return list(dict.fromkeys(run for run in runs if run))


def is_trial(run: RunFolder) -> bool:
    return StudyFolder(run.path.parent).exists


def has_finished(saved: dict[str, Any]) -> bool:
    """Of the content of a study.json. One that is run again keeps its old result until it has a new one."""
    return "result" in saved and saved.get("status", "finished") == "finished"
