"""No scheduler: a job is a process on this machine, in the user's terminal or detached from it."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ....trainer.config import Config, LaunchConfig
from ....trainer.errors import UserError
from ....trainer.run.folder import RunFolder
from ...processes import ENTRY, python_module, start_detached
from ...stored.find import DAMAGE
from .. import container
from ..record import LOG, JobRecord, mark_running, process_lives, write_record
from ..this_machine import to_train_here
from .base import Jobs, JobState, Scheduler

_NO_SCRIPT = "launch.dry_run prints a job script, so it needs launch=slurm or launch.hosts; or see --cfg job"


class Local(Scheduler):
    runs_here = True
    poll_seconds = 0.25

    def place(self, config: Config) -> Config:
        if config.launch.dry_run:
            raise UserError(_NO_SCRIPT)
        container.require_widthwise_inside(config.launch)
        return to_train_here(config)

    def launch_of_trial(self, launch: LaunchConfig, ranks: int, threads: int | None) -> LaunchConfig:
        return replace(launch, nproc=ranks, nodes=1, threads=threads, detach=False, address=None, port=None)

    def script(self, config: Config, folder: Path) -> str:
        raise UserError(_NO_SCRIPT)

    def attaches(self, launch: LaunchConfig) -> bool:
        return not launch.detach

    def submit(self, folder: RunFolder) -> JobRecord:
        record = JobRecord.of_process(spawn(folder, LOG), logged=True)
        write_record(folder, record)
        mark_running(folder)
        return record

    def states(self, jobs: Jobs) -> dict[RunFolder, JobState]:
        states = {}
        for folder, record in jobs.items():
            with suppress(*DAMAGE):
                states[folder] = state_of_process(folder, record)
        return states

    def cancel(self, record: JobRecord) -> None:
        """There is no queue. A job that waits for GPUs is a process, which finds the stop request."""


def state_of_process(folder: RunFolder, record: JobRecord | None) -> JobState:
    if process_lives(folder, record):
        return JobState(True, record.waiting if record else None)
    return JobState(False)


def spawn(folder: RunFolder, log: str, *arguments: str) -> int:
    """Start a job's process, with its output in the file `log` of the run folder. Returns its id."""
    return start_detached(python_module(ENTRY, str(folder.path), *arguments), folder.path / log)
