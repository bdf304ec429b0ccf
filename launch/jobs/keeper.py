"""The process of a job over SSH: `python -m ...keeper RUN`. It does for a list of hosts what Slurm does for a job.

It starts a node on each of enough hosts. When they end before the run does, it starts them again, on the hosts that
then answer.
"""

import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ...trainer.config import LaunchConfig
from ...trainer.errors import UserError
from ...trainer.run.failure import failure_in_log
from ...trainer.run.folder import RunFolder
from ...trainer.run.recorder import Recorder
from ..stored.checkpoints import newest_step
from ..terminal.output import printable, say
from . import notify
from .network import patience
from .record import HANDOVER_SECONDS, LOG, Heartbeat, log_size, mark_running, read_record, write_record
from .schedulers.ssh.scheduler import obstacles, usable_hosts
from .schedulers.ssh.session import Session, grace_seconds
from .signals import stop_on_signal

_TICK_SECONDS = 0.25
_LONGEST_PAUSE = 30  # between two looks for hosts
_QUIET_SECONDS = 60  # of waiting for a host, after which someone is told
_ENDED = ("finished", "diverged", "failed")


class Keeper:
    def __init__(self, folder: RunFolder, signalled: Callable[[], bool]) -> None:
        self._folder = folder
        self._signalled = signalled
        self._log = folder.path / LOG
        self._heartbeat = Heartbeat(folder)
        self._faults: Counter[str] = Counter()  # by host

    def run(self) -> None:
        """Keep the run going until it ends, or is stopped."""
        folder = self._folder
        tries = 0  # in a row, with no new checkpoint
        while hosts := self._wait_for_hosts():
            step = newest_step(folder)
            log_start = log_size(folder)
            cause = self._one_life(hosts)

            summary = folder.summary()
            launch = folder.config().launch
            if summary["status"] in _ENDED:
                return
            if self._stopping() or summary["step"] == folder.config().train.stop_after:
                break
            tries = tries + 1 if newest_step(folder) == step else 0
            reported = failure_in_log(self._log, log_start)
            spares = len(usable_hosts(launch)) - launch.nodes
            if (reported and reported.final) or tries > launch.max_restarts + spares:
                self.fail(reported.message if reported else f"{cause}, again and again: {self._last_words()}")
                return
            self._event("requeue", f"starting the nodes again, since {cause}")
            mark_running(folder)

        if folder.summary()["status"] == "running":  # no node was left to say so
            self._event("stopped", "stopped at its last checkpoint")
            folder.update_summary(status="stopped", step=newest_step(folder))

    def _stopping(self) -> bool:
        self._heartbeat.pulse()
        return self._signalled() or self._folder.halt_request.exists()

    def _wait_for_hosts(self) -> list[str] | None:
        """Enough hosts for the run's nodes, however long that takes. None if the job is stopped first."""
        launch = self._folder.config().launch
        began = time.monotonic()
        is_told = False
        while not self._stopping():
            hosts, causes = self._answering_hosts(launch)
            if len(hosts) == launch.nodes:
                self._note_waiting(None)
                return hosts

            waited = time.monotonic() - began
            self._note_waiting(f"a host ({causes[0]})")
            if waited > min(_QUIET_SECONDS, launch.timeout) and not is_told:
                is_told = True
                message = f"only {len(hosts)} of {launch.nodes} hosts answer, so the job waits. {'. '.join(causes)}"
                self._event("outage", message)
                notify.send(self._folder, "is waiting for a host", message)
            next_look = time.monotonic() + min(_LONGEST_PAUSE, 1 + waited / 4)
            while time.monotonic() < next_look and not self._stopping():
                time.sleep(_TICK_SECONDS)
        self._note_waiting(None)
        return None

    def _answering_hosts(self, launch: LaunchConfig) -> tuple[list[str], list[str]]:
        """As many hosts as are needed, those with the fewest faults first, and why any others cannot be used."""
        untried = sorted(usable_hosts(launch), key=lambda host: self._faults[host])
        hosts: list[str] = []
        causes: list[str] = []
        while untried and (missing := launch.nodes - len(hosts)):
            found = obstacles(untried[:missing], launch, [self._folder.path / "config.yaml"])
            hosts += [host for host, cause in found.items() if not cause]
            causes += [printable(cause) for cause in found.values() if cause]
            untried = untried[missing:]
            self._heartbeat.pulse()
        return hosts, causes

    def _one_life(self, hosts: list[str]) -> str:
        """Run a node on each host until all have ended. Returns why they did, in case the run has not."""
        launch = self._folder.config().launch
        say(f"Nodes  {', '.join(hosts)}")
        sessions = [Session(self._folder, launch, host, node) for node, host in enumerate(hosts)]
        try:
            # The others end in good order before node 0 does, which may still have much to send to W&B.
            while sessions[0].exit_code is None and not any(one.exit_code for one in sessions):
                if self._stopping():
                    break
                for session in sessions:
                    session.keep_alive()
                time.sleep(_TICK_SECONDS)
            first_to_fail = [session for session in sessions if session.exit_code]
            self._let_end(sessions, grace_seconds(launch) + patience(launch.timeout))
            lost = [session.host for session in sessions if session.is_lost]
        finally:
            for session in sessions:
                session.hang_up()

        self._faults.update(lost or [session.host for session in first_to_fail])
        if lost:
            return f"the connection to {', '.join(lost)} was lost"
        if first_to_fail:
            return f"the job's process on {first_to_fail[0].host} ended with code {first_to_fail[0].exit_code}"
        return "they had stopped"

    def _let_end(self, sessions: list[Session], seconds: float) -> None:
        for session in sessions:
            session.ask_to_end()
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and any(session.exit_code is None for session in sessions):
            self._heartbeat.pulse()
            time.sleep(_TICK_SECONDS)

    def _note_waiting(self, what: str | None) -> None:
        record = read_record(self._folder)
        if record and record.waiting != what:
            write_record(self._folder, replace(record, waiting=what))
            if what:
                say(f"Waiting for {what}")

    def _event(self, kind: str, message: str) -> None:
        step = newest_step(self._folder)
        Recorder(self._folder).event(kind, step, message, alert=True)
        say(f"step {step}: {message}")

    def _last_words(self) -> str:
        with self._log.open("rb") as log:
            log.seek(max(0, log_size(self._folder) - 300))
            lines = log.read().decode(errors="replace").strip().splitlines()[-3:]
        return printable("; ".join(dict.fromkeys(line for line in lines if not line.startswith("Nodes  "))))

    def fail(self, cause: str) -> None:
        message = f"{cause} (log: {self._log})"
        sending = notify.send(self._folder, "has failed", message)
        try:
            self._event("failed", message)
            self._folder.update_summary(status="failed", message=message)
        finally:
            sending.wait()


def main() -> None:
    folder = RunFolder(Path(sys.argv[1]))
    with stop_on_signal() as signalled:
        with folder.locked(wait=HANDOVER_SECONDS):  # the command has then recorded this process
            pass
        keeper = Keeper(folder, signalled)
        try:
            keeper.run()
        except (UserError, OSError) as error:
            keeper.fail(str(error))


if __name__ == "__main__":
    main()
