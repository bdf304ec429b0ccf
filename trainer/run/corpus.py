"""Where a run's tokens are."""

import zlib
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Earlier:
    """How far a source was read in sequences of another length, and in which order."""

    seq_len: int
    read: int
    seed: int
    reshuffles: tuple[tuple[int, int], ...] = ()

    def left_of(self, tokens: int) -> int:
        return max(0, (tokens - 1) // self.seq_len - self.read) * self.seq_len + 1


def _tuples(saved: dict[str, Any]) -> dict[str, Any]:
    """A split or a reading, with what JSON made lists of."""
    pairs = {key: tuple(map(tuple, saved[key])) for key in ("moved", "reshuffles") if key in saved}
    earlier = {"earlier": tuple(Earlier(**_tuples(one)) for one in saved["earlier"])} if "earlier" in saved else {}
    return saved | pairs | earlier


@dataclass(frozen=True)
class Split:
    """The tokens [start, stop) of a folder of shards, once the stretches that are `moved` have gone to its end."""

    folder: str
    digest: str
    start: int
    stop: int
    name: str = ""
    share: float = 1.0  # of the mix, or of the validation loss
    moved: tuple[tuple[int, int], ...] = ()  # those that are held out
    packed: int = 0  # the length of its sequences, if they hold conversations
    earlier: tuple[Earlier, ...] = ()  # what these read is left out; `Corpus.trains` takes them from its readings

    @property
    def tokens(self) -> int:
        tokens = self.stop - self.start
        for reading in self.earlier:
            tokens = reading.left_of(tokens)
        return tokens

    @property
    def identity(self) -> str:
        """The same for the same tokens, wherever they are and whatever they are called."""
        held_out = f":{zlib.crc32(repr(self.moved).encode()):x}" if self.moved else ""
        return f"{self.digest}:{self.start}:{self.stop}{held_out}"

    def sequences(self, seq_len: int) -> int:
        """Each takes one token more than its length, which the next one shares."""
        return max(0, self.tokens - 1) // seq_len


@dataclass(frozen=True)
class MixturePhase:
    first: int  # the samples trained on before it
    shares: tuple[float, ...]
    number: int  # 0 for data.weights, and from 1 for data.phases


@dataclass(frozen=True)
class Reading:
    """Where a source stands at the first phase's start, and the order that it is read in."""

    source: str  # its identity
    read: int  # sequences, over all epochs
    seed: int
    reshuffles: tuple[tuple[int, int], ...] = ()  # (position, seed), from each branch with a seed of its own
    earlier: tuple[Earlier, ...] = ()  # before each change of the context's length


@dataclass(frozen=True)
class Corpus:
    """`train` and `val` are those of the first source."""

    train: Split
    val: Split
    more_train: tuple[Split, ...] = ()
    more_val: tuple[Split, ...] = ()
    tokenizer: str | None = None  # its folder; none for bytes
    phases: tuple[MixturePhase, ...] = ()  # none for one mixture, by the splits' shares, in the order of format 1
    readings: tuple[Reading, ...] = ()  # none if every source starts at its beginning

    @property
    def trains(self) -> tuple[Split, ...]:
        earlier = [*(reading.earlier for reading in self.readings), *[()] * (1 + len(self.more_train))]
        return tuple(
            replace(one, earlier=own) for one, own in zip((self.train, *self.more_train), earlier, strict=False)
        )

    @property
    def has_chats(self) -> bool:
        return any(split.packed for split in self.trains)

    @property
    def vals(self) -> tuple[Split, ...]:
        return self.val, *self.more_val

    def held_out_at_the_end(self) -> "Corpus":
        trains, vals = (tuple(replace(split, moved=()) for split in some) for some in (self.trains, self.vals))
        return replace(self, train=trains[0], val=vals[0], more_train=trains[1:], more_val=vals[1:])

    def shares_at(self, trained: int) -> tuple[float, ...]:
        """The mixture of the last of that many samples."""
        begun = [*self.phases[:1], *(phase for phase in self.phases if phase.first < trained)]
        return begun[-1].shares if begun else tuple(split.share for split in self.trains)

    def vals_at(self, trained: int) -> tuple[Split, ...]:
        """Text that is held out from the training sources counts by the mixture in force."""
        if [split.digest for split in self.vals] != [split.digest for split in self.trains] or not self.phases:
            return self.vals
        return tuple(replace(one, share=share) for one, share in zip(self.vals, self.shares_at(trained), strict=True))

    @classmethod
    def restored(cls, saved: dict[str, Any]) -> "Corpus":
        def split(one: dict[str, Any]) -> Split:
            return Split(**_tuples(one))

        more = (tuple(map(split, saved.get(key, ()))) for key in ("more_train", "more_val"))
        splits = cls(split(saved["train"]), split(saved["val"]), next(more), next(more), saved.get("tokenizer"))
        phases = [MixturePhase(**one | {"shares": tuple(one["shares"])}) for one in saved.get("phases", ())]
        readings = [Reading(**_tuples(one)) for one in saved.get("readings", ())]
        return replace(splits, phases=tuple(phases), readings=tuple(readings))
