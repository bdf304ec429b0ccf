"""An ablation's answer in words."""

import math

from ..base.report import Report
from ..kinds import Result


def report(result: Result) -> Report:
    full, *others = result["variants"]
    baseline = None if result.get("message") else full["val_loss"]
    header = ["", "final loss", "against full", "spikes", "diverged", "peak learning rate"]
    table = [header, *(_row(variant, baseline) for variant in result["variants"])]

    # The worst first.
    others.sort(key=lambda variant: -(variant["val_loss"] or math.inf))
    outcomes = ", ".join(f"{variant['name']} {_outcome(variant, baseline)}" for variant in others) or "none"
    if baseline is None:
        why = result.get("message") or f"The full recipe {_failure(full)}, so there is nothing to compare with."
        return Report([why, f"The variants: {outcomes}."], table, answered=False)
    finding = [f"The full recipe ends at {baseline:.3f}.", f"Against it: {outcomes}."]
    return Report([*finding, "Raise optim.lr to see more levers matter."], table)


def _failure(variant: Result) -> str:
    """Why it has no loss."""
    return "diverged" if variant["status"] == "finished" else str(variant["status"])


def _outcome(variant: Result, baseline: float | None) -> str:
    loss = variant["val_loss"]
    if loss is None:
        return _failure(variant)
    return f"ends at {loss:.3f}" if baseline is None else f"{loss - baseline:+.3f}"


def _row(variant: Result, baseline: float | None) -> list[str]:
    loss = variant["val_loss"]
    return [
        variant["name"],
        _failure(variant) if loss is None else f"{loss:.4f}",
        "" if loss is None or baseline is None else f"{loss - baseline:+.4f}",
        str(variant["spikes"]),
        "yes" if variant["diverged"] else "no",
        f"{variant['peak_lr']:.3g}",
    ]
