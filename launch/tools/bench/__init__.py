"""`widthwise bench`: the real training step beside its baselines.

Start at `run`. It takes the `timing` of the `contenders` and of single `parts`, and `report` puts that into words.
"""
