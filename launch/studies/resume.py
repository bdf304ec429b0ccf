"""`widthwise resume STUDY`: the study's own command again, which finds its finished trials."""

from pathlib import Path
from typing import Any

from ...trainer import files
from ...trainer.config import Config, Trait, keys_with, parse
from ...trainer.errors import UserError
from ..config.compose import Request, compose, override_values, quoted
from ..config.resolve import overridden
from ..config.sections import AblateConfig, LadderConfig, SweepConfig, TransferConfig
from ..stored.find import STUDY_VERSION
from ..terminal.output import say
from .ablate.run import run_ablation
from .auto.run import resume_auto
from .critical_batch.run import critical_batch
from .ladder.run import run_ladder
from .sweep.run import run_sweep
from .transfer.run import run_transfer


def resume(path: Path, overrides: tuple[str, ...]) -> tuple[str, dict[str, Any]]:
    """Returns the study's kind and its result. It takes the keys of its own section, and those of how it is run."""
    saved = files.read_json(path / "study.json", STUDY_VERSION)
    kind, request = saved["kind"], saved.get("request")
    finished = "result" in saved and saved.get("status", "finished") == "finished"
    launches = kind == "auto" and request and request["settings"]["launch"]  # so its target may be what was cut off
    if finished and not overrides and not launches:
        say("This study has finished already.")
        return kind, saved["result"]
    if not request:
        raise UserError(f"{path} does not record its command; type that again, and it goes on from its finished trials")
    if kind == "critical-batch":
        words = Request((*overrides, f"critical_batch.dir={quoted(str(path))}")).beneath(*request["overrides"])
        return kind, critical_batch(request["run"], words.overrides)
    sections = ("auto", "sweep", "ladder") if kind == "auto" else (kind,)
    own = Request(tuple(word for word in overrides if word.partition(".")[0] in sections))
    values, typed = compose(own), own.keys()
    asked, *others = ({key: value for key, value in values[one].items() if f"{one}.{key}" in typed} for one in sections)
    changes = override_values(tuple(word for word in overrides if word not in own.overrides))
    config = overridden(parse(Config, request["config"]), changes, keys_with(Trait.INCIDENTAL), "on a study's resume")
    settings = request["settings"] | asked | {"dir": str(path)}
    if kind == "sweep":
        settings["launch"] = asked.get("launch", settings["launch"] and not finished)  # the target is trained once
        return kind, run_sweep(config, parse(SweepConfig, settings, "sweep."))
    if kind == "auto":
        return kind, resume_auto(request["order"], config, settings, *others)
    if kind == "ladder":
        return kind, run_ladder(config, parse(LadderConfig, settings, "ladder."))
    if kind == "transfer":
        return kind, run_transfer(config, parse(TransferConfig, settings, "transfer."))
    return kind, run_ablation(config, parse(AblateConfig, settings, "ablate."))
