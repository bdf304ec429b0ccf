"""Checkpoints as W&B artifacts. Each is held by hard links in the run folder until it is sent, and never copied."""

import hashlib
import shutil
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from ....trainer.checkpoint import Checkpoint
from ....trainer.run.folder import RunFolder
from .client import client

_EXTRAS = ("config.yaml", "data.json", "tokenizer/tokenizer.json", "tokenizer/tokenizer_config.json")


def _held_in(folder: Path) -> Path:
    return folder / "wandb" / "checkpoints"


def release(folder: Path) -> None:
    """Once all has been sent."""
    for path in (_held_in(folder), folder / "wandb" / "staging"):
        shutil.rmtree(path, ignore_errors=True)


class Artifacts:
    def __init__(self, folder: RunFolder, run: Any, logged: list[str], again: bool) -> None:
        """`again`: those that are still held may not have arrived."""
        self._folder, self._run, self.logged = folder, run, list(logged)
        self._wanted = folder.config().wandb.checkpoints
        for held in sorted(_held_in(folder.path).glob("[0-9]*")) if again else ():
            self._log(held)

    def log_new(self, last: bool) -> None:
        steps = self._folder.checkpoint_steps()
        if self._wanted != "all":
            is_due = self._wanted == "last" and last and self._folder.summary()["status"] == "finished"
            steps = steps[-1:] if is_due else []
        for step in filter(None, steps):
            checkpoint = Checkpoint(self._folder.checkpoint(step))
            with suppress(FileNotFoundError, shutil.Error):  # it was retired meanwhile
                # A step may be saved again after a rewind.
                mark = f"{step}-{hashlib.sha256(checkpoint.manifest().encode()).hexdigest()[:8]}"
                if mark not in self.logged:
                    _held_in(self._folder.path).mkdir(parents=True, exist_ok=True)
                    self._log(checkpoint.copied_to(_held_in(self._folder.path) / mark).path)
                    self.logged.append(mark)

    def _log(self, held: Path) -> None:
        step = int(held.name.partition("-")[0])
        artifact = client().Artifact(f"checkpoint-{self._run.id}", "model", metadata={"step": step})
        name = f"checkpoints/{self._folder.checkpoint(step).name}"
        artifact.add_dir(str(held), name, skip_cache=True, policy="immutable")
        for extra in (extra for extra in _EXTRAS if (self._folder.path / extra).exists()):
            artifact.add_file(str(self._folder.path / extra), extra, skip_cache=True)
        self._run.log_artifact(artifact, aliases=[f"step-{step}"])
        if not self._run.offline:
            threading.Thread(target=_release_once_sent, args=(artifact, held), daemon=True).start()


def _release_once_sent(artifact: Any, held: Path) -> None:
    with suppress(Exception):  # whatever the server said; then it stays held
        artifact.wait()
        shutil.rmtree(held)
