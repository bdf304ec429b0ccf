"""The known ways to lose a run that a config can show. `plan` and `train` both print these."""

import math

from ...model.parametrization import usual_rate
from ...trainer.batch.noise import largest_useful_batch
from ...trainer.config import Config
from ...trainer.cost.strategy import stages
from ...trainer.health.plateau import far_above_usual

_MUCH_PADDING = 0.1


def _padding(config: Config) -> list[str]:
    ranks = config.data_ranks
    stage = max(stages(config), key=lambda stage: stage.padding(ranks))
    if round(stage.padding(ranks), 2) < _MUCH_PADDING:
        return []
    size, each = stage.batch_size, math.ceil(stage.batch_size / ranks)
    sharing = config.context_ranks
    if size < ranks:
        enough = f"{size * sharing} rank{'s' if size * sharing > 1 else ''}"
        advice = f"{(ranks - size) * sharing} of them hold nothing else. Use a batch of {ranks}, or {enough}"
    elif round(1 - size / (each * ranks), 2) >= _MUCH_PADDING:
        advice = f"Use a batch of {(each - 1) * ranks} or {each * ranks}"
    else:
        advice = f"Use a train.micro_batch_size that divides {each}, or a batch of {stage.passes * stage.rows * ranks}"
    where = f"{config.launch.ranks} rank{'s' if config.launch.ranks > 1 else ''}"
    where += f" in groups of {sharing}" if sharing > 1 else ""
    return [
        f"a batch of {size} on {where}, each {stage.passes} x {stage.rows} sequences, "
        f"is {stage.padding(ranks):.0%} padding, which takes as long as text. {advice}."
    ]


def _context(config: Config) -> list[str]:
    seq_len, known = config.model.seq_len, config.model.max_len or config.model.seq_len
    if seq_len > known:
        return [
            f"the model has never seen a position past {known:,}. It learns them sooner with model.rope_scaling=yarn, "
            "or a higher model.rope_base."
        ]
    if seq_len < known:
        return [
            f"this trains at a context of {seq_len:,}, and the model has {known:,}. An export keeps that, but a long "
            "run may weaken it; see model.seq_len."
        ]
    return []


def hazards(config: Config, has_bf16: bool) -> list[str]:
    optim, found = config.optim, []
    if (config.schedule.warmup or 0) < min(10, config.train.steps // 10) and optim.lr >= 1e-3:
        found.append(
            f"next to no warm-up at optim.lr={optim.lr:g}: Adam's first steps are full-sized and can wreck "
            "the model. Leave schedule.warmup unset."
        )
    if (config.schedule.warmup or 0) > config.train.steps:
        found.append(
            f"the warm-up of {config.schedule.warmup:g} steps is longer than the run, which never reaches optim.lr. "
            "Use schedule.warmup=null."
        )
    if far_above_usual(config, optim.lr):
        usual = usual_rate(config.model, optim.is_muon) / 2
        found.append(f"optim.lr={optim.lr:g} is far above this model's usual {usual:.2g}. Try `widthwise sweep`.")
    from_scratch = not (config.model.init_from or config.train.branch_from)
    if optim.is_muon and from_scratch and optim.lr < (usual := usual_rate(config.model, muon=True) / 2) / 5:
        found.append(f"optim.lr={optim.lr:g} is low for Muon, whose usual one is {usual:.2g}. Try `widthwise sweep`.")
    if optim.algorithm == "adam_l2" and optim.weight_decay:
        found.append("coupled decay is rescaled by Adam and swamps small gradients. Use optim.algorithm=adamw.")
    if not optim.clip:
        found.append("clipping is off, so one bad batch enters the moments at full size. Use optim.clip=1.")
    if optim.beta2 >= 0.995:
        found.append(
            f"optim.beta2={optim.beta2:g} follows a rise in gradients too slowly, which invites spikes. Use 0.95."
        )
    if config.precision == "bf16" and not has_bf16:
        instead = "fp16, which is loss-scaled" if config.launch.device == "cuda" else "fp32"
        found.append(f"this device has no bf16 units, so bf16 is emulated and slow. Use precision={instead}.")
    if config.precision == "fp16" and has_bf16:
        found.append("fp16 is loss-scaled here, but its activations can still overflow. Use precision=bf16.")
    bound = largest_useful_batch(config.batch_tokens * config.train.steps)
    if config.batch_tokens > bound:
        found.append(
            f"a batch of {config.batch_tokens:,} tokens in only {config.train.steps:,} steps is probably far "
            f"above the critical batch, and wastes tokens. Keep train.batch_size under "
            f"{max(1, int(bound / config.model.seq_len)):,}."
        )
    if config.launch.device == "cuda" and config.data.mask_documents and config.train.attention != "auto":
        found.append(f"data.mask_documents trains with FlexAttention, not train.attention={config.train.attention}.")
    return found + _context(config) + _padding(config)
