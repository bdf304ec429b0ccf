"""Turns the signals that ask a job to stop into a question that its loops can ask."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ...trainer.run.folder import RunFolder


@contextmanager
def stop_on_signal(folder: RunFolder | None = None) -> Iterator[Callable[[], bool]]:
    """Yields whether a SIGTERM, a SIGUSR1 or Ctrl-C has come. A second Ctrl-C raises KeyboardInterrupt.

    SIGUSR1 is Slurm's warning of the time limit, and asks for a requeue of `folder`. A SIGHUP, from a terminal that
    has closed, changes nothing.
    """
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        if folder and number == signal.SIGUSR1:
            folder.requeue_request.touch()
        if number != signal.SIGHUP:
            received.append(number)

    in_main_thread = threading.current_thread() is threading.main_thread()  # no other may handle signals
    numbers = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP) if in_main_thread else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
