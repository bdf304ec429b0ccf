"""All that one rank holds while it trains, and how that is saved, restored, validated and reported."""

import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from . import build, evaluate
from .batch.controller import Batching
from .batch.gradient_norms import NormProbe
from .batch.progress import Progress
from .checkpoint import Checkpoint, origin
from .checkpoint.history import History
from .checkpoint.keeping import is_milestone, last_stable_step
from .checkpoint.saver import Saver
from .checkpoint.tensors import tensors_of
from .config import Config
from .cost import hardware
from .cost.layout import micro_batch, rows_at
from .data.loading.batches import Loader, Sequences
from .data.loading.mixture import Order
from .data.tokens.chats.marking import ChatTokenizer
from .health import diagnostics
from .health.detector import Detector
from .health.guard import Guard
from .health.pace import Pace
from .parallel import context_parallel
from .parallel.world import World
from .run import phase
from .run.folder import RunFolder
from .run.lines import Row
from .run.phase import Phase
from .run.recorder import Recorder
from .step import Measurement, attention_kernels
from .tokenizer import start_ids


def due(every: int | None, step: int) -> bool:
    return bool(every and step % every == 0)


class TrainingState:
    """`loop.Trainer` adds the loop."""

    def __init__(
        self, config: Config, folder: RunFolder, world: World, stop_requested: Callable[[], bool] = lambda: False
    ) -> None:
        world = context_parallel.joined(world, config)
        self.config, self.folder, self.world, self.stop_requested = config, folder, world, stop_requested
        self._corpus = corpus = folder.corpus()
        _, self.rows = micro_batch(config)
        self.tokenizer = folder.tokenizer()
        end = self.tokenizer.end if config.data.mask_documents else None
        sequences = partial(
            Sequences, seq_len=config.model.seq_len, vocab_size=self.tokenizer.vocab_size, document_end=end
        )
        train = sequences(corpus.trains[0], more=corpus.trains[1:])
        self.loader = Loader(train, config.seed, partial(rows_at, config), world)
        self.vals = [sequences(split) for split in corpus.vals]
        self.val = self.vals[0]
        self.model = build.empty_model(config, world)
        self.model.document_end = end
        self.optimizer = build.build_optimizer(self.model, config)
        self.progress = Progress.at_start(config.precision)
        self.record = Recorder(folder, active=world.is_main)
        self.history = History(folder, self.record, world)
        self.guard = Guard(config, self.model, self.loader, self.tokenizer, self.history, self.record, world)
        self.batching = Batching(config, NormProbe(self.model, self.optimizer, world), self.record, world.data_size)
        self._pace = Pace(self.model, world, self.record)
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

    def _must_keep(self, step: int) -> bool:
        """Whether it is a milestone, or the last step before the cooldown."""
        return is_milestone(self.config, step) or step == last_stable_step(
            self.config, self.progress.sizes(self.config)
        )

    @phase.during(Phase.SAVING)
    def save(self) -> None:
        config, progress = self.config, self.progress
        self.saver.wait()
        spare = self.guard.checkpoints_to_keep(progress, self.folder.checkpoint_steps())
        spare += filter(None, [last_stable_step(config, progress.sizes(config))])
        state = {"progress": asdict(progress), "noise": asdict(self.batching.noise), **self.guard.state(progress)}
        if is_milestone(config, progress.step):
            state["milestone"] = config.checkpoint.keep_as
        self.saver.start(progress.step, tensors_of(self.model, self.optimizer), state, spare)
        self.saved_at = time.perf_counter()

    @phase.during(Phase.LOADING)
    def restore(self) -> bool:
        """Load the newest whole checkpoint. With none, begin from the run's origin and return False."""
        config, step, state = self.config, self.history.newest_whole(), {}
        if step is not None:
            state = self._load(Checkpoint(self.folder.checkpoint(step)))
        elif self.history.branched_at is not None:
            state = self._load(origin.verified("the branch's origin", self.folder.origin, self.world))
        else:
            self.progress = origin.begin(self.model, self.optimizer, config, self.world, self.folder.origin)
        self.guard.restore(state, self.progress)
        self.batching.restore(state.get("noise"))
        if self._corpus.phases:
            place = (self.progress.first_sample, self.history.recovery.skipped)
            self.loader.follow(Order(self._corpus, config.model.seq_len, config.seed, *place))
        return step is not None

    def _load(self, checkpoint: Checkpoint) -> dict[str, Any]:
        checkpoint.load(tensors_of(self.model, self.optimizer))
        state = checkpoint.state()
        self.progress = Progress(**state["progress"])
        self.optimizer.steps = self.progress.updates
        return state

    def _begin(self) -> None:
        """Restore the state, and record what a run's first launch records."""
        config, resumed = self.config, self.restore()
        self.record.begin_attempt(
            *(("resume", self.progress.step, "resumed") if resumed else ("start", self.progress.step, "started"))
        )
        if self.world.is_main and "unigram_loss" not in self.folder.summary():  # for the run's verdict
            self.record.summary(unigram_loss=self.guard.unigram_loss(self.progress))
        if resumed or self.history.branched_at is not None:
            return
        if config.model.init_from and not config.train.branch_from:
            with attention_kernels(config):
                self.record.summary(initial_val_loss=(loss := self.validate()))
            self.record.event("initial_loss", 0, f"the validation loss before training is {loss:.4f}", val_loss=loss)
        if config.health.enabled and config.health.max_rewinds:
            self.save()  # something to go back to, and early proof that the disk takes a checkpoint

    def validate(self) -> float:
        return self.validation_row()["val/loss"]

    @phase.during(Phase.EVALUATING)
    def validation_row(self) -> Row:
        splits = self._corpus.vals_at(self.progress.tokens // self.config.model.seq_len)
        row = evaluate.validation_metrics(self.model, self.vals, self.config.eval.tokens, self.rows, self.world, splits)
        loss, step, target = row["val/loss"], self.progress.step, self.config.train.until_loss
        if target is not None and due(self.config.eval.every, step):  # not the extra one at a stop
            self.progress.under_target = self.progress.under_target + 1 if loss <= target else 0
        self.record.summary(step=step, tokens=self.progress.tokens, val_loss=loss, val_step=step)
        return row

    @phase.during(Phase.EVALUATING)
    def sample(self) -> dict[str, str]:
        settings, tokenizer, data = self.config.eval, self.tokenizer, self.config.data
        chat = ChatTokenizer(tokenizer, data.chat_template, data.start_token) if self.val.splits[0].packed else None
        if not settings.prompt:
            prompt = evaluate.opening_prompt(self.val)
        elif chat:
            prompt = chat.prompt([{"role": "user", "content": settings.prompt}])
        else:
            prompt = [*start_ids(tokenizer, data.start_token), *tokenizer.encode(settings.prompt).tolist()]
        options = (settings.sample_tokens, tokenizer.vocab_size, self.config.seed, self.world)
        more = evaluate.generate(self.model, prompt, *options, stop=chat.turn_end if chat else None)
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
            **self._pace.note(progress.step, found.rank_seconds),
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
