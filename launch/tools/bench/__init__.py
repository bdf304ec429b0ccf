"""`widthwise bench`: the real training step beside its baselines."""
