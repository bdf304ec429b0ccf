"""When a fast path fails, the run gives way to the next. This is that change of its config. Imports no torch.

A suspect is the name of a fast path: one that train.avoid can list, `compile`, or `memory` for the layout that tuning
chose. No fallback changes the batch, the learning rate or the precision.
"""

from dataclasses import replace
from typing import NamedTuple, cast, get_args

from .config import Config, FastPath
from .cost import measured, tuning
from .cost.hardware import Card
from .cost.strategy import stages
from .run.folder import RunFolder
from .run.recorder import Recorder

COMPILE, MEMORY, SHARP, EXPANDABLE = "compile", "memory", "sharp", "expandable_segments"
IN_WORDS = {
    "cudnn": "cuDNN's attention kernel",
    "flash": "the flash attention kernel",
    "efficient": "the memory-efficient attention kernel",
    "math": "PyTorch's plain attention",
    "flex": "the FlexAttention kernel",
    "cpu_attention": "the CPU's attention kernel",
    "plain": "plain attention",
    "fused_adamw": "the fused AdamW kernel",
    SHARP: "NVLink SHARP",
    EXPANDABLE: "the allocator's expandable segments",
    COMPILE: "torch.compile",
}


class Fallback(NamedTuple):
    suspect: str
    config: Config  # as the run goes on
    overrides: list[str]  # the same change, as a user would type it

    @property
    def in_words(self) -> str:
        how = "with less memory" if self.suspect == MEMORY else f"without {IN_WORDS[self.suspect]}"
        return f"{how} ({' '.join(self.overrides)})"


def give_way(config: Config, suspect: str, card: Card | None) -> Fallback | None:
    """Return the fallback from that fast path, or None if there is none left. `card` is None on a CPU."""
    card = card and measured.as_measured(card)
    if suspect == MEMORY:
        leaner = tuning.leaner(config, card)
        return Fallback(suspect, leaner, _changed_layout(config, leaner)) if leaner else None
    if suspect == COMPILE:
        if config.compile is not True:
            return None
        eager = replace(config, compile=False)
        if config.parallel.tune:  # eager code keeps more activations, so the choice may no longer fit
            eager = tuning.tuned(eager, card)
        return Fallback(suspect, eager, ["compile=false", *_changed_layout(config, eager)])
    if suspect in config.train.avoid or suspect not in get_args(FastPath):
        return None
    avoid = (*config.train.avoid, cast(FastPath, suspect))
    without = replace(config, train=replace(config.train, avoid=avoid))
    return Fallback(suspect, without, [f"train.avoid=[{','.join(avoid)}]"])


def _changed_layout(before: Config, after: Config) -> list[str]:
    overrides = []
    for key in tuning.UNSET:
        value = tuning.value_of(after, key)
        is_same = value == tuning.value_of(before, key)
        if key == tuning.MICRO_BATCH:  # unset, it still has a size
            is_same = stages(before) == stages(after)
        if not is_same:
            overrides.append(f"{key}={'null' if value is None else str(value).lower()}")
    return overrides


def store(fallback: Fallback, cause: str, step: int, folder: RunFolder, record: Recorder) -> None:
    """Make the fallback the run's config, so that it outlives restarts and resumes, and record why."""
    folder.write_config(fallback.config)
    message = f"{cause}. The run goes on {fallback.in_words}"
    record.event("fallback", step, message, suspect=fallback.suspect, overrides=fallback.overrides, alert=True)
