"""`widthwise plan`: does it fit, and how long will it take? Arithmetic only; no weight is allocated."""

import math
from dataclasses import asdict, replace
from typing import Any

from ...trainer.config import Config, LaunchConfig
from ...trainer.config.batch_sizes import last_step, planned
from ...trainer.cost import hardware, host_memory, memory
from ...trainer.cost.hardware import Card
from ...trainer.cost.layout import micro_batch, shard_size
from ...trainer.cost.optimizer_cost import muon_cost, second_moments, stored_bytes
from ...trainer.cost.strategy import exchanged, memory_savers, padding, recomputed_flops, stages, strategy, traffic
from ...trainer.cost.tuning import MICRO_BATCH, reopened, thriftiest, with_values
from ...trainer.errors import UserError
from ..config.layout_text import describe_optimizer, describe_passes, describe_strategy
from ..config.machine import fitted_to_machine
from ..config.request import Request
from ..config.resolve import requested_with
from ..config.sections import PlanConfig
from ..config.warnings import hazards
from ..jobs.schedulers.slurm.job_script import gpus_a_node, grace_seconds
from ..stored.find import find_run
from ..terminal.table import table

_GPUS_A_NODE = 8
USUAL_MFU = 0.4
_GRACE_SHARE = 0.75  # the rest is for W&B


def planned_card(settings: PlanConfig) -> Card:
    name = settings.card or (hardware.device_name("cuda") if hardware.gpu_count() else "h100")
    card = next((c for c in hardware.CARDS if c.name == name.lower()), hardware.card_named(name))
    if card is None and not (settings.memory_gb and settings.tflops):
        names = ", ".join(c.name for c in hardware.CARDS)
        raise UserError(
            f"{name} is not a known GPU: set plan.card to one of {names}, or give plan.memory_gb and plan.tflops"
        )
    card = card or Card(name, (), 0, 0, (9, 0))
    gib = settings.memory_gb * 1e9 / 2**30 if settings.memory_gb else card.memory_gib
    return replace(card, memory_gib=gib, tflops=settings.tflops or card.tflops)


def _spread_over(launch: LaunchConfig, gpus: int) -> LaunchConfig:
    per_node = max(n for n in range(1, _GPUS_A_NODE + 1) if gpus % n == 0)
    return replace(launch, device="cuda", nproc=per_node, nodes=gpus // per_node)


def planned_launch(launch: LaunchConfig, settings: PlanConfig) -> LaunchConfig:
    if settings.gpus:
        return _spread_over(launch, settings.gpus)
    default = _GPUS_A_NODE if launch.nodes > 1 else hardware.gpu_count() or 1
    return replace(launch, device="cuda", nproc=launch.nproc or gpus_a_node(launch) or default)


def planned_mfu(settings: PlanConfig, config: Config) -> tuple[float, str]:
    """Of a step with no padding."""
    if settings.mfu and settings.run is None:
        return settings.mfu, "stated"
    if settings.run is None:
        useful = config.model.flops_per_token
        return USUAL_MFU * useful / (useful + recomputed_flops(config)), "assumed"
    run = find_run(settings.run)
    if not (measured := run.summary().get("mfu")):
        raise UserError(f"{settings.run} has no measured MFU; state one with plan.mfu")
    return measured / (1 - padding(run.config())), f"measured in {settings.run}"


def _changes_that_fit(asked: Config, launch: LaunchConfig, card: Card) -> dict[str, Any] | None:
    """Changes that save memory are added, cheapest first, until it fits. Tuning does the rest."""
    card_bytes = card.memory_gib * 2**30
    required = {} if launch.ranks % shard_size(replace(asked, launch=launch)) == 0 else {"parallel.sharding": "full"}

    def with_changes(some: dict[str, Any]) -> Config:
        return fitted_to_machine(with_values(asked, required | some), launch, card)

    changes: dict[str, Any] = {MICRO_BATCH: None}
    while not memory.fits(trial := with_changes(changes), card_bytes):
        if not (savers := memory_savers(trial)):
            return None
        changes.update(savers[:1])
    for key in list(changes):  # a later change may have made an earlier one needless
        fewer = {other: value for other, value in changes.items() if other != key}
        if memory.fits(with_changes(fewer), card_bytes):
            changes = fewer
    return required | changes


def _overrides_that_fit(asked: Config, launch: LaunchConfig, card: Card) -> list[str] | None:
    for gpus in (launch.ranks, *(2**n for n in range(1, 11) if 2**n > launch.ranks)):
        more = {} if gpus == launch.ranks else {"plan.gpus": gpus}
        changes = _changes_that_fit(asked, _spread_over(launch, gpus) if more else launch, card)
        if changes is not None:
            return [
                f"{key}={'null' if value is None else str(value).lower()}" for key, value in (more | changes).items()
            ]
    return None


def _traffic(config: Config, passes: int) -> dict[str, int]:
    sent, muon = traffic(config, passes), muon_cost(config)
    sent = sent._replace(all_gather=sent.all_gather + muon.all_gather)
    all_to_all = muon.all_to_all + exchanged(config, stages(config)[-1])
    return sent._asdict() | ({"all_to_all": all_to_all} if all_to_all else {})


def plan(request: Request) -> dict[str, Any]:
    return plan_for(*requested_with(request, "plan", PlanConfig))


def plan_for(asked: Config, settings: PlanConfig) -> dict[str, Any]:
    card, launch = planned_card(settings), planned_launch(asked.launch, settings)
    config = fitted_to_machine(asked, launch, card)
    shape, tokens, card_bytes = (config.model, config.train.steps * config.batch_tokens, card.memory_gib * 2**30)
    mfu, mfu_source = planned_mfu(settings, config)
    flops = tokens * shape.flops_per_token
    # A step lasts until the rank with the most matrices to orthogonalize is done.
    orthogonalizing = muon_cost(config).flops * launch.ranks * last_step(config, planned(config))
    gpu_hours = (
        (flops / (1 - padding(config)) + orthogonalizing * (settings.run is None)) / (mfu * card.tflops * 1e12) / 3600
    )
    passes = stages(config)[-1].passes
    fits = memory.fits(config, card_bytes)
    largest = memory.largest_micro_batch(thriftiest(reopened(config)) if config.parallel.tune else config, card_bytes)
    step_seconds = gpu_hours * 3600 / launch.ranks * config.largest_batch * shape.seq_len / tokens
    save_seconds = stored_bytes(config) / (settings.write_gb_per_s * 1e9)
    to_stop = step_seconds + 2 * save_seconds  # an earlier save may have just begun
    return {
        "parameters": shape.parameters,
        "tokens": tokens,
        "flops_6nd": 6 * shape.parameters * tokens,
        "flops": flops,
        "ledger": memory.LEDGER | {"second moment": 4 * second_moments(config) / shape.parameters},
        "state_bytes": stored_bytes(config) + memory.LEDGER["gradients"] * shape.parameters,
        "checkpoint_bytes": stored_bytes(config),
        "optimizer_flops": muon_cost(config).flops,
        "card": card.name,
        "card_bytes": int(card_bytes),
        "gpus": launch.ranks,
        "shards": shard_size(config),
        "precision": config.precision,
        "micro_batch_size": micro_batch(config)[1],
        "largest_micro_batch_size": max(largest, fits * max(stage.rows for stage in stages(config))),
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
        "grace_needed": math.ceil(to_stop / _GRACE_SHARE),
        "save_fits_grace": to_stop <= _GRACE_SHARE * grace_seconds(launch),
        "rank_bytes": asdict(memory.rank_memory(config)),
        "fits": fits,
        "to_fit": None if fits else _overrides_that_fit(asked, launch, card),
        "mfu": mfu,
        "mfu_source": mfu_source,
        "hours": gpu_hours / launch.ranks,
        "gpu_hours": gpu_hours,
        "hidden_lr": config.hidden_lr,
        "optimizer_share": orthogonalizing / flops,
        "optimizer": describe_optimizer(config),
        "schedule": config.schedule.kind,
        "warnings": hazards(config, card.has_bf16),
    }


def _gb(count: float) -> str:
    return f"{count / 1e9:,.2f} GB"


def _traffic_line(found: dict[str, Any]) -> list[str]:
    if not (total := sum(found["traffic_bytes"].values())):
        return []
    kinds = [f"{kind.replace('_', '-')} {_gb(size)}" for kind, size in found["traffic_bytes"].items() if size]
    return [f"Traffic     {', '.join(kinds)} per step on each GPU, or {_gb(total / found['step_seconds'])} per second"]


def describe_plan(found: dict[str, Any]) -> str:
    ledger = [[name, f"{size:.3g}", _gb(size * found["parameters"])] for name, size in found["ledger"].items()]
    ledger.append(["all", f"{sum(found['ledger'].values()):.3g}", _gb(found["state_bytes"])])
    parts = [[name.replace("_", " "), _gb(size)] for name, size in found["rank_bytes"].items() if size]
    parts.sort(key=lambda part: part[0] == "peak")
    parts.append(["usable", _gb(memory.USABLE_SHARE * found["card_bytes"])])
    where = f"{found['gpus']} x {found['card']}"
    if found["fits"]:
        verdict = f"It fits on {where}, with a micro-batch of up to {found['largest_micro_batch_size']:,}."
    elif found["to_fit"]:
        verdict = f"It does not fit on {where}. It would with {' '.join(found['to_fit'])}"
    else:
        verdict = f"It does not fit on {where}, nor on 1,024 of them. Lower model.seq_len or the model's size."
    lines = [
        f"Parameters  {found['parameters']:,}",
        f"Tokens      {found['tokens']:,} ({found['tokens'] / found['parameters']:.3g} per parameter)",
        f"FLOPs       {found['flops']:.3g} (6ND: {found['flops_6nd']:.3g})",
        f"Time        {found['hours']:,.2f} hours, {found['gpu_hours']:,.2f} GPU-hours, "
        f"at {found['mfu']:.0%} MFU ({found['mfu_source']})"
        + (f" and {found['padding']:.0%} padding" if found["padding"] >= 0.005 else ""),
        f"Batch       each GPU takes {found['step'][0]}",
        f"Step        {found['step'][1]}",
        f"Optimizer   {found['optimizer']}"
        + (f"; orthogonalizing adds {share:.1%} to the FLOPs" if (share := found["optimizer_share"]) else ""),
        *_traffic_line(found),
        f"Checkpoint  {_gb(found['checkpoint_bytes'])}, written in {found['save_seconds']:,.0f} s at "
        f"plan.write_gb_per_s; a stop {'fits' if found['save_fits_grace'] else 'may not fit'} in Slurm's grace time of "
        f"{found['grace_seconds']} s"
        + ("" if found["save_fits_grace"] else f", so set launch.grace={found['grace_needed']}"),
        f"Host        {_gb(found['host_bytes'])} on each node, of which {_gb(found['staged_bytes'])} is for saving",
        "",
        table(["Training state", "bytes per parameter", "total"], ledger),
        "",
        table([f"One rank ({found['precision']}, micro-batch {found['micro_batch_size']})", ""], parts),
        "",
        verdict,
    ]
    if found["schedule"] == "cosine":
        lines.append("A cosine cannot be extended later. If the length may change, use schedule=wsd.")
    return "\n".join(lines + [f"warning: {warning}" for warning in found["warnings"]])
