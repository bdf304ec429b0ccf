"""A ladder's answer in words."""

from ...tools.forecast.command import forecast_facts
from ..base.report import DRY_RUN, Report
from ..kinds import Result


def report(result: Result) -> Report:
    last_column = "" if result.get("dry_run") else "loss"
    header = ["width", "depth", "parameters", "tokens", "batch", "learning rate", last_column]
    table = [header, *map(_row, result["rungs"])]
    cost = {"Cost": f"{result['flops']:.3g} FLOPs, which is {result['cost_share']:.1%} of the target's"}
    if result.get("dry_run"):
        return Report([DRY_RUN], table, cost)
    facts = forecast_facts(result["forecast"]) if result["forecast"] else {}
    facts.pop("Loss", None)  # which is the finding
    return Report(forecast_finding(result), table, facts | cost, answered=not result["message"])


def forecast_finding(result: Result) -> list[str]:
    forecast = result["forecast"]
    if not forecast:
        return [result["message"], *result["notes"]]
    return [
        "The target's loss is forecast at {loss:.3f}, within {low:.3f} to {high:.3f}.".format(**forecast),
        f"It has {forecast['reach']['compute']:.3g}x the compute of the ladder's largest run.",
        *result["notes"],
        *forecast["cautions"],
    ]


def _row(rung: Result) -> list[str]:
    sizes = [f"{rung[key]:,}" for key in ("width", "depth", "parameters", "tokens", "batch_size")]
    outcome = f"{rung['loss']:.4f}" if rung.get("loss") else rung.get("status", "")
    return [*sizes, f"{rung['lr']:.3g}", outcome]
