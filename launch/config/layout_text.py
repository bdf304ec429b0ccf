"""How a rank takes a step, in words. `plan` and `train` both print it."""

from ...trainer.config import Config
from ...trainer.cost.layout import shard_size
from ...trainer.cost.strategy import stages, strategy


def describe_passes(config: Config) -> str:
    """How a rank takes its share of a batch, and for a ramp of each stage's."""
    first, *later = stages(config)
    grown = ", ".join(f"{stage.passes} x {stage.rows} at a batch of {stage.batch_size}" for stage in later)
    return f"{first.passes} x {first.rows} sequences (gradient accumulation steps x micro-batch)" + (
        f", then {grown}" if later else ""
    )


def describe_strategy(config: Config) -> str:
    how, parts = strategy(config), []
    several = any(stage.passes > 1 for stage in stages(config))
    if config.context_ranks > 1:
        parts.append(f"each sequence split over {config.context_ranks} ranks")
    if shard_size(config) > 1:
        each_pass = how.reshard_after_backward and several
        if how.reshard_after_forward:
            parts.append(
                "weights gathered "
                + ("twice per micro-batch" if each_pass or not several else "for each backward pass")
            )
        else:
            parts.append("weights gathered once per " + ("micro-batch" if each_pass else "step"))
        parts.append(
            "gradients reduced once per " + ("micro-batch" if how.reduce_each_micro_batch and several else "step")
        )
    if how.recompute:
        what = "all but the matrix products" if how.recompute == "selective" else "everything"
        parts.append(f"{what} recomputed in {how.recomputed_blocks} of {config.model.depth} blocks")
    return ", ".join(parts if how.recompute else [*parts, "nothing recomputed"])


def describe_optimizer(config: Config) -> str:
    optim = config.optim
    words = f"{optim.algorithm} at a peak learning rate of {optim.lr:.3g}"
    if config.hidden_lr != optim.lr:
        words += f", of which muP makes {config.hidden_lr:.3g} for the hidden matrices"
    return words + (f", and adamw at {optim.lr * optim.adamw_lr_mult:.3g} for the head" if optim.is_muon else "")
