"""The checks of a run's machines and kernels, as its ranks make them. table.py lists them, and rank.py runs them."""
