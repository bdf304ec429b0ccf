"""A job's first process: it launches the ranks, restarts them if they die or hang, and shows what they write."""

import os
import statistics
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ...trainer.config import Config
from ...trainer.cost import hardware
from ...trainer.data.sources import outages
from ...trainer.data.tokens.cache import users
from ...trainer.errors import OutageError, RunError
from ...trainer.run.failure import Failure, likeliest_cause
from ...trainer.run.folder import RunFolder
from ...trainer.run.lines import Row, step_rows
from ...trainer.run.outage import OutageWatch, report_waiting
from ...trainer.run.recorder import Recorder
from ..health import verdict
from ..health.history import note_kill
from ..stored.checkpoints import newest_step
from ..stored.find import DAMAGE
from ..stored.tokens import corpus_of
from ..terminal.output import say
from ..views.console import Console
from ..views.wandb.client import FLUSH_SECONDS
from ..views.wandb.mirror import Mirror
from . import flight_record, notify, provenance, release
from . import gpus as cards
from .banner import banner
from .checking.bad_nodes import BadNode, NodeFailed
from .checking.faults import Faults
from .nodes.group import NodeGroup, NodeLost
from .ranks import Ranks
from .record import BEAT_SECONDS, Heartbeat, JobRecord, mark_running, write_record
from .schedulers import scheduler_of
from .scoring import Scorer
from .watchdog import Watchdog

_WANDB_PROCESS = "widthwise.launch.dashboard.wandb_figures"
_TICK_SECONDS = 0.2
_LEAVE_IT = "Resume on another machine, or without that GPU in CUDA_VISIBLE_DEVICES"


class Job:
    """One life of a run's job. The caller holds the folder's lock.

    `stopping` says whether a signal has asked it to stop. `gpus` is a CUDA_VISIBLE_DEVICES for the ranks.
    """

    def __init__(
        self,
        folder: RunFolder,
        stopping: Callable[[], bool],
        quiet: bool = False,
        gpus: str | None = None,
        record: JobRecord | None = None,
    ) -> None:
        self.folder = folder
        self.config = folder.config()
        self.lost_node: str | None = None  # if set, the fault for which the job should be requeued
        self._signalled = stopping
        self._gpus = gpus
        self._record = record or JobRecord.of_process(os.getpid(), logged=False)
        self._scheduler = scheduler_of(self._record)
        self._heartbeat = Heartbeat(folder)
        self._nodes = NodeGroup(folder, self.config.launch)
        self._console = None if quiet else _console_for(folder, self.config)
        self._health = verdict.VerdictWatch(folder)
        self._outage = OutageWatch(folder)
        self._messages: list[notify.Sending] = []
        self._hangs = 0  # since the last new checkpoint
        self._told_of: set[str] = set()  # the bad nodes that the job cannot leave

    def run(self) -> dict[str, Any]:
        """Train until the run ends or stops, and return its summary."""
        folder = self.folder
        self._begin()
        new_metrics = folder.metrics.from_now()
        self._mirror = Mirror(folder, self.config.wandb.mode, _WANDB_PROCESS)
        try:
            with ExitStack() as held:
                self._take_gpus(held)
                scorer = Scorer(folder, self.config)
                held.callback(scorer.end)
                self._restart_until_done()
                if folder.summary()["status"] == "finished":
                    scorer.finish(self._gpus, self._stopping, self._refresh_console)
            self._record_speed(new_metrics.new_rows())
        except KeyboardInterrupt:
            if folder.summary()["status"] != "finished":
                self._fail("interrupted before it could save")
            raise
        finally:
            self._end()
        return folder.summary()

    def _restart_until_done(self) -> None:
        launch = self.config.launch
        obstacle = self._gather_nodes()
        if self._giving_up():
            self._stop("stopped before it began")
            return
        self._note_other_releases()
        obstacle = obstacle or self._restore_tokens()
        if self._console and not obstacle:
            say(banner(self.config, self.folder))
        faults = Faults(self.folder, self._nodes, self._gpus, self._giving_up)

        restarts = 0
        last_checkpoint = newest_step(self.folder)
        obstacle = obstacle or faults.check(restarts)
        while failure := obstacle or self._launch_once(faults):
            checkpoint = newest_step(self.folder)
            if checkpoint != last_checkpoint:  # a run that gets on between faults deserves to go on
                restarts = self._hangs = 0
                last_checkpoint = checkpoint
            # A fallback is no restart of the same thing, and there are only so many of them.
            if not self._stopping() and faults.gave_way(failure, is_last_chance=restarts >= launch.max_restarts):
                obstacle = None
                continue

            restarts += 1
            failure = faults.weighed(failure)
            was_stopped_in_an_outage = self._outage.is_on and self._stopping()
            if self._leave_to_scheduler(failure) or was_stopped_in_an_outage:
                self._stop(f"stopped at its last checkpoint: {failure.message}")
                return
            if failure.final or restarts > launch.max_restarts or self._stopping():
                self._fail(_with_way_out(failure))
                return
            message = f"{failure.message}; restart {restarts} of {launch.max_restarts}"
            Recorder(self.folder).event("restart", checkpoint, message, alert=True)
            self._refresh_console()
            obstacle = self._restore_tokens() or faults.check(restarts)

    def _launch_once(self, faults: Faults) -> Failure | None:
        """Run the ranks until they end. Returns why, unless they ended the run in an orderly way."""
        folder, launch = self.folder, self.config.launch
        folder.clear_drafts()
        watchdog = Watchdog(folder, launch.timeout, lambda: self._nodes.statuses(ranks), patience=2**self._hangs)
        ranks = Ranks(folder, launch, self._gpus, self._nodes.next_launch())
        hang = bad_node = None
        try:
            while not hang and ranks.running(wait=_TICK_SECONDS) and not self._nodes.trouble():
                bad_node = bad_node or self._node_to_leave(faults)
                if self._stopping() or bad_node:
                    folder.stop_request.touch()
                self._show_news()
                if self._outage.is_on:
                    watchdog.excuse()
                hang = watchdog.hang()
        finally:
            ranks.end()

        status = folder.summary()["status"]
        if bad_node and status in ("running", "stopped") and not folder.halt_request.exists():
            return NodeFailed(bad_node)
        if status != "running":
            return None
        if hang and not isinstance(self._nodes.trouble(), NodeLost):
            self._hangs += 1
            if flight_record.exists(folder.logs):
                hang += f". NCCL's flight records are in {folder.logs}, for torchfrtrace"
            self._notify("has stalled", f"{hang[0].upper()}{hang[1:]}. The job restarts them.")
            return Failure(hang, final=False)
        if launch.nodes > 1:
            time.sleep(1)  # for the other nodes' word on why
        return likeliest_cause([cause for cause in (self._nodes.trouble(), ranks.failure()) if cause])

    # Before the ranks start.

    def _begin(self) -> None:
        self.folder.stop_request.unlink(missing_ok=True)
        write_record(self.folder, self._record)
        note_kill(self.folder)
        mark_running(self.folder)
        provenance.note_machine(self.folder, self.config)

    def _gather_nodes(self) -> Failure | None:
        nodes = self.config.launch.nodes
        if nodes > 1:
            self._note_waiting(f"all {nodes} nodes to join")
        obstacle = self._nodes.gather(self._giving_up)
        self._note_waiting(None)
        return obstacle

    def _note_other_releases(self) -> None:
        """Record, once, each node that has another Widthwise than the command had."""
        expected = provenance.release_of_command(self.folder)
        for host, found in self._nodes.releases.items():
            warning = release.mismatch(host, found, expected)
            if warning and all(event["message"] != warning for event in self.folder.events.rows()):
                Recorder(self.folder).event("check_warning", newest_step(self.folder), warning, alert=True)

    def _take_gpus(self, held: ExitStack) -> None:
        """Claim GPUs of this machine, until `held` closes. Only a detached job waits for free ones."""
        launch = self.config.launch
        if launch.device != "cuda" or self._scheduler.allots_gpus:
            return

        def keep_waiting() -> bool:
            self._note_waiting(f"{launch.nproc} free GPU{'' if launch.nproc == 1 else 's'}")
            return not self._giving_up()

        names = self._gpus.split(",") if self._gpus else cards.visible()
        claim = cards.claimed(names, launch.nproc or 1, keep_waiting if launch.detach else None)
        if taken := held.enter_context(claim):
            self._gpus = ",".join(taken)
        elif not launch.detach and self._console:
            say("warning: these GPUs are in use. With launch.detach=true, a job waits for free ones.")

    def _restore_tokens(self) -> Failure | None:
        """Make again any shards that were purged or are corrupt. That may take hours, so the job stays responsive."""
        outcome: list[Failure | None] = []
        has_given_up = threading.Event()

        def restore() -> None:
            try:
                with outages.as_a_job(partial(report_waiting, self.folder), has_given_up.is_set):
                    corpus = corpus_of(self.folder, self.config, self.config, unattended=True)
                if corpus != self.folder.corpus():
                    self.folder.write_corpus(corpus)
                users.record_run(self.folder.path, corpus, self.config.data)
                outcome.append(None)
            except DAMAGE as error:
                outcome.append(Failure(str(error), final=not isinstance(error, OutageError)))

        thread = threading.Thread(target=restore, daemon=True)
        thread.start()
        thread.join(BEAT_SECONDS)
        while thread.is_alive() and not self._stopping():
            thread.join(_TICK_SECONDS)
            self._tell_of_an_outage()
        has_given_up.set()
        return outcome[0] if outcome else Failure("the tokens were not yet prepared again", final=False)

    def _note_waiting(self, what: str | None) -> None:
        """Say what the job waits for, here and to `widthwise runs`. None: it waits no longer."""
        if what == self._record.waiting:
            return
        self._record = replace(self._record, waiting=what)
        write_record(self.folder, self._record)
        if what:
            say(f"Waiting for {what}")

    # While they run.

    def _stopping(self) -> bool:
        """Whether anyone has asked the job to stop. Every wait asks, so this also gives the sign of life."""
        self._heartbeat.pulse()
        requests = (self.folder.halt_request, self.folder.requeue_request)
        return self._signalled() or self._nodes.stopping or any(request.exists() for request in requests)

    def _giving_up(self) -> bool:
        """Whether to stop before the ranks start. A job to be requeued takes a step, or it might never get on."""
        return self._stopping() and (self.folder.halt_request.exists() or not self.folder.requeue_request.exists())

    def _node_to_leave(self, faults: Faults) -> BadNode | None:
        """A node whose faults the ranks have outlived, but for which they should now save and stop.

        There may be no other node. Each fault was cured, so the run goes on, and someone is told.
        """
        node = faults.bad_node()
        if node is None or node.is_everywhere or self._scheduler.can_replace(self.config.launch, node.host):
            return node
        if node.host not in self._told_of:
            self._told_of.add(node.host)
            warning = f"{node.message}. The run goes on, but a fault that gives no NaN would go unseen. {_LEAVE_IT}"
            self._warn(warning)
            self._notify("needs a look", warning)
        return None

    def _refresh_console(self) -> None:
        if self._console:
            self._console.refresh()

    def _warn(self, warning: str) -> None:
        if self._console:
            self._console.warn(warning)
        else:
            say(f"warning: {warning}")

    def _tell_of_an_outage(self) -> None:
        if cause := self._outage.news():
            message = f"{cause}. The job waits, and tries again with the credentials as they then are"
            Recorder(self.folder, beside_ranks=True).event("outage", self._last_logged_step(), message, alert=True)
            self._notify("is waiting for its data", f"{message}.")
            self._refresh_console()

    def _show_news(self) -> None:
        self._tell_of_an_outage()
        self._refresh_console()
        if warning := self._mirror.revive():
            self._warn(warning)
        health = self._health.look() if self._console else None
        if health and self._health.is_news(health):
            self._warn(verdict.in_words(health))
            if health["tone"] == "bad" and health["health"] != "stalled":  # a hang is told once it is certain
                self._notify("needs a look", verdict.in_words(health))

    def _notify(self, what: str, details: str) -> None:
        self._messages.append(notify.send(self.folder, what, details))

    # When they have ended.

    def _leave_to_scheduler(self, failure: Failure) -> bool:
        """Whether a requeue may mend it: a node is lost or bad, or the job's time is up anyway."""
        if self._scheduler.grace_seconds(self.config.launch) is None:
            return False
        if isinstance(failure, NodeFailed):
            if failure.node.is_everywhere or not self._scheduler.can_replace(self.config.launch, failure.node.host):
                return False
            self._exclude(failure.node)
            return True
        if isinstance(failure, NodeLost) and self._scheduler.may_requeue_after_fault(
            self.folder, newest_step(self.folder)
        ):
            self.lost_node = failure.message
            return True
        return not failure.final and self._stopping()

    def _exclude(self, node: BadNode) -> None:
        """Keep this job, once it is requeued, and the run's later ones off that node."""
        config = self.folder.config()
        exclude = tuple(dict.fromkeys((*config.launch.exclude, node.host)))
        self.folder.write_config(replace(config, launch=replace(config.launch, exclude=exclude)))
        message = f"{node.host} is excluded from now on (launch.exclude)"
        Recorder(self.folder).event("excluded", newest_step(self.folder), message, host=node.host, alert=True)
        self._notify("has left a node", f"{node.message}. The job is requeued without it.")
        self.lost_node = f"{node.host} has failed twice"

    def _stop(self, message: str) -> None:
        step = newest_step(self.folder)
        Recorder(self.folder).event("stopped", step, message)
        self.folder.update_summary(status="stopped", step=step)

    def _last_logged_step(self) -> int:
        rows = step_rows(self.folder.metrics.last_rows())
        return int(rows[-1]["step"]) if rows else 0

    def _fail(self, cause: str) -> None:
        message = f"{cause} (log: {self.folder.logs / 'ranks.log'})"
        step = self._last_logged_step()
        self._notify("has failed", f"At step {step:,}: {message}")
        try:
            self.folder.update_summary(status="failed", step=step, message=message)
            Recorder(self.folder).event("failed", step, message, alert=True)
        except OSError:
            raise RunError(message) from None

    def _record_speed(self, rows: Iterable[Row]) -> None:
        speeds = [row["perf/tokens_per_s"] for row in rows if "train/loss" in row]
        if not speeds:
            return
        config = self.config
        speed = statistics.median(speeds)
        device = hardware.device_name(config.launch.device)
        mfu = hardware.mfu(speed, config.model.flops_per_token, device, config.launch.ranks)
        with suppress(OSError):  # the run's outcome matters more than its speed
            self.folder.update_summary(tokens_per_s=speed, mfu=mfu)

    def _end(self) -> None:
        """Dismiss the other nodes, record the verdict, and let W&B and the messages catch up."""
        folder = self.folder
        self._nodes.dismiss(folder.summary().get("message") or "")
        folder.stop_request.unlink(missing_ok=True)
        health = self._health.look(now=True)
        if health:
            with suppress(OSError):
                folder.update_summary(health=health["health"], verdict=health)
        if self._console:
            self._console.close()

        summary = folder.summary()
        if summary["status"] in ("finished", "diverged"):
            loss = f", with a validation loss of {summary['val_loss']:.4f}" if summary.get("val_loss") else ""
            in_words = verdict.in_words(health) if health else ""
            self._notify(f"has {summary['status']}", f"At step {summary['step']:,}{loss}. {in_words}")
        if warning := self._mirror.close(self._seconds_for_wandb(summary["status"])):
            say(f"warning: {warning}")
        for message in self._messages:
            message.wait()

    def _seconds_for_wandb(self, status: str) -> float:
        if status == "finished" and self.config.wandb.checkpoints != "none":
            return self.config.launch.timeout
        grace = self._scheduler.grace_seconds(self.config.launch)
        if status == "stopped" and grace and self.folder.requeue_request.exists():
            # The requeue must come before the time limit, and the next launch sends what is left.
            return min(FLUSH_SECONDS, grace / 4)
        return FLUSH_SECONDS


def _with_way_out(failure: Failure) -> str:
    if isinstance(failure, NodeFailed) and not failure.node.is_everywhere:
        return f"{failure.message}. {_LEAVE_IT}; check.enabled=false goes on without checking it"
    return failure.message


def _console_for(folder: RunFolder, config: Config) -> Console:
    ramp_tokens = config.train.steps * config.batch_tokens if config.batch_varies else None
    return Console(folder, config.train.steps, ramp_tokens, stop_after=config.train.stop_after)
