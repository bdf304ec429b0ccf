"""`widthwise report`: all of the dashboard's views, in one saved page."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, get_args

from ..stored.destinations import page_path, write_page
from ..stored.find import DAMAGE
from ..stored.study_folder import StudyFolder
from ..views.charts import Axis
from ..views.saved_page import saved_page
from .library import MOST_COMPARED, Library, View


def _or_error(view: Callable[[], View]) -> View:
    try:
        return view()
    except (*DAMAGE, IndexError) as error:
        return {"error": f"This cannot be read: {error}"}


def _home(index: View) -> list[str] | None:
    """The page and name that a report opens on, if it is of nothing but studies."""
    studies = [study["name"] for study in index["studies"]]
    if not studies or any(str(Path(run["name"]).parent) not in studies for run in index["runs"]):
        return None
    return ["study", studies[0]] if len(studies) == 1 else ["studies", ""]


def _views(library: Library) -> dict[str, Any]:
    """All that the page could ask a server for, but for the finer curves of a zoom."""
    index = library.index()
    runs = [run["name"] for run in index["runs"]]
    studies = [study["name"] for study in index["studies"]]
    axes = get_args(Axis)
    groups = [runs[start : start + MOST_COMPARED] for start in range(0, len(runs), MOST_COMPARED)]
    return {
        "index": index,
        "home": _home(index),
        "run": [[name, {axis: _or_error(partial(library.run, name, axis)) for axis in axes}] for name in runs],
        "compare": {axis: [library.comparison(group, axis) for group in groups] for axis in axes},
        "study": [
            [name, [_or_error(partial(library.study, name, narrow)) for narrow in (False, True)]] for name in studies
        ],
    }


def report(chosen: list[Path], out: str) -> dict[str, Any]:
    """Write the dashboard of those runs, studies, or folders of them, as one HTML file."""
    path = page_path(out, "--out")
    common = Path(os.path.commonpath(chosen))
    root = common.parent if StudyFolder(common).exists else common
    views = _views(Library(root, chosen))
    write_page(path, saved_page(views))
    return {"out": str(path), "runs": len(views["run"]), "studies": len(views["study"]), "bytes": path.stat().st_size}
