"""Plotly figures of studies. A saved page holds Plotly's script, so it opens with no network."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import plotly.graph_objects as go
from plotly.colors import qualitative, sample_colorscale
from plotly.subplots import make_subplots

from ...trainer import files

Curves = Mapping[str, Mapping[str, Any]]


def save(figure: go.Figure, path: Path) -> str:
    files.write_text(path, figure.to_html(include_plotlyjs=True, config={"displaylogo": False}))
    return str(path)


def _panels(
    titles: Sequence[str], title: str, columns: int = 2, **options: Any
) -> tuple[go.Figure, list[dict[str, int]]]:
    columns = min(columns, len(titles))
    rows = -(-len(titles) // columns)
    figure = make_subplots(rows, columns, subplot_titles=list(titles), vertical_spacing=0.3 / rows, **options)
    figure.update_layout(template="plotly_white", title=title, height=150 + 350 * rows, margin={"t": 90, "b": 60})
    return figure, [{"row": 1 + index // columns, "col": 1 + index % columns} for index in range(len(titles))]


def loss_against_rate(panels: Mapping[str, Curves]) -> go.Figure:
    """A star marks each fitted optimum, and a cross at the top a rate that diverged or failed."""
    figure, places = _panels(list(panels), "Validation loss against learning rate (★ fitted optimum)")
    labels = list(dict.fromkeys(label for curves in panels.values() for label in curves))
    colours, shown = dict(zip(labels, qualitative.D3 * len(labels), strict=False)), set()
    for curves, place in zip(panels.values(), places, strict=True):
        top = max(p["loss"] for curve in curves.values() for p in curve["points"] if p["status"] == "finished")
        for label, curve in curves.items():
            common = {"name": label, "legendgroup": label, "marker_color": colours[label], **place}
            good = [p for p in curve["points"] if p["status"] == "finished"]
            bad = [p for p in curve["points"] if p["status"] != "finished"]
            x, y = [p["lr"] for p in good], [p["loss"] for p in good]
            figure.add_scatter(x=x, y=y, mode="lines+markers", showlegend=label not in shown, **common)
            shown.add(label)
            common |= {"showlegend": False}
            if bad:
                marks = {"mode": "markers+text", "marker_symbol": "x", "textposition": "bottom center"}
                figure.add_scatter(
                    x=[p["lr"] for p in bad], y=[top] * len(bad), text=[p["status"] for p in bad], **marks, **common
                )
            star = {"mode": "markers", "marker_symbol": "star", "marker_size": 15}
            figure.add_scatter(x=[curve["best_lr"]], y=[curve["best_loss"]], **star, **common)
    octaves = range(-24, 5)
    ticks = {"tickvals": [2.0**n for n in octaves], "ticktext": [f"2<sup>{n}</sup>" for n in octaves]}
    figure.update_xaxes(type="log", title="peak learning rate", **ticks)
    figure.update_yaxes(title="validation loss", col=1)
    return figure


def coordinate_check(result: Mapping[str, Any]) -> go.Figure:
    """Lines that are flat against width pass. Those that break a limit are dashed."""
    kinds = {
        "initial": "Size at the start",
        "size": f"Size after {result['steps']} steps",
        "change": "Change from the start",
    }
    verdict = "passes" if result["passed"] else "fails"
    figure, places = _panels(list(kinds.values()), f"Coordinate check: {result['parametrization']} {verdict}", 3)
    layers = result["layers"]
    colours = sample_colorscale("Turbo", [0.05 + 0.9 * i / len(layers) for i in range(len(layers))])
    for (layer, found), colour in zip(layers.items(), colours, strict=True):
        for kind, place in zip(kinds, places, strict=True):
            line = {"color": colour, "dash": "solid" if found[kind]["passed"] else "dash"}
            series = {"name": layer, "legendgroup": layer, "showlegend": kind == "initial", "line": line}
            figure.add_scatter(x=result["widths"], y=found[kind]["rms"], **series, **place)
    figure.update_xaxes(type="log", title="width", tickvals=result["widths"])
    figure.update_yaxes(type="log", matches="y", dtick="D2", minorloglabels="complete")
    figure.update_yaxes(title="root mean square", col=1)
    return figure


def _smoothed(values: Sequence[float | None]) -> list[float | None]:
    """The mean over a fortieth of the run, which lets eight noisy curves be told apart."""
    reach = len(values) // 80
    windows = ([v for v in values[max(0, i - reach) : i + reach + 1] if v] for i in range(len(values)))
    return [statistics.fmean(window) if window else None for window in windows]


def ablation(curves: Mapping[str, Mapping[str, Sequence[float | None]]]) -> go.Figure:
    """Each variant's training loss and gradient norm, by step."""
    figure, places = _panels(
        ["Training loss, smoothed", "Gradient norm, smoothed"], "Each lever of the recipe, removed in turn"
    )
    for (label, curve), colour in zip(curves.items(), ("black", *qualitative.D3), strict=False):
        for key, place in zip(("loss", "grad_norm"), places, strict=True):
            line = {"color": colour, "width": 2.5 if colour == "black" else 1.3}
            series = {"name": label, "legendgroup": label, "showlegend": key == "loss", "line": line, "mode": "lines"}
            figure.add_scatter(x=curve["step"], y=_smoothed(curve[key]), **series, **place)
    figure.update_xaxes(title="step")
    figure.update_yaxes(type="log", dtick="D2", minorloglabels="complete")
    return figure
