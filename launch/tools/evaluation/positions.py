"""The loss by a token's position in its context, which shows how much of that context a model can use."""

import html
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ....trainer import files
from ...terminal.table import table
from ...views.plot_page import plot_html

_RANGES, _BAR = 16, 40


def within_documents(ends: np.ndarray) -> np.ndarray:  # [B, T] each
    """How many tokens each one sees before itself."""
    index = np.arange(ends.shape[1])
    starts = np.where(np.pad(ends[:, :-1], ((0, 0), (1, 0))), index, 0)
    return index - np.maximum.accumulate(starts, axis=1)


def in_ranges(nats: np.ndarray, counts: np.ndarray) -> list[dict[str, Any]]:
    """From the sums at each position. A range in which nothing was scored is left out."""
    length = len(counts) if counts[len(counts) // 2 :].any() else int(np.flatnonzero(counts)[-1]) + 1
    bounds = np.unique(np.arange(_RANGES + 1) * length // _RANGES).tolist()
    return [
        {"first": a, "last": b - 1, "loss": float(nats[a:b].sum()) / count, "tokens": count}
        for a, b in pairwise(bounds)
        if (count := int(counts[a:b].sum()))
    ]


def describe(result: dict[str, Any]) -> str:
    ranges = result["by_position"]
    most = max(one["loss"] for one in ranges)
    if not 0 < most < np.inf:
        return ""
    rows = [[f"{one['first']:,} to {one['last']:,}", f"{one['loss']:.4f}"] for one in ranges]
    head, *lines = table(["Position", "loss"], rows).splitlines()
    bars = ("#" * round(_BAR * one["loss"] / most) for one in ranges)
    return "\n".join([head, *(f"{line}  {bar}" for line, bar in zip(lines, bars, strict=True))])


def plot(result: dict[str, Any], out: str) -> str:
    """One HTML file, which opens with no network."""
    import plotly.graph_objects as go

    ranges = result["by_position"]
    middles = [(one["first"] + one["last"]) / 2 for one in ranges]
    figure = go.Figure(go.Scatter(x=middles, y=[one["loss"] for one in ranges], mode="lines+markers"))
    if result["context"] <= ranges[-1]["last"]:
        figure.add_vline(result["context"], line_dash="dash", annotation_text="the end of the model's context")
    at = "" if result["step"] is None else f", at step {result['step']:,}"
    figure.update_layout(
        title=f"Loss by position: {html.escape(Path(result['dir']).name)}{at}",
        xaxis={"title": "position in the context (tokens)", "rangemode": "tozero"},
        yaxis={"title": "loss (nats per token)", "rangemode": "tozero"},
        template="plotly_white",
    )
    (path := Path(out).expanduser().absolute()).parent.mkdir(parents=True, exist_ok=True)
    files.write_text(path, plot_html(figure))
    return str(path)
