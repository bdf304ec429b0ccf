"""The words with which a command that has started a run or a study ends."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

from ..processes import CLI
from ..studies.base.report import as_text, report_of
from ..studies.kinds import Result
from ..terminal.output import printable
from ..views.console import describe_summary
from .command import Outcome


def _dashboard_command(folder: str) -> str:
    root = Path(folder).parent
    program = ["widthwise"]
    if not shutil.which("widthwise"):  # as under `make train`, which activates no environment
        program = [sys.argv[0]] if Path(sys.argv[0]).name == "widthwise" else [sys.executable, "-m", CLI]
    where = [] if root == Path("runs").absolute() else [str(root)]
    return shlex.join([*program, "dashboard", *where])


def _begun(result: dict[str, Any]) -> Outcome:
    """Of a run or a study that goes on without this terminal."""
    job = result.get("slurm_id")
    folder = shlex.quote(result["dir"])
    lines = [
        f"Submitted as Slurm job {job}" if job else "Started, detached",
        f"To follow it     widthwise logs {folder}",
        f"To stop it       widthwise stop {folder}",
        f"To look at it    {_dashboard_command(result['dir'])}",
    ]
    return Outcome(result, printable("\n".join(lines)))


def outcome_of_run(summary: dict[str, Any]) -> Outcome:
    if "script" in summary:  # a dry run
        return Outcome(summary, summary["script"].rstrip())
    if summary["status"] == "running":
        return _begun(summary)
    lines = [describe_summary(summary)]
    if summary["status"] in ("stopped", "failed"):
        lines.append(f"To go on         widthwise resume {shlex.quote(summary['dir'])}")
    lines.append(f"To look at it    {_dashboard_command(summary['dir'])}")
    return Outcome(summary, "\n".join(lines), summary["status"] in ("finished", "stopped"))


def outcome_of_study(kind: str, result: Result) -> Outcome:
    """A study with no answer has not succeeded. One that has trained its target ends as that run does."""
    if result.get("status") == "running":
        return _begun(result)
    if isinstance(result.get("run"), dict):
        return outcome_of_run(result["run"])._replace(data=result)
    return Outcome(result, as_text(kind, result), report_of(kind, result).answered)
