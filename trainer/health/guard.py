"""Judges each step, and decides what to do about a divergence. It sees only reduced numbers, so all ranks agree."""

import math
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, Protocol

from ...model.decoder import Decoder
from ...model.parametrization import usual_rate
from ..batch import ramp
from ..batch.progress import Progress
from ..config import Config
from ..config.schedule import last_warmup_step, warmup_steps
from ..data.loading.batches import Loader
from ..parallel.world import World
from ..run.corpus import Corpus, Split
from ..run.recorder import Recorder
from ..run.recovery import MARGIN, Recovery
from ..step import Losses, Measurement
from ..tokenizer import Tokenizer
from . import diagnostics, reference
from .detector import Detector, Verdict
from .hard_data import HardData
from .plateau import far_above_usual, no_better_than

_LAYERS_EVERY = 8  # steps between two readings of each layer's usual gradient norm
_AS_WELL = 0.05  # nats, or that share of the loss, by which a well model may be worse on batches that it has seen
_NOTES = {
    "shift": "but the model is no worse on batches that it has seen, so the data is the cause; training goes on",
    "rise": "and the model is worse on batches that it has seen. A lower optim.lr usually cures that",
    "gradient_growth": "which often comes before a divergence. A lower optim.lr or more optim.weight_decay may help",
}


class _Checkpoints(Protocol):
    """What the guard needs of `checkpoint.history.History`."""

    recovery: Recovery
    branched_at: int | None

    def steps(self) -> list[int]: ...
    def decide(self, recovery: Recovery) -> None: ...
    def drop_abandoned(self) -> None: ...


class Guard:
    def __init__(
        self,
        config: Config,
        model: Decoder,
        loader: Loader,
        tokenizer: Tokenizer,
        checkpoints: _Checkpoints,
        record: Recorder,
        world: World,
    ) -> None:
        self.config, self.model, self.loader, self.tokenizer = config, model, loader, tokenizer
        self.checkpoints, self.record, self.world = checkpoints, record, world
        self._longest_warmup = warmup_steps(config.schedule, config.train.steps)  # a ramp ends it sooner
        self.detector, self.hard_data = Detector(), HardData()
        self.shares: dict[Split, float] = {}  # where phases have changed them

    def unigram_loss(self, progress: Progress) -> float:
        """The loss of guessing each token by its frequency, which any model that learns soon beats."""
        return diagnostics.unigram_loss(self.loader, progress.cursor)

    def _coming_lr(self, progress: Progress) -> float:
        """The next step's learning rate, or that at the end of a branch's warm-up."""
        config = self.config
        position = max(progress.position(config) + 1, config.schedule.rewarmup[1] if config.schedule.rewarmup else 0)
        return ramp.learning_rate(config, Recovery(), position, progress.sizes(config).at(progress.step + 1))

    def state(self, progress: Progress) -> dict[str, Any]:
        """Its part of a checkpoint."""
        return {"detector": asdict(self.detector), "hard_data": asdict(self.hard_data), "lr": self._coming_lr(progress)}

    def restore(self, state: dict[str, Any], progress: Progress) -> None:
        """From a checkpoint's state, or from none at the run's origin."""
        config = self.config
        self.detector, self.hard_data = Detector(**state.get("detector", {})), HardData(**state.get("hard_data", {}))
        trained_before = not state and bool(config.model.init_from or config.train.branch_from)
        if trained_before or self._coming_lr(progress) > 1.1 * state.get("lr", math.inf):
            first, last, _ = config.schedule.rewarmup or (0, 0, 0)
            warm = max(progress.step + math.ceil(last - first), self._longest_warmup)
            self.detector.rewarming_until = warm + 2 * config.health.patience

    def expect_new_data(self, progress: Progress, corpus: Corpus, batch_size: int) -> None:
        """Losses under one mixture are no baseline for another's, so the detector starts over."""
        trained = progress.tokens // self.config.model.seq_len
        before = trained - batch_size
        self.shares = dict(zip(corpus.trains, corpus.shares_at(trained), strict=True))
        for phase in corpus.phases:
            # A ramp's step may straddle the change, and then the next is the first that is all of the new mixture.
            if phase.first and before - batch_size < phase.first < trained:
                old = self.detector
                self.detector = Detector(near_best=old.sound_until, rewarming_until=old.rewarming_until)
        if before and (new := corpus.shares_at(trained)) != corpus.shares_at(before):
            shares = {split.name: share for split, share in zip(corpus.trains, new, strict=True)}
            words = ", ".join(f"{name} {100 * share:.3g}%" for name, share in shares.items())
            self.record.event(
                "mixture",
                progress.step,
                f"as planned, the mixture is now {words}",
                shares=shares,
                unigram_loss=self.unigram_loss(progress),
            )

    def judge(self, progress: Progress, batch_size: int, found: Measurement, losses: Losses) -> Verdict:
        """Of the step `progress.step`, whose batch begins at `progress.cursor`."""
        config, step, loss_scale = self.config, progress.step, progress.loss_scale
        if config.precision == "fp16":
            overflowed = math.isfinite(found.loss) and not math.isfinite(found.grad_norm)
            progress.adjust_loss_scale(overflowed)
            if overflowed and loss_scale > 1:  # how loss scaling finds its level, and no sign of a spike
                return Verdict("ok", skip=True, reason="fp16 overflowed, so the loss scale is halved")
        if not config.health.enabled:
            return Verdict("ok")
        warmup = last_warmup_step(config, progress.sizes(config)) if step <= self._longest_warmup else 0
        inquiry = _Inquiry(self, progress, batch_size, losses)
        verdict = self.detector.judge(step, found.loss, found.grad_norm, warmup, config.health.patience, inquiry)
        if verdict.kind == "ok" and step % _LAYERS_EVERY == 0:
            progress.usual_grad_norms = diagnostics.follow_layers(progress.usual_grad_norms, _layers(found, loss_scale))
        elif verdict.kind == "spike" and verdict.onset == step:
            progress.spikes += 1
            grown = diagnostics.grown_layers(progress.usual_grad_norms, _layers(found, loss_scale))
            where = f"worst text in {inquiry.worst[0]['source']}, most growth in {grown[0]['layer']}"
            self.record.event("spike", step, f"spike: {verdict.reason}; {where}", sequences=inquiry.worst, layers=grown)
        elif verdict.kind in _NOTES:
            message, alert = f"{verdict.reason}, {_NOTES[verdict.kind]}", verdict.kind != "shift"
            self.record.event(verdict.kind, step, message, onset=verdict.onset, alert=alert)
        if self.detector.onset is not None and step == progress.last_step(config):
            return self.detector.at_end(inquiry) or verdict
        if verdict.kind != "divergence" and step % config.health.patience == 0 and self._is_stuck(progress):
            guessing = self.unigram_loss(progress)
            reason = f"the loss is stuck at {self.detector.level:.3g}, and guessing gives {guessing:.3g}"
            return Verdict("divergence", True, 0, reason)
        return verdict

    def _is_stuck(self, progress: Progress) -> bool:
        config, step, level = self.config, progress.step, self.detector.level
        warm = step >= max(self._longest_warmup, self.checkpoints.branched_at or 0) + config.health.patience
        too_high = far_above_usual(config, self.checkpoints.recovery.applied_to(config.optim).lr)
        return warm and too_high and level is not None and no_better_than(self.unigram_loss(progress), level)

    def decide_rewind(self, verdict: Verdict, progress: Progress) -> str | None:
        """Store where the run goes back to, and with what changed. If its tries are used up, return advice instead."""
        config, checkpoints = self.config, self.checkpoints
        step, before = progress.step, checkpoints.recovery
        back_to = max(last_good(checkpoints.steps(), verdict.onset), checkpoints.branched_at or 0)
        plan = before.after_divergence(verdict.onset, step, back_to, config, progress.sizes(config))
        if plan and verdict.onset == 0 and self._is_stuck(progress):  # other data would not help
            usual = usual_rate(config.model, config.optim.is_muon)
            plan = replace(plan, skipped=before.skipped, lr_scale=usual / config.optim.lr)
        checkpoints.decide(plan or replace(before, back_to=back_to))
        message = f"diverged since step {verdict.onset}: {verdict.reason}"
        self.record.event("divergence", step, message, onset=verdict.onset)
        if plan:
            return None
        checkpoints.drop_abandoned()
        advice = before.advice(config, back_to)
        self.record.event("diverged", step, advice, alert=True)
        return advice

    def note_rewind(self, from_step: int, to_step: int, plan: Recovery) -> None:
        message, facts = plan.describe(self.config, from_step), plan.facts(self.config)
        self.record.begin_attempt("rewind", to_step, message, alert=True, from_step=from_step, **facts)

    def checkpoints_to_keep(self, progress: Progress, steps: list[int]) -> list[int]:
        """Those that a later rewind may need."""
        health = self.config.health
        may_rewind = health.enabled and health.max_rewinds and progress.step < progress.last_step(self.config)
        return worth_keeping(steps, self.detector.sound_until) if may_rewind else []


class _Inquiry:
    """What the detector may ask about the step in hand. Nothing is computed until it asks."""

    def __init__(self, guard: Guard, progress: Progress, batch_size: int, losses: Losses) -> None:
        self._guard, self._progress, self._batch_size, self._losses = guard, progress, batch_size, losses

    @cached_property
    def worst(self) -> list[dict[str, Any]]:
        guard = self._guard
        ids = guard.loader.ids(self._progress.cursor, self._batch_size)
        return diagnostics.worst_sequences(self._losses.rows, ids, guard.loader.sequences, guard.tokenizer, guard.world)

    def worsening(self, scored: list[list[float]]) -> float:
        guard, sizes = self._guard, self._progress.sizes(self._guard.config)
        return reference.worsening(guard.model, guard.loader, scored, sizes, guard.checkpoints.recovery, guard.world)

    def has_hard_data(self) -> bool:
        guard, step = self._guard, self._progress.step
        known = guard.hard_data
        if (streak := known.streak_with(step)) > 1:
            hard = known.last_learned == step - 1 and known.by_chance(streak)
        else:
            hard = known.lately_confirmed(step) or self._keeps_coming_back()
        if hard:
            known.last_learned = step
        return hard

    def _keeps_coming_back(self) -> bool:
        guard, step, worst = self._guard, self._progress.step, self.worst[0]
        known, split = guard.hard_data, guard.loader.sequences.split_of(worst["sequence"])
        again = known.seen_within(split.name, step, guard.config.health.forget_after)
        if not (again and split.name in known.named) and not self._model_is_well():
            return False
        known.last_seen[split.name] = step
        # A source that is too rare to be in every batch is sure to come back, since the mixture says so.
        share = guard.shares.get(split, split.share)
        if not again and (share >= 0.5 or share * self._batch_size >= 1):
            return False
        if split.name not in known.named:
            known.named.append(split.name)
            message = (
                f"some text in {worst['source']} is much harder than most (loss {worst['loss']:.3g} against a usual "
                f"{guard.detector.level:.3g}) and keeps coming back, so it is trained on, and not counted as spikes"
            )
            guard.record.event("hard_data", step, message, source=worst["source"], sequences=self.worst)
        return True

    def _model_is_well(self) -> bool:
        detector = self._guard.detector
        return bool(detector.scored) and self.worsening(detector.scored) <= _AS_WELL * max(1, detector.level or 0)


def _layers(found: Measurement, loss_scale: float) -> dict[str, float]:
    return diagnostics.by_layer({name: norm / loss_scale for name, norm in found.survey.grad_norms.items()})


def last_good(checkpoints: list[int], sound_until: int) -> int:
    """The newest checkpoint from safely before that step. Step 0 can always be made again from the seed."""
    return max((step for step in checkpoints if step < sound_until - MARGIN), default=0)


def worth_keeping(checkpoints: list[int], sound_until: int) -> list[int]:
    """The last good checkpoint, and the next one, which must live long enough to be trusted in its turn."""
    good = last_good(checkpoints, sound_until)
    return [good, *[step for step in checkpoints if step > good][:1]]
