"""One launch of a run's ranks on this machine, through Accelerate."""

import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from ..trainer import hardware
from ..trainer.config import LaunchConfig
from ..trainer.tracking.failure import Failure, failure_in
from ..trainer.tracking.folder import RunFolder

# Given so that the user's own default Accelerate config is not read.
_ACCELERATE_CONFIG = Path(__file__).with_name("accelerate.yaml")
_OUTER_JOB = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "PMI_", "OMPI_", "MV2_", "ACCELERATE_")


def rank_command(launch: LaunchConfig, program: list[str]) -> list[str]:
    """The command that runs `program`, a script or `-m MODULE` and its arguments, on every rank."""
    python = [sys.executable, "-P"]
    if launch.ranks == 1:
        return python + program
    # --multi_gpu is Accelerate's only way to start several ranks; ACCELERATE_USE_CPU makes them gloo's.
    options = f"--multi_gpu --num_processes {launch.ranks} --main_process_port 0".split()
    return [*python, "-m", "accelerate.commands.launch", "--config_file", str(_ACCELERATE_CONFIG), *options, *program]


def rank_environment(launch: LaunchConfig) -> dict[str, str]:
    environment = {key: value for key, value in os.environ.items() if not key.startswith(_OUTER_JOB)}
    environment["OMP_NUM_THREADS"] = str(launch.threads or max(1, hardware.cores() // launch.ranks))
    environment["PYTHONSAFEPATH"] = "1"  # a user's own files must not shadow modules
    if sys.platform == "linux":
        environment.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if launch.device == "cpu":
        environment |= {"ACCELERATE_USE_CPU": "true", "CUDA_VISIBLE_DEVICES": ""}
    return environment


class Ranks:
    """The running processes. Their output goes to logs/ranks.log."""

    def __init__(self, folder: RunFolder, launch: LaunchConfig, gpus: str | None = None) -> None:
        self.log = folder.logs / "ranks.log"
        self.failures: list[Failure] = []
        self._family: set[psutil.Process] = set()
        self._expected = launch.ranks if launch.ranks > 1 else 0
        program = ["-m", "widthwise.trainer.rank", str(folder.path), str(os.getpid())]
        self._process = subprocess.Popen(
            rank_command(launch, program),
            env=rank_environment(launch) | ({} if gpus is None else {"CUDA_VISIBLE_DEVICES": gpus}),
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
        # Noted now, because a killed launcher orphans them.
        if sum(process.is_running() for process in self._family) < self._expected:
            self._note_family()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(wait)
            return False
        return True

    def _note_family(self) -> None:
        """Each rank has a session of its own, so they are found by descent."""
        if self._process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                self._family.update(psutil.Process(self._process.pid).children(recursive=True))

    def end(self) -> None:
        """Kill whatever is left."""
        self._note_family()
        for process in self._family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.kill()
        self._process.wait()
        self._reader.join(5)

    def failure(self) -> Failure:
        """Why the ranks ended early. One rank's failure makes the others fail too, so the first counts."""
        default = Failure(f"a rank died (exit code {self._process.returncode})", final=False)
        return next((f for f in self.failures if f.final), self.failures[0] if self.failures else default)
