"""Saving and loading a run's state, and choosing the state that it starts from."""

from .folder import Checkpoint

__all__ = ["Checkpoint"]
