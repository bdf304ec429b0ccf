"""The answer of `transfer` in words."""

import math

from ..base.report import Report
from ..kinds import Result


def report(result: Result) -> Report:
    table = [["", "parameters", "best log2 lr", "drift (log2)", "best loss", "at the advised lr", "lost"]]
    finding = []
    for family, curves in result["families"].items():
        table += [[f"{family}, {label}", *_cells(curve)] for label, curve in curves.items()]
        finding.append(f"{family}: {_of_family(curves)}")
    if exponents := result.get("exponents"):
        overrides = " ".join(f"{key}={value:g}" for key, value in exponents.items())
        finding.append(f"The best learning rates of the longer runs follow {overrides}")
    return Report(finding, table)


def _cells(curve: Result) -> list[str]:
    """A loss is None where the advised learning rate diverged."""
    advised, lost = curve["loss_at_proxy_lr"], curve["loss_lost"]
    return [
        f"{curve['parameters']:,}",
        f"{math.log2(curve['best_lr']):.2f}" + ("" if curve["bracketed"] else " (edge)"),
        f"{curve['drift_octaves']:+.2f}",
        f"{curve['best_loss']:.4f}",
        "diverged" if advised is None else f"{advised:.4f}",
        "" if lost is None else f"{lost:.4f}",
    ]


def _of_family(curves: dict[str, Result]) -> str:
    lost = [curve["loss_lost"] for curve in curves.values() if "advised_lr" in curve]  # only longer runs are advised
    if lost:
        worst = "diverges" if None in lost else f"loses at most {max(lost):.4f}"
        words = f"the learning rate that `sweep` would advise {worst}."
    else:
        rates = [curve["best_lr"] for curve in curves.values()]
        words = f"the best learning rate moves by a factor of {max(rates) / min(rates):.2f}."
    if edges := [label for label, curve in curves.items() if not curve["bracketed"]]:
        words += f" At {', '.join(edges)} it is at the edge of those tried; run this again with optim.lr near it."
    return words
