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

_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "hf": "huggingface_hub"}
_VERSION_KEYS = ("ETag", "md5Hash", "crc32c", "blob_id")  # S3, Google's store twice, and the hub
_PAUSES = (0.2, 1, 2, 4, 8, 16)  # seconds before each new try
_BUFFER = 2**23
AT_ONCE = 32  # requests, since each waits tens of milliseconds for its first byte
PATTERN = re.compile(r"[*?[]")


@dataclass(frozen=True)
class RemoteFile:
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


def settled_url(url: str) -> str:
    """A file:// address becomes a path. One that holds a secret is refused, since a run saves its config."""
    protocol, _, rest = url.partition("://")
    if protocol == "file":
        from fsspec.core import strip_protocol

        return str(strip_protocol(url))
    if protocol not in _PACKAGES:
        raise UserError(f"{protocol}:// cannot be read; use s3://, gs://, hf:// or file://, or download the data")
    if (protocol != "hf" and "@" in rest.partition("/")[0]) or re.search(r"\?[\w-]+=", rest):
        raise UserError(f"a {protocol}:// address is saved with the run, so keep credentials in the environment")
    return url.rstrip("/")


def _system(url: str) -> Any:
    import fsspec

    protocol = url.partition("://")[0]
    try:
        return fsspec.filesystem(protocol, use_listings_cache=False)
    except ImportError:
        raise UserError(f"{protocol}:// needs one more package: pip install {_PACKAGES[protocol]}") from None


@contextmanager
def _reaching(url: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # each store's client has its own kinds
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise TokensError(f"{url} cannot be read ({cause}); check the address and your credentials") from None


def _remote(url: str, info: dict[str, Any]) -> RemoteFile:
    return RemoteFile(url, info["size"], str(next((info[key] for key in _VERSION_KEYS if info.get(key)), "")))


def file_at(name: str) -> File | None:
    if not is_url(name):
        return Path(name) if Path(name).is_file() else None
    with _reaching(name):
        try:
            info = _system(name).info(name)
        except FileNotFoundError:
            return None
    return _remote(name, info) if info["type"] == "file" else None


def _found_remotely(url: str, pattern: str | None) -> dict[str, File]:
    system, protocol = _system(url), url.partition("://")[0]
    with _reaching(url):
        try:
            root = system.info(url)["name"].rstrip("/")
            found = system.glob(f"{url}/{pattern}", detail=True) if pattern else system.find(url, detail=True)
        except FileNotFoundError:
            return {}
    files = {name: info for name, info in found.items() if info["type"] == "file" and not name.endswith("/")}
    return {name.removeprefix(f"{root}/"): _remote(f"{protocol}://{name}", info) for name, info in files.items()}


def found_under(root: str, pattern: str | None = None) -> dict[str, File]:
    """The files below a folder, or those that match, by their names from there. In order, without hidden ones."""
    if is_url(root):
        found = {name: file for name, file in _found_remotely(root, pattern).items() if "/." not in f"/{name}"}
    else:
        names = glob.iglob(pattern or "**", root_dir=root, recursive=True)
        found = {name: Path(root, name) for name in names if not os.path.isdir(os.path.join(root, name))}
    return {name: found[name] for name in sorted(found, key=lambda name: name.split("/"))}


def size_of(file: File) -> int:
    return file.size if isinstance(file, RemoteFile) else file.stat().st_size


def version_of(file: File) -> str:
    return file.version if isinstance(file, RemoteFile) else str(file.stat().st_mtime_ns)


def read_range(name: str, start: int, count: int) -> bytes:
    """Exactly those bytes of an object, through dropped connections."""

    def once() -> bytes:
        content = bytes(_system(name).cat_file(name, start=start, end=start + count))
        if len(content) != count:
            raise OSError(f"{len(content):,} of {count:,} bytes came")
        return content

    with _reaching(name):
        for pause in _PAUSES:
            try:
                return once()
            except (FileNotFoundError, PermissionError, UserError):
                raise
            except Exception:
                time.sleep(pause)
        return once()


def read_at(file: File, start: int, count: int) -> bytes:
    """Fewer bytes at the file's end."""
    if isinstance(file, RemoteFile):
        count = min(count, file.size - start)
        return read_range(file.url, start, count) if count > 0 else b""
    with file.open("rb", buffering=0) as opened:
        return os.pread(opened.fileno(), count, start)


class _Ranges(io.RawIOBase):
    def __init__(self, file: RemoteFile) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._at, os.SEEK_END: self._file.size}[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        content = read_at(self._file, self._at, len(buffer))
        buffer[: len(content)] = content
        self._at += len(content)
        return len(content)


def open_bytes(file: File) -> IO[bytes]:
    return io.BufferedReader(_Ranges(file), _BUFFER) if isinstance(file, RemoteFile) else file.open("rb")
