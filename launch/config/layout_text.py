"""How a rank takes a step, in words. `plan` and `train` both print it."""

from ...trainer.config import Config
from ...trainer.cost.layout import shard_size
from ...trainer.cost.strategy import stages, strategy


def describe_passes(config: Config) -> str:
    """How a rank takes its share of a batch, and with a ramp its share of each later batch size."""
    first, *later = stages(config)
    words = f"{first.passes} x {first.rows} sequences (gradient accumulation steps x micro-batch)"
    if later:
        words += ", then " + ", ".join(
            f"{stage.passes} x {stage.rows} at a batch of {stage.batch_size}" for stage in later
        )
    return words


def describe_sharding(config: Config) -> str:
    """How the training state lies over the ranks."""
    ranks, shards = config.launch.ranks, shard_size(config)
    if ranks == 1:
        return "none, on one rank"
    if shards == ranks:
        return f"full, over all {ranks} ranks"
    if shards == 1:
        return f"replicated, with a whole copy on each of {ranks} ranks"
    return f"hybrid, with {ranks // shards} copies that are each sharded over {shards} ranks"


def _describe_gathering(config: Config) -> list[str]:
    how = strategy(config)
    accumulates = any(stage.passes > 1 for stage in stages(config))
    frees_between_passes = how.reshard_after_backward and accumulates
    if not how.reshard_after_forward:
        gathered = "once per micro-batch" if frees_between_passes else "once per step"
    elif frees_between_passes or not accumulates:
        gathered = "twice per micro-batch"
    else:
        gathered = "for each backward pass"
    reduced = "micro-batch" if how.reduce_each_micro_batch and accumulates else "step"
    return [f"weights gathered {gathered}", f"gradients reduced once per {reduced}"]


def describe_strategy(config: Config) -> str:
    """What a rank gathers, reduces and computes again."""
    parts = []
    if config.context_ranks > 1:
        parts.append(f"each sequence split over {config.context_ranks} ranks")
    if shard_size(config) > 1:
        parts += _describe_gathering(config)
    how = strategy(config)
    if how.recompute:
        kind = "selective" if how.recompute == "selective" else "full"
        parts.append(f"{kind} activation checkpointing in {how.recomputed_blocks} of {config.model.depth} blocks")
    else:
        parts.append("no activation checkpointing")
    return ", ".join(parts)


def describe_optimizer(config: Config) -> str:
    optim = config.optim
    words = f"{optim.algorithm} at a peak learning rate of {optim.lr:.3g}"
    if config.hidden_lr != optim.lr:
        words += f", of which muP makes {config.hidden_lr:.3g} for the hidden matrices"
    if optim.is_muon:
        words += f", and adamw at {optim.lr * optim.adamw_lr_mult:.3g} for the head"
    return words
