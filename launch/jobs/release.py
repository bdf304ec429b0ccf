"""Which Widthwise this is. A container or another host may have another one than the command that started the job.

Run as a module, it prints that.
"""

import hashlib
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from ... import launch, model, trainer
from ..terminal.output import show


@cache
def release() -> str:
    """The version, and a digest of the code, since two commits may have one version."""
    digest = hashlib.sha256()
    for package in (model, trainer, launch):
        for path in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(path.read_bytes())
    version = "unknown"
    with suppress(metadata.PackageNotFoundError):
        version = metadata.version("widthwise")
    return f"{version}+{digest.hexdigest()[:8]}"


def mismatch(where: str, found: str | None, expected: str | None) -> str | None:
    """A warning, if both are known and differ."""
    if not (found and expected) or found == expected:
        return None
    return (
        f"{where} has Widthwise {found}, and the command that started the job has {expected}. "
        "They may read the same settings differently; install one version in both"
    )


if __name__ == "__main__":
    show(release())
