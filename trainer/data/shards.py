"""Token shards: flat little-endian files of ids, and a manifest that is written last."""

import bisect
import hashlib
import itertools
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from .. import files

VERSION = 1
MANIFEST = "manifest.json"


class ShardWriter:
    def __init__(self, folder: Path, vocab_size: int, shard_tokens: int = 2**28, keep: int = 0) -> None:
        """Goes on after the first `keep` tokens of the folder's shards. Raises ValueError if it lacks them."""
        self.folder = folder
        self.dtype = "<u2" if vocab_size <= 2**16 else "<u4"
        self.tokens = 0
        self._shard_tokens = shard_tokens
        self._digest = hashlib.sha256()
        self._pending: list[np.ndarray] = []
        self._written = self._synced = 0
        (folder / MANIFEST).unlink(missing_ok=True)
        for index, path in enumerate(sorted(folder.glob("*.bin"))):
            kept = min(max(0, keep - index * shard_tokens), shard_tokens) * np.dtype(self.dtype).itemsize
            if not kept:
                path.unlink()  # and not emptied, which would crash a job that has it mapped
                continue
            os.truncate(path, min(kept, path.stat().st_size))
            with path.open("rb") as file:
                while len(ids := np.fromfile(file, self.dtype, 2**22)):
                    self._digest.update(ids.astype("<u4").data)
                    self.tokens = self._written = self.tokens + len(ids)
        if self.tokens != keep:
            raise ValueError(f"{folder} holds {self.tokens} tokens, not {keep}")

    def add(self, ids: np.ndarray) -> None:
        self._pending.append(ids)
        self.tokens += len(ids)
        if self.tokens - self._written >= 2**20:
            self._flush()

    def _flush(self) -> None:
        ids = np.concatenate(self._pending or [np.empty(0)], dtype="<u4", casting="unsafe")
        self._pending = []
        self._digest.update(ids.data)
        while len(ids):
            shard, used = divmod(self._written, self._shard_tokens)
            part, ids = np.split(ids, [self._shard_tokens - used])
            with (self.folder / f"{shard:05}.bin").open("ab") as file:
                file.write(part.astype(self.dtype).data)
            self._written += len(part)

    def sync(self) -> int:
        """Put all that was added on the disk, and return its count."""
        self._flush()
        for index in range(self._synced // self._shard_tokens, math.ceil(self.tokens / self._shard_tokens)):
            files.sync(self.folder / f"{index:05}.bin")
        self._synced = self.tokens
        return self.tokens

    def finish(self, **about: Any) -> None:
        self.sync()
        shards = [
            {"file": f"{index:05}.bin", "tokens": min(self._shard_tokens, self.tokens - start)}
            for index, start in enumerate(range(0, self.tokens, self._shard_tokens))
        ]
        content = {"dtype": self.dtype, "tokens": self.tokens, "digest": self._digest.hexdigest()}
        files.write_json(self.folder / MANIFEST, VERSION, {**content, "shards": shards, **about})


class Shards:
    """A folder of shards as one long array. Raises OSError or ValueError if it is not whole."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = files.read_json(folder / MANIFEST, VERSION)
        self._dtype = np.dtype(self.manifest["dtype"])
        shards = self.manifest["shards"]
        self._paths = [folder / shard["file"] for shard in shards]
        self._starts = [0, *itertools.accumulate(shard["tokens"] for shard in shards)]
        self._maps: dict[int, np.ndarray] = {}
        for path, shard in zip(self._paths, shards, strict=True):
            if path.stat().st_size != shard["tokens"] * self._dtype.itemsize:
                raise ValueError(f"{path} does not have the size that its manifest gives")

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, stop: int) -> np.ndarray:
        parts = []
        while start < stop:
            index = bisect.bisect_right(self._starts, start) - 1
            parts.append(self._map(index)[start - self._starts[index] : stop - self._starts[index]])
            start += len(parts[-1])
        return np.concatenate(parts, dtype=np.int64)

    def _map(self, index: int) -> np.ndarray:
        if (mapped := self._maps.get(index)) is None:
            if len(self._maps) >= 512:  # each map holds a file descriptor
                self._maps = {}
            mapped = self._maps[index] = np.asarray(np.memmap(self._paths[index], self._dtype, "r"))
        return mapped

    def source_at(self, position: int) -> str:
        """The file that the token at `position` came from."""
        sources = self.manifest["sources"]
        return sources[bisect.bisect_right(sources, position, key=lambda source: source["start"]) - 1]["name"]
