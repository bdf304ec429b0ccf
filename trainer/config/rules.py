"""What published runs say that a run of some size and length wants. docs/evidence.md has the evidence.

The rules take plain numbers, so that benchmarks/replay.py can hold them against any table of runs.
"""

from typing import NamedTuple

REAL_SIZE = 2e7  # parameters, from which on published runs say more than our own small ones
_USUAL_RATIO = 20  # tokens per parameter
# The best timescale grows as the model shrinks under that size. A larger one's is at least that share of it.
_LARGE_MODEL, _SIZE_EXPONENT, _LEAST_OF_SIZE = 3e8, -0.3, 0.8
_FEWEST_REMEMBERED_STEPS = 20
# AdamW's best learning rate times the width, at the suited batch. It grows with the tokens, up to that many.
_RATE_TIMES_WIDTH, _MANY_TOKENS, _RATE_GROWTH = 2.8, 8e9, 0.18


class Powers(NamedTuple):
    """How the hidden matrices' best learning rate follows a run's tokens, its batch and its width."""

    tokens: float
    batch: float
    large_batch: float  # in place of `batch`, above the suited one
    width: float


ADAMW_POWERS = Powers(tokens=-0.3, batch=0.7, large_batch=0.3, width=-1.0)
MUON_POWERS = Powers(tokens=-0.45, batch=0.6, large_batch=0.6, width=-1 / 3)


class _Timescales(NamedTuple):
    """The best timescales of large models at 20 tokens per parameter, and their power of that ratio."""

    chosen: float
    lowest: float
    highest: float
    exponent: float


_ADAMW = _Timescales(chosen=0.15, lowest=0.11, highest=0.45, exponent=-0.55)
_MUON = _Timescales(chosen=0.10, lowest=0.06, highest=0.12, exponent=-0.45)


class RunSize(NamedTuple):
    """All that the rules know of a run."""

    parameters: float
    width: int
    tokens: float
    batch_tokens: float
    muon: bool = False

    @property
    def powers(self) -> Powers:
        return MUON_POWERS if self.muon else ADAMW_POWERS


# A published Muon run, and its best learning rate.
_MUON_RUN, _MUON_RATE = RunSize(1.3e8, width=512, tokens=2.7e9, batch_tokens=2**19, muon=True), 0.016
_HIGHEST_MUON_RATE = 0.05  # the shortest runs want no more


def suited_batch(tokens: float) -> float:
    """Return the best batch, in tokens, for a run of that many tokens, by Step Law's published fit."""
    return float(0.58 * tokens**0.571)


def excess_batch(run: RunSize) -> float:
    """Return how many times its suited batch the run's is, or 1 if it is no larger."""
    return max(1.0, run.batch_tokens / suited_batch(run.tokens))


def untuned_rate(run: RunSize) -> float:
    """Return the learning rate of the hidden matrices that is likely to be best, where none has been tuned."""
    powers = run.powers
    if run.muon:
        of_tokens = (run.tokens / _MUON_RUN.tokens) ** powers.tokens
        of_batch = (run.batch_tokens / _MUON_RUN.batch_tokens) ** powers.batch
        of_width = (run.width / _MUON_RUN.width) ** powers.width
        return min(_HIGHEST_MUON_RATE, float(_MUON_RATE * of_tokens * of_batch * of_width))
    of_tokens = min(1.0, run.tokens / _MANY_TOKENS) ** _RATE_GROWTH
    of_batch = (run.batch_tokens / suited_batch(run.tokens)) ** powers.batch
    of_batch *= excess_batch(run) ** (powers.large_batch - powers.batch)
    return float(_RATE_TIMES_WIDTH * of_tokens * of_batch / run.width)


def _of_length(run: RunSize) -> float:
    return float((run.tokens / run.parameters / _USUAL_RATIO) ** (_MUON if run.muon else _ADAMW).exponent)


def _of_size(run: RunSize) -> float:
    return max(_LEAST_OF_SIZE, float((run.parameters / _LARGE_MODEL) ** _SIZE_EXPONENT))


def suited_timescale(run: RunSize) -> float:
    """Return the share of the run that a weight should remember: 1 / (learning rate x weight decay x steps)."""
    timescale = (_MUON if run.muon else _ADAMW).chosen * _of_length(run) * _of_size(run)
    return max(timescale, _FEWEST_REMEMBERED_STEPS * run.batch_tokens / run.tokens)


def published_timescales(run: RunSize) -> tuple[float, float]:
    """Return the range of the published best timescales at that length. A small model's reaches further up."""
    known = _MUON if run.muon else _ADAMW
    highest = known.highest * _of_length(run) * max(1.0, _of_size(run))
    return known.lowest * _of_length(run), max(highest, suited_timescale(run))
