"""The page's files, and `widthwise report`, which puts them and the views into one."""

import json
import os
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, get_args

import plotly

from ...trainer import files
from ...trainer.errors import UserError
from ..stored.find import DAMAGE
from ..stored.study_folder import StudyFolder
from ..views.charts import Axis
from .library import MOST_COMPARED, Library, View

PAGE = Path(__file__).with_name("static")
PLOTLY = Path(plotly.__file__).parent / "package_data" / "plotly.min.js"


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
    runs, axes = [run["name"] for run in index["runs"]], get_args(Axis)
    groups = [runs[at : at + MOST_COMPARED] for at in range(0, len(runs), MOST_COMPARED)]
    return {
        "made": time.time(),
        "index": index,
        "home": _home(index),
        "run": [[name, {x: _or_error(partial(library.run, name, x)) for x in axes}] for name in runs],
        "compare": {x: [library.comparison(group, x) for group in groups] for x in axes},
        "study": [
            [one["name"], [_or_error(partial(library.study, one["name"], narrow)) for narrow in (False, True)]]
            for one in index["studies"]
        ],
    }


def _inlined(link: re.Match[str]) -> str:
    text = (PAGE / (link[1] or link[2])).read_text("utf-8")
    return f"<script>{text}</script>" if link[1] else f"<style>{text}</style>"


def report(chosen: list[Path], out: str) -> dict[str, Any]:
    """Of those runs, studies, or folders of them."""
    path = Path(out).expanduser().absolute()
    if path.exists() and path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"{path} exists and is not a report; give --out a name that ends in .html")
    common = Path(os.path.commonpath(chosen))
    root = common.parent if StudyFolder(common).exists else common
    views = _views(Library(root, chosen))
    data = json.dumps(files.finite(views), separators=(",", ":")).replace("<", "\\u003c")
    head, tail = (PAGE / "index.html").read_text("utf-8").split("<!-- views -->")
    head, tail = (
        re.sub(r'<script src="(.*?)"></script>|<link rel="stylesheet" href="(.*?)">', _inlined, part)
        for part in (head, tail)
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    held = f'<script type="application/json" id="views">{data}</script><script>{PLOTLY.read_text("utf-8")}</script>'
    files.write_text(path, head + held + tail)
    return {"out": str(path), "runs": len(views["run"]), "studies": len(views["study"]), "bytes": path.stat().st_size}
