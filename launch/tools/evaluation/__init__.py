"""`widthwise eval`: a model's loss, and its scores on tasks.

`score` measures the loss, and `positions` shows it along the context. `harness` runs lm-evaluation-harness, which
`milestones` does beside a run that is still training.
"""
