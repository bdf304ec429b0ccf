"""Showing one run as it trains. Each view only reads the run folder.

`console` is the terminal's. `charts` draws a `series` of metrics, after `thinning`, for the dashboard and for `wandb`.
"""
