"""An ablation's picture: each variant's training loss and gradient norm."""

import statistics
from collections.abc import Mapping, Sequence

import plotly.graph_objects as go
from plotly.colors import qualitative

from ..base.figures import TrialFinder, panelled
from ..kinds import Result


def figure(result: Result, trial: TrialFinder, columns: int) -> go.Figure | None:
    curves = {}
    for variant in result["variants"]:
        rows = trial(variant["name"]).metrics.rows()
        curves[variant["name"]] = {
            "step": [row["step"] for row in rows],
            "loss": [row["train/loss"] for row in rows],
            "grad_norm": [row["train/grad_norm"] for row in rows],
        }
    return ablation(curves, columns)


def _smoothed(values: Sequence[float | None]) -> list[float | None]:
    """The mean over a fortieth of the run, which lets eight noisy curves be told apart."""
    reach = len(values) // 80
    means = []
    for index in range(len(values)):
        window = [value for value in values[max(0, index - reach) : index + reach + 1] if value]
        means.append(statistics.fmean(window) if window else None)
    return means


def ablation(curves: Mapping[str, Mapping[str, Sequence[float | None]]], columns: int = 2) -> go.Figure:
    """Each variant's training loss and gradient norm, by step."""
    figure, places = panelled(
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
