"""A job: launches a run's ranks, restarts them if they die or hang, and shows and mirrors what they write."""

import signal
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ..trainer import hardware
from ..trainer.errors import RunError
from ..trainer.tracking.console import Console
from ..trainer.tracking.failure import Failure
from ..trainer.tracking.folder import RunFolder
from ..trainer.tracking.recorder import Recorder
from ..trainer.tracking.wandb_mirror import Mirror
from .introduction import introduction
from .ranks import Ranks

_START_SECONDS = 300  # allowed for imports and the first step, however short the timeout


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def stop_on_signal() -> Iterator[Callable[[], bool]]:
    """Yields whether a SIGTERM or Ctrl-C has come. A second Ctrl-C raises KeyboardInterrupt."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)

    before = {number: signal.signal(number, note) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class Job:
    """The caller holds the folder's lock. `gpus` is a CUDA_VISIBLE_DEVICES for the ranks."""

    def __init__(
        self, folder: RunFolder, stopping: Callable[[], bool], quiet: bool = False, gpus: str | None = None
    ) -> None:
        self.folder, self.config = folder, folder.config()
        self._stopping, self._gpus = stopping, gpus
        steps = self.config.train.steps
        ramp_tokens = steps * self.config.batch_tokens if self.config.ramp.on else None
        self._console = None if quiet else Console(folder, steps, ramp_tokens)

    def run(self) -> dict[str, Any]:
        """Train until the run ends or stops, and return its summary."""
        folder, config = self.folder, self.config
        folder.logs.mkdir(exist_ok=True)
        folder.stop_request.unlink(missing_ok=True)
        facts = {"dir": str(folder.path), "steps": config.train.steps, "parameters": config.model.parameters}
        folder.update_summary(status="running", message=None, **facts)
        if self._console:
            say(introduction(config, folder))
        this_launch, mirror = folder.metrics.from_now(), Mirror(folder, config.wandb.mode)
        try:
            self._restart_until_done()
            if speeds := [row["perf/tokens_per_s"] for row in this_launch.new_rows()]:
                speed, device = statistics.median(speeds), hardware.device_name(config.launch.device)
                mfu = hardware.mfu(speed, config.model.flops_per_token, device, config.launch.ranks)
                with suppress(OSError):  # the run's outcome matters more than its speed
                    folder.update_summary(tokens_per_s=speed, mfu=mfu)
        except KeyboardInterrupt:
            self._fail("interrupted before it could save")
            raise
        finally:
            folder.stop_request.unlink(missing_ok=True)
            if self._console:
                self._console.close()
            if warning := mirror.close():
                say(f"warning: {warning}")
        return folder.summary()

    def _restart_until_done(self) -> None:
        restarts, newest = 0, self._newest_checkpoint()
        while failure := self._launch_once():
            if newest != (newest := self._newest_checkpoint()):
                restarts = 0  # a run that gets on between faults deserves to go on
            restarts += 1
            if failure.final or restarts > self.config.launch.max_restarts or self._stopping():
                self._fail(failure.message)
                return
            message = f"{failure.message}; restart {restarts} of {self.config.launch.max_restarts}"
            Recorder(self.folder).event("restart", newest, message, alert=True)

    def _newest_checkpoint(self) -> int:
        return max(self.folder.checkpoint_steps(), default=0)

    def _launch_once(self) -> Failure | None:
        folder, timeout = self.folder, self.config.launch.timeout
        folder.clear_drafts()
        folder.heartbeat.touch()
        # The file's time is only compared with itself, because a file server's clock is not ours.
        beat, deadline = folder.heartbeat.stat().st_mtime_ns, time.monotonic() + max(timeout, _START_SECONDS)
        ranks, hung = Ranks(folder, self.config.launch, self._gpus), False
        try:
            while not hung and ranks.running(wait=0.2):
                if self._stopping():
                    folder.stop_request.touch()
                if self._console:
                    self._console.refresh()
                if beat != (beat := folder.heartbeat.stat().st_mtime_ns):
                    deadline = time.monotonic() + timeout
                hung = time.monotonic() > deadline
        finally:
            ranks.end()
        if folder.summary()["status"] != "running":
            return None
        return Failure(f"the ranks hung for {timeout:g} s (launch.timeout)", False) if hung else ranks.failure()

    def _fail(self, cause: str) -> None:
        message = f"{cause} (log: {self.folder.logs / 'ranks.log'})"
        step = max((row["step"] for row in self.folder.metrics.rows()[-1:]), default=0)
        try:
            self.folder.update_summary(status="failed", step=step, message=message)
            Recorder(self.folder).event("failed", step, message, alert=True)
        except OSError:
            raise RunError(message) from None


def run_job(folder: RunFolder) -> dict[str, Any]:
    with stop_on_signal() as stopping:
        return Job(folder, stopping).run()
