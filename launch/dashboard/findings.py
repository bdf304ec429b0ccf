"""A study's answer in words. The first sentence can stand alone."""

import math
from typing import Any


def finding(saved: dict[str, Any]) -> list[str]:
    """`saved` is its study.json."""
    if not (result := saved.get("result")):
        return ["Not finished."]
    match saved["kind"]:
        case "sweep" if result["best_lr"]:
            proxy, target = result["proxy"]["width"], result["target"]["width"]
            edge = [] if result["bracketed"] else ["The best learning rate is at the edge of those tried."]
            return [
                f"The winner at width {proxy} is a learning rate of {result['best_lr']:.3g}.",
                f"Train width {target} at {result['target_lr']:.3g}.",
                f"The sweep cost {result['cost_share']:.1%} of that run.",
                *edge,
            ]
        case "sweep":
            return ["No trial finished, so there is no winner."]
        case "transfer":
            rates = {
                name: [curve["best_lr"] for curve in curves.values()] for name, curves in result["families"].items()
            }
            return [
                f"{name}: the best learning rate moves by a factor of {max(lrs) / min(lrs):.2f}."
                for name, lrs in rates.items()
            ]
        case "coord-check":
            verdict = (
                "passes: activations keep their size"
                if result["passed"]
                else "fails: a learning rate will not transfer"
            )
            return [
                f"{result['parametrization']} {verdict} from width {result['widths'][0]} to {result['widths'][-1]}."
            ]
        case "critical-batch":
            return [f"{sentence.removesuffix('.')}." for sentence in result["finding"].split(". ")]
        case "ablate":
            full, *others = ({**one, "val_loss": one["val_loss"] or math.inf} for one in result["variants"])
            costs = {
                one["name"]: one["val_loss"] - full["val_loss"] for one in sorted(others, key=lambda o: -o["val_loss"])
            }
            words = [
                f"{name} {f'{cost:+.3f}' if math.isfinite(cost) else 'did not finish'}" for name, cost in costs.items()
            ]
            return [f"The full recipe ends at {full['val_loss']:.3f}.", f"Against it: {', '.join(words)}."]
    return ["Finished."]
