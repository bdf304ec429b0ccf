"""Weights & Biases: a process that copies a run folder to it, and the account's workspace."""
