"""One launch of a run's ranks on this node, through Accelerate."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil

from ...trainer import locks
from ...trainer.config import LaunchConfig
from ...trainer.cost import hardware
from ...trainer.process import LOCK_VARIABLE
from ...trainer.run.failure import Failure, failure_in, likeliest_cause
from ...trainer.run.folder import RunFolder
from ...trainer.run.phase import REPORTS_VARIABLE, read_report
from ..processes import deaf_to, python_module
from . import container, flight_record, warm
from .network import Meeting, interface_towards
from .rank_status import RankStatus, place_in
from .schedulers import scheduler_for

_TRAINING, _CHECKING = "widthwise.trainer.rank", "widthwise._src.trainer.checks.rank"
_ANSWER_SECONDS = 1.0
_PLACING = ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
# The beginnings of the variables that would make our ranks take themselves for those of an enclosing job.
_OUTER_JOB = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "PMI_", "PMIX_", "OMPI_", "MV2_", "ACCELERATE_")


def rank_command(
    launch: LaunchConfig, program: list[str], meeting: Meeting | None = None, python: str | None = None
) -> list[str]:
    """The command that runs `program`, a script or `-m MODULE` and its arguments, on every rank of this node."""
    if launch.ranks == 1:
        return [*deaf_to("USR1", "HUP"), python or sys.executable, "-P", *program]
    address, port, node = meeting or ("127.0.0.1", 0, 0)
    # --multi_gpu is Accelerate's only way to start several ranks; ACCELERATE_USE_CPU makes them gloo's.
    options = f"--multi_gpu --num_processes {launch.ranks} --num_machines {launch.nodes} --machine_rank {node}"
    options += f" --main_process_ip {address} --main_process_port {port}"
    agent = python_module("widthwise.launch.jobs.agent", python=python)
    return [*deaf_to("USR1", "HUP"), *agent, *options.split(), *program]


def _site_chooses_nccls_interface() -> bool:
    """Whether one of NCCL's own config files does. A variable would overrule it."""
    for path in (os.environ.get("NCCL_CONF_FILE") or "~/.nccl.conf", "/etc/nccl.conf"):
        with suppress(OSError):
            if re.search(rb"^NCCL_SOCKET_IFNAME=", Path(path).expanduser().read_bytes(), re.MULTILINE):
                return True
    return False


# Defaults for ranks that compute on a CPU.
_FOR_A_CPU = {
    # OpenMP's threads spin for milliseconds while they wait for each other. Beside any busy process, they then keep the
    # thread that they wait for off its core. The first is for GNU's library, and the second for LLVM's and Intel's.
    "GOMP_SPINCOUNT": "2000",
    "KMP_BLOCKTIME": "0",
    # glibc would give a step's freed activations back to the system, and the next step would fault each page in again.
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
}


def rank_environment(launch: LaunchConfig, meeting: Meeting | None = None) -> dict[str, str]:
    environment = {key: value for key, value in os.environ.items() if not key.startswith(_OUTER_JOB)}
    environment["OMP_NUM_THREADS"] = str(launch.threads or max(1, hardware.cores() // (launch.nproc or 1)))
    environment["PYTHONSAFEPATH"] = "1"  # a user's own files must not shadow modules
    if interface := interface_towards(meeting.address if meeting else "127.0.0.1"):
        environment.setdefault("GLOO_SOCKET_IFNAME", interface)
        if not _site_chooses_nccls_interface():
            environment.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    if launch.device == "cpu":
        environment |= {"ACCELERATE_USE_CPU": "true", "CUDA_VISIBLE_DEVICES": ""}
        environment = _FOR_A_CPU | environment
    return environment


def _set_by_the_job(environment: dict[str, str]) -> dict[str, str]:
    """Those of the ranks' variables that place them, and are not just the user's."""
    return {name: value for name, value in environment.items() if os.environ.get(name) != value or name in _PLACING}


def _own_id(process: Any) -> int:
    """The id by which a process knows itself. In a container that may be another than the one seen from here."""
    with suppress(OSError, IndexError):
        return int(re.findall(r"NSpid:.*\s(\d+)\n", Path(f"/proc/{process.pid}/status").read_text())[0])
    return int(process.pid)


class Ranks:
    """The running processes. Their output goes to logs/ranks.log.

    They train or, given the arguments of a `check`, they make that.
    """

    def __init__(
        self,
        folder: RunFolder,
        launch: LaunchConfig,
        gpus: str | None = None,
        meeting: Meeting | None = None,
        check: list[str] | None = None,
    ) -> None:
        self.log = folder.logs / (f"ranks-{meeting.node}.log" if meeting and meeting.node else "ranks.log")
        self.failures: list[Failure] = []
        self._family: set[psutil.Process] = set()
        self._expected = (launch.nproc or 1) if launch.ranks > 1 else 0  # descendants; one rank is the process itself
        program = ["-m", _CHECKING if check else _TRAINING, str(folder.path), str(os.getpid()), *(check or ())]
        # A scheduler has put this whole process inside already.
        is_wrapped = container.is_asked_for(launch) and scheduler_for(launch).runs_here

        # A container may have a /tmp of its own, but it sees the run's folder.
        self._reports = Path(tempfile.mkdtemp(prefix=".widthwise-ranks-", dir=folder.logs if is_wrapped else None))
        own = {REPORTS_VARIABLE: str(self._reports)} | flight_record.environment(self._reports, folder.logs)
        environment = rank_environment(launch, meeting)
        if gpus is not None:
            environment["CUDA_VISIBLE_DEVICES"] = gpus

        command = rank_command(launch, program, meeting, launch.python if is_wrapped else None)
        forked = None
        self._lock = ExitStack()
        if is_wrapped:
            self._lock.enter_context(locks.held(self._reports / "lock", wait=0))
            own[LOCK_VARIABLE] = str(self._reports / "lock")
            command = container.around_ranks(launch, folder.path, command, _set_by_the_job(environment | own))
        elif (workers := warm.in_use.get()) and launch.ranks == 1 and not check:
            forked = workers.fork(program, environment, own, needs_transformers=bool(folder.config().model.config))
        self._process = forked or subprocess.Popen(
            command,
            env=environment | own,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C is the job's to handle, not the launcher's
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        for line in self._process.stdout or ():
            if failure := failure_in(line):
                self.failures.append(failure)
            with suppress(OSError), self.log.open("ab") as log:  # a full disk must not block the pipe
                log.write(line)

    def running(self, wait: float) -> bool:
        """Whether they still run after `wait` seconds."""
        # Noted now, because a killed launcher orphans them.
        if sum(process.is_running() for process in self._family) < self._expected:
            self._note_family()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(wait)
            return False
        return True

    @property
    def succeeded(self) -> bool:
        return self._process.returncode == 0

    def _note_family(self) -> None:
        """Each rank has a session of its own, so they are found by descent."""
        if self._process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                self._family.update(psutil.Process(self._process.pid).children(recursive=True))

    def statuses(self) -> list[RankStatus]:
        """Ask this node's ranks what they are doing. The logs get their whole stacks, and NCCL's flight records."""
        flight_record.fetch(self._reports, self.log.parent)
        self._note_family()
        processes: dict[int, Any] = {_own_id(process): process for process in (*self._family, self._process)}
        dumps = {}
        for path in self._reports.glob("*.stack"):
            rank, pid = map(int, path.stem.split("-"))
            dumps[rank] = path
            path.write_bytes(b"")
            with suppress(psutil.NoSuchProcess, KeyError):
                processes[pid].send_signal(signal.SIGUSR2)
        time.sleep(_ANSWER_SECONDS)

        statuses = []
        for rank, path in sorted(dumps.items()):
            dump = path.read_text(errors="replace")
            report = read_report(path.with_suffix(".phase"))
            statuses.append(RankStatus(rank, hardware.host_name(), report.phase, report.position, place_in(dump)))
            with suppress(OSError), self.log.open("a") as log:
                log.write(f"The stack of rank {rank}:\n{dump or 'It does not answer.'}\n")
        return statuses

    def end(self) -> None:
        """Kill whatever is left."""
        self._note_family()
        for process in self._family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.kill()
        self._process.wait()
        self._lock.close()
        self._reader.join(5)
        shutil.rmtree(self._reports, ignore_errors=True)

    def failure(self) -> Failure:
        """Why the ranks ended early."""
        unexplained = Failure(f"a rank died (exit code {self._process.returncode})", final=False)
        return likeliest_cause([*self.failures, unexplained])
