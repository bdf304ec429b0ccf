"""A run's batch size as it goes: measures the noise scale, follows it, and warns when it is ignored."""

from contextlib import AbstractContextManager, nullcontext

from ...model.loss import IGNORE
from ..config import Config
from ..config.schedule import warmup_steps
from ..data.loading.batches import Batch
from ..run.recorder import Recorder
from ..step import Measurement
from . import ramp
from .gradient_norms import NormProbe
from .noise import FAR_ABOVE, Average, Estimate, Noise, largest_useful_batch
from .progress import Progress

_FEWEST_SAMPLES = 10  # that an average remembers, however rarely they come
# By default the averages remember a twentieth of the run, within these bounds, in steps.
_WINDOWS_IN_A_RUN = 20
_SHORTEST_WINDOW = 50
_LONGEST_WINDOW = 500


class Batching:
    """Keeps the noise scale's estimate, and grows the batch. `ranks` counts those that read different sequences."""

    def __init__(self, config: Config, gauge: NormProbe, record: Recorder, ranks: int) -> None:
        self._config = config
        self.norm_probe = gauge
        self._record = record
        self._ranks = ranks
        default_window = min(_LONGEST_WINDOW, max(_SHORTEST_WINDOW, config.train.steps // _WINDOWS_IN_A_RUN))
        self._window = config.noise.window or default_window
        self._steps_per_sample = 1  # of the plain average
        self.noise = Noise()

    @property
    def gauge(self) -> NormProbe:
        """Another name for `norm_probe`."""
        return self.norm_probe

    def restore(self, saved: dict | None) -> None:
        """Take the averages from a checkpoint. One that is no longer measured is dropped, or it would go stale."""
        self.noise = Noise.restored(saved) if saved and self._config.noise.enabled else Noise()
        if not self._config.noise.preconditioned:
            self.noise.adam = Average()

    def measured(self, batch: Batch, step: int) -> tuple[Batch, AbstractContextManager[None]]:
        """Return the batch to run for `step`, and the context that measures its parts' gradient norms.

        The estimate needs two parts or more. So a batch that is one pass on one rank is halved, on occasional steps.
        """
        settings = self._config.noise
        passes, rows, _ = batch.tokens.shape
        is_one_part = passes * self._ranks == 1
        is_costly = is_one_part or self._config.context_ranks > 1
        is_due = (step - 1) % settings.every == 0  # for the measurements that cost time
        self._steps_per_sample = settings.every if is_costly else 1

        self.norm_probe.forget()
        if not settings.enabled or (is_costly and not is_due) or (is_one_part and rows == 1):
            return batch, nullcontext()
        if is_one_part:
            batch = batch.halved()
        scored = (batch.targets != IGNORE).sum(dim=(1, 2))  # [passes]
        return batch, self.norm_probe.watching(scored, preconditioned=settings.preconditioned and is_due)

    def note(self, found: Measurement, loss_scale: float) -> None:
        """Take an ordinary step's norms into the averages, if they were measured."""
        if not found.extra:
            return
        plain, adam = self.norm_probe.samples(found.extra, found.grad_norm, loss_scale, relative=True)
        if plain:
            self.noise.plain.add(plain, memory=max(_FEWEST_SAMPLES, self._window / self._steps_per_sample))
        if adam:
            self.noise.adam.add(adam, memory=max(_FEWEST_SAMPLES, self._window / self._config.noise.every))

    def react(self, progress: Progress) -> None:
        """After a step, grow the batch if the ramp says so, and warn if it is far too large."""
        config = self._config
        step = progress.step
        sizes = progress.sizes(config)
        size = sizes.at(step)
        # The noise scale changes too fast during the warm-up to be acted on.
        is_warm = progress.tokens >= warmup_steps(config.schedule, config.train.steps) * config.batch_tokens
        estimate = self.noise.best() if is_warm else None

        if larger := ramp.next_size(config, sizes, step, estimate, self._window):
            progress.grown.append([step + 1, larger])
        next_size = progress.sizes(config).at(step + 1)
        if next_size != size and step < progress.last_step(config):
            message = f"the batch goes from {size} to {next_size} sequences"
            lr_factor = ramp.rate_factor(config, next_size)
            self._record.event("batch_size", step, message, batch_size=next_size, lr_factor=lr_factor)
        self._warn_if_too_large(progress, size * config.model.seq_len, estimate)

    def _warn_if_too_large(self, progress: Progress, tokens: int, estimate: Estimate | None) -> None:
        """Warn once, when a batch of that many tokens has been far above the noise scale for two windows."""
        if not (estimate and tokens > largest_useful_batch(progress.tokens, estimate.high)):
            self.noise.far_above = 0
            return
        self.noise.far_above += 1
        if self.noise.far_above >= 2 * self._window and "large_batch" not in self._record.kinds:
            message = (
                f"for {self.noise.far_above} steps the batch of {tokens:,} tokens has been over {FAR_ABOVE}x the "
                f"gradient noise scale of {estimate.scale:,.0f}, so it may be wasting tokens. The noise scale is "
                "only a proxy: `widthwise critical-batch` measures the waste."
            )
            self._record.event("large_batch", progress.step, message, alert=True, ratio=tokens / estimate.scale)
