"""The training loop. Every rank runs it, and every branch in it is taken by all ranks alike."""

import math
import time
from typing import NamedTuple

from .batch import ramp
from .config import batch_sizes
from .health.detector import Verdict
from .optim import NonFiniteError
from .profiling import paced_collector, tracing
from .run import phase
from .run.lines import Row
from .run.phase import Phase
from .state import TrainingState, due
from .step import Losses, Measurement, accumulate, attention_kernels, calibrate_fp8, measure, remember_fp8_maxima


class Outcome(NamedTuple):
    row: Row
    verdict: Verdict
    stop: bool  # some rank was asked to stop
    save: bool  # some rank's clock says that a checkpoint is due


class Trainer(TrainingState):
    def run(self) -> None:
        config = self.config
        self._begin()
        done = self.progress.step
        with (
            attention_kernels(config),
            paced_collector() as collect,
            tracing(config.profile, self.folder.path / "profile", done, self.last_step - done, self.world) as trace,
        ):
            while self.progress.step < self.last_step:
                row, verdict, stop, save = self.update(self.backward())
                step = self.progress.step
                if verdict.kind == "divergence":
                    self.record.metrics(step, self.progress.tokens, row)
                    if self.rewind(verdict):
                        continue
                    return
                if due(config.eval.every, step) or step == self.last_step:
                    row |= self.validation_row()
                if due(config.eval.sample_every, step):
                    self.record.event("sample", step, "wrote a sample", **self.sample())
                ending = stop or step == self.last_step
                kept = self._must_keep(step)
                unusual = kept or verdict.kind != "ok" or "val/loss" in row or due(config.log.layers_every, step)
                if due(config.log.every, step) or unusual or ending:
                    self.record.metrics(step, self.progress.tokens, row)
                if due(config.checkpoint.every, step) or kept or save or ending:
                    self.save()
                self.saver.check()
                self.record.beat()
                collect(step)
                trace()
                if stop:
                    break
            self.finish()

    def backward(self) -> Losses:
        """Compute the next batch's gradients."""
        progress, self.step_began = self.progress, time.perf_counter()
        phase.advance(Phase.READING)
        self.optimizer.zero_grad()
        progress.cursor = self.history.recovery.next_sample(progress.cursor)
        self.batch_size = batch_sizes.batch_at(self.config, progress.sizes(self.config), progress.step + 1)
        batch = self.loader.batch(progress.cursor, self.batch_size)
        if progress.step == 0:
            calibrate_fp8(self.model, batch, self.world)
        batch, measuring = self.batching.measured(batch, progress.step + 1)
        with measuring, self._pace.timing(self.step_began):
            return accumulate(self.model, batch, self.world, progress.loss_scale)

    def update(self, losses: Losses) -> Outcome:
        """Reduce, judge, and commit or skip."""
        config, progress, loss_scale = self.config, self.progress, self.progress.loss_scale
        overdue = self.step_began - self.saved_at > 60 * (config.checkpoint.minutes or math.inf)
        wishes = (self.stop_requested(), overdue)
        phase.advance(Phase.REDUCING)
        found = measure(self.optimizer, losses, loss_scale, wishes, self.batching.gauge.sums(), self._pace.own())
        phase.advance(Phase.UPDATING)
        progress.step += 1
        progress.tokens += self.batch_size * config.model.seq_len
        if self._corpus.phases:
            self.guard.expect_new_data(progress, self._corpus, self.batch_size)
        verdict = self.judge(found, losses)
        optim = self.history.recovery.applied_to(config.optim)
        lr = ramp.learning_rate(config, self.history.recovery, progress.position(config), self.batch_size)
        if not verdict.skip:
            for group in self.optimizer.param_groups:
                group["betas"] = (group["betas"][0], optim.beta2)
            try:
                self.optimizer.step(
                    lr=lr, clip=optim.clip, scale=1 / loss_scale, survey=found.survey, keep_gradients=False
                )
            except NonFiniteError as error:
                verdict = verdict._replace(skip=True, reason=str(error))
        if verdict.skip:
            progress.skipped += 1
            if verdict.kind != "divergence":
                self.record.event("skip", progress.step, f"skipped the step: {verdict.reason}")
        else:
            remember_fp8_maxima(self.model, self.world)
            progress.updates += 1
            progress.clipped += bool(self.optimizer.report and self.optimizer.report.clipped)
            if verdict.kind == "ok":
                self.batching.note(found, loss_scale)
        progress.cursor += self.batch_size
        self.batching.react(progress)
        return Outcome(self.metrics(found, lr, verdict.skip), verdict, *found.wishes)

    def judge(self, found: Measurement, losses: Losses) -> Verdict:
        return self.guard.judge(self.progress, self.batch_size, found, losses)

    def rewind(self, verdict: Verdict) -> bool:
        """Go back to before the divergence, with a change. If the tries are used up, stop and return False."""
        self.saver.wait()
        from_step = self.progress.step
        if advice := self.guard.decide_rewind(verdict, self.progress):
            self.conclude("diverged", message=advice, val_loss=None)
            return False
        self.restore()
        self.guard.note_rewind(from_step, self.progress.step, self.history.recovery)
        return True

    def finish(self) -> None:
        config, step = self.config, self.progress.step
        self.saver.wait()
        status = "finished" if step == self.progress.last_step(config) else "stopped"
        if status == "finished" and config.eval.sample_tokens:
            self.record.summary(**self.sample())
        planned = status == "finished" or step == config.train.stop_after or self.folder.requeue_request.exists()
        self.record.event(status, step, status, alert=not planned)
        self.conclude(status)
