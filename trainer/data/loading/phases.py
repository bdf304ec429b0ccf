"""From a config's mixtures to a corpus's phases: at a run's start, when its length changes, and in a branch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...config import Config
from ...errors import UserError
from ...run.corpus import Corpus, Earlier, MixturePhase, Reading
from ..order import Mix
from .mixture import Order

_ROUNDING = 1e-3  # of a share, up to which the repeating pattern of format 1 serves


def _shares(weights: Sequence[float] | Mapping[str, float], corpus: Corpus) -> tuple[float, ...]:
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


def _planned(corpus: Corpus, config: Config) -> list[MixturePhase]:
    """Each begins with a step of the first batch size."""
    phases, steps = [MixturePhase(0, tuple(split.share for split in corpus.trains), 0)], config.train.steps
    for number, (when, weights) in enumerate(config.data.phases or (), 1):
        step = round(when * steps) if when < 1 else math.ceil(when / config.batch_tokens)
        phases.append(MixturePhase(step * config.train.batch_size, _shares(weights, corpus), number))
    return phases


def planned(corpus: Corpus, config: Config) -> Corpus:
    """For a new run. A corpus that has its phases already is left as it is."""
    if corpus.phases:
        return corpus
    phases = _planned(corpus, config)
    turns = [split.share * Mix.PERIOD for split in corpus.trains]
    if len(phases) == 1 and all(turn and abs(round(turn) - turn) <= _ROUNDING * turn for turn in turns):
        return corpus
    return replace(corpus, phases=tuple(phases))


def replanned(corpus: Corpus, config: Config, trained: int) -> Corpus:
    """After `trained` samples, for a new length: the phases that have not begun move with it."""
    if not corpus.phases:
        return corpus
    begun = [corpus.phases[0], *(phase for phase in corpus.phases[1:] if phase.first < trained)]
    later = [
        replace(phase, first=max(phase.first, trained)) for phase in _planned(corpus, config)[begun[-1].number + 1 :]
    ]
    return replace(corpus, phases=(*begun, *later))


def _readings(corpus: Corpus, parent: Corpus, order: Order, cursor: int, new_seed: int | None) -> list[Reading]:
    """Of the corpus's sources, and then of those that it leaves out, which a later branch may take up again."""
    read = order.read_before(cursor).tolist()
    known = [replace(reading, read=count) for reading, count in zip(order.readings, read, strict=True)]
    known += parent.readings[len(known) :]
    readings: list[Reading] = []
    for split in corpus.trains:
        if found := next((reading for reading in known if reading.source == split.identity), None):
            known.remove(found)
        reading = found or Reading(split.identity, 0, max(one.seed for one in (*order.readings, *readings)) + 1)
        if new_seed is not None:
            reading = replace(reading, reshuffles=(*reading.reshuffles, (reading.read, new_seed)))
        readings.append(reading)
    return [*readings, *known]


def continued(
    corpus: Corpus, config: Config, trained: int, parent: Corpus, order: Order, cursor: int, reshuffle: bool = False
) -> Corpus:
    """A new mixture after `trained` samples, in which each source goes on from where the parent's `order` left it."""
    phases = _planned(corpus, config)
    now = replace([phase for phase in phases if phase.first <= trained][-1], first=trained)
    readings = _readings(corpus, parent, order, cursor, config.seed if reshuffle else None)
    return replace(corpus, phases=(now, *phases[now.number + 1 :]), readings=tuple(readings))


def held_constant(corpus: Corpus, order: Order, trained: int, cursor: int) -> Corpus:
    """For a run that counts from 0 again, and keeps the mixture that was in force after `trained` samples."""
    phase = MixturePhase(0, corpus.shares_at(trained), 0)
    return replace(corpus, phases=(phase,), readings=tuple(_readings(corpus, corpus, order, cursor, None)))


def cut_anew(corpus: Corpus, old_length: int) -> Corpus:
    """For another context length. What each source has left of the old sequences is cut into new ones."""

    def anew(one: Reading) -> Reading:
        earlier = (*one.earlier, Earlier(old_length, one.read, one.seed, one.reshuffles))
        return Reading(one.source, 0, one.seed, earlier=earlier) if one.read else one

    return replace(corpus, readings=tuple(map(anew, corpus.readings)))


def with_enough(corpus: Corpus, config: Config) -> tuple[Corpus, list[str]]:
    """A source with too little left starts over whole, or that little would be repeated. Also returns their names."""
    readings, used_up = list(corpus.readings), []
    wanted = Order(corpus, config.model.seq_len, config.seed).read_before(config.train.steps * config.train.batch_size)
    for index, split in enumerate(corpus.trains):
        if split.earlier and split.sequences(config.model.seq_len) < max(1, wanted[index]):
            readings[index] = Reading(split.identity, 0, readings[index].seed)
            used_up += [split.name] if wanted[index] > corpus.readings[index].read else []
    return replace(corpus, readings=tuple(readings)), used_up
