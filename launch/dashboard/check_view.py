"""`widthwise check` as the page shows it, among the studies."""

from collections import Counter
from pathlib import Path
from typing import Any

from ...trainer import files
from ...trainer.checks.table import RESULTS, checks_for
from ...trainer.run.folder import RunFolder
from ...trainer.run.lines import Lines
from ..jobs.check_job import FILE, VERSION
from ..jobs.state import standing_now
from ..tools.check import summary_of


def checks_in(folder: Path) -> list[Path]:
    """The folders of the checks that were made there. They are hidden, so that a search for runs passes them over."""
    return sorted(
        path.parent for path in folder.glob(f".*/{FILE}") if not (path.is_symlink() or path.parent.is_symlink())
    )


def check_view(path: Path) -> dict[str, Any]:
    """The check's rows so far, under the keys of a study's view."""
    folder = RunFolder(path)
    rows = files.read_json(path / FILE, VERSION).get("checks")
    if rows:
        statuses = Counter(row["status"] for row in rows)
        state = "finished"
        outcome = next((status for status in ("failed", "warned") if statuses[status]), "passed")
        finding = summary_of(rows)
    else:
        run = standing_now(folder)
        rows = Lines(folder.logs / RESULTS).rows()
        state = outcome = run["state"] if run["alive"] else "killed"
        planned = len(checks_for(folder.config(), folder.corpus()))
        finding = f"{state.capitalize()}, with {len(rows)} of {planned} checks done."
    table = [[row["name"], row["status"], row["message"]] for row in rows]
    return {
        "kind": "check",
        "state": state,
        "outcome": outcome,
        "answered": outcome == "passed",
        "finding": [finding],
        "table": [["Check", "Status", "What was found"], *table] if table else None,
        "has_reasons": True,
        "facts": {},
        "runs": [],
    }
