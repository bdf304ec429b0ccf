"""A job: launches a run's ranks, restarts them if they die or hang, and shows and mirrors what they write."""

import os
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from ...trainer.cost import hardware
from ...trainer.data.tokens.cache import users
from ...trainer.errors import RunError
from ...trainer.run.failure import Failure
from ...trainer.run.folder import RunFolder
from ...trainer.run.lines import step_rows
from ...trainer.run.recorder import Recorder
from ..health import verdict
from ..health.history import note_kill
from ..stored.find import DAMAGE, corpus_of, full_checkpoints
from ..terminal.output import say
from ..views.console import Console
from ..views.wandb.client import FLUSH_SECONDS
from ..views.wandb.mirror import Mirror
from . import gpus as cards
from . import notify, provenance
from .introduction import introduction
from .nodes.group import NodeGroup, NodeLost
from .ranks import Ranks
from .record import BEAT_SECONDS, JobRecord, beat, write_record
from .schedulers import requeue, slurm
from .scoring import Scorer
from .watchdog import Watchdog

_WANDB_PROCESS = "widthwise.launch.dashboard.wandb_figures"


@contextmanager
def stop_on_signal(folder: RunFolder | None = None) -> Iterator[Callable[[], bool]]:
    """Yields whether a SIGTERM, a SIGUSR1 or Ctrl-C has come. A second Ctrl-C raises KeyboardInterrupt.

    SIGUSR1 is Slurm's warning of the time limit, and asks for a requeue of `folder`. A SIGHUP, from a terminal that
    has closed, changes nothing.
    """
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        if folder and number == signal.SIGUSR1:
            folder.requeue_request.touch()
        if number != signal.SIGHUP:
            received.append(number)

    in_main_thread = threading.current_thread() is threading.main_thread()  # no other may handle signals
    numbers = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP) if in_main_thread else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class Job:
    """The caller holds the folder's lock. `gpus` is a CUDA_VISIBLE_DEVICES for the ranks."""

    def __init__(
        self,
        folder: RunFolder,
        stopping: Callable[[], bool],
        quiet: bool = False,
        gpus: str | None = None,
        record: JobRecord | None = None,
    ) -> None:
        self.folder, self.config = folder, folder.config()
        self._signalled, self._gpus, self._beaten = stopping, gpus, 0.0
        self._record = record or JobRecord.of_process(os.getpid(), logged=False)
        self._nodes = NodeGroup(folder, self.config.launch)
        steps = self.config.train.steps
        ramp_tokens = steps * self.config.batch_tokens if self.config.batch_varies else None
        self._console = None if quiet else Console(folder, steps, ramp_tokens, stop_after=self.config.train.stop_after)
        self._watch = verdict.Watch(folder)
        self._messages: list[notify.Sending] = []
        self._hangs = 0  # since the last new checkpoint
        self.lost_node: str | None = None  # for which a Slurm job asks to be requeued

    def run(self) -> dict[str, Any]:
        """Train until the run ends or stops, and return its summary."""
        folder, config = self.folder, self.config
        folder.stop_request.unlink(missing_ok=True)
        write_record(folder, self._record)
        note_kill(folder)
        _mark_running(folder)
        provenance.note_machine(folder, config)
        this_launch, self._mirror = folder.metrics.from_now(), Mirror(folder, config.wandb.mode, _WANDB_PROCESS)
        try:
            with ExitStack() as held:
                self._take_gpus(held)
                held.callback((scorer := Scorer(folder, config)).end)
                self._restart_until_done()
                if folder.summary()["status"] == "finished":
                    scorer.finish(self._gpus, self._stopping, self._console.refresh if self._console else lambda: None)
            if speeds := [row["perf/tokens_per_s"] for row in this_launch.new_rows() if "train/loss" in row]:
                speed, device = statistics.median(speeds), hardware.device_name(config.launch.device)
                mfu = hardware.mfu(speed, config.model.flops_per_token, device, config.launch.ranks)
                with suppress(OSError):  # the run's outcome matters more than its speed
                    folder.update_summary(tokens_per_s=speed, mfu=mfu)
        except KeyboardInterrupt:
            if folder.summary()["status"] != "finished":
                self._fail("interrupted before it could save")
            raise
        finally:
            self._nodes.dismiss(folder.summary().get("message") or "")
            folder.stop_request.unlink(missing_ok=True)
            if found := self._watch.look(now=True):
                with suppress(OSError):
                    folder.update_summary(health=found["health"], verdict=found)
            if self._console:
                self._console.close()
            if (summary := folder.summary())["status"] in ("finished", "diverged"):
                loss = f", with a validation loss of {summary['val_loss']:.4f}" if summary.get("val_loss") else ""
                health = verdict.in_words(found) if found else ""
                self._tell(f"has {summary['status']}", f"At step {summary['step']:,}{loss}. {health}")
            if warning := self._mirror.close(self._seconds_for_wandb()):
                say(f"warning: {warning}")
            for message in self._messages:
                message.wait()
        return folder.summary()

    def _tell(self, what: str, details: str) -> None:
        self._messages.append(notify.send(self.folder, what, details))

    def _seconds_for_wandb(self) -> float:
        config, status = self.config, self.folder.summary()["status"]
        if status == "finished" and config.wandb.checkpoints != "none":
            return config.launch.timeout
        if status == "stopped" and self._record.slurm_id and self.folder.requeue_request.exists():
            # The requeue must come before the time limit, and the next launch sends what is left.
            return min(FLUSH_SECONDS, slurm.grace_seconds(config.launch) / 4)
        return FLUSH_SECONDS

    def _stopping(self) -> bool:
        """Asked in every wait, so it also gives the sign of life that other machines look for."""
        if time.monotonic() - self._beaten > BEAT_SECONDS:
            self._beaten = time.monotonic()
            beat(self.folder)
        requests = (self.folder.halt_request, self.folder.requeue_request)
        return self._signalled() or self._nodes.stopping or any(request.exists() for request in requests)

    def _giving_up(self) -> bool:
        """Before the ranks start. A job that is to be requeued takes a step first, or it might never get on."""
        return self._stopping() and (self.folder.halt_request.exists() or not self.folder.requeue_request.exists())

    def _waits_for(self, what: str | None) -> None:
        if what != self._record.waiting:
            write_record(self.folder, record := replace(self._record, waiting=what))
            self._record = record
            if what:
                say(f"Waiting for {what}")

    def _take_gpus(self, held: ExitStack) -> None:
        launch = self.config.launch
        if launch.device != "cuda" or self._record.slurm_id:
            return

        def keep_waiting() -> bool:
            self._waits_for(f"{launch.nproc} free GPU{'' if launch.nproc == 1 else 's'}")
            return not self._giving_up()

        names = self._gpus.split(",") if self._gpus else cards.visible()
        claim = cards.claimed(names, launch.nproc or 1, keep_waiting if launch.detach else None)
        if taken := held.enter_context(claim):
            self._gpus = ",".join(taken)
        elif not launch.detach and self._console:
            say("warning: these GPUs are in use. With launch.detach=true, a job waits for free ones.")

    def _restore_tokens(self) -> Failure | None:
        """Make again any shards that were purged or are corrupt. That may take hours, so the job stays responsive."""
        folder, outcome = self.folder, list[Failure | None]()

        def restore() -> None:
            try:
                if (corpus := corpus_of(folder, self.config, self.config)) != folder.corpus():
                    folder.write_corpus(corpus)
                users.note(folder.path, corpus)
                outcome.append(None)
            except DAMAGE as error:
                outcome.append(Failure(str(error), final=True))

        (thread := threading.Thread(target=restore, daemon=True)).start()
        thread.join(BEAT_SECONDS)
        while thread.is_alive() and not self._stopping():
            thread.join(0.2)
        return outcome[0] if outcome else Failure("the tokens were not yet prepared again", final=False)

    def _restart_until_done(self) -> None:
        restarts, newest, nodes = 0, self._newest_checkpoint(), self.config.launch.nodes
        self._waits_for(f"all {nodes} nodes to join" if nodes > 1 else None)
        obstacle = self._nodes.gather(self._giving_up)
        self._waits_for(None)
        if self._giving_up():
            self._stop("stopped before it began")
            return
        if not (obstacle := obstacle or self._restore_tokens()) and self._console:
            say(introduction(self.config, self.folder))
        while failure := obstacle or self._launch_once():
            if newest != (newest := self._newest_checkpoint()):
                restarts, self._hangs = 0, 0  # a run that gets on between faults deserves to go on
            restarts += 1
            if self._left_to_slurm(failure):
                self._stop(f"stopped at its last checkpoint: {failure.message}")
                return
            if failure.final or restarts > self.config.launch.max_restarts or self._stopping():
                self._fail(failure.message)
                return
            message = f"{failure.message}; restart {restarts} of {self.config.launch.max_restarts}"
            Recorder(self.folder).event("restart", newest, message, alert=True)
            obstacle = self._restore_tokens()

    def _left_to_slurm(self, failure: Failure) -> bool:
        """Whether a requeue may mend it: a node is lost, or the job's time is up anyway."""
        if not self._record.slurm_id:
            return False
        if isinstance(failure, NodeLost) and requeue.may_try_again(self.folder, self._newest_checkpoint()):
            self.lost_node = failure.message
            return True
        return not failure.final and self._stopping()

    def _stop(self, message: str) -> None:
        Recorder(self.folder).event("stopped", step := self._newest_checkpoint(), message)
        self.folder.update_summary(status="stopped", step=step)

    def _newest_checkpoint(self) -> int:
        return max(full_checkpoints(self.folder), default=0)

    def _show_news(self) -> None:
        warnings = [self._mirror.revive()]
        if self._console:
            self._console.refresh()
            if (found := self._watch.look()) and self._watch.is_news(found):
                warnings.append(verdict.in_words(found))
                if found["tone"] == "bad" and found["health"] != "stalled":  # a hang is told once it is certain
                    self._tell("needs a look", verdict.in_words(found))
        for warning in filter(None, warnings):
            self._console.warn(warning) if self._console else say(f"warning: {warning}")

    def _launch_once(self) -> Failure | None:
        folder, hang = self.folder, None
        folder.clear_drafts()
        watchdog = Watchdog(folder, self.config.launch.timeout, lambda: self._nodes.statuses(ranks), 2**self._hangs)
        ranks = Ranks(folder, self.config.launch, self._gpus, self._nodes.next_launch())
        try:
            while not hang and ranks.running(wait=0.2) and not self._nodes.trouble():
                if self._stopping():
                    folder.stop_request.touch()
                self._show_news()
                hang = watchdog.hang()
        finally:
            ranks.end()
        if folder.summary()["status"] != "running":
            return None
        if hang and not isinstance(self._nodes.trouble(), NodeLost):
            self._hangs += 1
            self._tell("has stalled", f"{hang[0].upper()}{hang[1:]}. The job restarts them.")
            return Failure(hang, False)
        time.sleep(1.0 * (self.config.launch.nodes > 1))  # for the other nodes' word on why
        causes = [cause for cause in (self._nodes.trouble(), ranks.failure()) if cause]
        return max(causes, key=lambda cause: cause.final)

    def _fail(self, cause: str) -> None:
        message = f"{cause} (log: {self.folder.logs / 'ranks.log'})"
        step = max((row["step"] for row in step_rows(self.folder.metrics.last_rows())[-1:]), default=0)
        self._tell("has failed", f"At step {step:,}: {message}")
        try:
            self.folder.update_summary(status="failed", step=step, message=message)
            Recorder(self.folder).event("failed", step, message, alert=True)
        except OSError:
            raise RunError(message) from None


def _mark_running(folder: RunFolder) -> None:
    config = folder.config()
    folder.logs.mkdir(exist_ok=True)
    facts = {"dir": str(folder.path), "steps": config.train.steps, "parameters": config.model.parameters}
    folder.update_summary(status="running", message=None, health=None, verdict=None, **facts)


def spawn(folder: RunFolder, log: str, *arguments: str) -> int:
    """Start a job's process in a session of its own, which no terminal can end. Returns its id."""
    (folder.path / log).parent.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-P", "-m", "widthwise.launch.jobs.entry", str(folder.path), *arguments]
    with (folder.path / log).open("ab") as out:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=out, stderr=out, start_new_session=True).pid


def announce(folder: RunFolder) -> None:
    """A new command is in charge of the run."""
    folder.halt_request.unlink(missing_ok=True)
    folder.requeue_request.unlink(missing_ok=True)
    folder.logs.mkdir(exist_ok=True)
    provenance.note_command(folder)


def run_job(folder: RunFolder) -> dict[str, Any]:
    """Here, or else detached or under Slurm, and then the summary is that of a job just begun."""
    launch, job = folder.config().launch, None
    announce(folder)
    if launch.engine == "slurm":
        job = slurm.submit(folder, slurm.with_memory(folder.config()))
    elif launch.detach:
        write_record(folder, JobRecord.of_process(spawn(folder, slurm.LOG), logged=True))
    else:
        with stop_on_signal() as stopping:
            return Job(folder, stopping).run()
    _mark_running(folder)
    return folder.summary() | {"slurm_id": job}
