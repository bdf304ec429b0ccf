"""The process of one rank: `python -m widthwise.trainer.rank RUN_FOLDER LAUNCHER_PID`."""

import errno
import faulthandler
import gc
import os
import signal
import sys
import threading
import traceback
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from pathlib import Path

from . import process
from .blame import ATTENTION, suspect_of
from .config import Config
from .cost import hardware
from .errors import HardwareError, RunError, TokensError, UserError
from .fallback import MEMORY
from .run import phase
from .run.failure import HARDWARE, report_failure
from .run.folder import RunFolder
from .run.outage import report_waiting

_WRITER_LOCK_SECONDS = 10  # to wait for an earlier launch's rank 0 to let go of the folder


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
    """Join the other ranks and run the trainer. A full disk becomes a RunError that says what to do."""
    gc.disable()
    # Imported here, so that the signal handlers are in place during the seconds that torch takes to load.
    import torch

    from .data.sources import outages
    from .loop import Trainer
    from .parallel.world import join

    gc.freeze()  # what imports make lives for ever, so searching it for garbage only slows each restart
    gc.enable()
    process.configure_libraries(config)
    if config.launch.device == "cuda" or config.compile:  # a GPU compiles its document masks in any case
        _report_compiling()
    world = join(config.launch)

    def stop_requested() -> bool:
        return signalled.is_set() or (world.is_main and folder.stop_request.exists())

    def stop_is_asked_of_any() -> bool:
        return signalled.is_set() or folder.stop_request.exists()

    try:
        writer_lock = folder.locked("writer", wait=_WRITER_LOCK_SECONDS) if world.is_main else nullcontext()
        with writer_lock, outages.as_a_job(partial(report_waiting, folder), stop_is_asked_of_any):
            Trainer(config, folder, world, stop_requested).run()
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise RunError(f"the disk under {folder.path} is full; free some space, then resume") from error
        raise

    if world.size > 1:
        world.gather_bytes(b"")  # no rank may leave while another still needs it
        torch.distributed.destroy_process_group()


def _report(error: Exception, folder: RunFolder) -> None:
    """Tell the job why this rank failed, and what is to blame, if the error points to anything."""
    if isinstance(error, RunError | UserError):  # a restart would meet it again, unless it remakes the tokens
        report_failure(str(error), not isinstance(error, TokensError))
        return
    if isinstance(error, HardwareError):
        report_failure(str(error), False, HARDWARE, error.host)
        return

    message = f"{type(error).__name__}: {error}"
    suspect = None
    with suppress(Exception):  # the GPU may be past answering which kernel it prefers
        suspect = suspect_of(error)
        if suspect == ATTENTION:
            from .kernels import kernels_for

            config = folder.config()
            suspect = kernels_for(config, folder.corpus().is_masked(config.data))[0]
    if suspect is None:
        report_failure(message, False)
        return
    host = hardware.host_name()
    cause = "it ran out of memory" if suspect == MEMORY else message.partition("\n")[0]  # the log has all of it
    report_failure(f"rank {os.environ.get('RANK', 0)} on {host}: {cause}", False, suspect, host)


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
    process.end_with_the_job(int(sys.argv[2]))

    exit_code = 0
    try:
        _train(folder.config(), folder, signalled)
    except Exception as error:
        traceback.print_exc()
        _report(error, folder)
        exit_code = 1
    sys.stdout.flush()
    sys.stderr.flush()
    # An ordinary exit joins threads, and after a failure one may be waiting for a rank that is gone.
    os._exit(exit_code)


if __name__ == "__main__":
    main()
