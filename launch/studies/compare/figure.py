"""A comparison's picture: each arm's difference with its interval, and how that goes with size or with training."""

import html
from itertools import cycle

import numpy as np
import plotly.graph_objects as go
from plotly.colors import qualitative

from ...views.thinning import means
from ..base.figures import Panel, TrialFinder, panelled
from ..kinds import Result

_TONES = {"better": "#10b981", "worse": "#ef4444", "unclear": "#9ca3af"}
_POINTS = 80  # of a training curve
_LONGEST_LABEL = 32


def _label(name: str) -> str:
    return html.escape(name if len(name) <= _LONGEST_LABEL else name[: _LONGEST_LABEL - 1] + "…")


def _bars(rows: list[Result]) -> dict[str, object]:
    above = [0 if row["high"] is None else row["high"] - row["difference"] for row in rows]
    below = [0 if row["low"] is None else row["difference"] - row["low"] for row in rows]
    return {"type": "data", "array": above, "arrayminus": below}


def draw_differences(figure: go.Figure, baseline: Result, arms: list[Result], unit: str, place: Panel) -> None:
    """A line for each arm, with its interval, and a faint mark for each seed."""
    for index, arm in enumerate(arms):
        if arm["difference"] is None:
            continue
        colour = _TONES[arm["verdict"]]
        seeds = [own - theirs for own, theirs in zip(arm["losses"], baseline["losses"], strict=True)]
        common = {"mode": "markers", "showlegend": False, "name": _label(arm["name"]), **place}
        figure.add_scatter(x=seeds, y=[index + 0.12] * len(seeds), marker={"color": colour, "opacity": 0.4}, **common)
        figure.add_scatter(
            x=[arm["difference"]], y=[index], error_x=_bars([arm]), marker={"color": colour, "size": 11}, **common
        )
    figure.add_vline(0, line={"color": "grey", "dash": "dash", "width": 1}, exclude_empty_subplots=False, **place)
    # The names stand inside the panel, since beside it they would take most of a phone's width.
    for index, arm in enumerate(arms):
        above_its_line = {"x": 0, "xref": "x domain", "xanchor": "left", "y": index - 0.15, "yanchor": "bottom"}
        text = f"{_label(arm['name'])}: <b>{arm['verdict']}</b>"
        figure.add_annotation(text=text, showarrow=False, **above_its_line, exclude_empty_subplots=False, **place)
    figure.update_yaxes(visible=False, range=[len(arms) - 0.4, -0.6], **place)
    figure.update_xaxes(title=f"{unit}; lower is better", **place)


def figure(result: Result, trial: TrialFinder, columns: int) -> go.Figure | None:
    baseline, arms = result["baseline"], result["arms"]
    if result["message"]:
        return None
    has_sizes = len(result["widths"]) > 1
    second = "The difference, by width" if has_sizes else "The first seed's training loss"
    drawn, (left, right) = panelled(
        ["Difference from the baseline", second], "Each arm, with a 90% interval", min(2, columns)
    )
    draw_differences(drawn, baseline, arms, result["unit"], left)

    if has_sizes:
        for arm, colour in zip(arms, cycle(qualitative.D3)):
            rows = [row for row in arm["widths"] if row["difference"] is not None]
            points = {"x": [row["width"] for row in rows], "y": [row["difference"] for row in rows]}
            drawn.add_scatter(
                **points, error_y=_bars(rows), name=_label(arm["name"]), line_color=colour, showlegend=True, **right
            )
        drawn.update_xaxes(type="log", title="width", tickvals=result["widths"], **right)
        drawn.update_yaxes(rangemode="tozero", **right)
        return drawn
    for row, colour in zip((baseline, *arms), cycle(("grey", *qualitative.D3))):
        steps = [
            one for one in (trial(row["trials"][0]).metrics.rows() if row["trials"] else ()) if one.get("train/loss")
        ]
        if steps:
            x, y = (means(np.array([one[key] for one in steps], float), _POINTS) for key in ("step", "train/loss"))
            drawn.add_scatter(
                x=100 * x / row["steps"], y=y, mode="lines", name=_label(row["name"]), line_color=colour, **right
            )
    drawn.update_xaxes(title="% of the run", **right)
    drawn.update_yaxes(title="in each arm's own tokens", **right)
    return drawn
