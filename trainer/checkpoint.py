"""Checkpoints: one safetensors file a shard, state.json, and a manifest of sizes and hashes.

A checkpoint is written in a hidden folder that is renamed when whole, so a folder with a step's name is
either complete or was damaged later. Each file's header gives the first row of each tensor's part, so any
number of ranks can read what any other number wrote.
"""

import hashlib
import json
import shutil
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from . import files, parallel
from .errors import RunError
from .optim.shards import local
from .tracking.folder import RunFolder
from .world import World

VERSION = 1
_MANIFEST = "manifest.json"
_STATE = "state.json"


def _fingerprint(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return {"bytes": path.stat().st_size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


class Saver:
    """Copies the state to host memory, and writes it while training goes on. One save at a time."""

    def __init__(self, folder: RunFolder, keep: int, world: World) -> None:
        self._folder, self._keep, self._world = folder, keep, world
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None

    def start(self, step: int, tensors: dict[str, Tensor], state: dict[str, Any], spare: Collection[int]) -> None:
        """Begin a save. Once it is whole, old checkpoints are deleted, but for the steps in `spare`."""
        self.wait()
        own = {name: t for name, t in tensors.items() if parallel.is_first_copy(t, self._world)}
        parts = {name: local(t).detach().to("cpu", copy=True) for name, t in own.items()}
        first_rows = {name: str(parallel.held_rows(t).start) for name, t in own.items()}
        self._pending = self._writer.submit(self._write, step, parts, first_rows, state, spare)

    def wait(self) -> None:
        """Block until the save in hand is whole, or raise why it failed."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def check(self) -> None:
        """Raise if the save in hand has failed."""
        if self._pending and self._pending.done():
            self.wait()

    def _write(
        self,
        step: int,
        parts: dict[str, Tensor],
        first_rows: dict[str, str],
        state: dict[str, Any],
        spare: Collection[int],
    ) -> None:
        final = self._folder.checkpoint(step)
        draft = final.with_name(f".{final.name}.partial")
        receipt: dict[str, Any] = {}
        try:
            draft.mkdir(parents=True, exist_ok=True)
            if parts:
                path = draft / f"shard-{self._world.rank:05}.safetensors"
                save_file(parts, path, metadata=first_rows)
                files.sync(path)
                receipt[path.name] = _fingerprint(path)
        except (OSError, SafetensorError) as error:
            receipt = {"error": str(error)}
        listed: dict[str, Any] = {}
        for theirs in self._world.gather_bytes(json.dumps(receipt).encode()):
            listed |= json.loads(theirs)
        failure = listed.get("error", "")
        if self._world.is_main:
            try:
                if not failure:
                    self._publish(draft, final, listed, state)
                    self._retire(spare)
            except OSError as error:
                failure = str(error)
            shutil.rmtree(draft, ignore_errors=True)
        if failure := self._world.gather_bytes(failure.encode())[0].decode():
            raise RunError(
                f"the checkpoint of step {step} could not be written: {failure}. Earlier checkpoints are "
                f"intact. Free space in {final.parent} or lower checkpoint.keep, then resume."
            )

    @staticmethod
    def _publish(draft: Path, final: Path, listed: dict[str, Any], state: dict[str, Any]) -> None:
        files.write_json(draft / _STATE, VERSION, state)
        files.write_json(draft / _MANIFEST, VERSION, {"files": {**listed, _STATE: _fingerprint(draft / _STATE)}})
        files.sync(draft)
        draft.rename(final)
        files.sync(final.parent)

    def _retire(self, spare: Collection[int]) -> None:
        for step in self._folder.checkpoint_steps()[: -self._keep]:
            if step not in spare:
                self._folder.delete_checkpoint(step)


def damage(path: Path, world: World) -> str | None:
    """What is wrong with a checkpoint, if anything. The ranks share the hashing and agree on the answer."""
    found = ""
    try:
        listed = files.read_json(path / _MANIFEST, VERSION)["files"]
        for name, expected in list(listed.items())[world.rank :: world.size]:
            if not (path / name).is_file():
                found = f"{name} is missing"
            elif (size := (path / name).stat().st_size) != expected["bytes"]:
                found = f"{name} has {size:,} bytes, not {expected['bytes']:,}"
            elif _fingerprint(path / name) != expected:
                found = f"{name} does not match its hash"
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        found = f"{_MANIFEST} is missing or unreadable"
    return "; ".join(sorted({text.decode() for text in world.gather_bytes(found.encode()) if text})) or None


def read_state(path: Path) -> dict[str, Any]:
    return files.read_json(path / _STATE, VERSION)


@torch.no_grad()
def load(path: Path, tensors: dict[str, Tensor]) -> None:
    """Fill this rank's rows of each tensor, from whichever files hold them."""
    filled = dict.fromkeys(tensors, 0)
    for file_name in files.read_json(path / _MANIFEST, VERSION)["files"].keys() - {_STATE}:
        with safe_open(path / file_name, "pt") as file:
            for name, first_row in file.metadata().items():
                if name not in tensors:
                    continue
                stored, first, held = file.get_slice(name), int(first_row), parallel.held_rows(tensors[name])
                start, stop = max(first, held.start), min(first + stored.get_shape()[0], held.stop)
                if start < stop:
                    local(tensors[name])[start - held.start : stop - held.start] = stored[start - first : stop - first]
                    filled[name] += stop - start
    if short := [name for name, rows in filled.items() if rows != len(parallel.held_rows(tensors[name]))]:
        raise RunError(f"{path} does not hold all of {short[0]}: it was saved from a different model")
