"""Token shards: flat little-endian files of ids, checksums, and a manifest that is written last."""

import bisect
import hashlib
import itertools
import math
import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from .... import files
from ....errors import TokensError, UserError
from ...sources import storage
from ...sources.readers.rows import beyond_vocabulary

VERSION = 1
IN_PLACE_VERSION = 2  # of a manifest that lists other trainers' files, where they lie
_CHATS_VERSION = 3  # of one of packed conversations, whose ids carry marks
MANIFEST = "manifest.json"
_CHECKSUMS, SUSPECT = "checksums", "suspect.json"
BLOCK = 1024  # tokens under one CRC-32: about a sequence, so that checking one reads little else


class Digest:
    """The SHA-256 of a stream of ids as uint32, and a file with the CRC-32 of each block of it."""

    def __init__(self, folder: Path) -> None:
        self._draft, self._hash, self._rest = folder / f"{_CHECKSUMS}.draft", hashlib.sha256(), b""
        self._draft.write_bytes(b"")

    def add(self, ids: np.ndarray) -> None:
        self._hash.update(content := ids.astype("<u4", copy=False).tobytes())
        content = self._rest + content
        whole = len(content) - len(content) % (4 * BLOCK)
        self._write(content[:whole])
        self._rest = content[whole:]

    def _write(self, content: bytes) -> None:
        with self._draft.open("ab") as file:
            file.write(_checksums(content))

    def finish(self) -> dict[str, Any]:
        """The manifest's keys."""
        self._write(self._rest)
        files.sync(self._draft)
        self._draft.replace(self._draft.with_name(_CHECKSUMS))
        return {"digest": self._hash.hexdigest(), "checksums": _CHECKSUMS}


def _checksums(content: bytes) -> bytes:
    view, size = memoryview(content), 4 * BLOCK
    return b"".join(zlib.crc32(view[at : at + size]).to_bytes(4, "little") for at in range(0, len(view), size))


class ShardWriter:
    def __init__(self, folder: Path, vocab_size: int, shard_tokens: int = 2**28, keep: int = 0) -> None:
        """Goes on after the first `keep` tokens of the folder's shards. Raises ValueError if it lacks them."""
        self.folder = folder
        self.dtype = "<u2" if vocab_size <= 2**16 else "<u4"
        self.tokens = 0
        self._shard_tokens = shard_tokens
        self._pending: list[np.ndarray] = []
        self._written = self._synced = 0
        (folder / MANIFEST).unlink(missing_ok=True)
        (folder / SUSPECT).unlink(missing_ok=True)
        self._digest = Digest(folder)
        for index, path in enumerate(sorted(folder.glob("*.bin"))):
            kept = min(max(0, keep - index * shard_tokens), shard_tokens) * np.dtype(self.dtype).itemsize
            if not kept:
                path.unlink()
                continue
            os.truncate(path, min(kept, path.stat().st_size))
            with path.open("rb") as file:
                while len(ids := np.fromfile(file, self.dtype, 2**22)):
                    self._digest.add(ids)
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
        self._digest.add(ids)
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
        content = {"dtype": self.dtype, "tokens": self.tokens, **self._digest.finish()}
        version = _CHATS_VERSION if "chats" in about else VERSION
        files.write_json(self.folder / MANIFEST, version, {**content, "shards": shards, **about})


class Shards:
    """A folder of shards as one long array. Raises OSError or ValueError if it is not whole.

    Each read is checked. It opens its file anew, so that any number of shards needs no more file descriptors.
    """

    def __init__(self, folder: Path, vocab_size: int | None = None, manifest: dict[str, Any] | None = None) -> None:
        self.folder = folder
        self.manifest = manifest or files.read_json(folder / MANIFEST, _CHATS_VERSION)
        self.shards, self.in_place = self.manifest["shards"], bool(self.manifest.get("in_place"))
        self._vocab_size = self.manifest.get("vocab_size", vocab_size)
        self.paths = [shard["file"] if self.in_place else str(folder / shard["file"]) for shard in self.shards]
        self._types = [np.dtype(shard.get("dtype") or self.manifest["dtype"]) for shard in self.shards]
        self.starts = [0, *itertools.accumulate(shard["tokens"] for shard in self.shards)]
        self.sums = str(folder / _CHECKSUMS) if self.manifest.get("checksums") else None
        self.is_remote = self.in_place and storage.is_url(self.paths[0])
        for index, path in enumerate(() if self.in_place else self.paths):
            if os.stat(path).st_size != self.shards[index]["tokens"] * self._types[index].itemsize:
                raise ValueError(f"{path} does not have the size that its manifest gives")

    def __len__(self) -> int:
        return self.starts[-1]

    def read(self, start: int, stop: int) -> np.ndarray:
        first, last = start - start % BLOCK, min(len(self), math.ceil(stop / BLOCK) * BLOCK)
        try:
            ids = self._unchecked(first, last)
            if self.sums:
                self._require_checksums(ids, first)
        except OSError as error:
            raise TokensError(f"the tokens cannot be read: {error}") from None
        if self._vocab_size and not self.sums:
            self._require_plausible(ids, first)
        return ids[start - first : stop - first]

    def blocks(self, stop: int | None = None) -> Iterator[np.ndarray]:
        """All of it, or its first `stop` tokens."""
        stop = len(self) if stop is None else stop
        return (self.read(start, min(start + 2**22, stop)) for start in range(0, stop, 2**22))

    def _shard_at(self, position: int) -> int:
        return bisect.bisect_right(self.starts, position) - 1

    def _unchecked(self, start: int, stop: int) -> np.ndarray:
        parts = [np.empty(0, np.int64)]
        while start < stop:
            index = self._shard_at(start)
            count, width = min(stop, self.starts[index + 1]) - start, self._types[index].itemsize
            offset = self.shards[index].get("offset", 0) + (start - self.starts[index]) * width
            parts.append(np.frombuffer(self._bytes(index, offset, count * width), self._types[index]))
            start += count
        return np.concatenate(parts, dtype=np.int64, casting="unsafe")

    def _bytes(self, index: int, offset: int, count: int) -> bytes:
        path = self.paths[index]
        if self.is_remote:
            return storage.read_range(path, offset, count)
        with open(path, "rb") as file:
            changed = self.in_place and str(os.fstat(file.fileno()).st_mtime_ns) != self.shards[index]["version"]
            file.seek(offset)
            if changed or len(content := file.read(count)) != count:
                raise TokensError(f"{path} has changed since its tokens were counted")
        return content

    def _require_checksums(self, ids: np.ndarray, first: int) -> None:
        found, descriptor = _checksums(ids.astype("<u4").tobytes()), os.open(str(self.sums), os.O_RDONLY)
        try:
            stored = os.pread(descriptor, len(found), 4 * first // BLOCK)
        finally:
            os.close(descriptor)
        if found != stored:
            block = next(at for at in range(0, len(found), 4) if found[at : at + 4] != stored[at : at + 4]) // 4
            raise self._corrupt(first + block * BLOCK, "its tokens do not match their checksum", BLOCK)

    def _require_plausible(self, ids: np.ndarray, first: int) -> None:
        """For tokens that have no checksums."""
        if len(ids) and (ids.min() < 0 or ids.max() >= self._vocab_size):
            at = int(np.flatnonzero((ids < 0) | (ids >= self._vocab_size))[0])
            if self.in_place:
                raise self._beyond(first + at, int(ids[at]))
            raise self._corrupt(first + at, f"it holds the id {ids[at]:,}, which the tokenizer lacks")
        blocks = ids[: len(ids) - len(ids) % BLOCK].reshape(-1, BLOCK)
        if not self.in_place and len(zeroed := np.flatnonzero(~blocks.any(axis=1))):
            raise self._corrupt(first + int(zeroed[0]) * BLOCK, "it holds a block of zeros")

    def _place(self, position: int) -> str:
        index = self._shard_at(position)
        return f"{self.paths[index]}, position {position - self.starts[index]:,}"

    def _beyond(self, position: int, token: int) -> UserError:
        error = beyond_vocabulary(self._place(position), token, self.manifest["vocab_size"])
        guessed = self.shards[self._shard_at(position)]["writer"] == "bare ids"
        return UserError(f"{error}, or see data.token_type and data.format") if guessed else error

    def _corrupt(self, position: int, why: str, span: int = 1) -> TokensError:
        """The place is noted, so that the next launch looks there and repairs it."""
        with suppress(OSError):
            files.write_json(self.folder / SUSPECT, VERSION, {"position": position})
        first, last = (self._shard_at(min(at, len(self) - 1)) for at in (position, position + span - 1))
        others = "".join(f" (or the start of {path})" for path in self.paths[first + 1 : last + 1][:3])
        repair = "The next launch, or the same command again, repairs it from its source"
        return TokensError(f"a token shard is corrupt: {self._place(position)}{others}: {why}. {repair}")

    def source_at(self, position: int) -> str:
        """The file that the token at `position` came from."""
        sources = self.manifest["sources"]
        return sources[bisect.bisect_right(sources, position, key=lambda source: source["start"]) - 1]["name"]
