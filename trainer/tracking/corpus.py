"""Where a run's tokens are."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Split:
    """The tokens [start, stop) of a folder of shards."""

    folder: str
    digest: str
    start: int
    stop: int
    name: str = ""
    share: float = 1.0  # of the mix, or of the validation loss

    @property
    def tokens(self) -> int:
        return self.stop - self.start

    def sequences(self, seq_len: int) -> int:
        """Each takes one token more than its length, which the next one shares."""
        return max(0, self.tokens - 1) // seq_len


@dataclass(frozen=True)
class Corpus:
    """`train` and `val` are those of the first source."""

    train: Split
    val: Split
    more_train: tuple[Split, ...] = ()
    more_val: tuple[Split, ...] = ()
    tokenizer: str | None = None  # its folder; none for bytes

    @property
    def trains(self) -> tuple[Split, ...]:
        return self.train, *self.more_train

    @property
    def vals(self) -> tuple[Split, ...]:
        return self.val, *self.more_val

    @classmethod
    def restored(cls, saved: dict[str, Any]) -> "Corpus":
        more = (tuple(Split(**one) for one in saved.get(key, ())) for key in ("more_train", "more_val"))
        return cls(Split(**saved["train"]), Split(**saved["val"]), next(more), next(more), saved.get("tokenizer"))
