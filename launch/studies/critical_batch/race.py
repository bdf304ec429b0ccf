"""The branches of a critical batch size study, which race from one checkpoint to one validation loss."""

import math
from dataclasses import replace
from typing import Any

from ....trainer.batch.noise import Estimate, Noise
from ....trainer.config import Config
from ....trainer.errors import RunError
from ....trainer.run.folder import RunFolder
from ....trainer.run.recovery import Recovery
from ..base.rates import max_valid_lr
from ..base.study import Study
from . import tradeoff

_VALIDATIONS = 24  # of the first branch; the others validate after as many tokens
_OVERRUN = 1.25  # the first branch goes this far past its target, so that its trend there is known
_ALLOWANCE = 1.5  # on the most steps that a branch should need


class Race:
    """`base` is the branch at the run's own batch size. The loss that it has after `steps` is the target of all."""

    def __init__(self, study: Study, base: Config, steps: int, skipped: list[list[int]], noise: Noise) -> None:
        self._study = study
        self._base = base
        self._steps = steps
        self._skipped = skipped  # the ranges of samples that the parent was still to skip
        # An unmeasured noise scale counts as all noise. The cap keeps the ratio in `_branch` from being inf / inf.
        self._noise_tokens = min(1e15, (noise.best() or Estimate(math.inf, 0, 0)).scale)
        self.target: float | None = None  # the loss that all race to, once `run_baseline` has set it

    def run_baseline(self) -> dict[str, Any]:
        """Train the branch at the run's own batch size, and set the target from its curve. Call this first."""
        ((name, config, status),) = self._train({self._base.train.batch_size: self._base.optim.lr})
        if status != "finished":
            where = self._study.path / name
            raise RunError(
                f"the branch at the run's own batch {status}; see {where}, or try another critical_batch.step"
            )
        slope, intercept = tradeoff.trend(*self._curve(name))
        self.target = intercept + slope * math.log(self._steps)
        return self._outcome(name, config, status)

    def run(self, rates: dict[int, float]) -> list[dict[str, Any]]:
        """Race a branch to the target for each batch size in `rates`, at its learning rate."""
        return [self._outcome(*branch) for branch in self._train(rates)]

    def _train(self, rates: dict[int, float]) -> list[tuple[str, Config, str]]:
        """Returns each branch's name, config and status."""
        configs = {f"batch-{size}-lr-{lr:.3g}": self._branch(size, lr) for size, lr in rates.items()}
        for name in configs:
            folder = RunFolder(self._study.path / name)
            folder.path.mkdir(exist_ok=True)
            if not folder.holds_run:
                folder.write_recovery(Recovery(self._skipped))
        trials = self._study.run(configs)
        return [(name, config, trials[name].status) for name, config in configs.items()]

    def earlier(self, branches: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The other branches that have ended in the study's folder."""
        known = {branch["name"] for branch in branches}
        others = {name: config for name, config in self._study.earlier().items() if name not in known}
        trials = self._study.run(others)  # they have ended, so this only reads them
        return [self._outcome(name, config, trials[name].status) for name, config in others.items()]

    def _branch(self, size: int, lr: float) -> Config:
        base = self._base
        base_over_size = base.train.batch_size / size
        steps = self._steps * (_OVERRUN if self.target is None else _ALLOWANCE * max(1, base_over_size))
        # A squared gradient goes as 1 + noise scale / batch. With the parent's second moments, a large batch would
        # begin at a low effective rate, and win by what is really a decay.
        noise = self._noise_tokens / base.batch_tokens
        train = replace(base.train, branch_v_scale=(1 + noise * base_over_size) / (1 + noise))
        return replace(
            base,
            optim=replace(base.optim, lr=lr),
            train=replace(train, batch_size=size, steps=round(steps), until_loss=self.target),
            eval=replace(base.eval, every=max(1, round(self._steps * _OVERRUN * base_over_size / _VALIDATIONS))),
        )

    def _curve(self, name: str) -> tuple[list[int], list[float]]:
        """The steps at which that branch was validated, and its losses there."""
        rows = RunFolder(self._study.path / name).metrics.rows()
        losses = {row["step"]: row["val/loss"] for row in rows if row.get("val/loss") is not None}
        return sorted(losses), [losses[step] for step in sorted(losses)]

    def _outcome(self, name: str, config: Config, status: str) -> dict[str, Any]:
        assert self.target is not None
        steps, losses = self._curve(name)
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


def race_branches(race: Race, base: Config, sizes: list[int], exponent: float) -> list[dict[str, Any]]:
    """Every branch, by batch size and then the fastest first. A learning rate scales as its batch to `exponent`."""
    own = base.train.batch_size
    branches = [race.run_baseline()]
    if branches[0]["steps"] is None:
        return branches
    ceiling = 0.9 * max_valid_lr(base)
    branches += race.run(
        {size: min(base.optim.lr * (size / own) ** exponent, ceiling) for size in sizes if size != own}
    )
    # Past the bend the rate cannot go on rising. A branch that lost to a smaller batch runs again at that one's.
    again = {}
    for branch in branches:
        if branch["batch_size"] <= own:
            continue
        rival = min((other for other in branches if other["batch_size"] < branch["batch_size"]), key=_slowness)
        if _slowness(branch) > _slowness(rival) and f"{rival['lr']:.3g}" != f"{branch['lr']:.3g}":
            again[branch["batch_size"]] = rival["lr"]
    branches += race.run(again)
    return sorted(branches + race.earlier(branches), key=lambda branch: (branch["batch_size"], _slowness(branch)))


def _slowness(branch: dict[str, Any]) -> float:
    return branch["steps"] or math.inf
