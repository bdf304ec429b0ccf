"""Which sequence each sample is, under a mixture that changes. A pure function of the plan, with no torch.

A phase gives each sample a source. A source is read in its own shuffled order, from wherever it had got to, so nothing
is repeated before it is used up. Resumed runs depend on these exact values.
"""

import bisect
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ...run.corpus import Corpus, Earlier, Reading
from ..order import Mix, sequence_ids

_STRETCH = 64  # samples that are shuffled among themselves


class Order:
    """The sample order of a corpus with phases, or with sources that go on from where a parent run left them.

    Phases are planned in samples trained on, but the cursor also counts those before `first_sample`, and those in the
    `skipped` ranges.
    """

    def __init__(
        self, corpus: Corpus, seq_len: int, seed: int, first_sample: int = 0, skipped: Sequence[Sequence[int]] = ()
    ) -> None:
        self._corpus = corpus
        self._seed = seed
        self.counts = [split.sequences(seq_len) for split in corpus.trains]
        if corpus.readings:
            self.readings = corpus.readings[: len(self.counts)]  # any others are of sources that it does not use
        else:
            self.readings = tuple(
                Reading(split.identity, read=0, seed=seed + index) for index, split in enumerate(corpus.trains)
            )
        self._phase_starts = [cursor_after(phase.first, first_sample, skipped) for phase in corpus.phases] or [0]

    @cached_property
    def _mixes(self) -> Sequence["Mix | _ExactMix"]:
        """The mixture of each phase."""
        if not self._corpus.phases:
            return [Mix([split.share for split in self._corpus.trains], self._seed)]
        return [_ExactMix(phase.shares, self._seed) for phase in self._corpus.phases]

    @cached_property
    def _read_at_phase_starts(self) -> list[np.ndarray]:  # [phases][sources]
        read = [np.array([reading.read for reading in self.readings])]
        for mix, length in zip(self._mixes, np.diff(self._phase_starts).tolist(), strict=False):
            read.append(read[-1] + mix.taken(length))
        return read

    def read_before(self, cursor: int) -> np.ndarray:  # [sources]
        """How many sequences of each source have been used before the sample at `cursor`."""
        phase = max(0, bisect.bisect_right(self._phase_starts, cursor) - 1)
        samples_into_phase = max(0, cursor - self._phase_starts[phase])
        return self._read_at_phase_starts[phase] + self._mixes[phase].taken(samples_into_phase)

    def ids(self, cursor: int, size: int) -> np.ndarray:
        """The sequence of each sample from `cursor` on. Sequences are numbered through the sources, in turn."""
        samples = np.arange(cursor, cursor + size)

        # Each sample's phase gives it a source.
        phases = np.searchsorted(self._phase_starts, samples, "right") - 1
        sources = np.zeros(size, np.int64)
        for phase in np.unique(phases).tolist():
            in_phase = phases == phase
            sources[in_phase] = self._mixes[phase].sources(samples[in_phase] - self._phase_starts[phase])

        # Each source gives its samples the next sequences in its own order.
        read = self.read_before(cursor)
        ids = np.empty(size, np.int64)
        for source in np.unique(sources).tolist():
            from_source = sources == source
            positions = read[source] + np.arange(from_source.sum())
            first_id = sum(self.counts[:source])
            ids[from_source] = first_id + ids_at(positions, self.counts[source], self.readings[source])
        return ids


def cursor_after(trained: int, first_sample: int, skipped: Sequence[Sequence[int]]) -> int:
    """The cursor once that many samples have been trained on. A range that is skipped next still lies ahead."""
    cursor = first_sample + trained
    for start, stop in skipped:
        if start < cursor:
            cursor += stop - start
    return cursor


def ids_at(positions: np.ndarray, count: int, reading: Reading | Earlier) -> np.ndarray:
    """The sequences at those positions in the order of a source that has `count` of them."""
    for start, seed in reversed(reading.reshuffles):
        positions = _reshuffled(positions, start, count, seed)
    return sequence_ids(positions, count, reading.seed)


def _reshuffled(positions: np.ndarray, start: int, count: int, seed: int) -> np.ndarray:
    """The positions, with those from `start` on permuted within their epochs, so that none is read twice in one."""
    epoch_end = start + (-start) % count  # `start`, rounded up to whole epochs
    reshuffled = positions.copy()

    in_rest_of_epoch = (positions >= start) & (positions < epoch_end)
    if in_rest_of_epoch.any():
        offsets = positions[in_rest_of_epoch] - start
        reshuffled[in_rest_of_epoch] = start + sequence_ids(offsets, epoch_end - start, seed)

    in_later_epochs = positions >= epoch_end
    reshuffled[in_later_epochs] = _shuffled_within(count, positions[in_later_epochs], seed)
    return reshuffled


def _shuffled_within(length: int, positions: np.ndarray, seed: int) -> np.ndarray:
    """Where each position goes, if every run of `length` positions is shuffled by itself."""
    run_starts = positions - positions % length
    return run_starts + sequence_ids(positions, length, seed)


class _ExactMix:
    """Which source each sample comes from, like `Mix`, but with no period that a share is rounded to.

    The rarest source takes its share of the samples, evenly spread. The next takes its share of those that are left,
    and so on. As in `Mix`, the turns are then shuffled in short stretches.
    """

    def __init__(self, shares: Sequence[float], seed: int) -> None:
        self._seed = seed
        self._source_count = len(shares)
        used_sources = [source for source, share in enumerate(shares) if share]
        self._rarest_first = sorted(used_sources, key=lambda source: shares[source])
        ascending = [shares[source] for source in self._rarest_first]
        self._shares_of_rest = [share / sum(ascending[index:]) for index, share in enumerate(ascending)]

    def _turns_before(self, samples: np.ndarray) -> np.ndarray:  # [samples, sources]
        """How many turns each source has had before each of those samples, without the shuffle."""
        turns = np.zeros((len(samples), self._source_count), np.int64)
        rest = samples
        for source, share in zip(self._rarest_first, self._shares_of_rest, strict=True):
            turns[:, source] = np.floor(rest * share + 0.5)
            rest = rest - turns[:, source]
        return turns

    def sources(self, samples: np.ndarray) -> np.ndarray:
        """Each sample's source, which is the one whose count of turns goes up there."""
        shuffled = _shuffled_within(_STRETCH, samples, self._seed)
        return (self._turns_before(shuffled + 1) - self._turns_before(shuffled)).argmax(axis=1)

    def taken(self, samples: int) -> np.ndarray:
        """How many of the first `samples` come from each source."""
        stretch_start = samples - samples % _STRETCH
        in_whole_stretches = self._turns_before(np.array([stretch_start]))[0]
        last_sources = self.sources(np.arange(stretch_start, samples))
        return in_whole_stretches + np.bincount(last_sources, minlength=self._source_count)
