"""A budget in FLOPs, the GPUs that it is spent on, and what a run costs of it."""

from dataclasses import dataclass, replace

from ....trainer.config import Config, LaunchConfig
from ....trainer.cost import hardware, memory
from ....trainer.errors import UserError
from ...config.machine import fitted_to_machine
from ...config.sections import AutoConfig, PlanConfig
from ...jobs.schedulers import scheduler_for
from ...jobs.schedulers.slurm.job_script import gpus_a_node
from ...terminal.output import format_duration
from ..plan import USUAL_MFU, plan_for, planned_card, planned_launch, planned_mfu

UNITS = ("gpu_hours", "flops", "minutes")
_CORE_FLOPS = 5e10  # a guess at a CPU core's speed, until it is measured


def flops_of(config: Config) -> float:
    """The FLOPs of that whole run, without padding or recomputation."""
    return float(config.train.steps * config.batch_tokens * config.model.flops_per_token)


@dataclass(frozen=True)
class Budget:
    """What the user will spend, and the machine on which the target run is to spend it."""

    asked: AutoConfig
    launch: LaunchConfig  # the target's
    gpus: PlanConfig | None  # their type and MFU, while `launch` has their number; none on a CPU
    speed: float  # FLOPs per second, of all the target's ranks together

    @property
    def flops(self) -> float:
        if self.asked.gpu_hours:
            return self.asked.gpu_hours * 3600 * self.speed / self.launch.ranks
        return self.asked.flops or 60 * (self.asked.minutes or 0) * self.speed

    def cost(self, config: Config) -> float | None:
        """What that run takes of the budget, in FLOPs. None if it does not fit in the GPUs' memory.

        A budget of GPU-hours is also charged for the time that padding and recomputation take.
        """
        if not self.gpus:
            return flops_of(config)
        card = planned_card(self.gpus)
        if not memory.fits(fitted_to_machine(config, config.launch, card), card.memory_gib * 2**30):
            return None
        if not self.asked.gpu_hours:
            return flops_of(config)
        return float(plan_for(config, self.gpus)["hours"] * 3600 * self.speed)

    def in_words(self, flops: float) -> str:
        """That part of the budget, in the unit that the user gave it in."""
        if self.asked.gpu_hours:
            hours = flops / self.flops * self.asked.gpu_hours
            return f"{hours:,.0f} GPU-hours" if hours >= 100 else f"{hours:.3g} GPU-hours"
        return format_duration(flops / self.speed) if self.asked.minutes else f"{flops:.3g} FLOPs"


def _on_gpus(launch: LaunchConfig, plan: PlanConfig) -> LaunchConfig:
    """The launch on plan.gpus GPUs, in nodes of the size that it asks for."""
    per_node = launch.nproc or gpus_a_node(launch)
    if plan.gpus and per_node:
        if plan.gpus % per_node or launch.nodes not in (1, plan.gpus // per_node):
            raise UserError(
                f"plan.gpus={plan.gpus} is not launch.nodes nodes of {per_node} GPUs; leave one of them unset"
            )
        return replace(launch, device="cuda", nproc=per_node, nodes=plan.gpus // per_node)
    launch = planned_launch(launch, plan)
    if not scheduler_for(launch).allots_gpus:
        return launch
    return replace(launch, gpus=launch.gpus or str(launch.nproc))


def budget_of(asked: AutoConfig, plan: PlanConfig, config: Config, on_gpus: bool = False) -> Budget:
    """The budget that the user gave. It is spent on CPUs only if nothing speaks of GPUs, and this machine has none."""
    if sum(getattr(asked, unit) is not None for unit in UNITS) != 1:
        raise UserError("give one budget: auto.gpu_hours=2000 with plan.gpus=64, auto.flops=1e20 or auto.minutes=30")
    launch = config.launch
    runs_here = scheduler_for(launch).runs_here
    has_gpus_here = runs_here and launch.device != "cpu" and hardware.gpu_count()
    asks_for_gpus = on_gpus or asked.gpu_hours or plan.gpus or plan.card or gpus_a_node(launch)
    if not (asks_for_gpus or has_gpus_here):
        ranks = launch.nproc or (2 if runs_here else 1)
        cores = min(hardware.cores(), ranks * (launch.threads or hardware.cores()))
        return Budget(asked, replace(launch, nproc=ranks), gpus=None, speed=_CORE_FLOPS * cores)
    launch = _on_gpus(launch, plan)
    mfu = planned_mfu(plan, config).value if plan.run else (plan.mfu or USUAL_MFU)
    speed = mfu * planned_card(plan).tflops * 1e12 * launch.ranks
    return Budget(asked, launch, gpus=replace(plan, gpus=None), speed=speed)
