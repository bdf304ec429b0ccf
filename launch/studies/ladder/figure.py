"""A ladder's picture: each size's losses, the law through them, and the target's forecast with its interval."""

import itertools
from collections.abc import Sequence

import numpy as np
import plotly.graph_objects as go
from plotly.colors import qualitative

from ..base.figures import TrialFinder, panelled
from ..kinds import Result


def figure(result: Result, trial: TrialFinder, columns: int) -> go.Figure | None:
    rungs = [rung for rung in result["rungs"] if rung["loss"]]
    if not rungs:
        return None
    forecast = result["forecast"]
    drawn, _ = panelled([""], "Validation loss against tokens (lines: the fitted law)", 1)
    for size, colour in zip(sorted({rung["parameters"] for rung in rungs}), itertools.cycle(qualitative.D3)):
        own = [rung for rung in rungs if rung["parameters"] == size]
        tokens, losses = [rung["tokens"] for rung in own], [rung["loss"] for rung in own]
        name = f"{size:,} parameters"
        marker = {"color": colour, "size": 8}
        drawn.add_scatter(x=tokens, y=losses, mode="markers", marker=marker, name=name, legendgroup=name)
        if forecast:
            _draw_law(drawn, forecast["law"], size, tokens, name, colour)
    if forecast:
        _draw_target(drawn, forecast)
    drawn.update_xaxes(type="log", title="tokens", dtick="D2", minorloglabels="complete")
    drawn.update_yaxes(title="validation loss")
    return drawn


def _draw_law(drawn: go.Figure, law: Result, parameters: int, tokens: Sequence[int], name: str, colour: str) -> None:
    span = np.geomspace(min(tokens) / 1.5, max(tokens) * 1.5, 30)
    excess = law["of_parameters"] * parameters ** -law["exponent"] + law["of_tokens"] * span ** -law["exponent"]
    line = {"mode": "lines", "line": {"color": colour, "width": 1}, "showlegend": False, "hoverinfo": "skip"}
    drawn.add_scatter(x=span.tolist(), y=(law["floor"] + excess).tolist(), legendgroup=name, **line)


def _draw_target(drawn: go.Figure, forecast: Result) -> None:
    name = f"target of {forecast['parameters']:,}, with a 90% interval"
    loss = forecast["loss"]
    interval = {"array": [forecast["high"] - loss], "arrayminus": [loss - forecast["low"]]}
    star = {"mode": "markers", "marker": {"symbol": "star", "size": 14, "color": "#777"}, "error_y": interval}
    drawn.add_scatter(x=[forecast["tokens"]], y=[loss], name=name, legendgroup=name, **star)
    _draw_law(drawn, forecast["law"], forecast["parameters"], [forecast["tokens"]], name, "#777")
