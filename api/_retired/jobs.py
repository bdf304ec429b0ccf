"""A run's standing from a listing of Slurm's queue. The product asks the job's scheduler."""

from typing import Any

from .._src.launch.jobs.record import read_record
from .._src.launch.jobs.schedulers.slurm.scheduler import state_in
from .._src.launch.jobs.schedulers.slurm.slurm_queue import Queue
from .._src.launch.jobs.state import standing_given
from .._src.trainer.run.folder import RunFolder


def standing(folder: RunFolder, queue: Queue) -> dict[str, Any]:
    return standing_given(folder, state_in(queue, folder, read_record(folder)))
