"""The dashboard's page as one file, with its scripts, its styles, Plotly and the views inside. It needs no network."""

import json
import re
import time
from pathlib import Path
from typing import Any

import plotly

from ...trainer import files

PAGE = Path(__file__).with_name("static")
PLOTLY = Path(plotly.__file__).parent / "package_data" / "plotly.min.js"
_LINKED_FILE = re.compile(r'<script src="(?P<script>.*?)"></script>|<link rel="stylesheet" href="(?P<style>.*?)">')


def _inlined(link: re.Match[str]) -> str:
    text = (PAGE / (link["script"] or link["style"])).read_text("utf-8")
    return f"<script>{text}</script>" if link["script"] else f"<style>{text}</style>"


def saved_page(views: dict[str, Any]) -> str:
    """`views` has what the page would otherwise ask a server for; `fromReport` in static/app.js reads it."""
    data = json.dumps(files.finite({"made": time.time(), **views}), separators=(",", ":"))
    data = data.replace("<", "\\u003c")  # or a run's text could close the script tag
    scripts = f'<script type="application/json" id="views">{data}</script><script>{PLOTLY.read_text("utf-8")}</script>'
    head, tail = (PAGE / "index.html").read_text("utf-8").split("<!-- views -->")
    return _LINKED_FILE.sub(_inlined, head) + scripts + _LINKED_FILE.sub(_inlined, tail)
