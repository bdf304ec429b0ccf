"""The process of one rank: `python -m widthwise.trainer.rank RUN_FOLDER LAUNCHER_PID`."""

import errno
import faulthandler
import gc
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path

import psutil

from .config import Config
from .cost.memory import out_of_memory_advice
from .errors import RunError, TokensError, UserError
from .run import phase
from .run.failure import report_failure
from .run.folder import RunFolder

_PARENT_POLL_SECONDS = 0.5
_WRITER_LOCK_SECONDS = 10  # to wait for an earlier launch's rank 0 to let go of the folder


def _exit_with_parent(parent_id: int) -> None:
    """End this process when the launcher ends. A rank must not go on writing after its job is killed."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_id)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_PARENT_POLL_SECONDS)
    os._exit(1)


def _report_status_in(reports: Path) -> None:
    """Keep this rank's phase in that folder, and dump its stack there on SIGUSR2, even if the interpreter is stuck."""
    stem = f"{os.environ.get('RANK', 0)}-{os.getpid()}"
    phase.publish_at(reports / f"{stem}.phase")
    stack_file = os.open(reports / f"{stem}.stack", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.register(signal.SIGUSR2, stack_file)


def _report_compiling() -> None:
    """Report each compilation as a phase, so that it is not taken for a hang. Any step may compile, for minutes."""
    from torch._dynamo import on_compile_end, on_compile_start

    compiling = ExitStack()

    def begin(_: object) -> None:
        compiling.enter_context(phase.during(phase.Phase.COMPILING))

    on_compile_start(begin)
    on_compile_end(lambda _: compiling.close())


def _train(config: Config, folder: RunFolder, signalled: threading.Event) -> None:
    """Join the other ranks and run the trainer. A full disk or memory becomes a RunError that says what to do."""
    gc.disable()
    # Imported here, so that the signal handlers are in place during the seconds that torch takes to load.
    import torch

    from .loop import Trainer
    from .parallel.world import join

    gc.freeze()  # what imports make lives for ever, so searching it for garbage only slows each restart
    gc.enable()
    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    if config.launch.device == "cuda" or config.compile:  # a GPU compiles its document masks in any case
        _report_compiling()
    world = join(config.launch)

    def stop_requested() -> bool:
        return signalled.is_set() or (world.is_main and folder.stop_request.exists())

    try:
        writer_lock = folder.locked("writer", wait=_WRITER_LOCK_SECONDS) if world.is_main else nullcontext()
        with writer_lock:
            Trainer(config, folder, world, stop_requested).run()
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise RunError(f"the disk under {folder.path} is full; free some space, then resume") from error
        raise
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
            raise RunError(out_of_memory_advice(config)) from error
        raise

    if world.size > 1:
        world.gather_bytes(b"")  # no rank may leave while another still needs it
        torch.distributed.destroy_process_group()


def main() -> None:
    """Train as one rank, and exit with 0, or with 1 after reporting why it failed."""
    # A signal only asks for a stop. The ranks agree on it in their next step, and save before they leave.
    signalled = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: signalled.set())
    folder = RunFolder(Path(sys.argv[1]))

    def time_is_up(*_: object) -> None:
        folder.requeue_request.touch()
        signalled.set()

    signal.signal(signal.SIGUSR1, time_is_up)  # a scheduler's warning of its time limit
    if reports := os.environ.get(phase.REPORTS_VARIABLE):
        _report_status_in(Path(reports))
    launcher_id = int(sys.argv[2])
    threading.Thread(target=_exit_with_parent, args=(launcher_id,), daemon=True).start()

    exit_code = 0
    try:
        _train(folder.config(), folder, signalled)
    except Exception as error:
        traceback.print_exc()
        if isinstance(error, RunError | UserError):  # a restart would meet it again, unless it remakes the tokens
            report_failure(str(error), final=not isinstance(error, TokensError))
        else:
            report_failure(f"{type(error).__name__}: {error}", final=False)
        exit_code = 1
    sys.stdout.flush()
    sys.stderr.flush()
    # An ordinary exit joins threads, and after a failure one may be waiting for a rank that is gone.
    os._exit(exit_code)


if __name__ == "__main__":
    main()
