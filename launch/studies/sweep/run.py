"""`widthwise sweep`: derive the proxy, tune it, and write and perhaps train the target."""

from dataclasses import asdict, replace
from pathlib import Path

from ....trainer.config import Config
from ...config.advice import decay_warnings, describe_decay
from ...config.compose import composed
from ...config.inherit import require_from_scratch
from ...config.request import Request
from ...config.resolve import requested_with
from ...config.sections import SweepConfig
from ...config.warnings import batch_warnings
from ...runs.new_folder import named_folder, require_unused
from ...stored.study_folder import StudyFolder, has_finished
from ...terminal.output import say
from ...tools.budget.budget import flops_of
from ..base.earlier import began_earlier, earlier_sweep
from ..base.identity import DECAY_RULE
from ..base.process import detachable
from ..base.proxy import beyond_evidence, corrections, derive_proxy, with_depth_transfer
from ..base.rates import at_rate, max_valid_lr
from ..base.report import as_text
from ..base.stored_request import ResumedRequest, request_of
from ..base.study import Study, open_study
from ..base.target import train_target, write_target
from ..kinds import Result
from .knobs import KEYS
from .tuning import Tuning, count_trials, first_rates, tune


def start(request: Request) -> Result:
    request = composed(request)
    config, settings = requested_with(request, "sweep", SweepConfig)
    return run_sweep(config, settings.keeping(request.user_keys))


def resume(study: StudyFolder, overrides: tuple[str, ...]) -> Result:
    request = ResumedRequest(study, overrides)
    settings = request.section("sweep", SweepConfig)
    if has_finished(study.saved()) and "sweep.launch" not in request.changes:
        settings = replace(settings, launch=False)  # the target is trained once
    return run_sweep(request.config, settings)


@detachable
def run_sweep(config: Config, settings: SweepConfig) -> Result:
    if began_earlier(settings.dir):
        settings = earlier_sweep(settings, config)
    target = with_depth_transfer(require_from_scratch(config, "sweep"), settings)
    proxy = derive_proxy(target, settings)
    outline = _outline(proxy, target, settings)
    rates = first_rates(proxy, settings)
    for warning in batch_warnings(target):
        say(f"warning: {warning}")
    if config.launch.dry_run:
        return outline | _dry_run(proxy, target, rates, settings)
    if settings.launch:
        require_unused(named_folder(target))
    say(f"Proxy: width {proxy.model.width}, depth {proxy.model.depth}, {proxy.model.parameters:,} parameters")

    # The rate is in each trial's name, so a sweep can be run again in its folder with other rates.
    request = request_of(config, settings)
    identity = {DECAY_RULE: settings.choose_decay}
    with open_study(
        "sweep", at_rate(proxy), settings.dir, identity, settings.nproc, settings.parallel, request=request
    ) as study:
        tuning = tune(study, proxy, settings)
        result = study.conclude(outline | _answer(study, tuning, target), "sweep.html")
    if settings.launch and tuning.curve.best_lr:
        say(as_text("sweep", result))
        result["run"] = train_target(study.folder, Path(result["config"]).stem)
    return result


def size_of(config: Config) -> dict[str, int]:
    return {
        "width": config.model.width,
        "depth": config.model.depth,
        "parameters": config.model.parameters,
        "batch_size": config.train.batch_size,
        "steps": config.train.steps,
    }


def _outline(proxy: Config, target: Config, settings: SweepConfig) -> Result:
    """What is known before any trial."""
    return {
        "proxy": size_of(proxy),
        "target": size_of(target),
        "corrections": [asdict(correction) for correction in corrections(proxy, target, settings)],
        "corrected": settings.correct,
    }


def _dry_run(proxy: Config, target: Config, rates: list[float], settings: SweepConfig) -> Result:
    trials = count_trials(proxy, settings)
    return {
        "dry_run": True,
        "lrs": [rate for rate in rates if rate < max_valid_lr(proxy)],
        "fewest_trials": trials.fewest,
        "most_trials": trials.most,
        "trial_flops": flops_of(proxy),
        "cost_share": trials.fewest * flops_of(proxy) / flops_of(target),
        "cautions": beyond_evidence(proxy, target),
    }


def _answer(study: Study, tuning: Tuning, target: Config) -> Result:
    """With a winner, this writes the target's config."""
    answer: Result = {
        **asdict(tuning.curve),
        "base_depth": target.model.base_depth,
        "knobs": {".".join(KEYS[knob]): value for knob, value in tuning.knobs.items()},
        "knob_trials": tuning.knob_trials,
        "trials": [asdict(trial) for trial in study.trials.values()],
        "cost_share": study.flops_spent / flops_of(target),
        "target_lr": None,
        "message": tuning.why_no_winner,
        "cautions": tuning.cautions + beyond_evidence(tuning.proxy, target),
    }
    if not tuning.curve.best_lr:
        return answer
    winner = tuning.carried_to(target)
    return answer | {
        "target_lr": winner.optim.lr,
        "target_hidden_lr": winner.hidden_lr,
        "target_weight_decay": winner.optim.weight_decay,
        "target_decay": describe_decay(winner),
        "cautions": answer["cautions"] + [f"In the target, {warning}" for warning in decay_warnings(winner)],
        "curves": {label: asdict(curve) for label, curve in tuning.curves.items()},
        **write_target(winner, study.path),
    }
