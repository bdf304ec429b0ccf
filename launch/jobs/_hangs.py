"""Whether the ranks hang, judged by the run's own pace, and which of them is stuck."""

import re
import time
from collections.abc import Callable
from typing import NamedTuple

from ...trainer.tracking.folder import RunFolder
from .._health.history import History

_START_SECONDS = 300  # allowed for imports and the first step, however short the timeout
_LEAST_SECONDS, _STEPS = 120.0, 20
_LONGER_CHORE = 5  # times as long is allowed for validation or a sample
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_IN_A_COLLECTIVE = re.compile(r"torch/distributed/|shards\.py:\d+ _reduce|torch/cuda/")
_UNBOUNDED = re.compile(r"checkpoint/\w+\.py|torch/_dynamo/convert_frame|torch/_inductor/(compile_fx|async_compile)")
_CHORE = re.compile(r"trainer/evaluate\.py")


class Stack(NamedTuple):
    """What a rank's main thread is doing."""

    rank: int
    host: str
    frames: str | None  # the innermost, and our own; none if it does not answer
    waits: bool  # for other ranks
    doing: str  # step, chore, or unbounded: saving, loading or compiling

    @classmethod
    def parsed(cls, rank: int, host: str, dump: str) -> "Stack":
        main_thread = dump.strip().rpartition("\n\n")[2]
        frames = [f"{file}:{line} {function}" for file, line, function in _FRAME.findall(main_thread)]
        if not frames:
            return cls(rank, host, None, False, "step")
        ours = [frame for frame in frames[1:] if re.search(r"/(trainer|model)/", frame) and "/torch/" not in frame]
        shown = " < ".join(frame.rpartition("/")[2] for frame in (frames[0], *ours[:4]))
        whole = "\n".join(frames)
        doing = "unbounded" if _UNBOUNDED.search(whole) else "chore" if _CHORE.search(whole) else "step"
        waits = bool(_IN_A_COLLECTIVE.search(frames[0])) or "_engine_run_backward" in frames[0]
        return cls(rank, host, shown[:400], waits or "saver.py" in shown, doing)


def culprit(stacks: list[Stack]) -> str:
    if silent := [one for one in stacks if one.frames is None]:
        return f"rank {silent[0].rank} on {silent[0].host} does not answer: it is stopped, or stuck in the kernel"
    stuck = [one for one in stacks if not one.waits]
    if not stuck and stacks:  # then one that waits where the others do not
        stuck = [one for one in stacks if 2 * sum(other.frames == one.frames for other in stacks) < len(stacks)]
    if stuck:
        others = f", and {len(stuck) - 1} more are stuck" if len(stuck) > 1 else ""
        return f"rank {stuck[0].rank} on {stuck[0].host} is in {stuck[0].frames}{others}"
    if not stacks:
        return "no rank had started"
    return f"every rank waits, so a GPU or the network is at fault; rank {stacks[0].rank} is in {stacks[0].frames}"


class Watchdog:
    """Of one launch of the ranks. `patience` stretches its limits, after a hang that may have been a long pause."""

    def __init__(self, folder: RunFolder, timeout: float, stacks: Callable[[], list[Stack]], patience: int = 1) -> None:
        self._folder, self._timeout, self._stacks, self._patience = folder, timeout, stacks, patience
        folder.heartbeat.touch()
        # The file's time is only compared with itself, because a file server's clock is not ours.
        self._beat, self._ticked = folder.heartbeat.stat().st_mtime_ns, time.monotonic()
        self._stepped, self._silence, self._longest, self._next_look = False, 0.0, 0.0, 0.0

    def _tick(self) -> None:
        """Time in which this process was suspended too, as by Slurm, does not count."""
        self._silence += min(5.0, time.monotonic() - self._ticked)
        self._ticked = time.monotonic()
        if self._beat != (beat := self._folder.heartbeat.stat().st_mtime_ns):
            self._longest = max(self._longest, self._silence if self._stepped else 0)
            self._beat, self._stepped, self._silence, self._next_look = beat, True, 0.0, 0.0

    def hang(self) -> str | None:
        self._tick()
        silence, most = self._silence, self._timeout if self._stepped else max(self._timeout, _START_SECONDS)
        if silence > most:
            return f"the ranks hung for {most:g} s (launch.timeout): {culprit(self._stacks())}"
        if not self._stepped or silence < max(_LEAST_SECONDS, self._next_look):
            return None
        step = History(self._folder).step_seconds()
        limit = self._patience * max(_LEAST_SECONDS, _STEPS * (step or most), 2 * self._longest)
        self._next_look = limit if silence < limit else silence + limit
        if silence < limit:
            return None
        stacks = self._stacks()
        doing = {one.doing for one in stacks} if all(one.frames for one in stacks) else set()
        self._tick()
        if self._silence < silence or "unbounded" in doing or ("chore" in doing and silence < _LONGER_CHORE * limit):
            return None
        return f"the ranks hung for {silence:.0f} s, where a step takes {step:.2g} s: {culprit(stacks)}"
