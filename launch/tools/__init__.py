"""Commands that train no run.

Before a run: `plan`, `budget`, `forecast` and `bench`. On its curve: `spikes`. With its model, which `loading` finds:
`evaluation`, `sample`, `export` and `average`. `records` and `curves` read tables that other programs wrote.
"""
