"""One judgement of a run's health, for the terminal, the dashboard, W&B and studies. It reads only the run folder.

Start at `verdict`. It reads a `history` of the run, and gathers findings on its `learning`, on the `band` of its
forecast, and on the `waste` of too large a batch.
"""
