"""The terminal's view of a run: it follows the run folder, and draws on standard error."""

import io
import sys
import time
from typing import Any

from tqdm import tqdm

from ...trainer.run.folder import RunFolder
from ...trainer.run.recorder import BEGINNINGS
from ..terminal.output import forgiving_stderr, printable, say

_LINE_SECONDS = 15.0


class _Nowhere(io.TextIOBase):
    def write(self, text: str) -> int:
        return len(text)


class Console:
    def __init__(
        self,
        folder: RunFolder,
        steps: int,
        ramp_tokens: int | None = None,
        replay: bool = False,
        stop_after: int | None = None,
    ) -> None:
        """With a ramp, `ramp_tokens` is the run's length, from which its last step is projected."""
        self._ramp_tokens, self._stop_after = ramp_tokens, stop_after
        self._metrics, self._events = folder.metrics.from_now(), folder.events.from_now()
        if replay:
            self._metrics, self._events = folder.metrics, folder.events
        self._steps, self._printed, self._line_step = steps, -_LINE_SECONDS, None
        self._bar: tqdm | None = None
        self._losses: dict[str, str] = {}

    def refresh(self) -> None:
        """It keeps only the newest row that has each value, since a replay may be of millions."""
        newest: dict[str, dict[str, Any]] = {}
        for row in (row for row in self._metrics.new_rows() if "train/loss" in row):
            newest |= {key: row for key in ("step", "train/loss", "val/loss") if row.get(key) is not None}
        for event in self._events.new_rows():
            self._write(f"step {event['step']}: {event['message']}")
            if event["kind"] in BEGINNINGS:  # the last validation may be of steps that are now abandoned
                self._losses.pop("val", None)
                newest = {key: row for key, row in newest.items() if row["attempt"] >= event["attempt"]}
        for key, label in (("train/loss", "loss"), ("val/loss", "val")):
            if key in newest:
                self._losses[label] = f"{label} {newest[key][key]:.3f}"
        if newest:
            self._draw(newest["step"])

    def _write(self, line: str) -> None:
        if self._bar is not None:
            self._bar.clear()
        say(printable(line))

    def warn(self, message: str) -> None:
        self._write(f"warning: {message}")

    def _draw(self, row: dict[str, Any]) -> None:
        facts = ", ".join([*self._losses.values(), f"{row['perf/tokens_per_s']:,.0f} tokens/s"])
        if self._bar is None:
            self._bar = tqdm(
                total=self._steps,
                initial=row["step"],
                postfix=facts,
                bar_format="{percentage:3.0f}%|{bar}| {n}/{total}{postfix}, {remaining} left",
                dynamic_ncols=True,
                smoothing=0.05,
                miniters=0,
                mininterval=0.2,
                file=forgiving_stderr() if sys.stderr.isatty() else _Nowhere(),
            )
        if self._ramp_tokens:
            self._bar.total = row["step"] - (row["tokens"] - self._ramp_tokens) // row["noise/batch_tokens"]
        self._bar.total = min(self._bar.total, self._stop_after or self._bar.total)
        self._bar.set_postfix_str(facts, refresh=False)
        self._bar.update(row["step"] - self._bar.n)
        if time.monotonic() - self._printed > _LINE_SECONDS:
            self._print_line()

    def _print_line(self) -> None:
        """A log file gets whole lines, and few."""
        self._printed = time.monotonic()
        if self._bar is not None and self._line_step != self._bar.n and not sys.stderr.isatty():
            self._line_step = self._bar.n
            say(str(self._bar))

    def close(self) -> None:
        self.refresh()
        if self._bar is not None:
            self._print_line()
            self._bar.close()


def describe(summary: dict[str, Any]) -> str:
    """A run's summary, for people."""
    lines = [f"Status           {summary['status']} at step {summary['step']:,} of {summary['steps']:,}"]
    if summary.get("message"):
        lines.append(f"Cause            {summary['message']}")
    if summary.get("val_loss") is not None:
        lines.append(f"Validation loss  {summary['val_loss']:.4f} at step {summary['val_step']:,}")
    if summary.get("parent"):
        lines.append(f"Branched from    {summary['parent']}, at step {summary['parent_step']:,}")
    if scores := summary.get("tasks"):
        words = ", ".join(f"{key} {value:.4g}" for key, value in scores.items() if value is not None)
        lines.append(f"Tasks            {words} at step {summary['tasks_step']:,}")
    health = []
    if verdict := summary.get("verdict"):
        health += [verdict["headline"], *(detail for detail in verdict["details"] if detail != summary.get("message"))]
    if any(counts := [summary.get(key, 0) for key in ("spikes", "skipped_steps", "rewinds")]):
        health.append("spikes {}, skipped steps {}, rewinds {}".format(*counts))
    lines += [f"{'' if index else 'Health':17}{line}" for index, line in enumerate(health)]
    if (noise := summary.get("noise")) and noise["scale"]:
        band = f"{noise['low']:,.0f} to {noise['high']:,.0f}" if noise["high"] else f"over {noise['low']:,.0f}"
        band = band if noise["high"] or noise["low"] else "very uncertain"
        lines.append(
            f"Noise scale      {noise['scale']:,.0f} tokens ({band}) against a batch of {summary['batch_tokens']:,}; "
            "a proxy, see critical-batch"
        )
    if speed := summary.get("tokens_per_s"):
        mfu = "unknown for this device" if summary["mfu"] is None else f"{summary['mfu']:.1%}"
        lines.append(f"Speed            {speed:,.0f} tokens/s, MFU {mfu}")
    if summary.get("sample"):
        lines.append("Sample")
        lines += [f"  | {line}" for line in (summary["prompt"] + summary["sample"]).splitlines()]
    lines.append(f"Run folder       {summary['dir']}")
    return printable("\n".join(lines))
