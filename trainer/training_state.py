"""All that one rank holds while it trains, and how that is saved, restored, validated and reported."""

import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial

from . import build, evaluate
from .batch.controller import Batching
from .batch.gradient_norms import Gauge
from .batch.noise import Noise
from .batch.progress import Progress
from .checkpoint import Checkpoint, origin
from .checkpoint.history import History
from .checkpoint.saver import Saver
from .checkpoint.tensors import tensors_of
from .config import Config
from .data.batches import Loader, Sequences
from .health import diagnostics
from .health.detector import Detector
from .health.guard import Guard
from .parallel import hardware
from .parallel.layout import micro_batch, rows_at
from .parallel.world import World
from .step import Measurement
from .tracking.folder import RunFolder
from .tracking.lines import Row
from .tracking.recorder import Recorder


def due(every: int | None, step: int) -> bool:
    return bool(every and step % every == 0)


class TrainingState:
    """`loop.Trainer` adds the loop."""

    def __init__(
        self, config: Config, folder: RunFolder, world: World, stop_requested: Callable[[], bool] = lambda: False
    ) -> None:
        self.config, self.folder, self.world, self.stop_requested = config, folder, world, stop_requested
        corpus = folder.corpus()
        _, self.rows = micro_batch(config)
        self.tokenizer = folder.tokenizer()
        train = Sequences(corpus.train, config.model.seq_len, corpus.more_train)
        self.loader = Loader(train, config.seed, partial(rows_at, config), world)
        self.vals = [Sequences(split, config.model.seq_len) for split in corpus.vals]
        self.val = self.vals[0]
        self.model = build.empty_model(config, world)
        self.model.document_end = self.tokenizer.end if config.data.mask_documents else None
        self.optimizer = build.build_optimizer(self.model, config)
        self.progress = Progress.at_start(config.precision)
        self.record = Recorder(folder, active=world.is_main)
        self.history = History(folder, self.record, world)
        self.guard = Guard(config, self.model, self.loader, self.tokenizer, self.history, self.record, world)
        self.batching = Batching(config, Gauge(self.model, self.optimizer, world), self.record, world.data_size)
        self.batch_size = config.train.batch_size  # of the step in hand
        self.saver = Saver(folder, config.checkpoint.keep, world)
        self.device_name = hardware.device_name(world.device.type)
        self.step_began = self.saved_at = time.perf_counter()

    @property
    def detector(self) -> Detector:
        return self.guard.detector

    @detector.setter
    def detector(self, detector: Detector) -> None:
        self.guard.detector = detector

    @property
    def last_step(self) -> int:
        """Of this launch."""
        last = self.progress.last_step(self.config)
        return min(last, self.config.train.stop_after or last)

    def save(self) -> None:
        self.saver.wait()
        spare = self.guard.checkpoints_to_keep(self.progress, self.folder.checkpoint_steps())
        state = {"progress": asdict(self.progress), "noise": asdict(self.batching.noise), **self.guard.state()}
        self.saver.start(self.progress.step, tensors_of(self.model, self.optimizer), state, spare)
        self.saved_at = time.perf_counter()

    def restore(self) -> bool:
        """Load the newest whole checkpoint. With none, begin from the run's origin and return False."""
        step, tensors = self.history.newest_whole(), tensors_of(self.model, self.optimizer)
        if step is None:
            self.progress = origin.begin(self.model, self.optimizer, self.config, self.world)
            self.guard.restore({}, 0)
            self.batching.noise = Noise()
            return False
        checkpoint = Checkpoint(self.folder.checkpoint(step))
        checkpoint.load(tensors)
        state = checkpoint.state()
        self.progress = Progress(**state["progress"])
        self.guard.restore(state, step)
        self.batching.restore(state.get("noise"))
        self.optimizer.steps = self.progress.updates
        return True

    def _note_baseline(self) -> None:
        """For the run's verdict."""
        if self.world.is_main and "unigram_loss" not in self.folder.summary():
            self.record.summary(unigram_loss=self.guard.unigram_loss)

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
