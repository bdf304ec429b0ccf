"""A job's W&B process: the mirror of its rows, and at the end the figures that W&B's own panels cannot draw."""

from typing import Any

from ....trainer.run.folder import RunFolder
from . import client as wandb_client
from . import mirror as wandb_mirror


def figures(folder: RunFolder) -> dict[str, Any]:
    """The charts that W&B's own panels cannot draw, by the key under which each is logged."""
    from plotly.graph_objects import Figure

    from ..charts import of_run
    from ..series import Series

    drawn = {}
    for chart in of_run(Series(folder).refresh(), folder.config()):
        if chart["id"] in ("loss", "tasks", "noise", "layers") and chart["figure"]["data"]:
            figure = Figure(chart["figure"]).update_layout(title=chart["title"], template="plotly_white")
            drawn[f"figures/{chart['id']}"] = wandb_client.client().Plotly(figure)
    return drawn


if __name__ == "__main__":
    wandb_mirror.main(figures)
