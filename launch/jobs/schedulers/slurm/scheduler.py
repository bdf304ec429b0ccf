"""A job in Slurm's queue, which requeues itself until its run is done."""

import os
import re
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import cast

from .....trainer.config import Config, LaunchConfig
from .....trainer.run.folder import RunFolder
from ....config import feasible
from ....config.machine import require_whole_shards
from ....health.history import History
from ....stored.find import DAMAGE
from ...record import JobRecord, mark_running, read_record
from ...this_machine import on_this_machine
from ..base import Jobs, JobState, Scheduler, nodes_for_trial
from ..local import state_of_process
from . import job_script, requeueing, slurm_queue
from .slurm_queue import Queue

_WAITING = ("PENDING", "CONFIGURING", "SUSPENDED")
_CHECK_MINUTES = 60


class Slurm(Scheduler):
    runs_here = False
    allots_gpus = True
    poll_seconds = 5.0

    def place(self, config: Config) -> Config:
        config = replace(config, launch=job_script.placed(config.launch))
        require_whole_shards(config)
        launch = config.launch
        if launch.device == "cuda":
            feasible.require_room_on_gpus(config)
        elif launch.device == "auto" and job_script.gets_no_gpu(launch):
            cores = job_script.cpus_a_node(launch) * launch.nodes
            feasible.require_time_on_cpus(
                config, cores, "the job asks Slurm for no GPU", "Add launch.gpus=N, for each node"
            )
        return config

    def launch_of_trial(self, launch: LaunchConfig, ranks: int, threads: int | None) -> LaunchConfig:
        """It asks for only its own GPUs, on as few nodes as can share them equally."""
        gpus_asked = job_script.gpus_a_node(launch)
        nodes = nodes_for_trial(ranks, most_per_node=gpus_asked or launch.nproc or ranks)
        gpus = re.sub(r"\d+$", str(ranks // nodes), launch.gpus or "") if gpus_asked else None
        return replace(launch, nproc=ranks // nodes, nodes=nodes, gpus=gpus, port=None, threads=threads)

    def launch_of_check(self, launch: LaunchConfig) -> LaunchConfig:
        """A short job gets its nodes sooner."""
        is_long = launch.time and job_script.seconds_of(launch.time) > 60 * _CHECK_MINUTES
        return replace(launch, detach=False, time=str(_CHECK_MINUTES) if is_long else launch.time, grace=None)

    def script(self, config: Config, folder: Path) -> str:
        return job_script.script(job_script.with_memory(config), folder)

    def submit(self, folder: RunFolder) -> JobRecord:
        slurm_queue.submit(folder, job_script.with_memory(folder.config()))
        mark_running(folder)
        return cast(JobRecord, read_record(folder))

    def has_started(self, record: JobRecord) -> bool:
        return record.slurm_id is not None

    def states(self, jobs: Jobs) -> dict[RunFolder, JobState]:
        queue = slurm_queue.queue_of(list(jobs))
        states = {}
        for folder, record in jobs.items():
            with suppress(*DAMAGE):
                states[folder] = state_in(queue, folder, record)
        return states

    def cancel(self, record: JobRecord) -> None:
        slurm_queue.cancel_if_waiting(record)

    def node_rank(self) -> int:
        return int(os.environ.get("SLURM_NODEID", 0))

    def hands_over(self, folder: RunFolder) -> bool:
        return requeueing.renewed_before_a_hold(folder)

    def begin_job(self, folder: RunFolder, record: JobRecord) -> JobRecord:
        folder.write_config(on_this_machine(folder.config()))  # the login node could not see the GPUs
        submitted = read_record(folder) or record
        return replace(
            record,
            slurm_id=os.environ["SLURM_JOB_ID"],
            slurm_name=os.environ["SLURM_JOB_NAME"],
            slurm_cluster=submitted.slurm_cluster,
        )

    def note_end(self, folder: RunFolder) -> None:
        requeueing.note_end(folder)

    def has_ended(self, folder: RunFolder) -> bool:
        return requeueing.has_ended(folder)

    def grace_seconds(self, launch: LaunchConfig) -> float:
        return job_script.grace_seconds(launch)

    def may_requeue_after_fault(self, folder: RunFolder, step: int) -> bool:
        return requeueing.may_try_again(folder, step)

    def can_replace(self, launch: LaunchConfig, host: str) -> bool:
        return True

    def requeue(self, folder: RunFolder, step: int, signalled: bool, fault: str | None = None) -> None:
        requeueing.requeue_patiently(folder, step, signalled, fault)


def state_in(queue: Queue, folder: RunFolder, record: JobRecord | None) -> JobState:
    """A job's state by Slurm's queue or, if Slurm could not be asked, by the job's own signs of life."""
    if not (record and record.slurm_id):
        return state_of_process(folder, record)
    if queue is not None:
        queued = queue.get(slurm_queue.queue_key(record))
        if not queued or queued.name != record.slurm_name:  # Slurm reuses ids
            return JobState(False)
        return JobState(True, f"Slurm ({queued.reason})" if queued.state in _WAITING else None)
    if record.host is None:  # it has not started yet
        return JobState(True, "Slurm, which cannot be asked from here")
    state = state_of_process(folder, record)
    if not state.alive and shutil.which("squeue") and _may_be_requeued(folder):
        return JobState(True, "Slurm, which does not answer")
    return state


def _may_be_requeued(folder: RunFolder) -> bool:
    if folder.halt_request.exists():
        return False
    status = folder.summary()["status"]
    if status == "stopped":
        last = History(folder).last_event("requeue", "stopped")
        return last is not None and last["kind"] == "requeue"
    return bool(status == "running")
