"""What each rank of a job that has gone silent is doing, and which of them the others wait for."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from ...model import shape
from ...trainer import errors
from ...trainer.run.phase import Phase

_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')  # as faulthandler writes one
_OUR_CODE = (str(Path(shape.__file__).parent), str(Path(errors.__file__).parent))  # model/ and trainer/
_MOST_CALLERS, _LONGEST_PLACE = 4, 400
_MEETS_OTHERS = (Phase.FORWARD, Phase.BACKWARD, Phase.REDUCING, Phase.UPDATING, Phase.EVALUATING)


class RankStatus(NamedTuple):
    rank: int
    host: str
    phase: Phase
    position: int  # see `PhaseReport`
    place: str | None  # the functions that it is in, for a person to read; None if it does not answer


def place_in(stack_dump: str) -> str | None:
    """The main thread's innermost frame and its nearest callers in our own code, as `a.py:1 f < b.py:2 g`."""
    main_thread = stack_dump.strip().rpartition("\n\n")[2]
    frames = _FRAME.findall(main_thread)
    if not frames:
        return None
    callers = [frame for frame in frames[1:] if frame[0].startswith(_OUR_CODE)]
    shown = [f"{Path(file).name}:{line} {function}" for file, line, function in (frames[0], *callers[:_MOST_CALLERS])]
    return " < ".join(shown)[:_LONGEST_PLACE]


def _suspects(ranks: list[RankStatus]) -> list[RankStatus]:
    """The ranks that are behind the others. If none is, those that stand where most of the others do not."""
    least = min(rank.position for rank in ranks)
    behind = [rank for rank in ranks if rank.position == least]
    if len(behind) < len(ranks):
        return behind
    if ranks[0].phase not in _MEETS_OTHERS:  # no rank is waiting for another, so each is stuck by itself
        return ranks
    places = Counter(rank.place for rank in ranks)
    return [rank for rank in ranks if 2 * places[rank.place] < len(ranks)]


def _whereabouts(rank: RankStatus) -> str:
    return f"rank {rank.rank} on {rank.host} is in {rank.place} (phase: {rank.phase.name.lower()})"


def culprit(ranks: list[RankStatus]) -> str:
    """Which rank is stuck and where, in words."""
    if not ranks:
        return "no rank had started"
    for rank in ranks:
        if rank.place is None:
            return f"rank {rank.rank} on {rank.host} does not answer: it is stopped, or stuck in the kernel"
    if len(ranks) == 1:
        return _whereabouts(ranks[0])
    suspects = _suspects(ranks)
    if not suspects:
        return f"no rank is behind the others, so a GPU or the network may be at fault; {_whereabouts(ranks[0])}"
    others = f", and {len(suspects) - 1} more are stuck" if len(suspects) > 1 else ""
    return _whereabouts(suspects[0]) + others
