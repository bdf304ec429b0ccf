"""The transfer plot: loss against learning rate, with a panel for each way of scaling."""

import plotly.graph_objects as go

from ..base.figures import TrialFinder, loss_against_rate
from ..kinds import Result


def figure(result: Result, trial: TrialFinder, columns: int) -> go.Figure | None:
    return loss_against_rate(result["families"], columns)
