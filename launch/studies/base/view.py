"""A finished study as the dashboard shows it, and that page saved in the study's folder."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from ....trainer import files
from ....trainer.run.folder import RunFolder
from ...health.band import against_forecast
from ...health.history import History
from ...jobs.overview import overviews
from ...jobs.state import standing_now
from ...stored.find import DAMAGE, runs_under
from ...stored.study_folder import StudyFolder
from ...views.saved_page import saved_page
from ..kinds import Result
from .figures import TrialFinder, loss_against_rate, study_figure
from .report import report_of
from .trial_table import with_what_varies

View = dict[str, Any]


def answer_view(kind: str, result: Result) -> View:
    """The study's report. `outcome` is finished only if there is an answer, and it asks nothing of the user."""
    report = report_of(kind, result)
    outcome = "failed" if report.is_bad_news else "finished"
    return {
        "finding": report.finding,
        "table": report.table,
        "has_reasons": report.has_reasons,
        "facts": report.facts,
        "answered": report.answered and not report.is_bad_news,
        "outcome": outcome if report.answered else "no_answer",
        "command": result.get("command"),
    }


def _as_json(figure: Any) -> View | None:
    return json.loads(figure.update_layout(template=None).to_json()) if figure else None


def _target_file(study: StudyFolder, result: Result) -> View | None:
    """The name and text of the target's config. Only a file in the study's own folder is read."""
    path = study.path / Path(result.get("config") or "").name
    if path.suffix != ".yaml" or path.is_symlink() or not path.is_file():
        return None
    return {"name": path.name, "text": path.read_text("utf-8", errors="replace")}


def details_view(study: StudyFolder, kind: str, result: Result, trial: TrialFinder, narrow: bool) -> View:
    """The study's figures and its target's config. `narrow` lays the figures out for a small screen."""
    curves = files.finite(result.get("sweep") or {}).get("curves")  # of the sweep within an `auto`
    sweep = curves and loss_against_rate({"The sweep, on the proxy": curves}).update_layout(showlegend=not narrow)
    return {
        "figure": _as_json(study_figure(kind, result, trial, narrow)),
        "sweep_figure": _as_json(sweep),
        "target_file": _target_file(study, result),
    }


def _how_it_went(target: RunFolder) -> str:
    run = standing_now(target)
    history = History(target)
    has_finished = run["state"] == "finished"
    state = "finished" if has_finished else f"is {run['state']}" if run["alive"] else f"has {run['state']}"
    words = f"Its target {target.path.name} {state}"
    if not history.validations:
        return f"{words}, and has no validation loss yet."
    last = history.validations[-1]
    when = "" if has_finished else f" at step {last['step']:,}"
    words += f", with a validation loss of {last['val/loss']:.3f}{when}."
    return " ".join(filter(None, [words, against_forecast(target, last)]))


def targets_in_words(study: StudyFolder) -> list[str]:
    """How each run that was trained from the study's answer has done, against its forecast if it has one."""
    sentences = []
    for target in study.targets():
        with suppress(*DAMAGE):
            sentences.append(_how_it_went(target))
    return sentences


def save_page(study: StudyFolder, kind: str, result: Result, name: str) -> None:
    """Write the study's page into its folder, under that name."""
    trials = [run.path for run in runs_under(study.path) if run.path.parent == study.path]
    view = {
        "kind": kind,
        "state": "finished",
        **answer_view(kind, result),
        "targets_in_words": targets_in_words(study),
        "runs": with_what_varies(overviews(study.path, trials), RunFolder.config),
    }
    by_screen = [
        view | details_view(study, kind, result, lambda trial: RunFolder(study.path / trial), narrow)
        for narrow in (False, True)
    ]
    views = {"home": ["study", study.path.name], "study": [[study.path.name, by_screen]], "is_one_page": True}
    files.write_text(study.path / name, saved_page(views))
