"""`widthwise upload`: sends to W&B the runs and studies that it lacks."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...trainer.errors import RunError
from ...trainer.run.folder import RunFolder
from ..jobs.state import standing_now
from ..stored.find import DAMAGE, walk
from ..terminal.output import say
from ..views.wandb import artifacts, client_files
from ..views.wandb import client as wandb_client
from ..views.wandb import mirror as wandb_mirror
from ..views.wandb.account import default_entity


def _needs_its_rows_sent(folder: RunFolder) -> bool | None:
    """`wandb sync` stops at a file that a kill tore, so such a run is sent from its own rows. None: leave it out."""
    try:
        if not standing_now(folder)["alive"]:
            return wandb_mirror.was_cut_off(folder) or wandb_mirror.is_behind(folder)
        say(f"{folder.path} is still running, so it is left for later")
    except DAMAGE as error:
        say(f"warning: {folder.path} is left out: {error}")
    return None


def _send_rows(folder: RunFolder) -> bool:
    command = [sys.executable, "-P", "-m", wandb_mirror.__name__, str(folder.path), "--online"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        say(done.stderr.strip()[-1000:])
    return not (done.returncode or wandb_mirror.was_cut_off(folder) or client_files.unsent(folder.path))


def _sync(folder: Path, logs: list[Path]) -> bool:
    """The client marks even what was refused as sent."""
    command = [sys.executable, "-P", "-m", "wandb", "sync", "--yes", "--include-online"]
    done = subprocess.run(
        [*command, *(str(log.parent) for log in logs)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        cwd=folder,
    )
    say((done.stdout + done.stderr).strip())
    if wandb_client.GAVE_UP.search(done.stdout + done.stderr) or client_files.unsent(folder):
        for log in logs:
            log.with_suffix(".wandb.synced").unlink(missing_ok=True)
        (folder / wandb_client.CUT_OFF).touch()
        return False
    (folder / wandb_client.CUT_OFF).unlink(missing_ok=True)
    artifacts.release(folder)
    return True


def upload(paths: Sequence[Path]) -> dict[str, Any]:
    """Every run and study under `paths` that W&B lacks."""
    waiting = {}
    for folder, is_run in (found for path in paths for found in walk(path)):
        by_rows = _needs_its_rows_sent(RunFolder(folder)) if is_run else False
        if by_rows or (by_rows is not None and client_files.unsent(folder)):
            waiting[folder] = by_rows
    if waiting:
        default_entity()
        wandb_client.client()
    for folder, by_rows in waiting.items():
        if not (_send_rows(RunFolder(folder)) if by_rows else _sync(folder, client_files.unsent(folder))):
            raise RunError(f"W&B did not take all of {folder}; the same command tries again")
    return {"uploaded": [str(folder) for folder in waiting]}
