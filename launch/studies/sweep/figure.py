"""A sweep's picture: the proxy's loss against its learning rate."""

import plotly.graph_objects as go

from ..base.figures import TrialFinder, loss_against_rate
from ..kinds import Result


def figure(result: Result, trial: TrialFinder, columns: int) -> go.Figure | None:
    if not result["best_lr"]:
        return None
    curves = result.get("curves") or {f"width {result['proxy']['width']}": result}
    return loss_against_rate({f"Proxy for width {result['target']['width']} (★ the winner)": curves}, columns)
