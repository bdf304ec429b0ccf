"""The coordinate check's picture: each layer's size against the width."""

from collections.abc import Mapping
from typing import Any

import plotly.graph_objects as go
from plotly.colors import sample_colorscale

from ..base.figures import TrialFinder, panelled
from ..kinds import Result


def figure(result: Result, trial: TrialFinder, columns: int) -> go.Figure | None:
    return coordinate_check(result, columns)


def coordinate_check(result: Mapping[str, Any], columns: int = 3) -> go.Figure:
    """Lines that are flat against width pass. Those that break a limit are dashed."""
    kinds = {
        "initial": "Size at the start",
        "size": f"Size after {result['steps']} steps",
        "change": "Change from the start",
    }
    verdict = "passes" if result["passed"] else "fails"
    figure, places = panelled(list(kinds.values()), f"Coordinate check: {result['parametrization']} {verdict}", columns)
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
