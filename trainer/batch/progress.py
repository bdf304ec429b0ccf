"""How far a run has come: its step, its place in the data, and its counters. A checkpoint stores this."""

from dataclasses import dataclass, field

from ..config import Config, batch_sizes

# fp16's loss scaling.
_FIRST_LOSS_SCALE = 2.0**16
_LARGEST_LOSS_SCALE = 2.0**24
_STEPS_BEFORE_GROWTH = 2000

_VALIDATIONS_UNDER = 3  # in a row at or under train.until_loss, that end the run


@dataclass
class Progress:
    """A run's counters, which are stored as JSON. A field added after a release needs a default."""

    step: int = 0  # steps taken, skipped ones included
    cursor: int = 0  # the global index of the next sample
    tokens: int = 0
    updates: int = 0  # steps committed
    clipped: int = 0  # of those, the ones that were clipped
    loss_scale: float = 1.0  # above 1 only in fp16
    steps_at_scale: int = 0  # since the loss scale last changed
    skipped: int = 0
    spikes: int = 0
    usual_grad_norms: dict[str, float] = field(default_factory=dict)  # by layer
    first_sample: int = 0  # the cursor at step 0; not zero in a branch
    grown: list[list[int]] = field(default_factory=list)  # [first step, batch size], from following the noise scale
    under_target: int = 0  # validations in a row at or under train.until_loss

    @classmethod
    def at_start(cls, precision: str) -> "Progress":
        return cls(loss_scale=_FIRST_LOSS_SCALE if precision == "fp16" else 1.0)

    def sizes(self, config: Config) -> batch_sizes.Sizes:
        """Return the batch size of each step, as far as the ramp has decided it."""
        return batch_sizes.planned(config, self.grown, self.first_sample)

    def last_step(self, config: Config) -> int:
        """Return the step that ends the run, as far as can be known now."""
        if self.under_target >= _VALIDATIONS_UNDER:
            return self.step
        return batch_sizes.last_step(config, self.sizes(config))

    def position(self, config: Config) -> float:
        """Return where the learning rate's schedule stands, in steps of the first batch size."""
        return self.tokens / config.batch_tokens

    def adjust_loss_scale(self, overflowed: bool) -> None:
        """Halve the loss scale on an overflow, and double it after a long stretch without one."""
        self.steps_at_scale += 1
        if overflowed or self.steps_at_scale >= _STEPS_BEFORE_GROWTH:
            scale = self.loss_scale * (0.5 if overflowed else 2.0)
            self.loss_scale = min(max(scale, 1.0), _LARGEST_LOSS_SCALE)
            self.steps_at_scale = 0
