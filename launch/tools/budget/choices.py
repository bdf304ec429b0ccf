"""Each choice with its reason, for the terminal and the page."""

from typing import Any

from ....trainer.config.batch_sizes import suited_batch
from ...terminal.table import with_reasons
from ..forecast.law import Law
from ..plan import plan_for
from .brief import TOKENS_PER_PARAMETER, Brief
from .budget import Budget
from .design import RATIOS, Design, least_ratio

Choice = dict[str, str]
_FIXED = "You set it."


def _size_reason(brief: Brief, budget: Budget, found: Design, law: Law | None) -> str:
    if budget.asked.parameters or (brief.fixes("model.width") and brief.fixes("model.depth")):
        return _FIXED
    if found.limit == "memory":
        return "The best that fits in the GPUs' memory. With more GPUs, a larger one would be better."
    if found.limit == "corpus" or brief.tokens:
        return (
            f"The largest that the budget pays for on so many tokens, with at least {least_ratio(law)} per parameter."
        )
    if not law:
        return f"The largest with about {TOKENS_PER_PARAMETER} or more tokens per parameter: Chinchilla's rule."
    reason = "It has the lowest loss for the budget, by the ladder's law"
    if law.best_tokens_per_parameter > RATIOS[1]:
        return f"{reason}, up to {RATIOS[1]} tokens per parameter. A smaller one may be better, but no run shows that."
    if law.best_tokens_per_parameter < RATIOS[0]:
        return f"{reason}, down to {RATIOS[0]} tokens per parameter. A larger one may be better, but no run shows that."
    return f"{reason}."


def _tokens_reason(brief: Brief, budget: Budget, found: Design) -> str:
    if brief.tokens or (brief.fixes("train.steps") and brief.fixes("train.batch_size")):
        return _FIXED
    if found.limit == "corpus":
        return (
            f"The corpus allows no more, at auto.epochs={budget.asked.epochs:g}. More data would give a better model."
        )
    return "All that the budget pays for at this size."


def _batch_reason(brief: Brief, found: Design) -> str:
    suited = suited_batch(found.tokens)
    if brief.fixes("train.batch_size"):
        return _FIXED
    if brief.fixes("train.steps"):
        return "It spreads the tokens over the steps that you set."
    if found.config.batch_tokens > 2 * suited:
        return f"The least for these ranks. Only {suited:,.0f} tokens suit this run, so fewer GPUs would do better."
    return f"Step Law's published fit gives {suited:,.0f} tokens, and this divides evenly among the ranks."


def _layout(brief: Brief, budget: Budget, found: Design) -> tuple[str, str]:
    launch = found.config.launch
    if not budget.gpus:
        ranks = f"{launch.ranks} CPU rank{'s' if launch.ranks > 1 else ''}"
        return ranks, _FIXED if brief.fixes("launch.nproc") else "The default without a GPU."
    plan = plan_for(found.config, budget.gpus)
    reason = f"It needs {plan['rank_bytes']['peak'] / 1e9:.0f} of {plan['card_bytes'] / 1e9:.0f} GB."
    if launch.nodes > 1 and not brief.fixes("parallel.sharding"):
        hybrid = found.config.parallel.sharding == "hybrid"
        reason += " Hybrid sharding " + ("gathers weights inside each node." if hybrid else "would not fit.")
    reason += f" It takes {plan['hours']:,.1f} hours at {plan['mfu']:.0%} MFU ({plan['mfu_source']})."
    return f"{launch.ranks} x {plan['card']}; {plan['step'][1]}; each GPU takes {plan['step'][0]}", reason


def choices(brief: Brief, budget: Budget, found: Design, law: Law | None, lr_reason: str) -> list[Choice]:
    """`law` is the ladder's, if there was one."""
    config, model, optim = found.config, found.config.model, found.config.optim
    tokenizer = (
        f"a BPE of {config.data.vocab_size:,} tokens" if config.data.tokenizer == "bpe" else config.data.tokenizer
    )
    hidden = f"; the hidden matrices get {config.hidden_lr:.3g}" if config.hidden_lr != optim.lr else ""
    schedule = (
        f"{config.schedule.kind}: {config.schedule.warmup:g} warm-up steps, ending at {config.schedule.floor:.0%}"
    )

    def unless_fixed(key: str, reason: str) -> str:
        return _FIXED if brief.fixes(key) else reason

    rows = [
        (
            "Size",
            f"{model.parameters:,} parameters: width {model.width}, depth {model.depth}",
            _size_reason(brief, budget, found, law),
        ),
        (
            "Tokens",
            f"{found.tokens:,} ({found.tokens / model.parameters:.3g} per parameter)",
            _tokens_reason(brief, budget, found),
        ),
        (
            "Architecture",
            f"context {model.seq_len:,}, {model.heads} heads of {model.head_dim}, {model.kv_heads} KV heads",
            f"What you did not set follows model={brief.preset}, with heads small enough to make a ladder.",
        ),
        (
            "Tokenizer",
            tokenizer,
            unless_fixed("data.tokenizer", "It suits a model of this size. data.tokenizer names another."),
        ),
        (
            "Batch size",
            f"{config.train.batch_size:,} sequences ({config.batch_tokens:,} tokens), for {config.train.steps:,} steps",
            _batch_reason(brief, found),
        ),
        ("Learning rate", f"{optim.lr:.3g} under {optim.algorithm}{hidden}", unless_fixed("optim.lr", lr_reason)),
        (
            "Weight decay",
            f"{optim.weight_decay:g}",
            unless_fixed(
                "optim.weight_decay",
                "The same as in the small runs: the learning rate alone is corrected for the length.",
            ),
        ),
        (
            "Schedule",
            schedule,
            unless_fixed("schedule.kind", "The ladder's runs end in the same cooldown, and this one can be extended."),
        ),
        ("Layout", *_layout(brief, budget, found)),
    ]
    return [dict(zip(("what", "value", "reason"), row, strict=True)) for row in rows]


def unspent(budget: Budget, flops: float) -> list[str]:
    """A note, if much of the budget is left."""
    return [f"This leaves {budget.in_words(flops)} of the budget unspent."] if flops > 0.1 * budget.flops else []


def sizes(found: Design) -> dict[str, Any]:
    config = found.config
    return {
        "parameters": config.model.parameters,
        "width": config.model.width,
        "depth": config.model.depth,
        "tokens": found.tokens,
        "batch_size": config.train.batch_size,
        "steps": config.train.steps,
    }


def describe_choices(listed: list[Choice]) -> str:
    return with_reasons((choice["what"], choice["value"], choice["reason"]) for choice in listed)
