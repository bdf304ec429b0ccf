"""Which sequence each sample is, under a mixture that changes. A pure function of the plan, with no torch.

A phase gives each sample a source. A source is read in its own shuffled order, from wherever it had got to, so nothing
is repeated before it is used up.
"""

import bisect
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ...run.corpus import Corpus, Earlier, Reading
from ..order import Mix, sequence_ids

_STRETCH = 64


class _ExactMix:
    """Each source in turn takes its share of the samples that the earlier ones left, so no share is ever rounded.

    As in `Mix`, the turns are shuffled in short stretches.
    """

    def __init__(self, shares: Sequence[float], seed: int) -> None:
        self._seed, self._count = seed, len(shares)
        self._rarest_first = sorted((one for one in range(len(shares)) if shares[one]), key=shares.__getitem__)
        ordered = [shares[source] for source in self._rarest_first]
        self._of_the_rest = [share / sum(ordered[place:]) for place, share in enumerate(ordered)]

    def _turns(self, samples: np.ndarray) -> np.ndarray:  # [samples, sources]: each one's turns before that sample
        turns, left = np.zeros((len(samples), self._count), np.int64), samples
        for source, share in zip(self._rarest_first, self._of_the_rest, strict=True):
            turns[:, source] = np.floor(left * share + 0.5)
            left = left - turns[:, source]
        return turns

    def sources(self, samples: np.ndarray) -> np.ndarray:
        shuffled = samples - samples % _STRETCH + sequence_ids(samples, _STRETCH, self._seed)
        return (self._turns(shuffled + 1) - self._turns(shuffled)).argmax(axis=1)

    def taken(self, samples: int) -> np.ndarray:
        whole = samples - samples % _STRETCH
        rest = np.bincount(self.sources(np.arange(whole, samples)), minlength=self._count)
        return self._turns(np.array([whole]))[0] + rest


def _reshuffled(positions: np.ndarray, at: int, count: int, seed: int) -> np.ndarray:
    """From position `at` on, another order of the same unread sequences, epoch by epoch."""
    end, moved = at + -at % count, positions.copy()
    if (own := (positions >= at) & (positions < end)).any():
        moved[own] = at + sequence_ids(positions[own] - at, end - at, seed)
    later = positions >= end
    moved[later] = positions[later] - positions[later] % count + sequence_ids(positions[later], count, seed)
    return moved


def ids_at(positions: np.ndarray, count: int, reading: Reading | Earlier) -> np.ndarray:
    """The sequences at those places in the order of a source that has `count`."""
    for at, seed in reversed(reading.reshuffles):
        positions = _reshuffled(positions, at, count, seed)
    return sequence_ids(positions, count, reading.seed)


class Order:
    """`first_sample` and `skipped` place the phases, which are planned in samples trained on, among all samples."""

    def __init__(
        self, corpus: Corpus, seq_len: int, seed: int, first_sample: int = 0, skipped: Sequence[Sequence[int]] = ()
    ) -> None:
        self._corpus, self._seed = corpus, seed
        self.counts = [split.sequences(seq_len) for split in corpus.trains]
        fresh = [Reading(split.identity, 0, seed + index) for index, split in enumerate(corpus.trains)]
        self.readings = corpus.readings[: len(fresh)] or tuple(fresh)
        self._starts = [cursor_after(phase.first, first_sample, skipped) for phase in corpus.phases] or [0]

    @cached_property
    def _mixes(self) -> Sequence[Mix | _ExactMix]:
        if not self._corpus.phases:  # the order of format 1
            return [Mix([split.share for split in self._corpus.trains], self._seed)]
        return [_ExactMix(phase.shares, self._seed) for phase in self._corpus.phases]

    @cached_property
    def _read_at_starts(self) -> list[np.ndarray]:
        read = [np.array([reading.read for reading in self.readings])]
        for mix, start, stop in zip(self._mixes, self._starts, self._starts[1:], strict=False):
            read.append(read[-1] + mix.taken(stop - start))
        return read

    def _phase(self, cursor: int) -> int:
        return max(0, bisect.bisect_right(self._starts, cursor) - 1)

    def read_before(self, cursor: int) -> np.ndarray:
        """How many sequences of each source have been used by then."""
        phase = self._phase(cursor)
        return self._read_at_starts[phase] + self._mixes[phase].taken(max(0, cursor - self._starts[phase]))

    def ids(self, cursor: int, size: int) -> np.ndarray:
        """They run through the sources one after another."""
        samples = np.arange(cursor, cursor + size)
        phases, sources = np.searchsorted(self._starts, samples, "right") - 1, np.zeros(size, np.int64)
        for phase in np.unique(phases).tolist():
            sources[phases == phase] = self._mixes[phase].sources(samples[phases == phase] - self._starts[phase])
        ids, read = np.empty(size, np.int64), self.read_before(cursor)
        for source in np.unique(sources).tolist():
            own, count, reading = sources == source, self.counts[source], self.readings[source]
            ids[own] = sum(self.counts[:source]) + ids_at(read[source] + np.arange(own.sum()), count, reading)
        return ids


def cursor_after(trained: int, first_sample: int, skipped: Sequence[Sequence[int]]) -> int:
    """The cursor once that many samples have been trained on. A range that is skipped next still lies ahead."""
    cursor = first_sample + trained
    for start, stop in skipped:
        cursor += stop - start if start < cursor else 0
    return cursor
