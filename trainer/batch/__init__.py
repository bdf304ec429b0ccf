"""The batch size: the gradient noise scale, and the ramp that follows it."""
