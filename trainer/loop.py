"""The training loop. Every rank runs it, and every branch in it is taken by all ranks alike."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict

from torch import Tensor

from . import build, checkpoint, evaluate, hardware
from .config import Config
from .data.batches import Loader, Sequences
from .data.tokenizer import load_tokenizer
from .errors import RunError
from .layout import micro_batch
from .optim import NonFiniteError
from .profiling import paced_collector, tracing
from .schedule import rate_share
from .state import Progress, tensors_of
from .step import Measurement, accumulate, attention_kernels, calibrate_fp8, measure, remember_fp8_maxima
from .tracking.folder import RunFolder
from .tracking.lines import Row
from .tracking.recorder import Recorder
from .world import World


def due(every: int | None, step: int) -> bool:
    return bool(every and step % every == 0)


class Trainer:
    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        world: World,
        stop_requested: Callable[[], bool] = lambda: False,
    ) -> None:
        self.config, self.folder, self.world, self.stop_requested = config, folder, world, stop_requested
        corpus = folder.corpus()
        _, self.rows = micro_batch(config)
        self.loader = Loader(Sequences(corpus.train, config.model.seq_len), config.seed, self.rows, world)
        self.val = Sequences(corpus.val, config.model.seq_len)
        self.model = build.empty_model(config, world)
        self.optimizer = build.build_optimizer(self.model, config)
        self.progress = Progress.at_start(config.precision)
        self.saver = checkpoint.Saver(folder, config.checkpoint.keep, world)
        self.record = Recorder(folder, active=world.is_main)
        self.device_name = hardware.device_name(world.device.type)
        self.step_began = 0.0

    def run(self) -> None:
        config = self.config
        self.restore()
        last = min(config.train.steps, config.train.stop_after or config.train.steps)
        done = self.progress.step
        with (
            attention_kernels(config),
            paced_collector() as collect,
            tracing(config.profile, self.folder.path / "profile", done, last - done, self.world) as trace,
        ):
            while self.progress.step < last:
                row, stop = self.update(self.backward())
                step = self.progress.step
                ending = stop or step == last
                if due(config.eval.every, step) or step == last:
                    row["val/loss"] = self.validate()
                if due(config.log.every, step) or "val/loss" in row or ending:
                    self.record.metrics(step, self.progress.tokens, row)
                if due(config.checkpoint.every, step) or ending:
                    self.save()
                self.saver.check()
                collect(step)
                trace()
                if stop:
                    break
            self.finish()

    def backward(self) -> Tensor:
        """Compute the next batch's gradients. Returns this rank's part of its loss."""
        self.step_began = time.perf_counter()
        self.optimizer.zero_grad()
        batch = self.loader.batch(self.progress.cursor, self.config.train.batch_size)
        if self.progress.step == 0:
            calibrate_fp8(self.model, batch, self.world)
        return accumulate(self.model, batch, self.world, self.progress.loss_scale)

    def update(self, loss: Tensor) -> tuple[Row, bool]:
        """Apply those gradients. Returns the step's metrics, and whether any rank was asked to stop."""
        config, progress = self.config, self.progress
        found = measure(self.optimizer, loss, progress.loss_scale, self.stop_requested())
        progress.step += 1
        progress.cursor += config.train.batch_size
        progress.tokens += config.batch_tokens
        lr = config.optim.lr * rate_share(config.schedule, progress.step, config.train.steps)
        committed = self.commit(found, lr)
        speed = config.batch_tokens / (time.perf_counter() - self.step_began)
        return {
            "train/loss": found.loss,
            "train/grad_norm": found.grad_norm,
            "train/lr": lr,
            "train/skipped": int(not committed),
            "train/clip_rate": progress.clipped / max(1, progress.updates),
            "train/epoch": progress.cursor / self.loader.sequences.count,
            "perf/tokens_per_s": speed,
            "perf/mfu": hardware.mfu(speed, config.model.flops_per_token, self.device_name, self.world.size),
            "perf/memory_bytes": hardware.peak_memory(self.world.device.type),
            **({"train/loss_scale": progress.loss_scale} if config.precision == "fp16" else {}),
        }, found.stop

    def commit(self, found: Measurement, lr: float) -> bool:
        progress, clip = self.progress, self.config.optim.clip or None
        scale = 1 / progress.loss_scale
        if self.config.precision == "fp16":
            progress.adjust_loss_scale(overflowed=not math.isfinite(found.grad_norm))
        try:
            self.optimizer.step(lr=lr, clip=clip, scale=scale, survey=found.survey)
        except NonFiniteError as error:
            self.record.event("skip", progress.step, f"skipped: {error}")
            return False
        remember_fp8_maxima(self.model, self.world)
        progress.updates += 1
        progress.clipped += bool(self.optimizer.report and self.optimizer.report.clipped)
        return True

    def validate(self) -> float:
        loss = evaluate.validation_loss(self.model, self.val, self.config.eval.tokens, self.rows, self.world)
        step = self.progress.step
        self.record.summary(step=step, tokens=self.progress.tokens, val_loss=loss, val_step=step)
        return loss

    def save(self) -> None:
        tensors = tensors_of(self.model, self.optimizer)
        self.saver.start(self.progress.step, tensors, {"progress": asdict(self.progress)}, spare=())

    def restore(self) -> None:
        """Go on from the newest whole checkpoint or, in a run that has none yet, from the start."""
        steps = self.folder.checkpoint_steps()
        for step in reversed(steps):
            path = self.folder.checkpoint(step)
            if problem := checkpoint.damage(path, self.world):
                self.record.event("damaged_checkpoint", step, f"{path.name} is damaged: {problem}")
                continue
            checkpoint.load(path, tensors_of(self.model, self.optimizer))
            self.progress = Progress(**checkpoint.read_state(path)["progress"])
            self.optimizer.steps = self.progress.updates
            for damaged in steps[steps.index(step) + 1 :] if self.world.is_main else ():
                self.folder.set_aside_checkpoint(damaged)
            self.record.begin_attempt("resume", step, f"resumed from {path.name}")
            return
        if steps:
            raise RunError("every checkpoint is damaged; events.jsonl names the files")
        build.initialise(self.model, self.config.seed)
        self.record.begin_attempt("start", 0, "started")

    def finish(self) -> None:
        config, step = self.config, self.progress.step
        self.saver.wait()
        status = "finished" if step == config.train.steps else "stopped"
        if status == "finished" and config.eval.sample_tokens:
            tokenizer = load_tokenizer(config.data.tokenizer)
            prompt = tokenizer.encode(config.eval.prompt) if config.eval.prompt else self.val.read(0)[:24]
            more = evaluate.generate(
                self.model,
                prompt.tolist(),
                config.eval.sample_tokens,
                tokenizer.vocab_size,
                config.seed,
                self.world,
            )
            self.record.summary(prompt=tokenizer.decode(prompt), sample=tokenizer.decode(more))
        self.record.event(status, step, status)
        self.record.summary(status=status, step=step, tokens=self.progress.tokens)
