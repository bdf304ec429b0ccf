"""The training loop. Every rank runs it, and every branch in it is taken by all ranks alike."""

import time
from typing import NamedTuple

from .batch import ramp
from .config import batch_sizes
from .health.detector import Verdict
from .health.replay import Gradients
from .optim import NonFiniteError
from .profiling import paced_collector, tracing
from .run import phase
from .run.lines import Row
from .run.phase import Phase
from .state import TrainingState, due
from .step import Losses, Measurement, accumulate, calibrate_fp8, measure, remember_fp8_maxima


class Outcome(NamedTuple):
    """What a step leaves for the loop to act on."""

    row: Row  # its metrics
    verdict: Verdict
    stop: bool  # some rank was asked to stop
    save: bool  # some rank's clock says that a checkpoint is due


class Trainer(TrainingState):
    """Trains one run. A step is `backward` and then `update`; `TrainingState` holds all that they work on."""

    def run(self) -> None:
        """Train from the newest checkpoint, until the last step, a stop, or a divergence that no rewind cures."""
        config = self.config
        self._begin()
        done = self.progress.step
        with (
            self.replay.fast_paths(),
            paced_collector() as collect_garbage,
            tracing(config.profile, self.folder.path / "profile", done, self.last_step - done, self.world) as trace,
        ):
            while self.progress.step < self.last_step:
                losses = self.backward()
                row, verdict, stop, save = self.update(losses)
                step = self.progress.step
                if verdict.kind == "divergence":
                    self.record.metrics(step, self.progress.tokens, row)
                    if self.rewind(verdict):
                        continue
                    return

                # Evaluate.
                if due(config.eval.every, step) or step == self.last_step:
                    row |= self.validation_row()
                if due(config.eval.sample_every, step):
                    self.record.event("sample", step, "wrote a sample", **self.sample())

                # Log and save.
                ending = stop or step == self.last_step
                kept = self._must_keep(step)
                unusual = kept or verdict.kind != "ok" or "val/loss" in row or due(config.log.layers_every, step)
                if due(config.log.every, step) or unusual or ending:
                    self.record.metrics(step, self.progress.tokens, row)
                if due(config.checkpoint.every, step) or kept or save or ending:
                    self.save()
                self.saver.check()

                self.record.beat()
                collect_garbage(step)
                trace()
                if stop:
                    break
            self.finish()

    def backward(self) -> Losses:
        """Read the next batch, and compute its gradients."""
        progress = self.progress
        step = progress.step + 1
        self.step_began = time.perf_counter()
        phase.advance(Phase.READING)
        self.optimizer.zero_grad()

        # Read the batch, passing over any data that a rewind chose to skip.
        progress.cursor = self.history.recovery.next_sample(progress.cursor)
        self.batch_size = batch_sizes.batch_at(self.config, progress.sizes(self.config), step)
        batch = self.loader.batch(progress.cursor, self.batch_size)
        if step == 1:
            calibrate_fp8(self.model, batch, self.world)

        # Run forward and backward on each micro-batch.
        batch, measuring_noise = self.batching.measured(batch, step)
        with measuring_noise, self.pace.timing(self.step_began):
            losses = accumulate(self.model, batch, self.world, progress.loss_scale, self.seed_of_batch)
        if self.world.device.type == "cuda":
            self.loader.read_further(progress.cursor, self.batch_size)
        return losses

    def update(self, losses: Losses) -> Outcome:
        """Reduce the step's numbers over the ranks, judge them, and commit the step or skip it."""
        config = self.config
        progress = self.progress
        loss_scale = progress.loss_scale  # that of these gradients; judging may change the next step's

        # Reduce. If the result is not finite, the batch is run again, in case a GPU or a kernel is at fault.
        gradients = self.replay.checked(self._reduce(losses), lambda: self._reduce(self.backward()), progress)
        measurement, losses, _ = gradients
        stop, save = measurement.flags

        # Judge.
        phase.advance(Phase.UPDATING)
        progress.step += 1
        progress.tokens += self.batch_size * config.model.seq_len
        if self._corpus.phases:
            self.guard.expect_new_data(progress, self._corpus, self.batch_size)
        verdict = self.judge(measurement, losses)

        # Update the weights, unless the verdict or the optimizer refuses.
        lr = ramp.learning_rate(config, self.history.recovery, progress.position(config), self.batch_size)
        if not verdict.skip:
            try:
                self._step_optimizer(measurement, lr, loss_scale)
            except NonFiniteError as error:
                verdict = verdict._replace(skip=True, reason=str(error))

        # Count the step, and move on in the data.
        if verdict.skip:
            progress.skipped += 1
            if verdict.kind != "divergence":
                self.record.event("skip", progress.step, f"skipped the step: {verdict.reason}")
        else:
            remember_fp8_maxima(self.model, self.world)
            progress.updates += 1
            if self.optimizer.report and self.optimizer.report.clipped:
                progress.clipped += 1
            if verdict.kind == "ok":
                self.batching.note(measurement, loss_scale)
        progress.cursor += self.batch_size
        self.batching.react(progress)
        return Outcome(self.metrics(measurement, lr, verdict.skip), verdict, stop, save)

    def _reduce(self, losses: Losses) -> Gradients:
        """Make the step's one reduction. Two flags go along, so that if one rank wants to stop or save, all do."""
        flags = (self.stop_requested(), self._checkpoint_is_overdue())
        phase.advance(Phase.REDUCING)
        own_norms = self.batching.norm_probe.sums()
        own_seconds = self.pace.own_seconds()
        measurement = measure(self.optimizer, losses, self.progress.loss_scale, flags, own_norms, own_seconds)
        return Gradients(measurement, losses, own_norms)

    def _checkpoint_is_overdue(self) -> bool:
        minutes = self.config.checkpoint.minutes
        return minutes is not None and self.step_began - self.saved_at > 60 * minutes

    def _step_optimizer(self, measurement: Measurement, lr: float, loss_scale: float) -> None:
        """Take the optimizer's step, with the clip and the beta2 that rewinds have left in force."""
        optim = self.history.recovery.applied_to(self.config.optim)
        for group in self.optimizer.param_groups:
            beta1, _ = group["betas"]
            group["betas"] = (beta1, optim.beta2)
        self.optimizer.step(
            lr=lr, clip=optim.clip, scale=1 / loss_scale, survey=measurement.statistics, keep_gradients=False
        )

    def judge(self, found: Measurement, losses: Losses) -> Verdict:
        """Return the guard's verdict on the step in hand."""
        return self.guard.judge(self.progress, self.batch_size, found, losses)

    def rewind(self, verdict: Verdict) -> bool:
        """Go back to before the divergence, with a change. If the tries are used up, stop and return False."""
        self.saver.wait()
        from_step = self.progress.step
        advice = self.guard.decide_rewind(verdict, self.progress)
        if advice:
            self.conclude("diverged", message=advice, val_loss=None)
            return False
        self.restore()
        self.guard.note_rewind(from_step, self.progress.step, self.history.recovery)
        return True

    def finish(self) -> None:
        """Wait for the last checkpoint, and record that the run has finished or stopped."""
        config = self.config
        step = self.progress.step
        self.saver.wait()
        finished = step == self.progress.last_step(config)
        if finished and config.eval.sample_tokens:
            self.record.summary(**self.sample())
        status = "finished" if finished else "stopped"
        planned = finished or step == config.train.stop_after or self.folder.requeue_request.exists()
        self.record.event(status, step, status, alert=not planned)
        self.conclude(status)
