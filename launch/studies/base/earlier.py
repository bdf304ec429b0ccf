"""A study that an earlier release began goes on by that release's rules, so that it finds its trials."""

import re
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from ....trainer.config import Config, rules
from ...config.sections import LadderConfig, SweepConfig
from ...stored.study_folder import StudyFolder
from .identity import DECAY_RULE

_Settings = TypeVar("_Settings", SweepConfig, LadderConfig)


def began_earlier(folder: str | None) -> bool:
    study = StudyFolder(Path(folder).expanduser()) if folder else None
    return bool(study and study.exists and DECAY_RULE not in study.saved()["identity"])


def _with_earlier_powers(settings: _Settings, config: Config) -> _Settings:
    """The batch's power had no cap, and Muon had AdamW's powers but for the width."""
    usual = rules.ADAMW_POWERS
    return replace(
        settings,
        tokens_exponent=usual.tokens if settings.tokens_exponent is None else settings.tokens_exponent,
        batch_exponent=usual.batch if settings.batch_exponent is None else settings.batch_exponent,
        width_exponent=0.0 if config.optim.is_muon else None,
        choose_decay=False,
    )


def earlier_sweep(settings: SweepConfig, config: Config) -> SweepConfig:
    return replace(_with_earlier_powers(settings, config), start_by_rule=False)


def earlier_ladder(settings: LadderConfig, config: Config, folder: str) -> LadderConfig:
    """With the shapes that its trials' names give."""
    path = Path(folder).expanduser()
    names = [*StudyFolder(path).saved().get("planned", ()), *(trial.name for trial in path.iterdir())]
    found = {(int(match[1]), int(match[2])) for name in names if (match := re.match(r"w(\d+)-d(\d+)-b", name))}
    shapes = settings.shapes or tuple(sorted(found)) or None
    return replace(_with_earlier_powers(settings, config), shapes=shapes)
