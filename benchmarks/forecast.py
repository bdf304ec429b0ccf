"""Fit a table's small models, and forecast its large ones. It prints the figures of docs/evidence.md.

python benchmarks/forecast.py TABLE FIT_UNDER [FORECAST_OVER]
"""

import sys
from pathlib import Path

import numpy as np

from widthwise._src.launch.tools.forecast.forecaster import Forecaster
from widthwise._src.launch.tools.forecast.run_table import read_runs

table, under, *over = sys.argv[1:]
runs, _ = read_runs(Path(table))
small, large = runs.where(runs.parameters < float(under)), runs.where(runs.parameters >= float(*over or [under]))
forecaster = Forecaster(small, table)
loss, low, high = np.array([forecaster.interval(n, d) for n, d in zip(*large[:2], strict=True)]).T
reach = max(forecaster.reach(n, d)["compute"] for n, d in zip(*large[:2], strict=True))
print(
    f"{Path(table).stem}: {len(small.loss)} runs forecast {len(loss)}, at up to {reach:.0f}x their compute; "
    f"mean error {np.abs(loss / large.loss - 1).mean():.2%}; intervals of {(high / loss - 1).mean():.1%} either way, "
    f"at most {(high / loss - 1).max():.1%}, hold {((low <= large.loss) & (large.loss <= high)).sum()} of {len(loss)}"
)
