"""The band of validation losses that a run was forecast to have, and whether it stays inside."""

import hashlib
from typing import NamedTuple

import numpy as np

from ...trainer.config import Config
from ...trainer.config.batch_sizes import planned
from ...trainer.config.rules import REAL_SIZE
from ...trainer.run.corpus import Corpus
from ...trainer.run.folder import RunFolder
from ...trainer.run.lines import Row
from .history import History
from .learning import Finding

_IN_A_ROW = 2  # validations; one alone may have met a spike


class Expected(NamedTuple):
    """The validation loss that was forecast after so many tokens, with the ends of its band."""

    tokens: float
    low: float
    loss: float
    high: float


def forecast_fingerprint(config: Config, corpus: Corpus) -> str:
    """A hash of what a forecast depends on. It leaves out the optimizer's settings, which the forecast is to check."""
    model, schedule = config.model, config.schedule
    facts = [
        [model.active_parameters, model.seq_len, config.train.steps * config.batch_tokens],
        [model.init_from, config.train.branch_from, config.data.phases, config.data.mask_documents],
        [schedule.kind, schedule.floor, schedule.decay_fraction, schedule.decay],
        [(split.identity, round(split.share, 6)) for split in (*corpus.trains, *corpus.vals)],
    ]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def band_of(folder: RunFolder, config: Config) -> list[Expected]:
    """The run's forecast, by rising tokens. It is empty if there is none, or this is not the run that was forecast."""
    if not config.forecast.curve or config.forecast.made_for not in (
        None,
        forecast_fingerprint(config, folder.corpus()),
    ):
        return []
    return sorted(Expected(*row) for row in config.forecast.curve)


def band_rows(folder: RunFolder, config: Config) -> list[Row]:
    """The band as rows of metrics. Under ramp.follow the steps are not known beforehand: only the tokens are right."""
    sizes = planned(config)
    return [
        {"step": sizes.reaching(round(point.tokens / config.model.seq_len)), "tokens": point.tokens}
        | {"forecast/low": point.low, "forecast/loss": point.loss, "forecast/high": point.high}
        for point in band_of(folder, config)
    ]


def expected_at(band: list[Expected], tokens: float) -> Expected | None:
    """The band, interpolated in log tokens. None before it begins."""
    if not band or tokens < band[0].tokens:
        return None
    known_tokens, *columns = np.array(band).T
    low, loss, high = (float(np.interp(np.log(tokens), np.log(known_tokens), column)) for column in columns)
    return Expected(tokens, low, loss, high)


def _deciding_validations(history: History, config: Config, finished: bool) -> list[tuple[Row, Expected]]:
    """The latest validations, each with what was expected of it. The list is empty until there are enough."""
    band = band_of(history.folder, config)
    if not band:
        return []
    count = 1 if finished else _IN_A_ROW
    pairs = []
    for row in history.validations[-count:]:
        if expected := expected_at(band, row["tokens"]):
            pairs.append((row, expected))
    return pairs if len(pairs) == count else []


def _in_words(row: Row, expected: Expected) -> str:
    return (
        f"The validation loss is {row['val/loss']:.3f} at step {row['step']:,}, where {expected.loss:.3f} was "
        f"forecast, within {expected.low:.3f} to {expected.high:.3f}."
    )


def above_band(history: History, config: Config, finished: bool) -> Finding | None:
    """A warning, if the latest validations all lie above the band."""
    pairs = _deciding_validations(history, config, finished)
    if not pairs or any(row["val/loss"] <= expected.high for row, expected in pairs):
        return None
    advice = "Check the learning rate, which may be too high or too low, and any other change since the forecast."
    if config.model.active_parameters < REAL_SIZE:
        advice += " The run may also be sound: for so small a model, the forecast itself is often too low."
    return Finding("off_forecast", "warn", "The loss is above its forecast", f"{_in_words(*pairs[-1])} {advice}")


def below_band(history: History, config: Config, finished: bool) -> str | None:
    """A remark, if the latest validations all lie below the band. Such a run needs nobody, so it is no warning."""
    pairs = _deciding_validations(history, config, finished)
    if not pairs or any(row["val/loss"] >= expected.low for row, expected in pairs):
        return None
    return f"It is doing better than its forecast. {_in_words(*pairs[-1])}"


def against_forecast(folder: RunFolder, validation: Row) -> str | None:
    """A sentence that holds one validation against the run's forecast. None if there is none for that point."""
    expected = expected_at(band_of(folder, folder.config()), validation["tokens"])
    if not expected:
        return None
    loss = validation["val/loss"]
    gap = f"{abs(loss / expected.loss - 1):.1%} {'above' if loss > expected.loss else 'under'}"
    place = "inside" if expected.low <= loss <= expected.high else "outside"
    band = f"{expected.low:.3f} to {expected.high:.3f}"
    return f"That is {gap} the forecast of {expected.loss:.3f}, and {place} its band of {band}."
