"""Plotly figures of studies. A saved page holds Plotly's script, so it opens with no network."""

import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.colors import qualitative, sample_colorscale
from plotly.subplots import make_subplots

from ...trainer import files
from ...trainer.run.folder import RunFolder
from ..views.plot_page import plot_html

Curves = Mapping[str, Mapping[str, Any]]


def save(figure: go.Figure, path: Path) -> str:
    files.write_text(path, plot_html(figure))
    return str(path)


def _panels(
    titles: Sequence[str], title: str, columns: int = 2, **options: Any
) -> tuple[go.Figure, list[dict[str, int]]]:
    columns = min(columns, len(titles))
    rows = math.ceil(len(titles) / columns)
    figure = make_subplots(rows, columns, subplot_titles=list(titles), vertical_spacing=0.3 / rows, **options)
    figure.update_layout(template="plotly_white", title=title, height=150 + 350 * rows, margin={"t": 90, "b": 60})
    figure.update_layout(legend_tracegroupgap=0)
    return figure, [{"row": 1 + index // columns, "col": 1 + index % columns} for index in range(len(titles))]


def loss_against_rate(panels: Mapping[str, Curves], columns: int = 2) -> go.Figure:
    """A star marks each fitted optimum, and a cross at the top a rate that diverged or failed."""
    figure, places = _panels(list(panels), "Validation loss against learning rate (★ fitted optimum)", columns)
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
                marks = {
                    "mode": "markers+text",
                    "marker_symbol": "x",
                    "textposition": "bottom center",
                    "cliponaxis": False,
                }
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


def coordinate_check(result: Mapping[str, Any], columns: int = 3) -> go.Figure:
    """Lines that are flat against width pass. Those that break a limit are dashed."""
    kinds = {
        "initial": "Size at the start",
        "size": f"Size after {result['steps']} steps",
        "change": "Change from the start",
    }
    verdict = "passes" if result["passed"] else "fails"
    figure, places = _panels(list(kinds.values()), f"Coordinate check: {result['parametrization']} {verdict}", columns)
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


def ablation(curves: Mapping[str, Mapping[str, Sequence[float | None]]], columns: int = 2) -> go.Figure:
    """Each variant's training loss and gradient norm, by step."""
    figure, places = _panels(
        ["Training loss, smoothed", "Gradient norm, smoothed"], "Each lever of the recipe, removed in turn", columns
    )
    for (label, curve), colour in zip(curves.items(), ("black", *qualitative.D3), strict=False):
        for key, place in zip(("loss", "grad_norm"), places, strict=True):
            line = {"color": colour, "width": 2.5 if colour == "black" else 1.3}
            series = {"name": label, "legendgroup": label, "showlegend": key == "loss", "line": line, "mode": "lines"}
            figure.add_scatter(x=curve["step"], y=_smoothed(curve[key]), **series, **place)
    figure.update_xaxes(title="step")
    figure.update_yaxes(type="log", nticks=6, minorloglabels="complete")
    return figure


def critical_batch(result: Mapping[str, Any], columns: int = 3) -> go.Figure:
    """The branches' losses, and what each batch size paid in steps and in tokens to reach the target."""
    titles = ["Branches, to a common loss", "Steps against batch", "The trade-off"]
    figure, (curves, by_batch, trade) = _panels(titles, f"Critical batch at step {result['step']:,}", columns)
    branches = result["branches"]
    sizes = sorted({branch["batch_size"] for branch in branches})
    shades = sample_colorscale("Viridis", [0.9 * index / len(sizes) for index in range(len(sizes))])
    fitted = [branch["batch_tokens"] for branch in branches if branch["fitted"]]
    if result["fewest_steps"]:
        batches = np.geomspace(min(fitted) / 1.5, max(fitted) * 1.5, 50)
        steps = result["fewest_steps"] + result["fewest_tokens"] / batches
        line = {"mode": "lines", "line_color": "#999", "name": "S<sub>min</sub> + E<sub>min</sub> / B"}
        figure.add_scatter(x=batches.tolist(), y=steps.tolist(), **line, **by_batch)
        figure.add_scatter(x=(steps * batches).tolist(), y=steps.tolist(), showlegend=False, **line, **trade)
    for branch in branches:
        size, colour, steps = branch["batch_tokens"], shades[sizes.index(branch["batch_size"])], branch["steps"]
        name = f"{size:,} tokens, learning rate {branch['lr']:.2g}"
        x, y = [step * size for step in branch["curve"]["steps"]], branch["curve"]["losses"]
        style = {"color": colour, "width": 1.5, "dash": "solid" if branch["fitted"] else "dot"}
        figure.add_scatter(x=x, y=y, mode="lines", line=style, name=name, legendgroup=name, **curves)
        if steps:
            marker = {"color": colour, "size": 10, "symbol": "circle" if branch["fitted"] else "circle-open"}
            point = {"y": [steps], "marker": marker, "name": name, "legendgroup": name, "showlegend": False}
            figure.add_scatter(x=[size], mode="markers", **point, **by_batch)
            figure.add_scatter(x=[size * steps], mode="markers", **point, **trade)
    figure.add_hline(result["target_loss"], line={"color": "#999", "dash": "dash", "width": 1}, **curves)
    if reached := [branch["steps"] for branch in branches if branch["steps"]]:
        span = [min(reached) / 1.5, max(reached) * 1.5]
        low, high = result["interval_tokens"]
        if low and high:
            band = {"fill": "toself", "fillcolor": "rgba(214,39,40,0.12)", "mode": "none", "name": "90% interval"}
            figure.add_scatter(x=[low, low, high, high], y=span + span[::-1], **band, **by_batch)
        marks = [
            (f"critical batch {result['bound'] or ''}", result["critical_batch_tokens"] or low or high, "#d62728"),
            ("noise scale", (result["noise"] or {}).get("scale"), "#1f77b4"),
            ("preconditioned noise scale", (result["adam_noise"] or {}).get("scale"), "#17becf"),
        ]
        for name, at, colour in (mark for mark in marks if mark[1]):
            line = {"color": colour, "dash": "dash" if "noise" in name else "solid"}
            figure.add_scatter(x=[at, at], y=span, mode="lines", line=line, name=name, **by_batch)
    figure.update_xaxes(type="log", dtick="D2", minorloglabels="complete", tickangle=0, title="tokens")
    figure.update_xaxes(dtick=1, **curves)
    figure.update_xaxes(type="linear", dtick=None, nticks=4, **trade)
    figure.update_xaxes(title="batch, in tokens", **by_batch)
    figure.update_yaxes(title="validation loss", **curves)
    for place in (by_batch, trade):
        figure.update_yaxes(type="log", dtick="D2", minorloglabels="complete", title="steps", **place)
    return figure


def _ladder(result: Mapping[str, Any]) -> go.Figure:
    """Each size's cooled-down losses and the law through them, and the target's forecast with its interval."""
    figure, _ = _panels([""], "Validation loss against tokens (lines: the fitted law)", 1)
    rungs, found = [rung for rung in result["rungs"] if rung["loss"]], result["forecast"]

    def draw_law(parameters: int, tokens: Sequence[int], name: str, colour: str) -> None:
        law, span = found["law"], np.geomspace(min(tokens) / 1.5, max(tokens) * 1.5, 30)
        excess = law["of_parameters"] * parameters ** -law["exponent"] + law["of_tokens"] * span ** -law["exponent"]
        line = {"mode": "lines", "line": {"color": colour, "width": 1}, "showlegend": False, "hoverinfo": "skip"}
        figure.add_scatter(x=span.tolist(), y=(law["floor"] + excess).tolist(), legendgroup=name, **line)

    sizes = sorted({rung["parameters"] for rung in rungs})
    for size, colour in zip(sizes, qualitative.D3 * len(sizes), strict=False):
        x, y = ([rung[key] for rung in rungs if rung["parameters"] == size] for key in ("tokens", "loss"))
        name = f"{size:,} parameters"
        figure.add_scatter(x=x, y=y, mode="markers", marker={"color": colour, "size": 8}, name=name, legendgroup=name)
        if found:
            draw_law(size, x, name, colour)
    if found:
        name, loss = f"target, {found['parameters']:,} parameters (90% interval)", found["loss"]
        bar = {"array": [found["high"] - loss], "arrayminus": [loss - found["low"]]}
        star = {"mode": "markers", "marker": {"symbol": "star", "size": 14, "color": "#777"}, "error_y": bar}
        figure.add_scatter(x=[found["tokens"]], y=[loss], name=name, legendgroup=name, **star)
        draw_law(found["parameters"], [found["tokens"]], name, "#777")
    figure.update_xaxes(type="log", title="tokens", dtick="D2", minorloglabels="complete")
    figure.update_yaxes(title="validation loss")
    return figure


def of_auto(result: Mapping[str, Any]) -> list[go.Figure]:
    found = [_ladder(result)] if any(rung["loss"] for rung in result["rungs"]) else []
    if sweep := result.get("sweep"):
        found.append(loss_against_rate({"The proxy": sweep["curves"]}))
    return found


def of_study(path: Path, kind: str, result: Mapping[str, Any], narrow: bool = False) -> go.Figure | None:
    """The one picture of a finished study, from what its folder holds. If `narrow`, its panels are stacked."""
    figure = _of_study(path, kind, result, {"columns": 1} if narrow else {})
    if figure and narrow:
        legend = {"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom"}
        figure.update_layout(legend=legend, height=figure.layout.height + 60)
    return figure


def _of_study(path: Path, kind: str, result: Mapping[str, Any], layout: dict[str, int]) -> go.Figure | None:
    match kind:
        case "sweep" if result["best_lr"]:
            curves = result.get("curves") or {f"width {result['proxy']['width']}": result}
            return loss_against_rate({f"Proxy for width {result['target']['width']} (★ the winner)": curves}, **layout)
        case "ladder" | "auto" if any(rung["loss"] for rung in result["rungs"]):
            return _ladder(result)
        case "transfer":
            return loss_against_rate(result["families"], **layout)
        case "coord-check":
            return coordinate_check(result, **layout)
        case "critical-batch":
            return critical_batch(result, **layout)
        case "ablate":
            keys = {"step": "step", "loss": "train/loss", "grad_norm": "train/grad_norm"}
            rows = {one["name"]: RunFolder(path / one["name"]).metrics.rows() for one in result["variants"]}
            return ablation(
                {name: {k: [row[key] for row in rows[name]] for k, key in keys.items()} for name in rows}, **layout
            )
    return None
