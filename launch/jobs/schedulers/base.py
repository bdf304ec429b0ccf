"""What a scheduler does for a job. The rest of the code knows a scheduler only through this."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, NamedTuple

from ....trainer.config import Config, LaunchConfig
from ....trainer.errors import UserError
from ....trainer.run.folder import RunFolder
from ..record import JobRecord

USUAL_GRACE = 300  # seconds that a job gets to save and stop

Jobs = Mapping[RunFolder, JobRecord | None]


def nodes_for_trial(ranks: int, most_per_node: int) -> int:
    """The fewest nodes that can share that many ranks equally."""
    return next(count for count in range(math.ceil(ranks / most_per_node), ranks + 1) if ranks % count == 0)


class JobState(NamedTuple):
    alive: bool  # it runs, or will
    waiting_for: str | None = None


class JobRejectedError(UserError):
    """The scheduler has certainly not taken the job."""


class Scheduler(ABC):
    # If so, a job runs where its command is typed: it has that machine's GPUs, and the user starts each other node.
    # If not, the scheduler finds the nodes, and starts every one itself.
    runs_here: ClassVar[bool]
    allots_gpus: ClassVar[bool] = False  # if not, a job must claim free ones on its nodes
    poll_seconds: ClassVar[float]  # between two questions about a job that is waited for

    # Where the command is typed.

    @abstractmethod
    def place(self, config: Config) -> Config:
        """The config with all settled that can be known from here, such as the device and the number of ranks."""

    @abstractmethod
    def launch_of_trial(self, launch: LaunchConfig, ranks: int, threads: int | None) -> LaunchConfig:
        """The launch of one of a study's trials, which takes only `ranks` of what `launch` asks for."""

    def trials_at_once(self, launch: LaunchConfig, ranks: int) -> int | None:
        """How many trials of that many ranks there is room for in `launch`, if only the scheduler can tell."""
        return None

    def launch_in_slot(self, launch: LaunchConfig, slot: int) -> LaunchConfig:
        """A trial's launch, as it is when the trial has that place among those that run side by side."""
        return launch

    def launch_of_check(self, launch: LaunchConfig) -> LaunchConfig:
        """The launch of `widthwise check` for a run with that one. It has the same nodes, and is waited for."""
        return replace(launch, detach=False)

    @abstractmethod
    def script(self, config: Config, folder: Path) -> str:
        """What `submit` would hand over for a run in that folder. A dry run prints it."""

    def attaches(self, launch: LaunchConfig) -> bool:
        """Whether the command's own process is the job, in which case nothing is submitted."""
        return False

    def is_followed(self, launch: LaunchConfig) -> bool:
        """Whether the command stays to show the job that it has submitted, until that ends."""
        return False

    @abstractmethod
    def submit(self, folder: RunFolder) -> JobRecord:
        """Start or queue the run's job, and record it in the folder, whose lock the caller holds."""

    def has_started(self, record: JobRecord) -> bool:
        """Whether the record is of one of its jobs. A record that no scheduler owns is of a local process."""
        return False

    @abstractmethod
    def states(self, jobs: Jobs) -> dict[RunFolder, JobState]:
        """Of many jobs at once, since each question may be slow. A job whose folder cannot be read is left out."""

    @abstractmethod
    def cancel(self, record: JobRecord) -> None:
        """Take the job out of the queue, if it is still waiting. One that runs finds the stop request by itself."""

    # Inside a job. The defaults are those of a scheduler that cannot requeue.

    def node_rank(self) -> int | None:
        """Which node this process is on, if it is the scheduler that decides."""
        return None

    def hands_over(self, folder: RunFolder) -> bool:
        """On node 0, before all else. Whether it has given the run to a new job, so that this one must end."""
        return False

    def begin_job(self, folder: RunFolder, record: JobRecord) -> JobRecord:
        """On node 0, as the job starts there. Returns `record` with the scheduler's own name for the job."""
        return record

    def note_end(self, folder: RunFolder) -> None:  # noqa: B027
        """On node 0, as it ends in an orderly way."""

    def has_ended(self, folder: RunFolder) -> bool:
        """Whether node 0 has called `note_end` since the job was last started."""
        return False

    def grace_seconds(self, launch: LaunchConfig) -> float | None:
        """The time from the warning of the time limit to the limit. None if a job has no limit and is not requeued."""
        return None

    def may_requeue_after_fault(self, folder: RunFolder, step: int) -> bool:
        """Whether a job that has lost a node may ask for new ones. `step` is that of its newest checkpoint."""
        return False

    def can_replace(self, launch: LaunchConfig, host: str) -> bool:
        """Whether a job that leaves that node will get another."""
        return False

    def requeue(self, folder: RunFolder, step: int, signalled: bool, fault: str | None = None) -> None:  # noqa: B027
        """Put a job that has stopped unasked back in the queue. `signalled`: it was warned of its time limit.

        From then on, the job keeps off the nodes in the run's launch.exclude.
        """
