"""The picture of a critical batch size: the race, and the trade-off between steps and tokens."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.colors import sample_colorscale

from ..base.figures import Panel, TrialFinder, panelled
from ..kinds import Result


def figure(result: Result, trial: TrialFinder, columns: int) -> go.Figure | None:
    return critical_batch(result, columns)


def critical_batch(result: Mapping[str, Any], columns: int = 3) -> go.Figure:
    """The branches' losses, and what each batch size paid in steps and in tokens to reach the target."""
    titles = ["Branches, to a common loss", "Steps against batch", "The trade-off"]
    figure, (curves, by_batch, trade_off) = panelled(titles, f"Critical batch at step {result['step']:,}", columns)
    if result["fewest_steps"]:
        _draw_fit(figure, result, by_batch, trade_off)
    _draw_branches(figure, result["branches"], curves, by_batch, trade_off)
    figure.add_hline(result["target_loss"], line={"color": "#999", "dash": "dash", "width": 1}, **curves)
    _mark_estimates(figure, result, by_batch)

    figure.update_xaxes(type="log", dtick="D2", minorloglabels="complete", tickangle=0, title="tokens")
    figure.update_xaxes(dtick=1, **curves)
    figure.update_xaxes(type="linear", dtick=None, nticks=4, **trade_off)
    figure.update_xaxes(title="batch, in tokens", **by_batch)
    figure.update_yaxes(title="validation loss", **curves)
    for place in (by_batch, trade_off):
        figure.update_yaxes(type="log", dtick="D2", minorloglabels="complete", title="steps", **place)
    return figure


def _draw_fit(figure: go.Figure, result: Mapping[str, Any], by_batch: Panel, trade_off: Panel) -> None:
    fitted = [branch["batch_tokens"] for branch in result["branches"] if branch["fitted"]]
    batches = np.geomspace(min(fitted) / 1.5, max(fitted) * 1.5, 50)
    steps = result["fewest_steps"] + result["fewest_tokens"] / batches
    line = {"mode": "lines", "line_color": "#999", "name": "S<sub>min</sub> + E<sub>min</sub> / B"}
    figure.add_scatter(x=batches.tolist(), y=steps.tolist(), **line, **by_batch)
    figure.add_scatter(x=(steps * batches).tolist(), y=steps.tolist(), showlegend=False, **line, **trade_off)


def _draw_branches(figure: go.Figure, branches: list[Result], curves: Panel, by_batch: Panel, trade_off: Panel) -> None:
    """A branch that was left out of the fit is dotted, and its marker is open."""
    sizes = sorted({branch["batch_size"] for branch in branches})
    shades = sample_colorscale("Viridis", [0.9 * index / len(sizes) for index in range(len(sizes))])
    for branch in branches:
        batch_tokens = branch["batch_tokens"]
        colour = shades[sizes.index(branch["batch_size"])]
        name = f"{batch_tokens:,} tokens, learning rate {branch['lr']:.2g}"
        label = {"name": name, "legendgroup": name}
        tokens = [step * batch_tokens for step in branch["curve"]["steps"]]
        line = {"color": colour, "width": 1.5, "dash": "solid" if branch["fitted"] else "dot"}
        figure.add_scatter(x=tokens, y=branch["curve"]["losses"], mode="lines", line=line, **label, **curves)
        if steps := branch["steps"]:
            marker = {"color": colour, "size": 10, "symbol": "circle" if branch["fitted"] else "circle-open"}
            point = {"y": [steps], "mode": "markers", "marker": marker, "showlegend": False, **label}
            figure.add_scatter(x=[batch_tokens], **point, **by_batch)
            figure.add_scatter(x=[batch_tokens * steps], **point, **trade_off)


def _mark_estimates(figure: go.Figure, result: Mapping[str, Any], by_batch: Panel) -> None:
    """Upright lines at the critical batch size, with its interval, and at the noise scales."""
    reached = [branch["steps"] for branch in result["branches"] if branch["steps"]]
    if not reached:
        return
    span = [min(reached) / 1.5, max(reached) * 1.5]
    low, high = result["interval_tokens"]
    if low and high:
        band = {"fill": "toself", "fillcolor": "rgba(214,39,40,0.12)", "mode": "none", "name": "90% interval"}
        figure.add_scatter(x=[low, low, high, high], y=span + span[::-1], **band, **by_batch)
    marks = [
        (f"critical batch {result['bound'] or ''}", result["critical_batch_tokens"] or low or high, "#d62728", "solid"),
        ("noise scale", (result["noise"] or {}).get("scale"), "#1f77b4", "dash"),
        ("preconditioned noise scale", (result["adam_noise"] or {}).get("scale"), "#17becf", "dash"),
    ]
    for name, tokens, colour, dash in marks:
        if tokens:
            line = {"color": colour, "dash": dash}
            figure.add_scatter(x=[tokens, tokens], y=span, mode="lines", line=line, name=name, **by_batch)
