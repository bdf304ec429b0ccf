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


def release_held(folder: Path) -> None:
    """Delete the held checkpoints and the client's staging files, once all has been sent."""
    for path in (_held_in(folder), folder / "wandb" / "staging"):
        shutil.rmtree(path, ignore_errors=True)


class Artifacts:
    """Logs the checkpoints that wandb.checkpoints asks for.

    `logged` names those that earlier launches logged. With `resend`, those that are still held go again.
    """

    def __init__(self, folder: RunFolder, run: Any, logged: list[str], resend: bool) -> None:
        self._folder = folder
        self._run = run
        self._wanted = folder.config().wandb.checkpoints
        self.logged = list(logged)
        if resend:
            for held in sorted(_held_in(folder.path).glob("[0-9]*")):
                self._log(held)

    def _steps_due(self, last: bool) -> list[int]:
        steps = self._folder.checkpoint_steps()
        if self._wanted == "all":
            return steps
        if self._wanted == "last" and last and self._folder.summary()["status"] == "finished":
            return steps[-1:]
        return []

    def log_new(self, last: bool) -> None:
        """Log the checkpoints that are due and new. `last` says that the job has ended."""
        for step in self._steps_due(last):
            if step == 0:
                continue
            checkpoint = Checkpoint(self._folder.checkpoint(step))
            with suppress(FileNotFoundError, shutil.Error):  # it was retired meanwhile
                # The name has a hash, since a step may be saved again after a rewind.
                name = f"{step}-{hashlib.sha256(checkpoint.manifest().encode()).hexdigest()[:8]}"
                if name not in self.logged:
                    _held_in(self._folder.path).mkdir(parents=True, exist_ok=True)
                    held = checkpoint.copied_to(_held_in(self._folder.path) / name)
                    self._log(held.path)
                    self.logged.append(name)

    def _log(self, held: Path) -> None:
        step = int(held.name.partition("-")[0])
        artifact = client().Artifact(f"checkpoint-{self._run.id}", "model", metadata={"step": step})
        name = f"checkpoints/{self._folder.checkpoint(step).name}"
        artifact.add_dir(str(held), name, skip_cache=True, policy="immutable")
        for extra in _EXTRAS:
            if (self._folder.path / extra).exists():
                artifact.add_file(str(self._folder.path / extra), extra, skip_cache=True)
        self._run.log_artifact(artifact, aliases=[f"step-{step}"])
        if not self._run.offline:
            threading.Thread(target=_release_once_sent, args=(artifact, held), daemon=True).start()


def _release_once_sent(artifact: Any, held: Path) -> None:
    with suppress(Exception):  # whatever the server said; then it stays held
        artifact.wait()
        shutil.rmtree(held)
