"""Commands that start, continue, prepare or upload a run."""
