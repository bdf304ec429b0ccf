"""`widthwise upload`: sends to W&B the runs and studies that it lacks."""

import subprocess
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ...trainer.errors import RunError
from ...trainer.run.folder import RunFolder
from ..jobs.state import standing_now
from ..processes import python_module
from ..stored.find import DAMAGE, walk
from ..terminal.output import say
from ..views.wandb import artifacts, client_files
from ..views.wandb import client as wandb_client
from ..views.wandb import mirror as wandb_mirror
from ..views.wandb.account import default_entity


def _send_rows(folder: RunFolder) -> bool:
    command = python_module(wandb_mirror.__name__, str(folder.path), "--online")
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        say(done.stderr.strip()[-1000:])
    return not (done.returncode or wandb_mirror.was_cut_off(folder) or client_files.unsent(folder.path))


def _sync(folder: Path) -> bool:
    """Send the client's own files. It marks even what was refused as sent, so after a failure the marks are removed."""
    logs = client_files.unsent(folder)
    command = python_module("wandb", "sync", "--yes", "--include-online")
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
    artifacts.release_held(folder)
    return True


def _way_to_send(folder: Path, is_run: bool) -> Callable[[], bool] | None:
    """What sends that run or study, and says whether W&B took it all. None if there is nothing to send now."""
    if is_run:
        run = RunFolder(folder)
        try:
            if standing_now(run)["alive"]:
                say(f"{folder} is still running, so it is left for later")
                return None
            # `wandb sync` stops at a file that a kill tore, so such a run is sent from its own rows.
            if wandb_mirror.was_cut_off(run) or wandb_mirror.is_behind(run):
                return partial(_send_rows, run)
        except DAMAGE as error:
            say(f"warning: {folder} is left out: {error}")
            return None
    return partial(_sync, folder) if client_files.unsent(folder) else None


def upload(paths: Sequence[Path]) -> dict[str, Any]:
    """Send every run and study under `paths` that W&B lacks."""
    ways = {folder: _way_to_send(folder, is_run) for path in paths for folder, is_run in walk(path)}
    waiting = {folder: send for folder, send in ways.items() if send}
    if waiting:
        default_entity()  # to fail at once, if the user is not logged in
        wandb_client.client()
    for folder, send in waiting.items():
        if not send():
            raise RunError(f"W&B did not take all of {folder}; the same command tries again")
    return {"uploaded": [str(folder) for folder in waiting]}
