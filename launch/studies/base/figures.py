"""What the studies' Plotly figures share. A saved page holds Plotly's script, so it opens with no network."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import plotly.graph_objects as go
from plotly.colors import qualitative
from plotly.subplots import make_subplots

from ....trainer import files
from ....trainer.run.folder import RunFolder
from ...views.plot_page import plot_html
from ..kinds import KINDS, Result

Curves = Mapping[str, Mapping[str, Any]]  # by label; each is a `rates.Curve` as JSON
Panel = dict[str, int]  # its `row` and `col`
TrialFinder = Callable[[str], RunFolder]
_WIDE = 3  # panels side by side


def study_figure(kind: str, result: Result, trial: TrialFinder, narrow: bool = False) -> go.Figure | None:
    """The one picture of a finished study, if it has something to show. If `narrow`, its panels are stacked."""
    figure = KINDS[kind].figure(files.finite(result), trial, 1 if narrow else _WIDE)
    if figure and narrow:
        legend = {"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom"}
        figure.update_layout(legend=legend, height=figure.layout.height + 60)
    return figure


def of_study(path: Path, kind: str, result: Mapping[str, Any], narrow: bool = False) -> go.Figure | None:
    """As `study_figure`, for the study in that folder."""
    return study_figure(kind, dict(result), lambda name: RunFolder(path / name), narrow)


def save(figure: go.Figure, path: Path) -> str:
    files.write_text(path, plot_html(figure))
    return str(path)


def panelled(titles: Sequence[str], title: str, columns: int) -> tuple[go.Figure, list[Panel]]:
    """An empty figure with a panel for each title, and the place of each panel."""
    columns = min(columns, len(titles))
    rows = math.ceil(len(titles) / columns)
    figure = make_subplots(rows, columns, subplot_titles=list(titles), vertical_spacing=0.3 / rows)
    figure.update_layout(template="plotly_white", title=title, height=150 + 350 * rows, margin={"t": 90, "b": 60})
    figure.update_layout(legend_tracegroupgap=0)
    return figure, [{"row": 1 + index // columns, "col": 1 + index % columns} for index in range(len(titles))]


def loss_against_rate(panels: Mapping[str, Curves], columns: int = 2) -> go.Figure:
    """A panel for each group of curves. A star marks each fitted optimum."""
    figure, places = panelled(list(panels), "Validation loss against learning rate (★ fitted optimum)", min(2, columns))
    labels = dict.fromkeys(label for curves in panels.values() for label in curves)
    colours = dict(zip(labels, itertools.cycle(qualitative.D3), strict=False))
    in_legend = set()
    for curves, place in zip(panels.values(), places, strict=True):
        points = [point for curve in curves.values() for point in curve["points"]]
        top = max(point["loss"] for point in points if point["status"] == "finished")
        for label, curve in curves.items():
            style = {"name": label, "legendgroup": label, "marker_color": colours[label], **place}
            _draw_curve(figure, curve, top, style, label not in in_legend)
            in_legend.add(label)
    octaves = range(-24, 5)
    ticks = {"tickvals": [2.0**n for n in octaves], "ticktext": [f"2<sup>{n}</sup>" for n in octaves]}
    figure.update_xaxes(type="log", title="peak learning rate", **ticks)
    figure.update_yaxes(title="validation loss", col=1)
    return figure


def _draw_curve(figure: go.Figure, curve: Mapping[str, Any], top: float, style: dict[str, Any], legend: bool) -> None:
    """A learning rate that diverged or failed gets a cross at the height `top`."""
    finished = [point for point in curve["points"] if point["status"] == "finished"]
    rates, losses = [point["lr"] for point in finished], [point["loss"] for point in finished]
    figure.add_scatter(x=rates, y=losses, mode="lines+markers", showlegend=legend, **style)
    if others := [point for point in curve["points"] if point["status"] != "finished"]:
        cross = {"mode": "markers+text", "marker_symbol": "x", "textposition": "bottom center", "cliponaxis": False}
        rates, statuses = [point["lr"] for point in others], [point["status"] for point in others]
        figure.add_scatter(x=rates, y=[top] * len(others), text=statuses, showlegend=False, **cross, **style)
    star = {"mode": "markers", "marker_symbol": "star", "marker_size": 15}
    figure.add_scatter(x=[curve["best_lr"]], y=[curve["best_loss"]], showlegend=False, **star, **style)
