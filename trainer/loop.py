"""The training loop. Every rank runs it, and every branch in it is taken by all ranks alike."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import NamedTuple

from . import build, checkpoint, diagnostics, evaluate, hardware, origin, ramp
from .batching import Batching
from .config import Config
from .data.batches import Loader, Sequences
from .gauge import Gauge
from .health.detector import Detector, Verdict
from .health.noise import Noise
from .health.recovery import last_good, worth_keeping
from .history import History
from .layout import micro_batch
from .optim import NonFiniteError
from .profiling import paced_collector, tracing
from .schedule import rate_share, warmup_steps
from .state import Progress, tensors_of
from .step import Losses, Measurement, accumulate, attention_kernels, calibrate_fp8, measure, remember_fp8_maxima
from .tracking.folder import RunFolder
from .tracking.lines import Row
from .tracking.recorder import Recorder
from .world import World


class Outcome(NamedTuple):
    row: Row
    verdict: Verdict
    stop: bool  # some rank was asked to stop
    save: bool  # some rank's clock says that a checkpoint is due


def due(every: int | None, step: int) -> bool:
    return bool(every and step % every == 0)


class Trainer:
    def __init__(
        self, config: Config, folder: RunFolder, world: World, stop_requested: Callable[[], bool] = lambda: False
    ) -> None:
        self.config, self.folder, self.world, self.stop_requested = config, folder, world, stop_requested
        corpus = folder.corpus()
        _, self.rows = micro_batch(config)
        self.tokenizer = folder.tokenizer()
        train = Sequences(corpus.train, config.model.seq_len, corpus.more_train)
        self.loader = Loader(train, config.seed, partial(ramp.rows_at, config), world)
        self.vals = [Sequences(split, config.model.seq_len) for split in corpus.vals]
        self.val = self.vals[0]
        self.model = build.empty_model(config, world)
        self.model.document_end = self.tokenizer.end if config.data.mask_documents else None
        self.optimizer = build.build_optimizer(self.model, config)
        self.progress, self.detector = Progress.at_start(config.precision), Detector()
        self.record = Recorder(folder, active=world.is_main)
        self.history = History(folder, self.record, world)
        self.batching = Batching(config, Gauge(self.model, self.optimizer, world), self.record, world.size)
        self.batch_size = config.train.batch_size  # of the step in hand
        self.saver = checkpoint.Saver(folder, config.checkpoint.keep, world)
        self.device_name = hardware.device_name(world.device.type)
        self.step_began = self.saved_at = time.perf_counter()

    @property
    def last_step(self) -> int:
        """Of this launch."""
        last = self.progress.last_step(self.config)
        return min(last, self.config.train.stop_after or last)

    def run(self) -> None:
        config = self.config
        resumed = self.restore()
        done = self.progress.step
        self.record.begin_attempt(*(("resume", done, "resumed") if resumed else ("start", 0, "started")))
        if not resumed and config.model.init_from and not config.train.branch_from:
            with attention_kernels(config):
                self.record.summary(initial_val_loss=(loss := self.validate()))
            self.record.event("initial_loss", 0, f"the validation loss before training is {loss:.4f}", val_loss=loss)
        if not resumed and config.health.enabled and config.health.max_rewinds:
            self.save()  # something to go back to, and early proof that the disk takes a checkpoint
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
                unusual = verdict.kind != "ok" or "val/loss" in row or due(config.log.layers_every, step)
                if due(config.log.every, step) or unusual or ending:
                    self.record.metrics(step, self.progress.tokens, row)
                if due(config.checkpoint.every, step) or save or ending:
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
        self.optimizer.zero_grad()
        progress.cursor = self.history.recovery.next_sample(progress.cursor)
        self.batch_size = ramp.batch_at(self.config, progress.sizes(self.config), progress.step + 1)
        batch = self.loader.batch(progress.cursor, self.batch_size)
        if progress.step == 0:
            calibrate_fp8(self.model, batch, self.world)
        batch, measuring = self.batching.measured(batch, progress.step + 1)
        with measuring:
            return accumulate(self.model, batch, self.world, progress.loss_scale)

    def update(self, losses: Losses) -> Outcome:
        """Reduce, judge, and commit or skip."""
        config, progress, loss_scale = self.config, self.progress, self.progress.loss_scale
        overdue = self.step_began - self.saved_at > 60 * (config.checkpoint.minutes or math.inf)
        wishes = (self.stop_requested(), overdue)
        found = measure(self.optimizer, losses, loss_scale, wishes, self.batching.gauge.sums())
        progress.step += 1
        progress.tokens += self.batch_size * config.model.seq_len
        verdict = self.judge(found, losses)
        optim = self.history.recovery.applied_to(config.optim)
        lr = optim.lr * rate_share(config.schedule, progress.position(config), config.train.steps)
        lr *= ramp.rate_factor(config, self.batch_size)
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
        config, progress, loss_scale = self.config, self.progress, self.progress.loss_scale
        if config.precision == "fp16":
            overflowed = math.isfinite(found.loss) and not math.isfinite(found.grad_norm)
            progress.adjust_loss_scale(overflowed)
            if overflowed and loss_scale > 1:  # how loss scaling finds its level, and no sign of trouble
                return Verdict("ok", skip=True, reason="fp16 overflowed, so the loss scale is halved")
        if not config.health.enabled:
            return Verdict("ok")
        warmup = progress.sizes(config).reaching(
            warmup_steps(config.schedule, config.train.steps) * config.train.batch_size
        )
        verdict = self.detector.judge(progress.step, found.loss, found.grad_norm, warmup, config.health.patience)
        layers = diagnostics.by_layer({name: norm / loss_scale for name, norm in found.survey.grad_norms.items()})
        if verdict.kind == "ok":
            progress.usual_grad_norms = diagnostics.follow_layers(progress.usual_grad_norms, layers)
        elif verdict.kind == "spike" and verdict.onset == progress.step:
            progress.spikes += 1
            ids = self.loader.ids(progress.cursor, self.batch_size)
            worst = diagnostics.worst_sequences(losses.rows, ids, self.loader.sequences, self.tokenizer, self.world)
            grown = diagnostics.grown_layers(progress.usual_grad_norms, layers)
            message = f"spike: {verdict.reason}; worst text in {worst[0]['source']}, most growth in {grown[0]['layer']}"
            self.record.event("spike", progress.step, message, sequences=worst, layers=grown)
        return (progress.step == progress.last_step(config) and self.detector.at_end()) or verdict

    def metrics(self, found: Measurement, lr: float, skipped: bool) -> Row:
        config, progress = self.config, self.progress
        tokens = self.batch_size * config.model.seq_len
        speed = tokens / (time.perf_counter() - self.step_began)
        row = {
            "train/loss": found.loss,
            "train/grad_norm": found.grad_norm,
            "train/lr": lr,
            "train/skipped": int(skipped),
            "train/clip_rate": progress.clipped / max(1, progress.updates),
            "train/epoch": progress.cursor / self.loader.sequences.count,
            "train/top_logit": found.top_logit,
            "noise/batch_tokens": tokens,
            **self.batching.noise.metrics(),
            "perf/tokens_per_s": speed,
            "perf/mfu": hardware.mfu(speed, config.model.flops_per_token, self.device_name, self.world.size),
            "perf/memory_bytes": hardware.peak_memory(self.world.device.type),
        }
        if config.precision == "fp16":
            row["train/loss_scale"] = progress.loss_scale
        if due(config.log.layers_every, progress.step) and not skipped:
            row |= diagnostics.update_ratios(self.optimizer, found.survey.weight_norms)
        return row

    def validate(self) -> float:
        return self.validation_row()["val/loss"]

    def validation_row(self) -> Row:
        row = evaluate.validation_metrics(self.model, self.vals, self.config.eval.tokens, self.rows, self.world)
        loss, step, target = row["val/loss"], self.progress.step, self.config.train.until_loss
        if target is not None and due(self.config.eval.every, step):  # not the extra one at a stop
            self.progress.under_target = self.progress.under_target + 1 if loss <= target else 0
        self.record.summary(step=step, tokens=self.progress.tokens, val_loss=loss, val_step=step)
        return row

    def sample(self) -> dict[str, str]:
        settings, tokenizer = self.config.eval, self.tokenizer
        prompt = (tokenizer.encode(settings.prompt) if settings.prompt else self.val.read(0)[:24]).tolist()
        more = evaluate.generate(
            self.model, prompt, settings.sample_tokens, tokenizer.vocab_size, self.config.seed, self.world
        )
        return {"prompt": tokenizer.decode(prompt), "sample": tokenizer.decode(more)}

    def save(self) -> None:
        self.saver.wait()
        step, health = self.progress.step, self.config.health
        may_rewind = health.enabled and health.max_rewinds and step < self.progress.last_step(self.config)
        spare = worth_keeping(self.folder.checkpoint_steps(), self.detector.sound_until) if may_rewind else []
        state = {
            "progress": asdict(self.progress),
            "detector": asdict(self.detector),
            "noise": asdict(self.batching.noise),
        }
        self.saver.start(step, tensors_of(self.model, self.optimizer), state, spare)
        self.saved_at = time.perf_counter()

    def restore(self) -> bool:
        """Load the newest whole checkpoint. With none, begin from the run's origin and return False."""
        step, tensors = self.history.newest_whole(), tensors_of(self.model, self.optimizer)
        if step is None:
            self.progress = origin.begin(self.model, self.optimizer, self.config, self.world)
            self.detector, self.batching.noise = Detector(), Noise()
            return False
        checkpoint.load(self.folder.checkpoint(step), tensors)
        state = checkpoint.read_state(self.folder.checkpoint(step))
        self.progress, self.detector = Progress(**state["progress"]), Detector(**state["detector"])
        self.batching.restore(state.get("noise"))
        self.optimizer.steps = self.progress.updates
        return True

    def rewind(self, verdict: Verdict) -> bool:
        """Go back to before the trouble, with a change. If the tries are used up, stop and return False."""
        config, step, before = self.config, self.progress.step, self.history.recovery
        self.saver.wait()
        back_to = last_good(self.history.steps(), verdict.onset)
        plan = before.after_divergence(verdict.onset, step, back_to, config, self.progress.sizes(config))
        self.history.decide(plan or replace(before, back_to=back_to))
        self.record.event(
            "divergence", step, f"diverged since step {verdict.onset}: {verdict.reason}", onset=verdict.onset
        )
        if plan is None:
            self.history.drop_abandoned()
            advice = before.advice(config, back_to)
            self.record.event("diverged", step, advice, alert=True)
            self.conclude("diverged", message=advice, val_loss=None)
            return False
        self.restore()
        self.record.begin_attempt(
            "rewind", self.progress.step, plan.describe(config, step), alert=True, from_step=step, **plan.facts(config)
        )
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

    def conclude(self, status: str, **more: object) -> None:
        progress = self.progress
        counts = {
            "spikes": progress.spikes,
            "skipped_steps": progress.skipped,
            "rewinds": self.history.recovery.rewinds,
            "steps": progress.last_step(self.config),
            "batch_tokens": progress.sizes(self.config).at(max(1, progress.step)) * self.config.model.seq_len,
            "noise": (noise := self.batching.noise.best()) and noise._asdict(),
        }
        self.record.summary(status=status, step=progress.step, tokens=progress.tokens, **counts, **more)
