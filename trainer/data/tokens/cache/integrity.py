"""Whether a folder of shards can be trained on. Reads check themselves, so this makes no pass over a large one."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from .... import files
from ....errors import TokensError
from ...sources import storage
from .folders import claimed
from .shards import MANIFEST, SUSPECT, VERSION, Digest, Shards

QUICK_TOKENS = 2**25  # a pass over this many takes a fraction of a second
DAMAGE = (OSError, ValueError, KeyError, TypeError, IndexError, TokensError)


def suspect_position(folder: Path) -> int | None:
    """Where a read has failed its check."""
    with suppress(OSError, ValueError, KeyError):
        return int(files.read_json(folder / SUSPECT, VERSION)["position"])
    return None


def _is_unchanged(shard: dict[str, Any]) -> bool:
    file = storage.file_at(shard["file"])
    return bool(file and (storage.size_of(file), storage.version_of(file)) == (shard["bytes"], shard["version"]))


def _add_checksums(folder: Path) -> None:
    """To shards of the first release, once their SHA-256 has shown that they are as they were written."""
    with claimed(folder, "checksums"):
        if (shards := Shards(folder)).sums:
            return
        digest = Digest(folder)
        for ids in shards.blocks():
            digest.add(ids)
        if (found := digest.finish())["digest"] != shards.manifest["digest"]:
            names = shards.paths[0] if len(shards.paths) == 1 else f"one of those in {folder}"
            raise TokensError(f"a token shard is corrupt: {names}: the tokens do not match their digest")
        files.write_json(folder / MANIFEST, VERSION, shards.manifest | found)


def _check(folder: Path, verify: bool) -> None:
    shards, suspect = Shards(folder), suspect_position(folder)
    if shards.in_place:
        with ThreadPoolExecutor(storage.AT_ONCE if shards.is_remote else 1) as pool:
            for path, same in zip(shards.paths, pool.map(_is_unchanged, shards.shards), strict=True):
                if not same:
                    raise TokensError(f"{path} has changed, or is gone")
    elif not shards.sums and (verify or suspect is not None or len(shards) <= QUICK_TOKENS):
        with suppress(OSError):  # the cache may be read-only
            _add_checksums(folder)
    elif verify:
        for _ in shards.blocks():
            pass
    if shards.sums:
        Path(shards.sums).stat()
    if suspect is not None:
        shards.read(suspect, suspect + 1)
        with suppress(OSError):
            (folder / SUSPECT).unlink()


def fault_in(folder: Path, verify: bool = False) -> str | None:
    """`verify` reads all of it."""
    if not (folder / MANIFEST).exists():
        return f"the token shards in {folder} are gone"
    try:
        _check(folder, verify)
    except DAMAGE as error:
        return str(error) if isinstance(error, TokensError) else f"the token shards in {folder} are corrupt: {error}"
    return None
