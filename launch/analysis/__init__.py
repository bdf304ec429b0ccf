"""Commands that answer a question without training."""
