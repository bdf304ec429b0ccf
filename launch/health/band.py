"""The band of validation losses that a run was forecast to have, and whether it stays inside."""

import hashlib
from typing import NamedTuple

import numpy as np

from ...trainer.config import Config
from ...trainer.config.batch_sizes import planned
from ...trainer.run.corpus import Corpus
from ...trainer.run.folder import RunFolder
from ...trainer.run.lines import Row
from .history import History
from .learning import Finding

_IN_A_ROW = 2  # validations; one alone may have met a spike


class Expected(NamedTuple):
    tokens: float
    low: float
    loss: float
    high: float


def made_for(config: Config, corpus: Corpus) -> str:
    """What a forecast depends on. The optimizer's settings are left out, since they are what it is to check."""
    model, schedule = config.model, config.schedule
    facts = [
        [model.parameters, model.seq_len, config.train.steps * config.batch_tokens],
        [model.init_from, config.train.branch_from, config.data.phases, config.data.mask_documents],
        [schedule.kind, schedule.floor, schedule.decay_fraction, schedule.decay],
        [(split.identity, round(split.share, 6)) for split in (*corpus.trains, *corpus.vals)],
    ]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def band_of(folder: RunFolder, config: Config) -> list[Expected]:
    """By rising tokens. It is empty if the run has no forecast, or is not the run that was forecast."""
    if not config.forecast.curve or config.forecast.made_for not in (None, made_for(config, folder.corpus())):
        return []
    return sorted(Expected(*row) for row in config.forecast.curve)


def band_rows(folder: RunFolder, config: Config) -> list[Row]:
    """As rows of metrics. Under ramp.follow the steps are not known beforehand, and only the tokens are right."""
    sizes = planned(config)
    return [
        {"step": sizes.reaching(round(point.tokens / config.model.seq_len)), "tokens": point.tokens}
        | {"forecast/low": point.low, "forecast/loss": point.loss, "forecast/high": point.high}
        for point in band_of(folder, config)
    ]


def expected_at(band: list[Expected], tokens: float) -> Expected | None:
    """None before the band begins."""
    if not band or tokens < band[0].tokens:
        return None
    known, *columns = np.array(band).T
    return Expected(tokens, *(float(np.interp(np.log(tokens), np.log(known), column)) for column in columns))


def _latest(history: History, config: Config, finished: bool) -> list[tuple[Row, Expected]]:
    """The validations that decide, each with what was expected of it. None do until there are enough."""
    if not (band := band_of(history.folder, config)):
        return []
    count = 1 if finished else _IN_A_ROW
    pairs = [(row, at) for row in history.validations[-count:] if (at := expected_at(band, row["tokens"]))]
    return pairs if len(pairs) == count else []


def _in_words(row: Row, expected: Expected) -> str:
    return (
        f"The validation loss is {row['val/loss']:.3f} at step {row['step']:,}, where {expected.loss:.3f} was "
        f"forecast, within {expected.low:.3f} to {expected.high:.3f}."
    )


def above_band(history: History, config: Config, finished: bool) -> Finding | None:
    if not (pairs := _latest(history, config, finished)) or any(row["val/loss"] <= at.high for row, at in pairs):
        return None
    advice = "Check the learning rate, which may be too high or too low, and any other change since the forecast."
    return Finding("off_forecast", "warn", "The loss is above its forecast", f"{_in_words(*pairs[-1])} {advice}")


def below_band(history: History, config: Config, finished: bool) -> str | None:
    """Such a run needs nobody, so it gets a remark and no warning."""
    if not (pairs := _latest(history, config, finished)) or any(row["val/loss"] >= at.low for row, at in pairs):
        return None
    return f"It is doing better than its forecast. {_in_words(*pairs[-1])}"
