"""Judges each step, and decides what to do about a divergence. It sees only reduced numbers, so all ranks agree."""

import math
from dataclasses import replace
from typing import Protocol

from ..batch.progress import Progress
from ..config import Config
from ..config.schedule import last_warmup_step
from ..data.batches import Loader
from ..parallel.world import World
from ..step import Losses, Measurement
from ..tokenizer import Tokenizer
from ..tracking.recorder import Recorder
from ..tracking.recovery import MARGIN, Recovery
from . import diagnostics
from .detector import Detector, Verdict


class _Checkpoints(Protocol):
    """What a rewind needs of `checkpoint.history.History`."""

    recovery: Recovery

    def steps(self) -> list[int]: ...
    def decide(self, recovery: Recovery) -> None: ...
    def drop_abandoned(self) -> None: ...


class Guard:
    def __init__(self, config: Config, loader: Loader, tokenizer: Tokenizer, record: Recorder, world: World) -> None:
        self._config, self._loader, self._tokenizer, self._record, self._world = (
            config,
            loader,
            tokenizer,
            record,
            world,
        )
        self.detector = Detector()

    def judge(self, progress: Progress, batch_size: int, found: Measurement, losses: Losses) -> Verdict:
        """Of the step `progress.step`, whose batch begins at `progress.cursor`."""
        config, step, loss_scale = self._config, progress.step, progress.loss_scale
        if config.precision == "fp16":
            overflowed = math.isfinite(found.loss) and not math.isfinite(found.grad_norm)
            progress.adjust_loss_scale(overflowed)
            if overflowed and loss_scale > 1:  # how loss scaling finds its level, and no sign of a spike
                return Verdict("ok", skip=True, reason="fp16 overflowed, so the loss scale is halved")
        if not config.health.enabled:
            return Verdict("ok")
        warmup = last_warmup_step(config, progress.sizes(config))
        verdict = self.detector.judge(step, found.loss, found.grad_norm, warmup, config.health.patience)
        layers = diagnostics.by_layer({name: norm / loss_scale for name, norm in found.survey.grad_norms.items()})
        if verdict.kind == "ok":
            progress.usual_grad_norms = diagnostics.follow_layers(progress.usual_grad_norms, layers)
        elif verdict.kind == "spike" and verdict.onset == step:
            progress.spikes += 1
            ids, sequences = self._loader.ids(progress.cursor, batch_size), self._loader.sequences
            worst = diagnostics.worst_sequences(losses.rows, ids, sequences, self._tokenizer, self._world)
            grown = diagnostics.grown_layers(progress.usual_grad_norms, layers)
            message = f"spike: {verdict.reason}; worst text in {worst[0]['source']}, most growth in {grown[0]['layer']}"
            self._record.event("spike", step, message, sequences=worst, layers=grown)
        if step == progress.last_step(config):
            return self.detector.at_end() or verdict
        return verdict

    def decide_rewind(self, verdict: Verdict, progress: Progress, checkpoints: _Checkpoints) -> str | None:
        """Store where the run goes back to, and with what changed. If its tries are used up, return advice instead."""
        config, step, before = self._config, progress.step, checkpoints.recovery
        back_to = last_good(checkpoints.steps(), verdict.onset)
        plan = before.after_divergence(verdict.onset, step, back_to, config, progress.sizes(config))
        checkpoints.decide(plan or replace(before, back_to=back_to))
        message = f"diverged since step {verdict.onset}: {verdict.reason}"
        self._record.event("divergence", step, message, onset=verdict.onset)
        if plan:
            return None
        checkpoints.drop_abandoned()
        advice = before.advice(config, back_to)
        self._record.event("diverged", step, advice, alert=True)
        return advice

    def note_rewind(self, from_step: int, to_step: int, plan: Recovery) -> None:
        message, facts = plan.describe(self._config, from_step), plan.facts(self._config)
        self._record.begin_attempt("rewind", to_step, message, alert=True, from_step=from_step, **facts)

    def checkpoints_to_keep(self, progress: Progress, steps: list[int]) -> list[int]:
        """Those that a later rewind may need."""
        health = self._config.health
        may_rewind = health.enabled and health.max_rewinds and progress.step < progress.last_step(self._config)
        return worth_keeping(steps, self.detector.sound_until) if may_rewind else []


def last_good(checkpoints: list[int], sound_until: int) -> int:
    """The newest checkpoint from safely before that step. Step 0 can always be made again from the seed."""
    return max((step for step in checkpoints if step < sound_until - MARGIN), default=0)


def worth_keeping(checkpoints: list[int], sound_until: int) -> list[int]:
    """The last good checkpoint, and the next one, which must live long enough to be trusted in its turn."""
    good = last_good(checkpoints, sound_until)
    return [good, *[step for step in checkpoints if step > good][:1]]
