"""Weights & Biases. No rank talks to it: a separate process copies the run folder's rows.

In that `process`, `mirror` follows the folder, and hands its rows, `tables` and `artifacts` to the `client`, W&B's own
library. `client_files` knows what has yet to reach the server. `account` is about the user, and their workspace.
"""
