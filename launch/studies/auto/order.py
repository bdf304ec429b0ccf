"""What `auto` was asked, and whether it can be done."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass

from ....trainer.cost import hardware
from ....trainer.errors import UserError
from ...config.sections import LadderConfig, SweepConfig
from ...jobs.placement import placed
from ...jobs.schedulers import scheduler_for
from ...tools.budget.brief import Brief
from ...tools.budget.budget import UNITS, Budget
from ..base.identity import DECAY_RULE
from ..kinds import Result


@dataclass(frozen=True)
class Order:
    """All that the command was asked. `resume` starts from a stored one."""

    brief: Brief
    budget: Budget
    sweep: SweepConfig
    ladder: LadderConfig


def require_none_of_autos_own(keys: Collection[str]) -> None:
    for section, key in itertools.product(("sweep", "ladder"), ("dir", "nproc", "parallel", "launch")):
        if f"{section}.{key}" in keys:
            raise UserError(f"auto runs the {section} itself, so give auto.{key} in place of {section}.{key}")


def require_runnable(order: Order) -> None:
    """Before any data is read, so that no study is spent on a target that cannot start."""
    launch, asked = order.budget.launch, order.budget.asked
    runs_here = scheduler_for(launch).runs_here
    if runs_here and order.budget.gpus and not hardware.gpu_count():
        raise UserError(
            "this budget is for GPUs, and this machine has none. Add launch=slurm or launch.hosts, or "
            "launch.dry_run=true to see only the plan. On a CPU, give auto.minutes or auto.flops"
        )
    if runs_here and launch.nodes > 1 and (asked.launch or asked.minutes):
        raise UserError("auto can launch or time a run on several nodes only with launch=slurm or launch.hosts")
    if asked.launch:
        placed(order.brief.recipe)


def order_identity(order: Order) -> Result:
    """What decides the trials, besides the recipe. The sweep may be given more learning rates later."""
    asked = {f"auto.{key}": getattr(order.budget.asked, key) for key in (*UNITS, "parameters", "epochs")}
    proxy = {f"sweep.{key}": getattr(order.sweep, key) for key in ("width", "depth", "steps", "batch_size")}
    fixed = [key for key in order.brief.fixed if key.startswith(("model.", "train.", "optim.", "schedule."))]
    machine = {"GPU type or MFU": order.budget.speed if order.budget.gpus else None, "ranks": order.budget.launch.ranks}
    return asked | proxy | machine | {"set of fixed keys": fixed, DECAY_RULE: order.sweep.choose_decay}
