"""A study's answer in words. The first sentence can stand alone."""

from typing import Any

Result = dict[str, Any]
_KINDS = {"initial": "size at the start", "size": "size after training", "change": "change"}


def _sweep(result: Result) -> list[str]:
    if not result["best_lr"]:
        return ["There is no winner.", result.get("message") or "No trial finished."]
    proxy, target = result["proxy"]["width"], result["target"]["width"]
    edge = [] if result["bracketed"] else ["The best learning rate is at the edge of those tried."]
    applied = "applied" if result["corrected"] else "not applied"
    corrections = [
        f"Correction x{one['factor']:.3g} ({applied}): {one['what']}; {one['rule']}." for one in result["corrections"]
    ]
    knobs = ", ".join(f"{key}={value:g}" for key, value in result["knobs"].items())
    return [
        f"The winner at width {proxy} is a learning rate of {result['best_lr']:.3g}.",
        *result.get("cautions", edge),
        *(corrections or ["No correction is needed."]),
        f"The sweep cost {result['cost_share']:.1%} of the target run.",
        f"Train width {target} at {result['target_lr']:.3g}{f', with {knobs}' if knobs else ''}:",
    ]


def _transfer(result: Result) -> list[str]:
    lines = []
    for name, curves in result["families"].items():
        rates = [curve["best_lr"] for curve in curves.values()]
        line = f"{name}: the best learning rate moves by a factor of {max(rates) / min(rates):.2f}."
        if lost := [curve["loss_lost"] for curve in curves.values() if "advised_lr" in curve]:
            worst = "diverges" if None in lost else f"loses at most {max(lost):.4f}"
            line = f"{name}: the learning rate that `sweep` would advise {worst}."
        if edges := [label for label, curve in curves.items() if not curve["bracketed"]]:
            line += f" At {', '.join(edges)} it is at the edge of those tried; run this again with optim.lr near it."
        lines.append(line)
    return lines


def _ladder(result: Result) -> list[str]:
    if not (found := result["forecast"]):
        return [result["message"], *result["notes"]]
    return [
        f"The target's loss is forecast at {found['loss']:.3f}, within {found['low']:.3f} to {found['high']:.3f}.",
        f"It has {found['reach']['compute']:.3g}x the compute of the ladder's largest run.",
        *result["notes"],
        *found["cautions"],
    ]


def _auto(result: Result) -> list[str]:
    return [*_ladder(result), *filter(None, [result.get("spent")])]


def _slope(found: Result) -> str:
    return "not finite" if found["slope"] is None else f"{found['slope']:+.2f}"


def _coordinate_check(result: Result) -> list[str]:
    verdict = "passes: activations keep their size" if result["passed"] else "fails: a learning rate will not transfer"
    failing = [
        f"{name} ({_KINDS[kind]} {_slope(found)})"
        for name, layer in result["layers"].items()
        for kind, found in layer.items()
        if not found["passed"]
    ]
    return [
        f"{result['parametrization']} {verdict} from width {result['widths'][0]} to {result['widths'][-1]}.",
        *([f"The layers that fail, with their slopes: {', '.join(failing)}."] if failing else []),
        *filter(None, [result.get("next_step")]),
    ]


def _critical_batch(result: Result) -> list[str]:
    first, *rest = (f"{sentence.removesuffix('.')}." for sentence in result["finding"].split(". "))
    return [first, f"The branches began at step {result['step']:,} of {result['run']}.", *rest]


def _ablation(result: Result) -> list[str]:
    full, *others = result["variants"]
    compared = full["val_loss"] is not None and not result.get("message")

    def outcome(one: Result) -> str:
        if one["val_loss"] is None:
            return "diverged" if one["status"] == "finished" else one["status"]
        return f"{one['val_loss'] - full['val_loss']:+.3f}" if compared else f"ends at {one['val_loss']:.3f}"

    others.sort(key=lambda one: (one["val_loss"] is not None, -(one["val_loss"] or 0)))
    words = ", ".join(f"{one['name']} {outcome(one)}" for one in others) or "none"
    if compared:
        return [f"The full recipe ends at {full['val_loss']:.3f}.", f"Against it: {words}."]
    why = result.get("message") or f"The full recipe {outcome(full)}, so there is nothing to compare with."
    return [why, f"The variants: {words}."]


def finding(saved: dict[str, Any]) -> list[str]:
    """`saved` is its study.json."""
    if not (result := saved.get("result")):
        return ["Not finished."]
    match saved["kind"]:
        case "sweep":
            return _sweep(result)
        case "ladder":
            return _ladder(result)
        case "auto":
            return _auto(result)
        case "transfer":
            return _transfer(result)
        case "coord-check":
            return _coordinate_check(result)
        case "critical-batch":
            return _critical_batch(result)
        case "ablate":
            return _ablation(result)
    return ["Finished."]


def _slopes(result: Result) -> list[list[str]]:
    """A coordinate check's table, with its header."""
    rows = [
        [name, *(_slope(layer[kind]) + ("" if layer[kind]["passed"] else " (fails)") for kind in _KINDS)]
        for name, layer in result["layers"].items()
    ]
    return [["Slope against width", *_KINDS.values()], *rows]


def study_table(kind: str, result: Result) -> list[list[str]] | None:
    if kind == "auto" and "choices" in result:
        return [["Choice", "Value", "Reason"], *([*choice.values()] for choice in result["choices"])]
    return _slopes(result) if kind == "coord-check" else None
