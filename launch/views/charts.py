"""A run's figures, as Plotly's plain JSON, for the live page, the report and W&B alike.

Their colours suit a light and a dark page. A trace's `meta` tells the page what it may smooth, or open.
"""

import html
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from plotly.colors import qualitative

from ...trainer.config import Config
from ...trainer.run.lines import Row
from ...trainer.run.standing import standing
from ..health.band import band_rows
from .series import Column, Series
from .thinning import extremes, means

Axis = Literal["step", "tokens", "time"]
Span = tuple[float, float] | None
Trace = dict[str, Any]
Chart = dict[str, Any]
BLUE, ORANGE, RED, GREEN, GREY = "#3b82f6", "#f59e0b", "#ef4444", "#10b981", "#9ca3af"
PURPLE = "#a855f7"
_BUCKETS = 500
_MARKS = {
    "spike": ("spike", "triangle-down", RED),
    "divergence": ("divergence", "x", RED),
    "rewind": ("rewound to here", "triangle-left", GREEN),
    "mixture": ("new mixture", "diamond", PURPLE),
    "branch": ("branched", "circle", PURPLE),
}


def _text(text: str) -> str:
    """Plotly reads tags in a name."""
    return html.escape(text, quote=False)


def _numbers(values: np.ndarray) -> list[float]:
    return [float(f"{value:.6g}") for value in values.tolist()]


class _Pen:
    """Draws one run's columns against an axis, within a span of it."""

    def __init__(self, series: Series, axis: Axis, span: Span, hours: bool) -> None:
        self.series = series
        self.x = series.seconds() / (3600 if hours else 60) if axis == "time" else series.column(axis).values
        self._axis = axis
        self.title = ("hours" if hours else "minutes") if axis == "time" else axis
        inside = np.ones(series.count, bool) if span is None else (self.x >= span[0]) & (self.x <= span[1])
        self._inside = (
            inside | np.append(inside[1:], False)[: len(inside)] | np.append(False, inside[:-1])[: len(inside)]
        )

    def column(self, key: str, abandoned: bool = False) -> Column:
        rows, values = self.series.column(key)
        kept = self._inside[rows] & (self.series.abandoned[rows] == abandoned)
        return Column(rows[kept], values[kept])

    def _trace(self, x: np.ndarray, y: np.ndarray, name: str, colour: str, width: float, **more: Any) -> Trace:
        points = {"x": np.round(x, 5).tolist(), "y": _numbers(y), "mode": "lines" if len(x) > 1 else "markers"}
        return {"type": "scatter", **points, "name": _text(name), "line": {"color": colour, "width": width}, **more}

    def exact(self, key: str, name: str, colour: str, width: float = 1.8, scale: float = 1, **more: Any) -> Trace:
        rows, values = self.column(key)
        kept = extremes(values, _BUCKETS)
        return self._trace(self.x[rows[kept]], values[kept] * scale, name, colour, width, **more)

    def noisy(self, key: str, name: str, colour: str, scale: float = 1, **meta: Any) -> list[Trace]:
        """Every extreme, faintly, under a line that the page may smooth."""
        rows, values = self.column(key)
        faint = {"opacity": 0.3, "showlegend": False, "hoverinfo": "skip", "legendgroup": name, "meta": meta}
        x, y = means(self.x[rows], _BUCKETS), means(values, _BUCKETS) * scale
        line = self._trace(x, y, name, colour, 1.8, legendgroup=name, meta={"smooth": True, **meta})
        return [self.exact(key, name, colour, 1, scale, **faint), line]

    def abandoned(self, key: str) -> Trace:
        rows, values = self.column(key, abandoned=True)
        kept = extremes(values, _BUCKETS)
        trace = self._trace(self.x[rows[kept]], values[kept], "abandoned", GREY, 1.2)
        for at in np.flatnonzero(np.diff(self.series.attempt[rows[kept]]))[::-1]:
            trace["x"].insert(at + 1, None)
            trace["y"].insert(at + 1, None)
        return trace

    def _of_rows(self, rows: Sequence[Row], key: str, name: str, colour: str, width: float, **more: Any) -> Trace:
        """For rows that are not the run's own steps. They have no place on its clock."""
        rows = [row for row in rows if row.get(key) is not None and self._axis != "time"]
        x, y = (np.array([row[column] for row in rows], float) for column in (self._axis, key))
        return self._trace(x, y, name, colour, width, **more)

    def parent(self, key: str, colour: str, **more: Any) -> Trace:
        """The curve that led into a branch."""
        lineage = self.series.lineage
        trace = self._of_rows(lineage.curve if lineage else (), key, "parent", colour, 1.2, opacity=0.45, **more)
        return trace | {"legendgroup": "parent"}

    def forecast(self, config: Config) -> list[Trace]:
        """The expected validation loss to the end of the run, and its band."""
        rows = band_rows(self.series.folder, config)
        low, line, high = (
            self._of_rows(rows, f"forecast/{key}", "forecast", GREY, 1.5, legendgroup="forecast")
            for key in ("low", "loss", "high")
        )
        band = high | {"x": high["x"] + low["x"][::-1], "y": high["y"] + low["y"][::-1], "showlegend": False}
        band |= {"fill": "toself", "fillcolor": "rgba(156,163,175,0.3)", "mode": "none", "hoverinfo": "skip"}
        return [band, line | {"line": line["line"] | {"dash": "dash"}}]

    def scores(self) -> list[Trace]:
        rows = sorted(standing(self.series.scores, self.series.events), key=lambda row: row["step"])
        keys = dict.fromkeys(key for row in rows for key in row if key.startswith("tasks/"))
        return [
            self._of_rows(rows, key, key.removeprefix("tasks/"), colour, 1.8, mode="lines+markers", showlegend=True)
            for key, colour in zip(keys, qualitative.D3 * 99, strict=False)
        ]

    def marks(self, kind: str, key: str) -> Trace:
        """Each event at the last finite value up to it. `customdata` is its place among the run's events."""
        (name, symbol, colour), (rows, values) = _MARKS[kind], self.series.column(key)
        found = [(index, self.series.row_of(e)) for index, e in enumerate(self.series.events) if e["kind"] == kind]
        if kind == "mixture":  # one that a rewind or an extension undid would look as if it still held
            held = standing([self.series.events[index] for index, _ in found], self.series.events)
            found = [(index, row) for index, row in found if self.series.events[index] in held]
        places = {index: row for index, row in found if row is not None and self._inside[row] and len(rows)}
        at = np.array(list(places.values()), int)
        y = values[np.maximum(0, np.searchsorted(rows, at, "right") - 1)]
        marker = {"symbol": symbol, "size": 12, "color": colour}
        more = {"mode": "markers", "marker": marker, "customdata": list(places), "cliponaxis": False}
        return self._trace(self.x[at], y, name, colour, 0, **more)


def _chart(key: str, title: str, pen: _Pen, traces: Sequence[Trace], note: str = "", **y: Any) -> Chart:
    """`note` stands in for a chart with nothing to draw."""
    data = [trace for trace in traces if trace["x"]]
    legend = sum(trace.get("showlegend", True) for trace in data) > 1
    layout = {"xaxis": {"title": {"text": pen.title}}, "yaxis": y, "showlegend": legend}
    return {"id": key, "title": title, "figure": {"data": data, "layout": layout}, "note": note or "Nothing yet."}


def _loss(pen: _Pen, config: Config) -> Chart:
    traces = pen.forecast(config)
    traces += [pen.parent("train/loss", BLUE, meta={"smooth": True}), pen.parent("val/loss", ORANGE, showlegend=False)]
    traces += [pen.abandoned("train/loss"), *pen.noisy("train/loss", "training", BLUE)]
    traces.append(pen.exact("val/loss", "validation", ORANGE, mode="lines+markers", marker={"size": 5}))
    for key, colour in zip(pen.series.keys("val/loss/"), qualitative.Set2 * 99, strict=False):
        traces.append(pen.exact(key, key.removeprefix("val/loss/"), colour, 1.2))
    return _chart("loss", "Loss", pen, [*traces, *(pen.marks(kind, "train/loss") for kind in _MARKS)])


def _clips(events: Sequence[Row], config: Config) -> list[tuple[int, float | None]]:
    """The clip from each step on."""
    changes = [(e["step"], *e["changes"]["optim.clip"]) for e in events if "optim.clip" in e.get("changes", ())]
    clips = [(0, changes[0][1] if changes else config.optim.clip)]
    for event in events:
        if event["kind"] == "rewind" or "optim.clip" in event.get("changes", ()):
            clip = event.get("clip") if event["kind"] == "rewind" else event["changes"]["optim.clip"][1]
            clips = [*(old for old in clips if old[0] < event["step"]), (event["step"], clip)]
    return clips


def _gradient(pen: _Pen, config: Config) -> Chart:
    rows = pen.column("step").rows
    rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), _BUCKETS)).astype(int)]
    steps, clips = zip(*_clips(pen.series.events, config), strict=True)
    y = [clips[at] or None for at in np.maximum(0, np.searchsorted(steps, pen.series.step[rows]) - 1)]
    line = {"color": ORANGE, "dash": "dash", "width": 1.5, "shape": "hv"}
    clip = {
        "type": "scatter",
        "x": pen.x[rows].tolist() * any(y),
        "y": y,
        "name": "clip",
        "mode": "lines",
        "line": line,
    }
    traces = [pen.abandoned("train/grad_norm"), *pen.noisy("train/grad_norm", "norm", BLUE), clip]
    return _chart("gradient", "Gradient norm against the clip", pen, traces, type="log")


def _noise(pen: _Pen) -> Chart:
    high, low = pen.column("noise/high_tokens"), pen.column("noise/low_tokens")
    rows, at_high, at_low = np.intersect1d(high.rows, low.rows[low.values > 0], True, return_indices=True)
    x, edges = means(pen.x[rows], _BUCKETS), (high.values[at_high], low.values[low.values > 0][at_low])
    top, bottom = (np.exp(means(np.log(edge), _BUCKETS)) for edge in edges)
    band = {"type": "scatter", "x": [*x.tolist(), *x[::-1].tolist()], "y": _numbers(np.append(top, bottom[::-1]))}
    band |= {"fill": "toself", "fillcolor": "rgba(59,130,246,0.18)", "mode": "none", "name": "90% band"}
    traces = [
        band | {"hoverinfo": "skip"},
        pen.exact("noise/scale_tokens", "noise scale", BLUE),
        pen.exact("noise/adam_scale_tokens", "preconditioned", GREEN),
        pen.exact("noise/batch_tokens", "batch", ORANGE),
    ]
    return _chart("noise", "Noise scale against batch, in tokens", pen, traces, "This run measures none.", type="log")


def _layers(pen: _Pen) -> Chart:
    keys = pen.series.keys("update_ratio/")
    keys.sort(key=lambda key: ("embedding" not in key, "head" in key, *(part.zfill(4) for part in key.split("."))))
    columns = [pen.column(key) for key in keys]
    rows = np.unique(np.concatenate([column.rows for column in columns] or [np.empty(0, int)]))
    starts = np.arange(0, len(rows), max(1, math.ceil(len(rows) / 200)))
    grid = []
    for column in columns if len(rows) else ():
        line = np.zeros(len(rows))
        line[np.searchsorted(rows, column.rows)] = column.values
        peaks = np.maximum.reduceat(line, starts)
        grid.append([round(float(np.log10(peak)), 2) if peak > 0 else None for peak in peaks])
    powers = np.arange(-9, 1.1, 0.5)
    bar = {
        "thickness": 10,
        "outlinewidth": 0,
        "tickvals": powers.tolist(),
        "ticktext": [f"{10**p:.0e}" for p in powers],
    }
    trace = {"type": "heatmap", "x": pen.x[rows[starts]].tolist(), "z": grid, "colorscale": "Viridis", "colorbar": bar}
    trace |= {"y": [_text(key.partition("/")[2]) for key in keys], "hovertemplate": "%{y}: 10^%{z}<extra></extra>"}
    note = "Measured every log.layers_every steps."
    return _chart("layers", "Each layer's update over its weight", pen, [trace], note, type="category")


def _in_hours(runs: Sequence[Series]) -> bool:
    return any(series.count and series.seconds()[-1] > 3 * 3600 for series in runs)


def of_run(series: Series, config: Config, axis: Axis = "step", span: Span = None) -> list[Chart]:
    pen, from_zero = _Pen(series, axis, span, axis == "time" and _in_hours([series])), {"rangemode": "tozero"}
    rate = [pen.parent("train/lr", BLUE), pen.abandoned("train/lr"), pen.exact("train/lr", "learning rate", BLUE)]
    memory = [pen.exact("perf/memory_bytes", "memory", BLUE, scale=1e-9)]
    unknown = "Unknown: this device's peak FLOP/s is not in the table."
    tasks = _chart("tasks", "Task scores at milestones", pen, pen.scores(), "None yet, or none on this axis.")
    tasks["figure"]["layout"]["showlegend"] = True
    return [
        _loss(pen, config),
        *([tasks] if config.eval.tasks else []),
        _gradient(pen, config),
        _noise(pen),
        _chart("rate", "Learning rate", pen, rate, **from_zero),
        _chart("speed", "Tokens per second", pen, pen.noisy("perf/tokens_per_s", "speed", BLUE), **from_zero),
        _chart("mfu", "MFU, in %", pen, pen.noisy("perf/mfu", "MFU", BLUE, 100), unknown, **from_zero),
        _chart("memory", "Peak memory of rank 0, in GB", pen, memory, **from_zero),
        _layers(pen),
    ]


def overlaid(runs: Mapping[str, Series], axis: Axis = "step", span: Span = None) -> list[Chart]:
    hours = axis == "time" and _in_hours(list(runs.values()))
    pens = {name: _Pen(series, axis, span, hours) for name, series in runs.items()}
    colours = dict(zip(pens, (BLUE, ORANGE, GREEN, RED, *qualitative.Dark24 * len(pens)), strict=False))
    charts = []
    for key, title, y in (
        ("train/loss", "Training loss", {}),
        ("val/loss", "Validation loss", {}),
        ("train/grad_norm", "Gradient norm", {"type": "log"}),
        ("train/lr", "Learning rate", {}),
        ("noise/scale_tokens", "Noise scale, in tokens", {"type": "log"}),
        ("perf/tokens_per_s", "Tokens per second", {"rangemode": "tozero"}),
    ):
        traces = []
        for name, pen in pens.items():
            if key in ("val/loss", "train/lr", "noise/scale_tokens"):
                traces.append(pen.exact(key, name, colours[name], meta={"run": name}))
            else:
                traces += pen.noisy(key, name, colours[name], run=name)
        charts.append(_chart("loss" if key == "train/loss" else key, title, pen, traces, **y))
    return charts
