"""`widthwise critical-batch`: branch from a checkpoint at several batch sizes, and race to one loss."""

import math
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from ....trainer.batch import ramp
from ....trainer.batch.noise import Estimate, Noise
from ....trainer.batch.progress import Progress
from ....trainer.checkpoint import Checkpoint
from ....trainer.config import Config, RampConfig, ScheduleConfig, Trait, keys_with, parse
from ....trainer.cost.layout import rows_at
from ....trainer.data.loading import phases
from ....trainer.errors import RunError, UserError
from ....trainer.run.folder import RunFolder
from ....trainer.run.recovery import Recovery
from ...config.compose import Request, compose, override_values
from ...config.resolve import overridden
from ...config.sections import CriticalConfig
from ...health import verdict
from ...runs import origin
from ...stored.find import chosen_step, corpus_of, find_run, standing_steps
from ...terminal.output import say
from ...terminal.table import table
from ..base.process import detachable
from ..base.rates import rate_ceiling
from ..base.study import Study, open_study
from . import tradeoff

_VALIDATIONS = 24  # of the first branch; the others validate after as many tokens
_OVERRUN = 1.25  # the first branch goes this far past its target, so that its trend there is known
_MUCH_SCATTER = 0.2
_ALLOWANCE = 1.5  # on the most steps that a branch should need


def _as_it_stood(config: Config, progress: Progress, recovery: Recovery) -> Config:
    """The parent's settings at its checkpoint, held constant."""
    size, optim = progress.sizes(config).at(progress.step), recovery.applied_to(config.optim)
    return replace(
        config,
        optim=replace(optim, lr=ramp.learning_rate(config, recovery, progress.position(config), size)),
        schedule=ScheduleConfig("wsd", warmup=0, floor=1.0, decay_fraction=1.0),
        train=replace(config.train, batch_size=size, until_loss=None, earlier_batches=None),
        data=replace(config.data, phases=None),
        ramp=RampConfig(),
        noise=replace(config.noise, enabled=True),
        profile=replace(config.profile, steps=None),
        log=replace(config.log, layers_every=None),
    )


class _Race:
    def __init__(self, study: Study, base: Config, steps: int, skipped: list[list[int]], noise: Noise) -> None:
        self._study, self._base, self._steps, self._skipped = study, base, steps, skipped
        self._noise_tokens = min(1e15, (noise.best() or Estimate(math.inf, 0, 0)).scale)
        self.target: float | None = None

    def run(self, rates: dict[int, float]) -> list[dict[str, Any]]:
        """One branch for each batch size, at its rate. The first of all sets the target."""
        configs = {f"batch-{size}-lr-{lr:.3g}": self._branch(size, lr) for size, lr in rates.items()}
        for name in configs:
            (folder := RunFolder(self._study.path / name)).path.mkdir(exist_ok=True)
            if not folder.holds_run:
                folder.write_recovery(Recovery(self._skipped))
        trials = self._study.run(configs)
        return [self._read(name, config, trials[name].status) for name, config in configs.items()]

    def earlier(self, found: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The other branches that have ended in the study's folder."""
        known = {branch["name"] for branch in found}
        others = {name: config for name, config in self._study.earlier().items() if name not in known}
        return [self._read(name, others[name], trial.status) for name, trial in self._study.run(others).items()]

    def _branch(self, size: int, lr: float) -> Config:
        base, fewer = self._base, self._base.train.batch_size / size
        steps = self._steps * (_OVERRUN if self.target is None else _ALLOWANCE * max(1, fewer))
        # A squared gradient goes as 1 + noise scale / batch. With the parent's second moments, a large batch would
        # begin at a low effective rate, and win by what is really a decay.
        noise = self._noise_tokens / base.batch_tokens
        train = replace(base.train, branch_v_scale=(1 + noise * fewer) / (1 + noise))
        return replace(
            base,
            optim=replace(base.optim, lr=lr),
            train=replace(train, batch_size=size, steps=round(steps), until_loss=self.target),
            eval=replace(base.eval, every=max(1, round(self._steps * _OVERRUN * fewer / _VALIDATIONS))),
        )

    def _read(self, name: str, config: Config, status: str) -> dict[str, Any]:
        rows = RunFolder(self._study.path / name).metrics.rows()
        curve = {row["step"]: row["val/loss"] for row in rows if row.get("val/loss") is not None}
        steps, losses = sorted(curve), [curve[step] for step in sorted(curve)]
        if self.target is None:
            if status != "finished":
                where = self._study.path / name
                raise RunError(
                    f"the branch at the run's own batch {status}; see {where}, or try another critical_batch.step"
                )
            slope, intercept = tradeoff.trend(steps, losses)
            self.target = intercept + slope * math.log(self._steps)
        needed = tradeoff.steps_to(self.target, steps, losses) if status == "finished" else None
        return {
            "name": name,
            "status": status,
            "batch_size": config.train.batch_size,
            "batch_tokens": config.batch_tokens,
            "lr": config.optim.lr,
            "steps": needed,
            "curve": {"steps": steps, "losses": losses},
        }


def _branches(race: _Race, base: Config, sizes: list[int], exponent: float) -> list[dict[str, Any]]:
    own = base.train.batch_size
    found = race.run({own: base.optim.lr})
    if found[0]["steps"] is None:
        return found
    ceiling = 0.9 * rate_ceiling(base)
    found += race.run({size: min(base.optim.lr * (size / own) ** exponent, ceiling) for size in sizes if size != own})
    # Past the bend the rate cannot go on rising. A branch that lost to a smaller batch runs again at that one's.
    again = {}
    for branch in (b for b in found if b["batch_size"] > own):
        rival = min((b for b in found if b["batch_size"] < branch["batch_size"]), key=_slowness)
        if _slowness(branch) > _slowness(rival) and f"{rival['lr']:.3g}" != f"{branch['lr']:.3g}":
            again[branch["batch_size"]] = rival["lr"]
    found += race.run(again)
    return sorted(found + race.earlier(found), key=lambda branch: (branch["batch_size"], _slowness(branch)))


def _slowness(branch: dict[str, Any]) -> float:
    return branch["steps"] or math.inf


def _verdict(branches: list[dict[str, Any]], batch_tokens: int, pass_tokens: int, seq_len: int) -> dict[str, Any]:
    fastest: dict[int, float] = {}
    for branch in branches:
        branch["fitted"] = bool(branch["steps"]) and branch["batch_tokens"] not in fastest
        if branch["fitted"]:
            fastest[branch["batch_tokens"]] = branch["steps"]
    fit = tradeoff.fit(list(fastest), list(fastest.values()))
    known = fit and (fit.critical or fit.low or fit.high)
    thrifty = int(tradeoff.thrifty_batch(known) // seq_len) if known else None
    return {
        "critical_batch_tokens": fit and fit.critical,
        "interval_tokens": [fit and fit.low, fit and fit.high],
        "bound": fit.bound if fit else "none",
        "fewest_steps": fit and fit.fewest_steps,
        "fewest_tokens": fit and fit.fewest_tokens,
        "scatter": fit and fit.scatter,
        "waste": tradeoff.waste(batch_tokens, known) if known else None,
        "thrifty_batch_size": thrifty,
        "micro_batch_size": pass_tokens // seq_len,
        "gpus": None if thrifty is None else max(min(1, thrifty), thrifty * seq_len // pass_tokens),
    }


def _source(parent: RunFolder, settings: CriticalConfig) -> tuple[int, Path]:
    """The step and checkpoint to branch from. A resumed study has its own copy, if the run has since deleted that."""
    if settings.dir and settings.step and settings.step not in standing_steps(parent):
        copy = Checkpoint(Path(settings.dir).expanduser() / "checkpoint")
        if copy.exists and copy.progress().step == settings.step:
            return settings.step, copy.path
    if not (step := chosen_step(parent, settings.step, "critical_batch.step")):
        raise UserError(f"{parent.path} has no checkpoint after step 0 yet; let it train further")
    return step, parent.checkpoint(step)


@detachable
def critical_batch(name: str, overrides: tuple[str, ...] = ()) -> dict[str, Any]:
    own = tuple(word for word in overrides if word.startswith("critical_batch."))
    settings = parse(CriticalConfig, compose(Request(own))["critical_batch"], "critical_batch.")
    changes = override_values(tuple(word for word in overrides if word not in own))
    parent = find_run(name)
    saved = parent.config()
    config = overridden(saved, changes, keys_with(Trait.BRANCH), "in a branch")
    step, source = _source(parent, settings)
    try:
        state, manifest = Checkpoint(source).state(), Checkpoint(source).manifest()
    except (OSError, ValueError) as error:
        raise UserError(f"{source} is corrupt: {error}; name another with critical_batch.step=") from None
    progress, recovery = Progress(**state["progress"]), parent.recovery()
    base = _as_it_stood(config, progress, recovery)
    size, seq_len = base.train.batch_size, base.model.seq_len
    sizes = sorted({*(settings.batch_sizes or (max(1, size * 2**n // 4) for n in range(6))), size})
    steps = settings.steps or min(1000, max(100, step))  # the loss falls by about as much at each doubling
    if "eval.tokens" not in changes:  # validation must not cost more than the training between two of them
        base = replace(base, eval=replace(base.eval, tokens=min(base.eval.tokens, max(2**15, 8 * base.batch_tokens))))
    base = replace(base, run=replace(base.run, root=str(parent.path.parent)))
    base = replace(base, wandb=replace(base.wandb, group=changes.get("wandb.group")))
    own_ranks = base.launch.ranks if base.launch.engine == "slurm" else base.launch.nproc
    detach, threads = bool(changes.get("launch.detach")), changes.get("launch.threads")  # not the run's own
    base = replace(base, launch=replace(base.launch, detach=detach, threads=threads))
    ranks = settings.nproc or changes.get("launch.nproc") or (own_ranks if base.launch.device == "cuda" else 1)
    identity = {"checkpoint": manifest, "steps": steps}
    corpus = corpus_of(parent, saved, config)
    if corpus.phases:  # the branches keep the mixture in force at the checkpoint
        corpus = phases.held_constant(
            corpus, origin.order_at(parent, progress), progress.tokens // seq_len, progress.cursor
        )
    not_kept = ("critical_batch.step", "critical_batch.dir", "launch.detach")
    kept = [word for word in overrides if word.partition("=")[0] not in not_kept]
    request = {"run": str(parent.path), "overrides": [*kept, f"critical_batch.step={step}"]}
    slots = settings.parallel
    with open_study("critical-batch", base, settings.dir, identity, ranks or 1, slots, corpus, request) as study:
        study.expect(len(sizes))
        say(f"Branching from step {step} at batches of {', '.join(map(str, sizes))} sequences")
        if problem := Checkpoint(source).copied_to(study.path / "checkpoint").corruption():
            shutil.rmtree(study.path / "checkpoint")
            raise UserError(f"{source} is corrupt: {problem}; name another with critical_batch.step=")
        base = replace(base, train=replace(base.train, branch_from=str(study.path / "checkpoint")))
        noise = Noise.restored(state["noise"]) if "noise" in state else Noise()
        race = _Race(study, base, steps, [pair for pair in recovery.skipped if pair[0] >= progress.cursor], noise)
        branches = _branches(race, base, sizes, settings.lr_exponent)
        result = {
            "run": str(parent.path),
            "step": step,
            "batch_size": size,
            "batch_tokens": base.batch_tokens,
            "target_loss": race.target,
            "noise": (plain := noise.plain.estimate()) and plain._asdict(),
            "adam_noise": (adam := noise.adam.estimate()) and adam._asdict(),
            **_verdict(branches, base.batch_tokens, rows_at(saved, size) * seq_len, seq_len),
            "branches": branches,
            "health": verdict.of_folder(parent)["health"],
            "batch_sizes": sorted({*sizes, *(branch["batch_size"] for branch in branches)}),
        }
        result["finding"] = " ".join(finding(result))
        result["message"] = result["finding"] if result["bound"] == "none" else None
        return study.conclude(result, "critical-batch.html")


def _why_no_fit(result: dict[str, Any]) -> str:
    branches = result["branches"]
    sizes = result.get("batch_sizes") or sorted({branch["batch_size"] for branch in branches})
    if result.get("health") == "not_learning":
        return "The run itself is not learning, so no batch size is better than another. Its verdict says what to try."
    if len(sizes) < 3:
        more = ",".join(map(str, [*sizes, *(sizes[-1] * 2**n for n in range(1, 4 - len(sizes)))]))
        return (
            f"A fit needs a third batch size, and there {'are two' if len(sizes) == 2 else 'is one'}. Run this again "
            f"with 'critical_batch.batch_sizes=[{more}]'; the finished branches are kept."
        )
    if sum(branch["fitted"] for branch in branches) >= 3:
        return "The branches scatter too much to place the bend. Raise critical_batch.steps."
    why = "Fewer than three branches reached the target, so there is no fit:"
    if failed := [branch["name"] for branch in branches if branch["status"] == "failed"]:
        return f"{why} {', '.join(failed)} failed. Each one's summary.json gives the cause."
    if diverged := [branch["name"] for branch in branches if branch["status"] == "diverged"]:
        return f"{why} {', '.join(diverged)} diverged. Lower critical_batch.lr_exponent."
    return (
        f"{why} the loss hardly falls from this checkpoint. Raise critical_batch.steps, or branch earlier with "
        "critical_batch.step."
    )


def finding(result: dict[str, Any]) -> list[str]:
    """The result in plain words."""
    bound, (low, high), batch = result["bound"], result["interval_tokens"], result["batch_tokens"]
    if bound == "none":
        return [_why_no_fit(result)]
    if bound is None:
        lines = [
            f"The critical batch is {result['critical_batch_tokens']:,.0f} tokens (90%: {low:,.0f} to {high:,.0f})."
        ]
    else:
        more = "larger" if bound == "at least" else "smaller"
        lines = [
            f"The critical batch is {bound} {low or high:,.0f} tokens: the branches do not bracket the bend, "
            f"so add {more} critical_batch.batch_sizes."
        ]
    if result["scatter"] > _MUCH_SCATTER:
        lines.append(
            f"Treat that as rough: the branches scatter by {result['scatter']:.0%} around the curve, as they do "
            "when the loss falls too little in them. Raise critical_batch.steps."
        )
    wastes = {None: "about", "at least": "at most", "at most": "at least"}[bound]
    lines.append(
        f"The present batch of {batch:,} tokens wastes {wastes} {result['waste']:.0%} of its tokens, "
        "against a very small batch that would take more steps."
    )
    thrifty, gpus, limit = result["thrifty_batch_size"], result["gpus"], f"{tradeoff.TOLERATED_WASTE:.0%}"
    if not thrifty:
        return [*lines, f"Even one sequence per step {'may waste' if bound == 'at least' else 'wastes'} over {limit}."]
    each = min(thrifty, result["micro_batch_size"])
    return [
        *lines,
        f"Waste stays under {limit} up to {bound or 'about'} {thrifty:,} sequences per step, which fill "
        f"{gpus:,} GPU{'' if gpus == 1 else 's'} at a micro-batch of {each:,}"
        + (f", or {thrifty:,} at one each." if each > 1 else "."),
    ]


def describe_critical(result: dict[str, Any]) -> str:
    rows = [
        [
            f"{b['batch_size']:,}",
            f"{b['batch_tokens']:,}",
            f"{b['lr']:.3g}",
            f"{b['steps']:,.0f}" if b["steps"] else "not reached" if b["status"] == "finished" else b["status"],
            f"{b['steps'] * b['batch_tokens']:,.0f}" if b["steps"] else "",
            "" if b["fitted"] else "left out",
        ]
        for b in result["branches"]
    ]
    lines = [f"{result['run']}, from step {result['step']:,} to a validation loss of {result['target_loss']:.4f}:"]
    lines += [table(["batch", "in tokens", "learning rate", "steps", "tokens", ""], rows), "", *finding(result)]
    for key, label in (("noise", "noise scale"), ("adam_noise", "preconditioned noise scale")):
        if result[key] and math.isfinite(scale := result[key]["scale"] or math.inf):
            lines.append(f"The {label} there, which is only a proxy, read {scale:,.0f} tokens.")
    return "\n".join([*lines, f"Plot  {result['plot']}"])
