"""`widthwise coord-check`: under a right parametrization, activations and their changes ignore the width."""

import math
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ....trainer.config import Config
from ....trainer.data.tokens.prepare import prepare, require_enough
from ....trainer.errors import RunError, UserError
from ....trainer.run.corpus import Corpus
from ....trainer.run.folder import RunFolder
from ...config.inherit import require_from_scratch
from ...config.request import Request
from ...config.resolve import requested_with
from ...config.sections import CheckConfig
from ...jobs.this_machine import on_this_machine, require_room
from ...runs.new_folder import fresh_folder
from ...stored.destinations import require_writable
from ...stored.study_folder import StudyFolder
from ...terminal.output import say
from ..base import process, record
from ..kinds import Result
from .activations import activation_sizes
from .limits import KINDS, passes

_PLOT = "coord-check.html"
_NARROWEST = 64


def start(request: Request) -> Result:
    # The check needs few tokens and few layers, whatever the model's own size.
    small = ("model.depth=2", "model.seq_len=64", "train.batch_size=4", "model.vocab_size=null", "optim.lr=1e-3")
    steady = ("schedule.warmup=0", "schedule.floor=1", "precision=fp32", "compile=false", "launch.nproc=1")
    return run_coordinate_check(*requested_with(request.beneath(*small, *steady), "coord_check", CheckConfig))


def run_coordinate_check(config: Config, settings: CheckConfig) -> Result:
    """It is short, so it trains in this process and keeps no trials."""
    widths = _widths(require_from_scratch(config, "coord-check"), settings)
    parametrization = config.model.parametrization + "".join(f" without {rule}" for rule in config.model.without)
    result: Result = {"parametrization": parametrization, "widths": widths, "steps": settings.steps}
    if config.launch.dry_run:
        return result | {"seeds": settings.seeds, "dry_run": True}

    # A branch that starts at zero has no size whose slope could be judged. The other rules do not depend on that.
    config = on_this_machine(replace(config, model=replace(config.model, zero_init=False)))
    widest = replace(config, model=replace(config.model, width=widths[-1]), launch=replace(config.launch, nproc=1))
    require_room(widest, f"the width {widths[-1]:,}")
    corpus = prepare(config.data, seq_len=config.model.seq_len)
    require_enough(corpus, config.model.seq_len, config.train.batch_size)
    path = Path(settings.dir).expanduser().absolute() if settings.dir else fresh_folder(config.run.root, "coord-check-")
    study = StudyFolder(path)
    if study.exists and (study.saved()["kind"] != "coord-check" or "result" in study.saved()):
        raise UserError(f"{path} already holds a study; name a new coord_check.dir")
    if RunFolder(path).holds_run:
        raise UserError(f"{path} holds a run; name a new coord_check.dir")
    if os.path.lexists(path / _PLOT):
        raise UserError(f"{path} already has {_PLOT}; name a new coord_check.dir")
    require_writable(path, "coord_check.dir")
    path.mkdir(parents=True, exist_ok=True)
    if config.launch.detach:
        say("warning: the coordinate check is short and runs in this process, so it is not detached.")

    with study.job.locked():
        study.update(kind="coord-check", identity={})
        with process.running(study) as stopping:

            def begin(width: int) -> None:
                if stopping():
                    raise RunError("stopped; the same command starts it again")
                say(f"width {width}")
                study.update(stage=f"width {width}, of {widths[0]} to {widths[-1]}")

            layers = {
                name: {kind: _judged(kind, widths, sizes[:, index]) for index, kind in enumerate(KINDS)}
                for name, sizes in _mean_sizes(config, corpus, widths, settings, begin).items()
            }
            passed = all(judgement["passed"] for layer in layers.values() for judgement in layer.values())
            result |= {"layers": layers, "passed": passed, "next_step": _next_step(config, passed)}
            return record.conclude(path, "coord-check", result, _PLOT, config.wandb)


def _widths(config: Config, settings: CheckConfig) -> list[int]:
    unit = config.model.width_step
    first = math.ceil(_NARROWEST / unit) * unit
    doublings = 5 if first < 2 * _NARROWEST else 4
    widths = sorted(set(settings.widths or [first * 2**n for n in range(doublings)]))
    if len(widths) < 4 or any(width % unit for width in widths):
        raise UserError(f"coord_check.widths must be four or more multiples of {unit}")
    return widths


def _mean_sizes(
    config: Config, corpus: Corpus, widths: list[int], settings: CheckConfig, begin: Callable[[int], None]
) -> dict[str, np.ndarray]:
    """Each layer's sizes as [widths, KINDS], averaged over the seeds. `begin` is called before each width."""
    seeds = range(config.seed, config.seed + settings.seeds)
    by_width = []
    threads = torch.get_num_threads()
    torch.set_num_threads(config.launch.threads or threads)
    try:
        for width in widths:
            begin(width)
            sized = replace(config, model=replace(config.model, width=width))
            by_width.append([activation_sizes(replace(sized, seed=seed), corpus, settings.steps) for seed in seeds])
    finally:
        torch.set_num_threads(threads)
    return {name: np.array([[run[name] for run in runs] for runs in by_width]).mean(axis=1) for name in by_width[0][0]}


def _judged(kind: str, widths: list[int], rms: np.ndarray) -> dict[str, Any]:
    usable = np.isfinite(rms).all() and (rms > 0).all()
    slope = float(np.polyfit(np.log(widths), np.log(rms), 1)[0]) if usable else np.inf
    return {"rms": rms.tolist(), "slope": slope, "passed": passes(kind, slope)}


def _next_step(config: Config, passed: bool) -> str:
    if passed:
        return "`widthwise sweep` can tune the learning rate on a narrow proxy."
    if config.model.parametrization != "mup" or config.model.without:
        return "Use model.parametrization=mup with an empty model.without."
    return "Check again with a lower optim.lr or more coord_check.seeds. If it still fails, tune at the full width."
