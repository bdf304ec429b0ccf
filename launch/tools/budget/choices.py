"""Each choice with its reason, for the terminal and the page."""

from typing import Any

from ....trainer.config.rules import suited_batch
from ...config.advice import describe_decay
from ...terminal.table import with_reasons
from ..forecast.law import Law
from ..plan import plan_for
from .brief import TOKENS_PER_PARAMETER, Brief
from .budget import Budget
from .design import LEAST_RATIO, MOST_RATIO, Design, least_ratio

Choice = dict[str, str]
_FIXED = "You set it."


def _size_reason(brief: Brief, budget: Budget, design: Design, law: Law | None) -> str:
    if budget.asked.parameters or (brief.fixes("model.width") and brief.fixes("model.depth")):
        return _FIXED
    if design.limit == "memory":
        return "The best that fits in the GPUs' memory. With more GPUs, a larger one would be better."
    if design.limit == "corpus" or brief.tokens:
        return (
            f"The largest that the budget pays for on so many tokens, with at least {least_ratio(law)} per parameter."
        )
    if not law and design.tokens < 0.95 * TOKENS_PER_PARAMETER * design.config.model.active_parameters:
        return f"Chinchilla's rule of {TOKENS_PER_PARAMETER} tokens per parameter, less what recomputing takes."
    if not law:
        return f"The largest with about {TOKENS_PER_PARAMETER} or more tokens per parameter: Chinchilla's rule."
    reason = "It has the lowest loss for the budget, by the ladder's law"
    unproven = "may be better, but no run shows that."
    if law.best_tokens_per_parameter > MOST_RATIO:
        return f"{reason}, up to {MOST_RATIO} tokens per parameter. A smaller one {unproven}"
    if law.best_tokens_per_parameter < LEAST_RATIO:
        return f"{reason}, down to {LEAST_RATIO} tokens per parameter. A larger one {unproven}"
    return f"{reason}."


def _tokens_reason(brief: Brief, budget: Budget, design: Design) -> str:
    if brief.tokens or (brief.fixes("train.steps") and brief.fixes("train.batch_size")):
        return _FIXED
    if design.limit == "corpus":
        return (
            f"The corpus allows no more, at auto.epochs={budget.asked.epochs:g}. More data would give a better model."
        )
    if design.tokens < LEAST_RATIO / 2 * design.config.model.active_parameters:
        return "All that the budget pays for at this size, which is far too few. A smaller model would be better."
    return "All that the budget pays for at this size."


def _batch_reason(brief: Brief, design: Design) -> str:
    suited = suited_batch(design.tokens)
    if brief.fixes("train.batch_size"):
        return _FIXED
    if brief.fixes("train.steps"):
        return "It spreads the tokens over the steps that you set."
    if suited < design.config.batch_tokens <= 2 * suited:
        return f"The least for these ranks, and near the {suited:,.0f} tokens of Step Law's published fit."
    if design.config.batch_tokens > 2 * suited:
        return f"The least for these ranks. Only {suited:,.0f} tokens suit this run, so fewer GPUs would do better."
    return f"Step Law's published fit gives {suited:,.0f} tokens, and this is the next lower size that divides evenly."


def _layout(brief: Brief, budget: Budget, design: Design) -> tuple[str, str]:
    """The layout in words, and its reason."""
    launch = design.config.launch
    if not budget.gpus:
        ranks = f"{launch.ranks} CPU rank{'s' if launch.ranks > 1 else ''}"
        return ranks, _FIXED if brief.fixes("launch.nproc") else "The default without a GPU."
    plan = plan_for(design.config, budget.gpus)
    reason = f"It needs {plan['rank_bytes']['peak'] / 1e9:.0f} of {plan['card_bytes'] / 1e9:.0f} GB."
    if launch.nodes > 1 and not brief.fixes("parallel.sharding"):
        hybrid = design.config.parallel.sharding == "hybrid"
        reason += " Hybrid sharding " + ("gathers weights inside each node." if hybrid else "would not fit.")
    reason += f" It takes {plan['hours']:,.1f} hours at {plan['mfu']:.0%} MFU ({plan['mfu_source']})."
    passes, step = plan["step"]
    return f"{launch.ranks} x {plan['card']}; {step}; each GPU takes {passes}", reason


def choices(brief: Brief, budget: Budget, design: Design, law: Law | None, lr_reason: str) -> list[Choice]:
    """What was chosen for the run, each with its value and its reason. `law` is the ladder's, if there was one."""
    config = design.config
    model, optim, schedule = config.model, config.optim, config.schedule
    listed = []

    def add(what: str, value: str, reason: str, key: str | None = None) -> None:
        """`reason` does not hold if the user has set `key`."""
        listed.append({"what": what, "value": value, "reason": _FIXED if key and brief.fixes(key) else reason})

    size = f"{model.parameters:,} parameters: width {model.width}, depth {model.depth}"
    add("Size", size, _size_reason(brief, budget, design, law))

    tokens = f"{design.tokens:,} ({design.tokens / model.active_parameters:.3g} per parameter)"
    add("Tokens", tokens, _tokens_reason(brief, budget, design))

    architecture = f"context {model.seq_len:,}, {model.heads} heads of {model.head_dim}, {model.kv_heads} KV heads"
    reason = f"What you did not set follows model={brief.preset}, with heads small enough to make a ladder."
    if model.architecture:
        architecture = f"{model.architecture.name}, {architecture}"
        reason = "It is the one that you named, with its own head size."
    add("Architecture", architecture, reason)

    tokenizer = config.data.tokenizer
    if tokenizer == "bpe":
        tokenizer = f"a BPE of {config.data.vocab_size:,} tokens"
    add("Tokenizer", tokenizer, "It suits a model of this size. data.tokenizer names another.", "data.tokenizer")

    batch = f"{config.train.batch_size:,} sequences ({config.batch_tokens:,} tokens), for {config.train.steps:,} steps"
    add("Batch size", batch, _batch_reason(brief, design))

    if brief.experiment:
        reason = (
            "It reached a loss in the least time in our small runs, and published ones of up to 1.2B gain by Muon too."
        )
        add("Recipe", f"Muon, as in experiment={brief.experiment}", f"{reason} optim=adamw leaves it.")
    else:
        add("Recipe", optim.algorithm, brief.why_no_experiment)

    lr = f"{optim.lr:.3g} under {optim.algorithm}"
    if config.hidden_lr != optim.lr:
        lr += f"; the hidden matrices get {config.hidden_lr:.3g}"
    add("Learning rate", lr, lr_reason, "optim.lr")

    reason = "Published runs of this length, and our own small ones, do best near that timescale."
    if design.tokens < LEAST_RATIO / 2 * model.active_parameters:
        reason = "By the rule for longer runs. No published run is so short."
    if not brief.by_rule:
        reason = "The same as in the small runs."
    add("Weight decay", describe_decay(config).removeprefix("weight decay "), reason, "optim.weight_decay")

    course = f"{schedule.kind}: {schedule.warmup:g} warm-up steps, ending at {schedule.floor:.0%}"
    if schedule.kind == "wsd":
        course += f" after a cooldown over the last {schedule.decay_fraction:.0%}"
    add(
        "Schedule", course, "The ladder's runs end in the same cooldown, and this one can be extended.", "schedule.kind"
    )

    layout, reason = _layout(brief, budget, design)
    add("Layout", layout, reason)
    return listed


def unspent_notes(budget: Budget, flops: float) -> list[str]:
    """A note on the `flops` that are left over, if they are more than a tenth of the budget."""
    return [f"This leaves {budget.in_words(flops)} of the budget unspent."] if flops > 0.1 * budget.flops else []


def design_sizes(design: Design) -> dict[str, Any]:
    """The design's size and length, as JSON."""
    config = design.config
    return {
        "parameters": config.model.active_parameters,
        "width": config.model.width,
        "depth": config.model.depth,
        "tokens": design.tokens,
        "batch_size": config.train.batch_size,
        "steps": config.train.steps,
    }


def describe_choices(listed: list[Choice]) -> str:
    return with_reasons((choice["what"], choice["value"], choice["reason"]) for choice in listed)
