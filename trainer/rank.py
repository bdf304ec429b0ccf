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


def _exit_with(parent_id: int) -> None:
    """A rank must not go on writing to a folder whose job was killed."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_id)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os._exit(1)


def _report_to(reports: Path) -> None:
    """Keep this rank's phase in that folder, and dump its stack there on SIGUSR2, even if the interpreter is stuck."""
    stem = f"{os.environ.get('RANK', 0)}-{os.getpid()}"
    phase.publish_at(reports / f"{stem}.phase")
    faulthandler.register(signal.SIGUSR2, os.open(reports / f"{stem}.stack", os.O_WRONLY | os.O_CREAT | os.O_APPEND))


def _report_compiling() -> None:
    """Any step may compile again, as when the batch grows, and that can take minutes."""
    from torch._dynamo import on_compile_end, on_compile_start

    compiling = ExitStack()

    def begin(_: object) -> None:
        compiling.enter_context(phase.during(phase.Phase.COMPILING))

    on_compile_start(begin)
    on_compile_end(lambda _: compiling.close())


def _train(config: Config, folder: RunFolder, signalled: threading.Event) -> None:
    gc.disable()
    # Imported here, so that the signal handlers stand before torch's seconds of loading.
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
        with folder.locked("writer", wait=10) if world.is_main else nullcontext():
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
    signalled = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: signalled.set())
    folder = RunFolder(Path(sys.argv[1]))

    def time_is_up(*_: object) -> None:
        folder.requeue_request.touch()
        signalled.set()

    signal.signal(signal.SIGUSR1, time_is_up)
    if reports := os.environ.get(phase.REPORTS_VARIABLE):
        _report_to(Path(reports))
    threading.Thread(target=_exit_with, args=(int(sys.argv[2]),), daemon=True).start()
    code = 0
    try:
        _train(folder.config(), folder, signalled)
    except Exception as error:
        traceback.print_exc()
        known = isinstance(error, RunError | UserError)
        final = known and not isinstance(error, TokensError)
        report_failure(str(error) if known else f"{type(error).__name__}: {error}", final=final)
        code = 1
    sys.stdout.flush()
    sys.stderr.flush()
    # An ordinary exit joins threads, and after a failure one may be waiting for a rank that is gone.
    os._exit(code)


if __name__ == "__main__":
    main()
