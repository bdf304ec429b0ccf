"""Where a run's tokens are."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Split:
    """The tokens [start, stop) of a folder of shards."""

    folder: str
    digest: str
    start: int
    stop: int

    def sequences(self, seq_len: int) -> int:
        """Each takes one token more than its length, which the next one shares."""
        return max(0, self.stop - self.start - 1) // seq_len


@dataclass(frozen=True)
class Corpus:
    train: Split
    val: Split
