"""From a config's mixtures to a corpus's phases: at a run's start, when its length changes, and in a branch.

Throughout, `trained` counts the samples that have been trained on, and `cursor` also counts those that were skipped.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...config import Config
from ...errors import UserError
from ...run.corpus import Corpus, Earlier, MixturePhase, Reading
from ..order import Mix
from .mixture import Order

_MOST_ROUNDING = 1e-3  # the relative error in a share up to which the repeating pattern of `Mix` serves


def planned(corpus: Corpus, config: Config) -> Corpus:
    """The corpus with the phases of a new run. It needs none for one mixture that `Mix` can give."""
    if corpus.phases:
        return corpus
    phases = _phases_of(config, corpus)
    if len(phases) == 1 and all(_suits_repeating_pattern(split.share) for split in corpus.trains):
        return corpus
    return replace(corpus, phases=tuple(phases))


def replanned(corpus: Corpus, config: Config, trained: int) -> Corpus:
    """The corpus of a run whose length changes after `trained` samples. The phases that have not begun move."""
    if not corpus.phases:
        return corpus
    begun = corpus.phases_begun(trained)
    to_come = _phases_of(config, corpus)[begun[-1].number + 1 :]
    to_come = [replace(phase, first=max(phase.first, trained)) for phase in to_come]
    return replace(corpus, phases=(*begun, *to_come))


def continued(
    corpus: Corpus, config: Config, trained: int, parent: Corpus, order: Order, cursor: int, reshuffle: bool = False
) -> Corpus:
    """The corpus of a branch with a new mixture, in which each source goes on from where the parent's `order` left it.

    With `reshuffle`, what is unread comes in another order, by the config's seed.
    """
    phases = _phases_of(config, corpus)
    in_force = [phase for phase in phases if phase.first <= trained][-1]
    to_come = phases[in_force.number + 1 :]
    readings = _readings_at(cursor, corpus, parent, order, new_seed=config.seed if reshuffle else None)
    return replace(corpus, phases=(replace(in_force, first=trained), *to_come), readings=readings)


def with_constant_mixture(corpus: Corpus, order: Order, trained: int, cursor: int) -> Corpus:
    """The corpus of a run that counts from 0 again, and keeps the mixture that was in force after `trained` samples."""
    phase = MixturePhase(first=0, shares=corpus.shares_at(trained), number=0)
    readings = _readings_at(cursor, corpus, corpus, order, new_seed=None)
    return replace(corpus, phases=(phase,), readings=readings)


def for_new_context_length(corpus: Corpus, old_length: int) -> Corpus:
    """The corpus of a branch at another context length. What each source has left is cut into new sequences."""
    readings = []
    for reading in corpus.readings:
        if reading.read:
            so_far = Earlier(old_length, reading.read, reading.seed, reading.reshuffles)
            readings.append(Reading(reading.source, read=0, seed=reading.seed, earlier=(*reading.earlier, so_far)))
        else:
            readings.append(reading)
    return replace(corpus, readings=tuple(readings))


def restart_exhausted_sources(corpus: Corpus, config: Config) -> tuple[Corpus, list[str]]:
    """Start over, whole, each source of which a new context length left too little, since that would be repeated.

    Returns the corpus, and the names of those sources that the run will read.
    """
    seq_len = config.model.seq_len
    last_cursor = config.train.steps * config.train.batch_size
    needed = Order(corpus, seq_len, config.seed).read_before(last_cursor)
    readings = list(corpus.readings)
    started_over = []
    for index, split in enumerate(corpus.trains):
        if split.earlier and split.sequences(seq_len) < max(1, needed[index]):
            if needed[index] > readings[index].read:
                started_over.append(split.name)
            readings[index] = Reading(split.identity, read=0, seed=readings[index].seed)
    return replace(corpus, readings=tuple(readings)), started_over


def _suits_repeating_pattern(share: float) -> bool:
    turns = share * Mix.PERIOD
    return turns != 0 and abs(round(turns) - turns) <= _MOST_ROUNDING * turns


def _phases_of(config: Config, corpus: Corpus) -> list[MixturePhase]:
    """The phases that the config asks for. Each begins with a step, counted at the first batch size."""
    phases = [MixturePhase(first=0, shares=tuple(split.share for split in corpus.trains), number=0)]
    for number, (when, weights) in enumerate(config.data.phases or (), start=1):
        is_fraction = when < 1  # of the run; or else it is a number of tokens
        step = round(when * config.train.steps) if is_fraction else math.ceil(when / config.batch_tokens)
        phases.append(MixturePhase(step * config.train.batch_size, _shares(weights, corpus), number))
    return phases


def _shares(weights: Sequence[float] | Mapping[str, float], corpus: Corpus) -> tuple[float, ...]:
    """Weights, in the sources' order or by their names, as shares that sum to 1."""
    names = [split.name for split in corpus.trains]
    if isinstance(weights, Mapping):
        if unknown := weights.keys() - set(names):
            raise UserError(f"data.phases: there is no source {min(unknown)}; the sources are {', '.join(names)}")
        weights = [weights.get(name, 0.0) for name in names]
    if len(weights) != len(names) or not sum(weights):
        raise UserError(
            f"each phase of data.phases needs a weight for each of the sources {', '.join(names)}, not all zero. "
            "List every source in data.train, with a weight of 0 until it is wanted."
        )
    return tuple(weight / sum(weights) for weight in weights)


def _readings_at(
    cursor: int, corpus: Corpus, parent: Corpus, order: Order, new_seed: int | None
) -> tuple[Reading, ...]:
    """How far the parent's `order` has read each source by `cursor`.

    First come the sources of `corpus`, and then those that it leaves out, which a later branch may take up again.
    """
    read = order.read_before(cursor).tolist()
    inherited = [replace(reading, read=count) for reading, count in zip(order.readings, read, strict=True)]
    inherited += parent.readings[len(inherited) :]  # those that the parent had left out itself

    readings: list[Reading] = []
    for split in corpus.trains:
        reading = next((known for known in inherited if known.source == split.identity), None)
        if reading:
            inherited.remove(reading)
        else:
            unused_seed = 1 + max(other.seed for other in (*order.readings, *readings))
            reading = Reading(split.identity, read=0, seed=unused_seed)
        if new_seed is not None:
            reading = replace(reading, reshuffles=(*reading.reshuffles, (reading.read, new_seed)))
        readings.append(reading)
    return (*readings, *inherited)
