"""The picture of `auto` is its ladder's."""

from ..ladder.figure import figure

__all__ = ["figure"]
