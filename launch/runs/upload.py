"""`widthwise upload`: sends to W&B the runs and studies that it lacks."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...trainer.errors import RunError
from ...trainer.tracking.folder import RunFolder
from ..jobs.overview import standing_now
from ..stored import DAMAGE, walk
from ..terminal.output import say
from ..wandb import client as wandb_client
from ..wandb import mirror as wandb_mirror
from ..wandb.account import _default_entity


def _unsent(folder: Path) -> list[Path]:
    """The client leaves a mark beside each file that it has synced. An online launch may have been cut off."""
    logs = [log for log in sorted(folder.glob("wandb/*run-*/*.wandb")) if log.stat().st_size > wandb_client.HEADER]
    cut_off = (folder / wandb_client.CUT_OFF).exists()
    waiting = [log for log in logs if log.parent.name.startswith("offline-") or cut_off]
    return [log for log in waiting if not log.parent.is_symlink() and not log.with_suffix(".wandb.synced").exists()]


def _set_aside_unsent(folder: RunFolder) -> None:
    """`wandb sync` stops at a file that a kill tore, so the run is to be written again from its own rows."""
    wandb_mirror.start_over(folder)
    (aside := folder.path / "wandb" / "incomplete").mkdir(parents=True, exist_ok=True)
    for log in _unsent(folder.path):
        log.parent.rename(aside / log.parent.name)
    (folder.path / wandb_client.CUT_OFF).unlink()


def _caught_up(folder: RunFolder) -> bool:
    """Give the client the rows that a killed launch left out. Offline, so that they are sent after the earlier ones."""
    try:
        if standing_now(folder)["alive"]:
            say(f"{folder.path} is still running, so it is left for later")
            return False
        if cut_off := wandb_mirror.was_cut_off(folder):
            _set_aside_unsent(folder)
        if cut_off or wandb_mirror.is_behind(folder):
            command = [sys.executable, "-P", "-m", wandb_mirror.__name__, str(folder.path), "--offline"]
            subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    except (*DAMAGE, subprocess.CalledProcessError) as error:
        say(f"warning: {folder.path} is left out: {error}")
        return False
    return True


def upload(paths: Sequence[Path]) -> dict[str, Any]:
    """Every run and study under `paths` that W&B lacks."""
    waiting = {}
    for folder, is_run in (found for path in paths for found in walk(path)):
        if is_run and not _caught_up(RunFolder(folder)):
            continue
        if logs := _unsent(folder):
            waiting[folder] = logs
    if waiting:
        _default_entity()
        wandb_client.client()
    for folder, logs in waiting.items():
        command = [sys.executable, "-P", "-m", "wandb", "sync", "--yes", "--include-online"]
        subprocess.run(
            [*command, *(str(log.parent) for log in logs)], stdout=sys.stderr, stdin=subprocess.DEVNULL, cwd=folder
        )
        if _unsent(folder):
            raise RunError(f"W&B did not take all of {folder}; the same command tries again")
        (folder / wandb_client.CUT_OFF).unlink(missing_ok=True)
    return {"uploaded": [str(folder) for folder in waiting]}
