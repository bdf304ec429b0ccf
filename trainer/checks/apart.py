"""Runs one check in a process of its own, so that it may hang or crash, and leave the GPU unusable, to no harm.

The process is forked, which saves importing torch again. That is safe because this one never touches a GPU.
"""

import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import psutil

from .. import process
from ..blame import suspect_of
from ..fallback import MEMORY
from ..run.failure import HARDWARE
from .bench import Bench, UnderTest
from .result import Result
from .table import Check

_POLL_SECONDS = 0.1
_LONGEST_ERROR = 300


class _Broken(NamedTuple):
    """The result of a check that did not come to its end."""

    result: Result


def _in_words(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:_LONGEST_ERROR]}".rstrip(".")


def _of_error(error: Exception, under_test: UnderTest | None, bench: Bench) -> Result:
    suspect = suspect_of(error)
    what = under_test.what if under_test else "the device"
    if suspect == HARDWARE:
        return bench.result("failed", f"{what} raised {_in_words(error)}. Have the GPU looked at", HARDWARE)
    if suspect == MEMORY and not (under_test and under_test.suspect == MEMORY):
        return bench.result("not_checked", "the check ran out of memory. Is another program using the device?")
    if under_test is None:
        return bench.result("not_checked", f"the check itself broke, with {_in_words(error)}")
    if under_test.suspect == MEMORY and suspect != MEMORY:
        return bench.result("failed", f"{what} raised {_in_words(error)}", suspect)
    how = "ran out of memory" if suspect == MEMORY else f"raised {_in_words(error)}"
    return bench.result("failed", f"{what} {how}", under_test.suspect)


def _in_the_child(check: Check, bench: Bench, to_parent: Connection, parent_id: int) -> None:
    process.end_with(parent_id)
    announced: list[UnderTest | None] = [None]

    def announce(under_test: UnderTest | None) -> None:
        announced.append(under_test)
        to_parent.send(under_test)

    bench = replace(bench, announce=announce)
    try:
        process.configure_libraries(bench.config)
        module, _, function = check.function.partition(".")
        result = getattr(import_module(f".{module}", __package__), function)(bench)
    except Exception as error:
        traceback.print_exc()
        result = _Broken(_of_error(error, announced[-1], bench))
    sys.stdout.flush()
    sys.stderr.flush()
    to_parent.send(result)
    time.sleep(86400)  # until it is killed, since the other ranks may still be reading from its connections


def _unfinished(how: str, under_test: UnderTest | None, bench: Bench) -> Result:
    if under_test is None:
        return bench.result("not_checked", f"the check itself {how}")
    suspect = None if under_test.suspect == MEMORY else under_test.suspect
    return bench.result("failed", f"{under_test.what} {how}", suspect)


class Apart:
    """A check's process. `close` ends it, with all that it has started."""

    def __init__(self, check: Check, bench: Bench) -> None:
        self.has_broken = False  # whether it ended by an error or by its deadline
        self._bench = bench
        self._seconds = check.deadline(bench.config)
        self._from_child, to_parent = multiprocessing.Pipe(duplex=False)
        fork: Any = multiprocessing.get_context("fork")
        self._process = fork.Process(target=_in_the_child, args=(check, bench, to_parent, os.getpid()))
        self._process.start()
        to_parent.close()

    def result(self, is_pointless: Callable[[], bool]) -> Result | None:
        """Wait for its result, until its deadline. None if `is_pointless` says so first."""
        outcome = self._outcome(is_pointless)
        if isinstance(outcome, _Broken):
            self.has_broken = True
            return outcome.result
        return outcome

    def _outcome(self, is_pointless: Callable[[], bool]) -> Result | _Broken | None:
        deadline = time.monotonic() + self._seconds
        under_test = None
        while time.monotonic() < deadline:
            if not self._from_child.poll(_POLL_SECONDS):
                if is_pointless():
                    return None
                continue
            try:
                message = self._from_child.recv()
            except EOFError:
                return _Broken(self._of_a_crash(under_test))
            if isinstance(message, Result | _Broken):
                return message
            under_test = message
        return _Broken(_unfinished(f"hung for {self._seconds:g} s (check.deadline)", under_test, self._bench))

    def _of_a_crash(self, under_test: UnderTest | None) -> Result:
        self._process.join()
        code = self._process.exitcode
        if code == -signal.SIGKILL:
            return self._bench.result("not_checked", "the check was killed, perhaps for lack of host memory")
        cause = signal.Signals(-code).name if code < 0 else f"exit code {code}"
        return _unfinished(f"crashed with {cause}", under_test, self._bench)

    def close(self) -> None:
        with suppress(psutil.NoSuchProcess):
            for descendant in psutil.Process(self._process.pid).children(recursive=True):  # the compiler's workers
                with suppress(psutil.NoSuchProcess):
                    descendant.kill()
        self._process.kill()
        self._process.join(10)  # one that is stuck in the driver cannot be killed
