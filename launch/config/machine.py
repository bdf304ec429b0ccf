"""Settles what a config leaves to the hardware: the precision, compiling, and how a rank takes its step."""

from dataclasses import replace

from ...trainer.config import Config, LaunchConfig
from ...trainer.cost import hardware, measured, memory, tuning
from ...trainer.cost.hardware import Card
from ...trainer.cost.layout import context_degrees, shard_size
from ...trainer.errors import UserError


def _require_fp8(config: Config, card: Card | None) -> None:
    if not (config.fp8.emulate or (card and card.has_fp8)):
        have = f"{card.name} has none for these formats" if card else "a CPU has none"
        if card and card.capability < (8, 9):
            have = f"{card.name} has {card.capability[0]}.{card.capability[1]}"
        raise UserError(
            f"precision=fp8 needs fp8 tensor cores, from compute capability 8.9 on, and {have}; "
            "use precision=bf16, or fp8.emulate=true for the rounding without the speed"
        )
    if any(size % 16 for size in (config.model.width, config.model.qkv_width, config.model.seq_len)):
        raise UserError("precision=fp8 needs model.width, model.head_dim and model.seq_len in multiples of 16")


def require_whole_shards(config: Config) -> None:
    """The ranks must divide evenly into copies of the model, and into groups that split a sequence."""
    ranks = config.launch.ranks
    if ranks % shard_size(config):
        fits = [n for n in range(1, ranks + 1) if ranks % n == 0]
        raise UserError(f"parallel.shard_size must divide the {ranks} ranks; use one of {fits}")
    degrees = context_degrees(config)
    if config.context_ranks not in degrees:
        shape = config.model
        raise UserError(
            f"parallel.context={config.parallel.context} must divide the {shape.kv_heads} key-value heads, the {ranks} "
            f"rank{'s' if ranks > 1 else ''} and model.seq_len={shape.seq_len}; use one of {degrees}"
        )


def fitted_to_machine(config: Config, launch: LaunchConfig, card: Card | None) -> Config:
    """The config as it would run with that launch, on that GPU or else on this machine's CPU."""
    config = replace(config, launch=launch)
    if config.precision == "auto":
        has_bf16 = card.has_bf16 if card else hardware.has_bf16("cpu")
        config = replace(config, precision="bf16" if has_bf16 else "fp32")
    if config.compile == "auto":
        config = replace(config, compile=card is not None)
    require_whole_shards(config)
    if config.precision == "fp8":
        _require_fp8(config, card)
    if config.parallel.tune:
        return tuning.tuned(config, card and measured.as_measured(card))
    if card and config.train.micro_batch_size is None:
        room = card.memory_gib * 2**30
        if not memory.fits(config, room):
            config = memory.with_micro_batch(config, max(1, memory.largest_micro_batch(config, room)))
    return config
