"""`widthwise runs`: a line for each run, and for each study that has not finished."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..health.verdict import in_words
from ..jobs.overview import overviews
from ..stored.find import DAMAGE, bytes_in, root_folder, walk
from ..stored.study_folder import StudyFolder
from ..studies.control import describe_standing, study_standing
from ..terminal.output import format_bytes, format_duration, printable
from ..terminal.table import table

_LONGEST_REMARK = 70


def runs(root: str = "runs") -> dict[str, Any]:
    """An overview of each run under `root`, with its size on disk, and the standing of each study."""
    path = root_folder(root)
    run_paths, studies = [], []
    for folder, is_run in walk(path):
        if is_run:
            run_paths.append(folder)
            continue
        with suppress(*DAMAGE):
            studies.append(study_standing(StudyFolder(folder)))
    listed = [run | {"bytes": bytes_in(Path(run["dir"]))} for run in overviews(path, run_paths)]
    return {"root": str(path), "runs": listed, "studies": studies}


def _one_line(text: str) -> str:
    return " ".join(printable(text).split())


def _ago(moment: float) -> str:
    return format_duration(max(0, time.time() - moment)) if moment else ""


# Each column's key, with its heading and its format.
_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "name": ("Run", _one_line),
    "state": ("state", str),
    "health": ("health", str),
    "step": ("step", "{:,}".format),
    "progress": ("done", "{:.0%}".format),
    "loss": ("loss", "{:.3f}".format),
    "tokens_per_s": ("tokens/s", "{:,.0f}".format),
    "seconds_left": ("left", format_duration),
    "updated": ("ago", _ago),
    "bytes": ("size", format_bytes),
}


def _remark(run: dict[str, Any]) -> str:
    """What is wrong with the run, unless its state says so already, and else its last event."""
    if run.get("verdict") and run["health"] not in ("healthy", "unknown", run["state"]):
        return in_words(run["verdict"])
    return run["last_event"] or ""


def describe_runs(result: dict[str, Any]) -> str:
    studies = [describe_standing(study) for study in result.get("studies", ()) if study["state"] != "finished"]
    if not result["runs"]:
        return "\n".join(studies) or f"There are no runs in {result['root']}. `widthwise train` starts one."
    rows = [
        ["" if run.get(key) is None else form(run[key]) for key, (_, form) in _COLUMNS.items()]
        for run in result["runs"]
    ]
    lines = table([heading for heading, _ in _COLUMNS.values()], rows).splitlines()

    # The last column is flush left.
    remarks = ["last event, or what is wrong", *(_one_line(_remark(run))[:_LONGEST_REMARK] for run in result["runs"])]
    width = max(map(len, lines))
    lines = [f"{line:{width}}  {remark}".rstrip() for line, remark in zip(lines, remarks, strict=True)]
    return "\n".join([*lines, *studies])
