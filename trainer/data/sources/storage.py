"""Files on a disk or in object storage. Credentials stay with fsspec, which finds them where the user keeps them."""

import glob
import io
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from ...errors import TokensError, UserError

PARALLEL_REQUESTS = 32  # each waits tens of milliseconds for its first byte
WILDCARD = re.compile(r"[*?[]")
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "hf": "huggingface_hub"}  # by protocol
_VERSION_KEYS = ("ETag", "md5Hash", "crc32c", "blob_id")  # S3, Google's store twice, and the hub
_RETRY_PAUSES = (0.2, 1, 2, 4, 8, 16)  # seconds
_BUFFER_BYTES = 2**23


@dataclass(frozen=True)
class RemoteFile:
    """An object in a store, as it was when it was listed."""

    url: str
    size: int
    version: str  # changes with the content

    def __str__(self) -> str:
        return self.url

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


File = Path | RemoteFile


def is_url(name: str) -> bool:
    return bool(re.match(r"[a-z][a-z0-9]*://", name))


def normalized_url(url: str) -> str:
    """The address as a run saves it, with file:// as a plain path. One that holds a secret is refused."""
    protocol, _, rest = url.partition("://")
    if protocol == "file":
        from fsspec.core import strip_protocol

        return str(strip_protocol(url))
    if protocol not in _PACKAGES:
        raise UserError(f"{protocol}:// cannot be read; use s3://, gs://, hf:// or file://, or download the data")
    has_login = protocol != "hf" and "@" in rest.partition("/")[0]  # on the hub, @ begins a revision
    has_query = re.search(r"\?[\w-]+=", rest)
    if has_login or has_query:
        raise UserError(f"a {protocol}:// address is saved with the run, so keep credentials in the environment")
    return url.rstrip("/")


def _filesystem(url: str) -> Any:
    import fsspec

    protocol = url.partition("://")[0]
    try:
        return fsspec.filesystem(protocol, use_listings_cache=False)
    except ImportError:
        raise UserError(f"{protocol}:// needs one more package: pip install {_PACKAGES[protocol]}") from None


@contextmanager
def _explaining_errors(url: str) -> Iterator[None]:
    """Turns whatever a store's client raises into an error that names the address."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # each client has its own kinds
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise TokensError(f"{url} cannot be read ({cause}); check the address and your credentials") from None


def _remote_file(url: str, info: dict[str, Any]) -> RemoteFile:
    version = next((info[key] for key in _VERSION_KEYS if info.get(key)), "")
    return RemoteFile(url, info["size"], str(version))


def file_at(name: str) -> File | None:
    """The file at that path or URL, or None if there is none."""
    if not is_url(name):
        return Path(name) if Path(name).is_file() else None
    with _explaining_errors(name):
        try:
            info = _filesystem(name).info(name)
        except FileNotFoundError:
            return None
    return _remote_file(name, info) if info["type"] == "file" else None


def files_under(root: str, pattern: str | None = None) -> dict[str, File]:
    """The files below a folder, or those that match, by their names from there. In order, without hidden ones."""
    files = _remote_files_under(root, pattern) if is_url(root) else _local_files_under(root, pattern)
    return {name: files[name] for name in sorted(files, key=lambda name: name.split("/"))}


def _local_files_under(root: str, pattern: str | None) -> dict[str, File]:
    names = glob.iglob(pattern or "**", root_dir=root, recursive=True)
    return {name: Path(root, name) for name in names if not os.path.isdir(os.path.join(root, name))}


def _remote_files_under(url: str, pattern: str | None) -> dict[str, File]:
    filesystem = _filesystem(url)
    with _explaining_errors(url):
        try:
            root = filesystem.info(url)["name"].rstrip("/")
            entries = filesystem.glob(f"{url}/{pattern}", detail=True) if pattern else filesystem.find(url, detail=True)
        except FileNotFoundError:
            return {}

    protocol = url.partition("://")[0]
    files: dict[str, File] = {}
    for path, info in entries.items():
        name = path.removeprefix(f"{root}/")
        is_file = info["type"] == "file" and not path.endswith("/")
        is_hidden = name.startswith(".") or "/." in name
        if is_file and not is_hidden:
            files[name] = _remote_file(f"{protocol}://{path}", info)
    return files


def size_of(file: File) -> int:
    return file.size if isinstance(file, RemoteFile) else file.stat().st_size


def version_of(file: File) -> str:
    """A string that changes when the file does: its hash in a store, or its time on a disk."""
    return file.version if isinstance(file, RemoteFile) else str(file.stat().st_mtime_ns)


def read_range(url: str, start: int, count: int) -> bytes:
    """Exactly those bytes of a remote object. A dropped connection is tried again."""
    with _explaining_errors(url):
        for pause in _RETRY_PAUSES:
            try:
                return _request_range(url, start, count)
            except (FileNotFoundError, PermissionError, UserError):
                raise
            except Exception:
                time.sleep(pause)
        return _request_range(url, start, count)


def _request_range(url: str, start: int, count: int) -> bytes:
    content = bytes(_filesystem(url).cat_file(url, start=start, end=start + count))
    if len(content) != count:
        raise OSError(f"{len(content):,} of {count:,} bytes came")
    return content


def read_at(file: File, start: int, count: int) -> bytes:
    """The `count` bytes from `start` on, or fewer if the file ends first."""
    if isinstance(file, RemoteFile):
        count = min(count, file.size - start)
        return read_range(file.url, start, count) if count > 0 else b""
    with file.open("rb", buffering=0) as opened:
        return os.pread(opened.fileno(), count, start)


class _RemoteReader(io.RawIOBase):
    """A remote object as a seekable file. Unlike fsspec's own, each of its reads is retried."""

    def __init__(self, file: RemoteFile) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._file.size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        content = read_at(self._file, self._position, len(buffer))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


def open_bytes(file: File) -> IO[bytes]:
    if isinstance(file, RemoteFile):
        return io.BufferedReader(_RemoteReader(file), _BUFFER_BYTES)
    return file.open("rb")
