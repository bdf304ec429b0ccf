"""Saving and loading a run's state, and choosing the state that it starts from."""

from ._files import Checkpoint

__all__ = ["Checkpoint"]
