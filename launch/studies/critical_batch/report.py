"""The answer of `critical-batch` in words."""

from typing import Any

from ..base.report import Report
from ..kinds import Result
from . import tradeoff

_MUCH_SCATTER = 0.2
HIGH_SHARE = 0.5  # of the peak learning rate, from which on a measurement speaks for the run


def report(result: Result) -> Report:
    first, *rest = (f"{sentence.removesuffix('.')}." for sentence in result["finding"].split(". "))
    began = f"The branches began at step {result['step']:,} of {result['run']}."
    table = [["batch", "in tokens", "learning rate", "steps", "tokens", ""], *map(_row, result["branches"])]
    facts = {"Raced to": f"a validation loss of {result['target_loss']:.4f}"}
    for key, label in (("noise", "Noise scale"), ("adam_noise", "Preconditioned noise scale")):
        if result[key] and result[key]["scale"]:
            facts[label] = f"{result[key]['scale']:,.0f} tokens there, which is only a proxy"
    ends = zip(("critical_batch_low", "critical_batch_high"), result["interval_tokens"], strict=True)
    numbers = {key: tokens for key, tokens in ends if tokens}
    return Report([first, began, *rest], table, facts, answered=result["bound"] != "none", numbers=numbers)


def _row(branch: Result) -> list[str]:
    if branch["steps"]:
        cost = [f"{branch['steps']:,.0f}", f"{branch['steps'] * branch['batch_tokens']:,.0f}"]
    else:
        cost = ["not reached" if branch["status"] == "finished" else branch["status"], ""]
    sizes = [f"{branch['batch_size']:,}", f"{branch['batch_tokens']:,}"]
    return [*sizes, f"{branch['lr']:.3g}", *cost, "" if branch["fitted"] else "left out"]


def finding(result: Result) -> list[str]:
    """The result in plain sentences."""
    bound = result["bound"]  # None if the bend is bracketed
    if bound == "none":
        return [_why_no_fit(result)]
    lines = [_estimate(result)]
    if (share := result.get("share_of_peak_lr", 1)) < HIGH_SHARE:
        lines.append(
            f"That holds only for the end of the run: the schedule had lowered the learning rate to {share:.1%} of "
            "its peak there. Measure from an earlier checkpoint to choose a batch size."
        )
    if result["scatter"] > _MUCH_SCATTER:
        lines.append(
            f"Treat that as rough: the branches scatter by {result['scatter']:.0%} around the curve, as they do "
            "when the loss falls too little in them. Raise critical_batch.steps."
        )
    how_much = {None: "about", "at least": "at most", "at most": "at least"}[bound]
    lines.append(
        f"The present batch of {result['batch_tokens']:,} tokens wastes {how_much} {result['waste']:.0%} of its "
        "tokens, against a very small batch that would take more steps."
    )
    return [*lines, _advice(result)]


def _estimate(result: Result) -> str:
    low, high = result["interval_tokens"]
    if result["bound"] is None:
        return f"The critical batch is {result['critical_batch_tokens']:,.0f} tokens (90%: {low:,.0f} to {high:,.0f})."
    more = "larger" if result["bound"] == "at least" else "smaller"
    return (
        f"The critical batch is {result['bound']} {low or high:,.0f} tokens: the branches do not bracket the bend, "
        f"so add {more} critical_batch.batch_sizes."
    )


def _advice(result: Result) -> str:
    """The largest batch that wastes little, and the GPUs that it fills."""
    size, gpus = result["thrifty_batch_size"], result["gpus"]
    limit = f"{tradeoff.TOLERATED_WASTE:.0%}"
    if not size:
        return f"Even one sequence per step {'may waste' if result['bound'] == 'at least' else 'wastes'} over {limit}."
    micro_batch = min(size, result["micro_batch_size"])
    words = (
        f"Waste stays under {limit} up to {result['bound'] or 'about'} {size:,} sequences per step, which fill "
        f"{gpus:,} GPU{'' if gpus == 1 else 's'} at a micro-batch of {micro_batch:,}"
    )
    return f"{words}, or {size:,} at one each." if micro_batch > 1 else f"{words}."


def _why_no_fit(result: dict[str, Any]) -> str:
    branches = result["branches"]
    sizes = result.get("batch_sizes") or sorted({branch["batch_size"] for branch in branches})
    if result.get("health") == "not_learning":
        return "The run itself is not learning, so no batch size is better than another. Its verdict says what to try."
    if len(sizes) < 3:
        more = ",".join(map(str, [*sizes, *(sizes[-1] * 2**n for n in range(1, 4 - len(sizes)))]))
        return (
            f"A fit needs a third batch size, and there {'are two' if len(sizes) == 2 else 'is one'}. Run this again "
            f"with 'critical_batch.batch_sizes=[{more}]'; the finished branches are kept."
        )
    if sum(branch["fitted"] for branch in branches) >= 3:
        return "The branches scatter too much to place the bend. Raise critical_batch.steps."
    why = "Fewer than three branches reached the target, so there is no fit:"
    if failed := [branch["name"] for branch in branches if branch["status"] == "failed"]:
        return f"{why} {', '.join(failed)} failed. Each one's summary.json gives the cause."
    if diverged := [branch["name"] for branch in branches if branch["status"] == "diverged"]:
        return f"{why} {', '.join(diverged)} diverged. Lower critical_batch.lr_exponent."
    return (
        f"{why} the loss hardly falls from this checkpoint. Raise critical_batch.steps, or branch earlier with "
        "critical_batch.step."
    )
