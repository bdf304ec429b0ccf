"""A Plotly figure as HTML that opens with no network."""

from typing import Any

# By default, Plotly's toolbar has a button that uploads the figure to its makers' service.
_TOOLBAR = {"displaylogo": False, "showSendToCloud": False}


def plot_html(figure: Any, **options: Any) -> str:
    """The figure as HTML. `options` are those of Plotly's `to_html`."""
    return str(figure.to_html(config=_TOOLBAR, **options))
