"""`widthwise node`: one node of a run, under any scheduler. The same command starts the run, or else continues it.

A node that outlives another waits for it to be started again. So it is enough to run the command again where it ended.
"""

import os
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import NamedTuple

from ...trainer import files, locks
from ...trainer.config import Config, RunConfig, flatten
from ...trainer.config.parsing import keys_of
from ...trainer.errors import OutageError, RunError, UserError
from ...trainer.run.folder import RunFolder
from ..config.changes import differences
from ..config.compose import ComposedRequest, composed
from ..config.request import Request, Values
from ..config.resolve import requested
from ..jobs import notify
from ..jobs.control import require_idle
from ..jobs.nodes.follower import follow
from ..jobs.record import HANDOVER_SECONDS, JobRecord, mark_running, read_record
from ..jobs.schedulers import outside, scheduler_of
from ..jobs.signals import stop_on_signal
from ..jobs.start import announce
from ..jobs.supervisor import Job
from ..stored.checkpoints import newest_step
from ..terminal.output import say
from .new_folder import folder_named_by
from .node_rank import place_of_this_node
from .resume import changed_config, go_on
from .train import Summary, train

_ASKED = "node.json"  # in the run folder: the settings with which this command last ran there
_VERSION = 1
_ENDED = ("finished", "diverged", "failed")
_PLACE = {"launch.engine": "local", "launch.node_rank": 0, "launch.detach": False}


class Ending(NamedTuple):
    summary: Summary
    should_retry: bool  # the run is neither over nor stopped on purpose


def node(request: Request) -> Ending:
    """Be this machine's node until the run ends, or until this node is told to stop."""
    request = composed(request)
    folder = _folder_of(request)
    launch = request.composition["launch"]
    rank = launch["node_rank"] if request.names("launch.node_rank") else None
    place = place_of_this_node(rank, launch["nodes"] if "launch.nodes" in request.changed_keys else None)
    request = request.with_value("launch.nodes", place.nodes).with_value("launch.node_rank", 0)
    try:
        if place.rank:
            return _follow(folder, request, place.rank)
        summary = _lead(folder, request)
    except (OSError, OutageError) as error:  # storage may be back by the next try
        say(f"error: {error}")
        return Ending({"dir": str(folder.path), "status": "stopped", "step": 0, "error": str(error)}, True)
    return Ending(summary, should_retry=not _is_over(folder, request))


def _folder_of(request: ComposedRequest) -> RunFolder:
    path = folder_named_by(request.section("run", RunConfig))
    if path is None:
        raise UserError("a node finds its run again by its folder, so name that with run.dir=, on shared storage")
    launch = request.composition["launch"]
    if launch["engine"] != "local" or launch["hosts"] or launch["detach"] or launch["dry_run"]:
        raise UserError("`node` runs where it is started; for Slurm, launch.hosts, detaching or a dry run, use `train`")
    return RunFolder(path)


def _settings(request: ComposedRequest) -> Values:
    """The request's values for a run, as JSON has them. Where the folder is mounted is no setting of the run."""
    values = files.finite(flatten(request.composition))
    return {key: values[key] for key in keys_of(Config) if key in values and not key.startswith("run.")}


def _changes(folder: RunFolder, request: ComposedRequest) -> Values:
    """The settings that the user has changed in the command. The run's own changes, such as a fallback, stand."""
    settings = _settings(request)
    if (folder.path / _ASKED).exists():
        before = files.read_json(folder.path / _ASKED, _VERSION)["settings"]
        return {key: value for key, value in settings.items() if value != before.get(key, value)}

    # Another command has made the run. It has settled what this one leaves open.
    config = requested(request)
    differing = differences(folder.config(), config).keys() & settings.keys()
    values = files.finite(flatten(asdict(config)))
    is_set = request.user_keys | {"launch.nodes"}
    return {key: values[key] for key in differing if key in is_set and values[key] not in (None, "auto")}


def _is_done(folder: RunFolder, request: ComposedRequest) -> bool:
    """Whether an earlier command has left this one nothing to train."""
    if not folder.holds_run or _changes(folder, request):
        return False
    summary = folder.summary()  # read after the changes, since node 0 writes it before them
    stop_after = request.composition["train"]["stop_after"]
    has_stopped_as_asked = summary["status"] == "stopped" and stop_after and summary["step"] >= stop_after
    return summary["status"] in ("finished", "diverged") or bool(has_stopped_as_asked)


def _is_over(folder: RunFolder, request: ComposedRequest) -> bool:
    """Whether the job that has just ended needs no other."""
    return folder.summary()["status"] in _ENDED or folder.halt_request.exists() or _is_done(folder, request)


class _Tries:
    """Counts the lives of a job that end in a row with no new checkpoint."""

    def __init__(self, folder: RunFolder, request: ComposedRequest) -> None:
        self._folder = folder
        self._most = request.composition["launch"]["max_restarts"]
        self._step = newest_step(folder)
        self._count = 0

    def has_another(self) -> bool:
        step = newest_step(self._folder)
        self._count = self._count + 1 if step == self._step else 0
        self._step = step
        return self._count <= self._most


def _lead(folder: RunFolder, request: ComposedRequest) -> Summary:
    """Be node 0."""
    _wait_for_the_last_job(folder)
    start = partial(_keep_going, request=request)
    if not folder.holds_run:
        return train(request, start=start)
    if _is_done(folder, request):
        return folder.summary()
    stop_after = {"train.stop_after": request.composition["train"]["stop_after"]}
    with folder.locked():
        summary = go_on(folder, _PLACE | stop_after | _changes(folder, request), start=start)
        _note_settings(folder, request)
    return summary


def _wait_for_the_last_job(folder: RunFolder) -> None:
    """A scheduler may start a node again while its last process is still saving."""
    if not scheduler_of(read_record(folder)).runs_here:
        require_idle(folder)
    deadline = time.monotonic() + HANDOVER_SECONDS
    while locks.is_held(folder.path / ".job.lock"):
        if time.monotonic() > deadline:
            raise OSError(f"another job is running in {folder.path}; do two nodes take themselves for node 0?")
        time.sleep(0.5)


def _note_settings(folder: RunFolder, request: ComposedRequest) -> None:
    files.write_json(folder.path / _ASKED, _VERSION, {"settings": _settings(request)})


def _keep_going(folder: RunFolder, request: ComposedRequest) -> Summary:
    """Run the job, and again whenever another node has ended it."""
    announce(folder)
    mark_running(folder)
    _note_settings(folder, request)
    record = replace(JobRecord.of_process(os.getpid(), logged=False), engine=outside.ENGINE)
    tries = _Tries(folder, request)
    with stop_on_signal() as signalled:
        while True:
            summary = Job(folder, signalled, record=record).run()
            folder.requeue_request.unlink(missing_ok=True)
            if signalled() or _is_over(folder, request):
                return summary
            if not tries.has_another():
                message = f"At step {summary['step']:,}, its nodes have not come back. Start them again."
                notify.send(folder, "is left to its scheduler", message).wait()
                return summary


def _follow(folder: RunFolder, request: ComposedRequest, rank: int) -> Ending:
    """Be another node. What the folder said before this process began is of an earlier job."""
    timeout = _checked_config(folder, request).launch.timeout
    tries = _Tries(folder, request)
    has_ended = _watch_for_the_end(folder, request)
    with stop_on_signal() as signalled:
        while not (has_ended() or signalled()):
            say(f"Node {rank}: joining the job in {folder.path}")
            try:
                follow(folder, rank, timeout, signalled, has_ended)
            except RunError as error:
                if not (has_ended() or signalled()):
                    say(str(error).removesuffix("; resume the run"))
            if not tries.has_another():
                break
    return Ending({"dir": str(folder.path)} | folder.summary(), should_retry=not has_ended())


def _checked_config(folder: RunFolder, request: ComposedRequest) -> Config:
    """Raises for a mistake in the settings, as node 0 will."""
    if not (folder.path / _ASKED).exists():
        return requested(request)
    return changed_config(folder, _changes(folder, request))


def _watch_for_the_end(folder: RunFolder, request: ComposedRequest) -> Callable[[], bool]:
    """Returns whether the run is done, or has failed or been stopped on purpose since this call."""
    events = folder.events.from_now()
    kinds: set[str] = set()

    def has_ended() -> bool:
        kinds.update(event["kind"] for event in events.new_rows())
        if "stopped" in kinds and folder.halt_request.exists():
            return True
        return "failed" in kinds or ((folder.path / _ASKED).exists() and _is_done(folder, request))

    return has_ended
