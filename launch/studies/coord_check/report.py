"""The coordinate check's answer in words."""

from ..base.report import DRY_RUN, Report
from ..kinds import Result
from .limits import FALL, RISE

_COLUMNS = {"initial": "size at the start", "size": "size after training", "change": "change"}


def report(result: Result) -> Report:
    widths = result["widths"]
    if result.get("dry_run"):
        runs = f"{len(widths) * result['seeds']}, of {result['steps']} steps each, in this process"
        return Report([DRY_RUN], facts={"Widths": ", ".join(map(str, widths)), "Runs": runs})

    table = [["Slope against width", *_COLUMNS.values()]]
    failing = []
    for name, layer in result["layers"].items():
        table.append(
            [name, *(_slope(layer[kind]) + ("" if layer[kind]["passed"] else " (fails)") for kind in _COLUMNS)]
        )
        failing += [f"{name} ({_COLUMNS[kind]} {_slope(one)})" for kind, one in layer.items() if not one["passed"]]

    verdict = "passes: activations keep their size" if result["passed"] else "fails: a learning rate will not transfer"
    finding = [f"{result['parametrization']} {verdict} from width {widths[0]} to {widths[-1]}."]
    if failing:
        finding.append(f"The layers that fail, with their slopes: {', '.join(failing)}.")
    if result.get("next_step"):
        finding.append(result["next_step"])
    limits = {"Limits": f"a slope of at most {RISE:+}, and for a change at least {FALL:+}"}
    return Report(finding, table, limits, is_bad_news=not result["passed"])


def _slope(judgement: Result) -> str:
    return "not finite" if judgement["slope"] is None else f"{judgement['slope']:+.2f}"
