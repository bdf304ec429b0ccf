"""`widthwise plan`: does it fit, and how long will it take? Arithmetic only; no weight is allocated."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from ...trainer.config import Config, LaunchConfig
from ...trainer.config.batch_sizes import last_step, planned
from ...trainer.cost import hardware, host_memory, measured, memory, stopping
from ...trainer.cost.hardware import Card
from ...trainer.cost.layout import micro_batch, shard_size
from ...trainer.cost.optimizer_cost import muon_cost, second_moments, stored_bytes
from ...trainer.cost.step_time import waiting_seconds
from ...trainer.cost.strategy import (
    context_traffic,
    memory_savers,
    padding,
    recomputed_flops,
    stages,
    strategy,
    traffic,
)
from ...trainer.cost.tuning import MICRO_BATCH, with_choices_unset, with_least_memory, with_values
from ...trainer.errors import UserError
from ..config import architecture, feasible
from ..config.advice import describe_decay
from ..config.layout_text import describe_optimizer, describe_passes, describe_sharding, describe_strategy
from ..config.machine import fitted_to_machine
from ..config.request import Request
from ..config.resolve import requested_with
from ..config.sections import PlanConfig
from ..config.warnings import hazards
from ..jobs.schedulers.slurm.job_script import gets_no_gpu, gpus_a_node, grace_seconds
from ..stored.find import find_run
from ..terminal.table import labelled, table

_GPUS_A_NODE = 8
USUAL_MFU = 0.4
_BY_CHECK = "measured by `check`"
_ASSUMED_WRITE_RATE = 1e9  # bytes a second
# The rates that tuning takes from `check`, with their names and units.
_MEASURED = {
    "matmul_flops": ("matrix products", 1e12, "TFLOP/s"),
    "link": ("within a node", 1e9, "GB/s"),
    "network": ("between nodes", 1e9, "GB/s"),
}
_GPU_COUNTS = [2**power for power in range(1, 11)]  # that are tried for a run that does not fit


class Mfu(NamedTuple):
    value: float
    source: str  # "stated", "assumed", "measured by `check`" or "measured in RUN"


def planned_card(settings: PlanConfig) -> Card:
    """The GPU to plan for: plan.card, this machine's, the one that was checked last, or an H100.

    It has the rates that `check` measured. The keys of `plan` overrule them.
    """
    checked = measured.last_checked_card()
    name = (
        settings.card
        or (hardware.gpu_count() and hardware.device_name("cuda"))
        or (checked.name if checked else "h100")
    )
    card = next((known for known in hardware.CARDS if known.name == name.lower()), hardware.card_named(name))
    if card is None and checked and checked.name == name:
        card = checked
    card = card and measured.as_measured(card)
    if not (card and card.tflops) and not (settings.memory_gb and settings.tflops):
        names = ", ".join(known.name for known in hardware.CARDS)
        raise UserError(
            f"{name} is not a known GPU: set plan.card to one of {names}, give plan.memory_gb and plan.tflops, "
            "or measure it with `widthwise check`"
        )
    card = card or Card(name, (), 0, 0, (9, 0))
    gib = settings.memory_gb * 1e9 / 2**30 if settings.memory_gb else card.memory_gib
    network = settings.network_gb_per_s * 1e9 if settings.network_gb_per_s else card.network
    return replace(card, memory_gib=gib, tflops=settings.tflops or card.tflops, network=network, is_settled=True)


def _spread_over(launch: LaunchConfig, gpus: int) -> LaunchConfig:
    """The launch on that many GPUs, in equal nodes that are as large as can be."""
    per_node = max(n for n in range(1, _GPUS_A_NODE + 1) if gpus % n == 0)
    return replace(launch, device="cuda", nproc=per_node, nodes=gpus // per_node)


def planned_launch(launch: LaunchConfig, settings: PlanConfig) -> LaunchConfig:
    """The launch on GPUs: plan.gpus of them, or else as many as it would get."""
    if settings.gpus:
        return _spread_over(launch, settings.gpus)
    default = _GPUS_A_NODE if launch.nodes > 1 else hardware.gpu_count() or 1
    return replace(launch, device="cuda", nproc=launch.nproc or gpus_a_node(launch) or default)


def planned_mfu(settings: PlanConfig, config: Config) -> Mfu:
    """The MFU of a step with no padding."""
    if settings.run is not None:
        run = find_run(settings.run)
        of_the_run = run.summary().get("mfu")
        if not of_the_run:
            raise UserError(f"{settings.run} has no measured MFU; state one with plan.mfu")
        return Mfu(of_the_run / (1 - padding(run.config())), f"measured in {settings.run}")
    if settings.mfu:
        return Mfu(settings.mfu, "stated")
    useful = config.model.flops_per_token
    return Mfu(USUAL_MFU * useful / (useful + recomputed_flops(config)), "assumed")


def _changes_that_fit(asked: Config, launch: LaunchConfig, card: Card) -> dict[str, Any] | None:
    """The changes with which the run fits on those GPUs, or None if none do.

    Changes that save memory are added, cheapest first, until it fits. Tuning does the rest.
    """
    card_bytes = card.memory_gib * 2**30
    shards_divide_ranks = launch.ranks % shard_size(replace(asked, launch=launch)) == 0
    required = {} if shards_divide_ranks else {"parallel.sharding": "full"}

    def with_changes(some: dict[str, Any]) -> Config:
        return fitted_to_machine(with_values(asked, required | some), launch, card)

    changes: dict[str, Any] = {MICRO_BATCH: None}
    trial = with_changes(changes)
    while not memory.fits(trial, card_bytes):
        savers = memory_savers(trial)
        if not savers:
            return None
        key, value = savers[0]
        changes[key] = value
        trial = with_changes(changes)
    for key in list(changes):  # a later change may have made an earlier one needless
        fewer = {other: value for other, value in changes.items() if other != key}
        if memory.fits(with_changes(fewer), card_bytes):
            changes = fewer
    return required | changes


def _as_overrides(changes: dict[str, Any]) -> list[str]:
    return [f"{key}={'null' if value is None else str(value).lower()}" for key, value in changes.items()]


def _overrides_that_fit(asked: Config, launch: LaunchConfig, card: Card) -> list[str] | None:
    """What to type so that the run fits: on these GPUs if it can, and else on the fewest that do."""
    changes = _changes_that_fit(asked, launch, card)
    if changes is not None:
        return _as_overrides(changes)
    for gpus in _GPU_COUNTS:
        if gpus > launch.ranks:
            changes = _changes_that_fit(asked, _spread_over(launch, gpus), card)
            if changes is not None:
                return _as_overrides({"plan.gpus": gpus} | changes)
    return None


def _traffic(config: Config, passes: int) -> dict[str, int]:
    """The bytes that each GPU sends in a step, by collective."""
    muon = muon_cost(config)
    sent = traffic(config, passes)._asdict()
    sent["all_gather"] += muon.all_gather
    if all_to_all := muon.all_to_all + context_traffic(config, stages(config)[-1]):
        sent["all_to_all"] = all_to_all
    return sent


def _largest_micro_batch(config: Config, card_bytes: float, fits: bool) -> int:
    """The most rows in a pass that fit, with all the memory that tuning could save."""
    leanest = with_least_memory(with_choices_unset(config)) if config.parallel.tune else config
    largest = memory.largest_micro_batch(leanest, card_bytes)
    known_to_fit = max(stage.rows for stage in stages(config)) if fits else 0
    return max(largest, known_to_fit)


def _write_rate(settings: PlanConfig, rates: measured.Rates | None) -> tuple[float, str]:
    """The bytes a second that the storage takes, and how that is known."""
    if settings.write_gb_per_s:
        return settings.write_gb_per_s * 1e9, "stated"
    for one in (rates, *measured.stored()):  # a check on any device has used the same storage
        if one and one.write:
            return one.write, _BY_CHECK
    return _ASSUMED_WRITE_RATE, "assumed"


def _network_source(settings: PlanConfig, rates: measured.Rates | None) -> str:
    if settings.network_gb_per_s:
        return "stated"
    return _BY_CHECK if rates and rates.network else "assumed"


def _launch_warnings(launch: LaunchConfig, settings: PlanConfig) -> Iterator[str]:
    """A plan is for GPUs, which the same settings might not get."""
    yield from feasible.node_warnings(launch)
    if settings.network_gb_per_s and launch.nodes == 1:
        yield "plan.network_gb_per_s has no effect on one node."
    if launch.engine == "slurm" and gets_no_gpu(launch):
        yield "this plan is for GPUs, but the job asks Slurm for none. Add launch.gpus=N."


def plan(request: Request) -> dict[str, Any]:
    """The plan of the run that a user asks for."""
    asked, settings = requested_with(request, "plan", PlanConfig)
    return plan_for(asked, settings, use_checked_mfu=True)


def plan_for(asked: Config, settings: PlanConfig, use_checked_mfu: bool = False) -> dict[str, Any]:
    """That run's memory, time and traffic on the GPUs that `settings` describes.

    `check` measures the MFU of one run only, so a caller that compares several must not use it.
    """
    card = planned_card(settings)
    launch = planned_launch(asked.launch, settings)
    config = fitted_to_machine(asked, launch, card)
    shape = config.model
    tokens = config.train.steps * config.batch_tokens

    # Time.
    rates = measured.rates_of(card)
    mfu, mfu_source = planned_mfu(settings, config)
    checked_mfu = rates.mfu.get(measured.step_key(config)) if rates else None
    if use_checked_mfu and checked_mfu and mfu_source == "assumed":
        mfu, mfu_source = checked_mfu, _BY_CHECK
    flops = tokens * shape.flops_per_token
    # A step lasts until the rank with the most matrices to orthogonalize is done.
    orthogonalizing = muon_cost(config).flops * launch.ranks * last_step(config, planned(config))
    executed_flops = flops / (1 - padding(config))
    if not mfu_source.startswith("measured"):  # a measured MFU has that time in it already
        executed_flops += orthogonalizing
    gpu_hours = executed_flops / (mfu * card.tflops * 1e12) / 3600
    waiting_hours = 0.0
    if mfu_source != _BY_CHECK:  # which has timed these very steps, on the real network
        sequence_seconds = gpu_hours * 3600 / launch.ranks * shape.seq_len / tokens
        waiting_hours = waiting_seconds(config, card, sequence_seconds) / 3600
    gpu_hours += waiting_hours * launch.ranks
    step_seconds = gpu_hours * 3600 / launch.ranks * config.largest_batch * shape.seq_len / tokens

    # Memory.
    card_bytes = card.memory_gib * 2**30
    fits = memory.fits(config, card_bytes)
    passes = stages(config)[-1].passes
    _, micro_batch_size = micro_batch(config)

    # Stopping within Slurm's grace time.
    write_rate, write_source = _write_rate(settings, rates)
    save_seconds = stored_bytes(config) / write_rate
    grace_needed = stopping.grace_needed(step_seconds, save_seconds)
    return {
        "parameters": shape.parameters,
        "active_parameters": shape.active_parameters,
        "architecture": architecture.about(config),
        "tokens": tokens,
        "flops_6nd": 6 * shape.active_parameters * tokens,
        "flops": flops,
        "ledger": memory.LEDGER | {"second moment": 4 * second_moments(config) / shape.parameters},
        "state_bytes": stored_bytes(config) + memory.LEDGER["gradients"] * shape.parameters,
        "checkpoint_bytes": stored_bytes(config),
        "optimizer_flops": muon_cost(config).flops,
        "card": card.name,
        "card_bytes": int(card_bytes),
        "gpus": launch.ranks,
        "shards": shard_size(config),
        "sharding": "full" if config.parallel.sharding == "auto" else config.parallel.sharding,
        "layout": describe_sharding(config),
        "precision": config.precision,
        "micro_batch_size": micro_batch_size,
        "largest_micro_batch_size": _largest_micro_batch(config, card_bytes, fits),
        "accumulation_steps": passes,
        "padding": padding(config),
        "parallel": strategy(config)._asdict(),
        "context": config.context_ranks,
        "chosen": list(config.parallel.chosen),
        "step": [describe_passes(config), describe_strategy(config)],
        "traffic_bytes": _traffic(config, passes),
        "step_seconds": step_seconds,
        "host_bytes": host_memory.node_bytes(config),
        "staged_bytes": host_memory.staged_bytes(config),
        "save_seconds": save_seconds,
        "grace_seconds": grace_seconds(launch),
        "write_bytes_per_s": write_rate,
        "write_source": write_source,
        "grace_needed": grace_needed,
        "save_fits_grace": grace_needed <= grace_seconds(launch),
        "measured": {key: getattr(rates, key) for key in _MEASURED if getattr(rates, key, None)},
        "rank_bytes": asdict(memory.rank_memory(config)),
        "fits": fits,
        "to_fit": None if fits else _overrides_that_fit(asked, launch, card),
        "mfu": mfu,
        "mfu_source": mfu_source,
        "hours": gpu_hours / launch.ranks,
        "gpu_hours": gpu_hours,
        "waiting_hours": waiting_hours,
        "network_bytes_per_s": card.network if launch.nodes > 1 else None,
        "network_source": _network_source(settings, rates),
        "hidden_lr": config.hidden_lr,
        "hidden_weight_decay": config.hidden_weight_decay,
        "decay_timescale": config.decay_timescale if config.optim.weight_decay else None,
        "decay": describe_decay(config),
        "optimizer_share": orthogonalizing / flops,
        "optimizer": describe_optimizer(config),
        "schedule": config.schedule.kind,
        "warnings": [
            *_launch_warnings(launch, settings),
            *feasible.data_warnings(config),
            *hazards(config, card.has_bf16),
        ],
    }


def _gb(count: float) -> str:
    return f"{count / 1e9:,.2f} GB"


def _facts(plan: dict[str, Any]) -> dict[str, str]:
    """The plan's first lines, by label."""
    passes, step = plan["step"]
    facts = {
        "Parameters": f"{plan['parameters']:,}",
        "Tokens": f"{plan['tokens']:,} ({plan['tokens'] / plan['active_parameters']:.3g} per parameter)",
        "FLOPs": f"{plan['flops']:.3g} (6ND: {plan['flops_6nd']:.3g})",
        "Time": f"{plan['hours']:,.2f} hours, {plan['gpu_hours']:,.2f} GPU-hours, "
        f"at {plan['mfu']:.0%} MFU ({plan['mfu_source']})",
        "Sharding": plan["layout"],
        "Batch": f"each GPU takes {passes}",
        "Step": step,
        "Optimizer": plan["optimizer"],
        "Decay": plan["decay"],
    }
    if plan["active_parameters"] != plan["parameters"]:
        facts["Parameters"] += f", of which a token uses {plan['active_parameters']:,}"
    if plan["architecture"]:
        facts = {"Model": plan["architecture"]["summary"], **facts}
    if plan["padding"] >= 0.005:  # less would show as 0%
        facts["Time"] += f" and {plan['padding']:.0%} padding"
    if plan["waiting_hours"] >= 0.005:
        facts["Time"] += f"; {plan['waiting_hours']:,.2f} of the hours are spent waiting for traffic"
    if plan["optimizer_share"]:
        facts["Optimizer"] += f"; orthogonalizing adds {plan['optimizer_share']:.1%} to the FLOPs"
    if total := sum(plan["traffic_bytes"].values()):
        kinds = [f"{kind.replace('_', '-')} {_gb(size)}" for kind, size in plan["traffic_bytes"].items() if size]
        facts["Traffic"] = f"{', '.join(kinds)} per step on each GPU, or {_gb(total / plan['step_seconds'])} per second"

    if rate := plan["network_bytes_per_s"]:
        facts["Network"] = f"{rate / 1e9:.3g} GB/s between nodes ({plan['network_source']}; plan.network_gb_per_s)"
    if rates := [(*_MEASURED[key], rate) for key, rate in plan["measured"].items()]:
        facts["Measured"] = ", ".join(f"{name} {rate / unit:,.3g} {units}" for name, unit, units, rate in rates)

    speed = f"{plan['write_bytes_per_s'] / 1e9:.3g} GB/s ({plan['write_source']})"
    saving = f"{_gb(plan['checkpoint_bytes'])}, written in {plan['save_seconds']:,.0f} s at {speed}"
    grace = f"Slurm's grace time of {plan['grace_seconds']} s"
    if plan["save_fits_grace"]:
        facts["Checkpoint"] = f"{saving}; a stop fits in {grace}"
    else:
        facts["Checkpoint"] = f"{saving}; a stop may not fit in {grace}, so set launch.grace={plan['grace_needed']}"
    facts["Host"] = f"{_gb(plan['host_bytes'])} on each node, of which {_gb(plan['staged_bytes'])} is for saving"
    return facts


def _roles_table(roles: list[dict[str, Any]]) -> str:
    rows = [
        [one["name"], " x ".join(map(str, one["size"])), one["role"], f"{one['lr']:.3g}", _init_in_words(one["std"])]
        for one in roles
    ]
    shown = table(["Parameter", "size", "role", "rate x", "starts at"], rows)
    return f"{shown}\nCorrect a role with model.roles=[NAME:ROLE]. `widthwise coord-check` tests them all."


def _init_in_words(std: float | None) -> str:
    return "its own value" if std is None else f"std {std:.3g}"


def _state_table(plan: dict[str, Any]) -> str:
    rows = [[name, f"{size:.3g}", _gb(size * plan["parameters"])] for name, size in plan["ledger"].items()]
    rows.append(["all", f"{sum(plan['ledger'].values()):.3g}", _gb(plan["state_bytes"])])
    return table(["Training state", "bytes per parameter", "total"], rows)


def _rank_table(plan: dict[str, Any]) -> str:
    tensors = {name: size for name, size in plan["rank_bytes"].items() if size and name != "reserved"}
    rows = [[name.replace("_", " "), _gb(size)] for name, size in tensors.items()]
    rows.sort(key=lambda row: row[0] == "peak")  # which goes last
    rows.append(["usable", _gb(memory.USABLE_SHARE * plan["card_bytes"])])
    return table([f"One rank ({plan['precision']}, micro-batch {plan['micro_batch_size']})", ""], rows)


def _whether_it_fits(plan: dict[str, Any]) -> str:
    where = f"{plan['gpus']} x {plan['card']}"
    if plan["fits"]:
        return f"It fits on {where}, with a micro-batch of up to {plan['largest_micro_batch_size']:,}."
    if plan["to_fit"]:
        return f"It does not fit on {where}. It would with {' '.join(plan['to_fit'])}"
    return f"It does not fit on {where}, nor on {_GPU_COUNTS[-1]:,} of them. Lower model.seq_len or the model's size."


def describe_plan(found: dict[str, Any]) -> str:
    """The result of `plan`, for the terminal."""
    roles = [_roles_table(found["architecture"]["roles"]), ""] if found["architecture"] else []
    lines = [
        labelled(_facts(found)),
        "",
        *roles,
        _state_table(found),
        "",
        _rank_table(found),
        "",
        _whether_it_fits(found),
    ]
    if found["schedule"] == "cosine":
        lines.append("A cosine cannot be extended later. If the length may change, use schedule=wsd.")
    lines += [f"warning: {warning}" for warning in found["warnings"]]
    return "\n".join(lines)
