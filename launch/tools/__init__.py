"""Commands that train no run: they plan one, look at one, or use its model."""
