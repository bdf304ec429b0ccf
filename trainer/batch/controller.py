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
from .noise import FAR_ABOVE, Average, Noise, largest_useful_batch
from .progress import Progress

_FEWEST_SAMPLES = 10  # that an average remembers, however rarely they come


class Batching:
    def __init__(self, config: Config, gauge: NormProbe, record: Recorder, ranks: int) -> None:
        self._config, self.gauge, self._record, self._ranks = config, gauge, record, ranks
        self._window = config.noise.window or min(500, max(50, config.train.steps // 20))
        self._every = 1
        self.noise = Noise()

    def restore(self, saved: dict | None) -> None:
        """Without an average that is no longer measured, which would stand still and be believed."""
        self.noise = Noise.restored(saved) if saved and self._config.noise.enabled else Noise()
        if not self._config.noise.preconditioned:
            self.noise.adam = Average()

    def measured(self, batch: Batch, step: int) -> tuple[Batch, AbstractContextManager[None]]:
        """The batch to run for `step`, and what to run it under."""
        settings, (passes, rows, _) = self._config.noise, batch.tokens.shape
        occasion = (step - 1) % settings.every == 0
        alone = passes * self._ranks == 1
        is_costly = alone or self._config.context_ranks > 1
        self._every = settings.every if is_costly else 1
        self.gauge.forget()
        if not settings.enabled or (is_costly and not occasion) or (alone and rows == 1):
            return batch, nullcontext()
        batch = batch.halved() if alone else batch
        scored = (batch.targets != IGNORE).sum(dim=(1, 2))
        return batch, self.gauge.watching(scored, settings.preconditioned and occasion)

    def note(self, found: Measurement, loss_scale: float) -> None:
        """Take an ordinary step's norms into the averages."""
        if found.extra:
            plain, adam = self.gauge.samples(found.extra, found.grad_norm, loss_scale)
            if plain:
                self.noise.plain.add(plain, max(_FEWEST_SAMPLES, self._window / self._every))
            if adam:
                self.noise.adam.add(adam, max(_FEWEST_SAMPLES, self._window / self._config.noise.every))

    def react(self, progress: Progress) -> None:
        """After a step: grow the batch if the ramp says so, and say if it is far too large."""
        config, step, estimate = self._config, progress.step, self.noise.best()
        size, warm = progress.sizes(config).at(step), warmup_steps(config.schedule, config.train.steps)
        warm_done = progress.tokens >= warm * config.batch_tokens
        if warm_done and (larger := ramp.next_size(config, progress.sizes(config), step, estimate, self._window)):
            progress.grown.append([step + 1, larger])
        if (new := progress.sizes(config).at(step + 1)) != size and step < progress.last_step(config):
            message = f"the batch goes from {size} to {new} sequences"
            self._record.event("batch_size", step, message, batch_size=new, lr_factor=ramp.rate_factor(config, new))
        tokens = size * config.model.seq_len
        if not (warm_done and estimate and tokens > largest_useful_batch(progress.tokens, estimate.high)):
            self.noise.far_above = 0
            return
        self.noise.far_above += 1
        if self.noise.far_above >= 2 * self._window and "large_batch" not in self._record.kinds:
            message = (
                f"for {self.noise.far_above} steps the batch of {tokens:,} tokens has been over {FAR_ABOVE}x the "
                f"gradient noise scale of {estimate.scale:,.0f}, so it may be wasting tokens. The noise scale is "
                "only a proxy: `widthwise critical-batch` measures the waste."
            )
            self._record.event("large_batch", step, message, alert=True, ratio=tokens / estimate.scale)
