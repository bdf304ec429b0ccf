"""Token shards: flat little-endian files of ids, and a manifest that is written last. See docs/reference/formats.md."""

import bisect
import itertools
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from .... import files
from ....errors import TokensError, UserError
from ...sources import storage
from ...sources.readers.rows import beyond_vocabulary_error, first_beyond_vocabulary
from ...sources.readers.token_files import BARE_IDS
from ...sources.stores import PARALLEL_REQUESTS, RemoteFile
from .checksums import BLOCK, CHECKSUMS, Digest, first_bad_block

# A manifest has the lowest version that can describe its shards.
VERSION = 1
IN_PLACE_VERSION = 2  # it lists other trainers' files, where they lie
_CHATS_VERSION = 3  # the shards hold packed conversations, whose ids carry marks
_NEWEST_VERSION = _CHATS_VERSION

MANIFEST = "manifest.json"
SUSPECT = "suspect.json"  # where a read failed its check
_FLUSH_TOKENS = 2**20
_CHUNK_TOKENS = 2**22  # that a pass over all the shards holds at a time


def shard_name(index: int) -> str:
    return f"{index:05}.bin"


class ShardWriter:
    """Appends ids to a folder's shards. The folder counts as made once `finish` has written its manifest."""

    def __init__(self, folder: Path, vocab_size: int, shard_tokens: int = 2**28, keep: int = 0) -> None:
        """Goes on after the first `keep` tokens of the folder's shards. Raises ValueError if it lacks them."""
        self.folder = folder
        self.dtype = "<u2" if vocab_size <= 2**16 else "<u4"
        self._shard_tokens = shard_tokens
        (folder / MANIFEST).unlink(missing_ok=True)
        (folder / SUSPECT).unlink(missing_ok=True)
        self._digest = Digest(folder)

        self.tokens = self._truncate(keep)  # how many have been added,
        self._written = self.tokens  # how many of those are in the files,
        self._synced = 0  # and how many of those are known to be on the disk
        self._pending: list[np.ndarray] = []
        if self.tokens != keep:
            raise ValueError(f"{folder} holds {self.tokens} tokens, not {keep}")

    def _truncate(self, keep: int) -> int:
        """Cut the shards down to at most `keep` tokens, add those to the digest, and return how many there are."""
        tokens = 0
        for index, path in enumerate(sorted(self.folder.glob("*.bin"))):
            keep_here = min(keep - index * self._shard_tokens, self._shard_tokens)
            if keep_here <= 0:
                path.unlink()
                continue
            os.truncate(path, min(keep_here * np.dtype(self.dtype).itemsize, path.stat().st_size))
            with path.open("rb") as file:
                while True:
                    ids = np.fromfile(file, self.dtype, _CHUNK_TOKENS)
                    if len(ids) == 0:
                        break
                    self._digest.add(ids)
                    tokens += len(ids)
        return tokens

    def add(self, ids: np.ndarray) -> None:
        self._pending.append(ids)
        self.tokens += len(ids)
        if self.tokens - self._written >= _FLUSH_TOKENS:
            self._flush()

    def _flush(self) -> None:
        if not self._pending:
            return
        ids = np.concatenate(self._pending, dtype="<u4", casting="unsafe")
        self._pending = []
        self._digest.add(ids)
        while len(ids):
            index, used = divmod(self._written, self._shard_tokens)
            fitting = ids[: self._shard_tokens - used]
            with (self.folder / shard_name(index)).open("ab") as file:
                file.write(fitting.astype(self.dtype).data)
            self._written += len(fitting)
            ids = ids[len(fitting) :]

    def sync(self) -> int:
        """Put all that was added on the disk, and return its count."""
        self._flush()
        for index in range(self._synced // self._shard_tokens, math.ceil(self.tokens / self._shard_tokens)):
            files.sync(self.folder / shard_name(index))
        self._synced = self.tokens
        return self.tokens

    def finish(self, **about: Any) -> None:
        """Write the manifest, with `about` as further entries."""
        self.sync()
        shards = [
            {"file": shard_name(index), "tokens": min(self._shard_tokens, self.tokens - start)}
            for index, start in enumerate(range(0, self.tokens, self._shard_tokens))
        ]
        manifest = {"dtype": self.dtype, "tokens": self.tokens, **self._digest.finish(), "shards": shards, **about}
        version = _CHATS_VERSION if "chats" in about else VERSION
        files.write_json(self.folder / MANIFEST, version, manifest)


class Shards:
    """A folder of shards as one long array. Raises OSError or ValueError if it is not whole.

    Each read is checked. It opens its file anew, so that any number of shards needs no more file descriptors.
    """

    def __init__(self, folder: Path, vocab_size: int | None = None, manifest: dict[str, Any] | None = None) -> None:
        self.folder = folder
        self.manifest = manifest or files.read_json(folder / MANIFEST, _NEWEST_VERSION)
        self.in_place = bool(self.manifest.get("in_place"))  # the shards are the user's own token files
        self.checksums_path = str(folder / CHECKSUMS) if self.manifest.get("checksums") else None
        self._vocab_size = self.manifest.get("vocab_size", vocab_size)

        # Each of these has an item for each shard. `starts` has the total at its end, too.
        self.shards = self.manifest["shards"]
        self.paths = [shard["file"] if self.in_place else str(folder / shard["file"]) for shard in self.shards]
        self._dtypes = [np.dtype(shard.get("dtype") or self.manifest["dtype"]) for shard in self.shards]
        self.starts = [0, *itertools.accumulate(shard["tokens"] for shard in self.shards)]

        self.is_remote = self.in_place and storage.is_url(self.paths[0])
        if not self.in_place:
            for shard, path, dtype in zip(self.shards, self.paths, self._dtypes, strict=True):
                if os.stat(path).st_size != shard["tokens"] * dtype.itemsize:
                    raise ValueError(f"{path} does not have the size that its manifest gives")

    def __len__(self) -> int:
        return self.starts[-1]

    @property
    def parallel_reads(self) -> int:
        """How many threads are worth reading with."""
        return PARALLEL_REQUESTS if self.is_remote else 1

    def read(self, start: int, stop: int) -> np.ndarray:
        """The ids in [start, stop), as int64. Raises TokensError if they are corrupt."""
        # Checks are by the block, so whole blocks are read.
        blocks_start = start - start % BLOCK
        blocks_stop = min(len(self), math.ceil(stop / BLOCK) * BLOCK)
        try:
            ids = self._unchecked(blocks_start, blocks_stop)
            if self.checksums_path:
                bad_block = first_bad_block(self.checksums_path, ids, blocks_start)
                if bad_block is not None:
                    raise self._report_corruption(bad_block, "its tokens do not match their checksum", length=BLOCK)
        except OSError as error:
            raise TokensError(f"the tokens cannot be read: {error}") from None
        if self._vocab_size and not self.checksums_path:
            self._require_plausible(ids, blocks_start, self._vocab_size)
        return ids[start - blocks_start : stop - blocks_start]

    def chunks(self, stop: int | None = None) -> Iterator[np.ndarray]:
        """All the ids, or the first `stop`, a few million at a time."""
        if stop is None:
            stop = len(self)
        for start in range(0, stop, _CHUNK_TOKENS):
            yield self.read(start, min(start + _CHUNK_TOKENS, stop))

    def source_at(self, position: int) -> str:
        """The file that the token at `position` came from."""
        sources = self.manifest["sources"]
        index = bisect.bisect_right(sources, position, key=lambda source: source["start"]) - 1
        return sources[index]["name"]

    def _shard_at(self, position: int) -> int:
        return bisect.bisect_right(self.starts, position) - 1

    def _unchecked(self, start: int, stop: int) -> np.ndarray:
        """The ids in [start, stop), from however many shards they lie in."""
        parts = [np.empty(0, np.int64)]
        while start < stop:
            index = self._shard_at(start)
            dtype = self._dtypes[index]
            count = min(stop, self.starts[index + 1]) - start
            header_bytes = self.shards[index].get("offset", 0)
            offset = header_bytes + (start - self.starts[index]) * dtype.itemsize
            parts.append(np.frombuffer(self._read_bytes(index, offset, count * dtype.itemsize), dtype))
            start += count
        return np.concatenate(parts, dtype=np.int64, casting="unsafe")

    def _read_bytes(self, index: int, offset: int, count: int) -> bytes:
        path = self.paths[index]
        if self.is_remote:
            shard = self.shards[index]
            return storage.read_at(RemoteFile(path, shard["bytes"], shard["version"]), offset, count)
        with open(path, "rb") as file:
            was_touched = self.in_place and str(os.fstat(file.fileno()).st_mtime_ns) != self.shards[index]["version"]
            file.seek(offset)
            content = file.read(count)
        if was_touched or len(content) != count:
            raise TokensError(f"{path} has changed since its tokens were counted")
        return content

    def _require_plausible(self, ids: np.ndarray, start: int, vocab_size: int) -> None:
        """Where there are no checksums, look for the usual damage: ids out of range, and blocks of zeros."""
        index = first_beyond_vocabulary(ids, vocab_size)
        if index is not None:
            if self.in_place:
                raise self._wrong_tokenizer_error(start + index, int(ids[index]))
            raise self._report_corruption(start + index, f"it holds the id {ids[index]:,}, which the tokenizer lacks")
        if self.in_place:  # whose zeros may be padding
            return
        blocks = ids[: len(ids) - len(ids) % BLOCK].reshape(-1, BLOCK)
        zeroed = np.flatnonzero(~blocks.any(axis=1))
        if len(zeroed):
            raise self._report_corruption(start + int(zeroed[0]) * BLOCK, "it holds a block of zeros")

    def describe(self, position: int) -> str:
        """The file that a position lies in, and where."""
        index = self._shard_at(position)
        return f"{self.paths[index]}, position {position - self.starts[index]:,}"

    def _wrong_tokenizer_error(self, position: int, token: int) -> UserError:
        error = beyond_vocabulary_error(self.describe(position), token, self.manifest["vocab_size"])
        if self.shards[self._shard_at(position)]["writer"] == BARE_IDS:
            return UserError(f"{error}, or see data.token_type and data.format")
        return error

    def _report_corruption(self, position: int, why: str, length: int = 1) -> TokensError:
        """Note the place, so that the next launch looks there and repairs it, and return the error to raise."""
        with suppress(OSError):
            files.write_json(self.folder / SUSPECT, VERSION, {"position": position})
        # A block may reach into the next shards, and the fault may lie there.
        first_shard = self._shard_at(min(position, len(self) - 1))
        last_shard = self._shard_at(min(position + length - 1, len(self) - 1))
        later_paths = self.paths[first_shard + 1 : last_shard + 1]
        others = "".join(f" (or the start of {path})" for path in later_paths[:3])
        repair = "The next launch, or the same command again, repairs it from its source"
        if self.in_place:
            repair = "Put back a good copy of that file"
        return TokensError(f"a token shard is corrupt: {self.describe(position)}{others}: {why}. {repair}")
