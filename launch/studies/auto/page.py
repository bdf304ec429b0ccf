"""auto.html: the answer of `auto`, its reasons, its plots and the target's config, as one page to keep."""

import html
from pathlib import Path

from ....trainer import files
from ...views.plot_page import plot_html
from ..base.figures import loss_against_rate, of_study
from ..base.report import report_of
from ..kinds import Result

_STYLE = (
    "body{font:15px/1.5 system-ui,sans-serif;max-width:70em;margin:2em auto;padding:0 1em;color:#1f2937}"
    "table{border-collapse:collapse}td,th{text-align:left;vertical-align:top;padding:.4em 1em .4em 0;"
    "border-top:1px solid #e5e7eb}pre{background:#f3f4f6;padding:.8em;overflow:auto}"
)


def write_page(study: Path, result: Result) -> str:
    """For a result that has a target. Returns the page's path."""
    report = report_of("auto", result)
    headline, *details = map(html.escape, report.finding)
    choices = (report.table or [])[1:]
    rows = ("<tr><th>{}</th><td>{}</td><td>{}</td></tr>".format(*map(html.escape, choice)) for choice in choices)
    plots = [of_study(study, "auto", result)]
    if result.get("sweep"):
        plots.append(loss_against_rate({"The proxy": files.finite(result["sweep"]["curves"])}))
    config = Path(result["config"])
    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{html.escape(study.name)}</title>',
        f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style><h2>{headline}</h2>',
        *(f"<p>{words}</p>" for words in details),
        f"<pre>{html.escape(result['command'])}</pre><table>{''.join(rows)}</table>",
        # Only the first plot carries Plotly's script.
        *(plot_html(plot, full_html=False, include_plotlyjs=i == 0) for i, plot in enumerate(filter(None, plots))),
        f"<h3>{config.name}</h3><pre>{html.escape(config.read_text('utf-8'))}</pre></html>",
    ]
    files.write_text(study / "auto.html", "\n".join(parts))
    return str(study / "auto.html")
