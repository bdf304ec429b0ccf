"""The run folder, and the console and W&B views that follow it."""
