"""Checkpoints: one safetensors file a shard, state.json, and a manifest of sizes and hashes.

A checkpoint is written in a hidden folder that is renamed when whole, so a folder with a step's name is
either complete or was damaged later. Each file's header gives the first row of each tensor's part, so any
number of ranks can read what any other number wrote.
"""

import hashlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import safe_open

from .. import files
from ..batch.progress import Progress

if TYPE_CHECKING:  # only loading needs torch, and a launcher does without
    from torch import Tensor

    from ..parallel.world import World

VERSION = 1
_WEIGHTS_VERSION = 2  # of the manifest of one with weights alone, which a reader of version 1 would try to resume from
_MANIFEST = "manifest.json"
_STATE = "state.json"


def fingerprint(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return {"bytes": path.stat().st_size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


@dataclass(frozen=True)
class Checkpoint:
    """One checkpoint's folder. Nothing else knows the names of its files."""

    path: Path

    @property
    def exists(self) -> bool:
        return (self.path / _MANIFEST).is_file()

    def manifest(self) -> str:
        """It tells this checkpoint from any other, even one of the same step."""
        return (self.path / _MANIFEST).read_text()

    def state(self) -> dict[str, Any]:
        return files.read_json(self.path / _STATE, VERSION)

    def progress(self) -> Progress:
        return Progress(**self.state()["progress"])

    def shard(self, rank: int) -> Path:
        return self.path / f"shard-{rank:05}.safetensors"

    def draft(self) -> "Checkpoint":
        """Where it is written, before it is published."""
        return Checkpoint(self.path.with_name(f".{self.path.name}.partial"))

    def publish(self, shards: dict[str, Any], state: dict[str, Any]) -> None:
        """Complete the draft, given its shards' fingerprints by name, and rename it."""
        draft = self.draft().path
        files.write_json(draft / _STATE, VERSION, state)
        version = _WEIGHTS_VERSION if state.get("weights_only") else VERSION
        files.write_json(draft / _MANIFEST, version, {"files": {**shards, _STATE: fingerprint(draft / _STATE)}})
        files.sync(draft)
        draft.rename(self.path)
        files.sync(self.path.parent)

    def restate(self, state: dict[str, Any]) -> None:
        """Of a private copy. Both files are replaced, so one that it was linked from stays as it is."""
        files.write_json(self.path / _STATE, VERSION, state)
        listed = self._listed() | {_STATE: fingerprint(self.path / _STATE)}
        files.write_json(self.path / _MANIFEST, VERSION, {"files": listed})

    def corruption(self, world: "World | None" = None) -> str | None:
        """What is wrong with it, if anything. The ranks of `world` share the hashing and agree on the answer."""
        found, (rank, ranks) = "", (world.rank, world.size) if world else (0, 1)
        try:
            for name, expected in list(self._listed().items())[rank::ranks]:
                if not (self.path / name).is_file():
                    found = f"{name} is missing"
                elif (size := (self.path / name).stat().st_size) != expected["bytes"]:
                    found = f"{name} has {size:,} bytes, not {expected['bytes']:,}"
                elif fingerprint(self.path / name) != expected:
                    found = f"{name} does not match its hash"
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            found = f"{_MANIFEST} is missing or unreadable"
        findings = [text.decode() for text in world.gather_bytes(found.encode())] if world else [found]
        return "; ".join(sorted(set(findings) - {""})) or None

    def load(self, tensors: "dict[str, Tensor]") -> None:
        """Fill this rank's rows of each tensor, from whichever files hold them."""
        from .tensors import fill_from_shards

        fill_from_shards(tensors, [self.path / name for name in self._listed().keys() - {_STATE}], self.path)

    def copied_to(self, path: Path) -> "Checkpoint":
        """By hard links where it can. The copy outlives a live run's deleting the original."""
        copy = Checkpoint(path)
        if not path.exists():
            shutil.rmtree(copy.draft().path, ignore_errors=True)
            linkable = self.path.stat().st_dev == path.parent.stat().st_dev
            shutil.copytree(self.path, copy.draft().path, copy_function=os.link if linkable else shutil.copy2)
            copy.draft().path.rename(path)
        return copy

    def _listed(self) -> dict[str, Any]:
        return files.read_json(self.path / _MANIFEST, _WEIGHTS_VERSION)["files"]

    def shapes(self) -> dict[str, list[int]]:
        """Of its whole tensors, from the files' headers."""
        shapes: dict[str, list[int]] = {}
        for shard in self._listed().keys() - {_STATE}:
            with safe_open(self.path / shard, "np") as file:
                for name in file.keys():  # noqa: SIM118
                    rows, *rest = file.get_slice(name).get_shape()
                    shapes[name] = [rows + shapes.get(name, [0])[0], *rest]
        return shapes
