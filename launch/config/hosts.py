"""launch.hosts: from a list or a host file to the names that ssh takes, and what follows for the other keys."""

import re
from pathlib import Path
from typing import Any

from ...trainer.errors import UserError
from .limits import RANKS
from .request import Values

_NAME = re.compile(r"\w[\w.@:%-]*")  # ssh would take a leading dash for an option
_MOST_BYTES = 2**20


def settle(launch: Values, has_own_nodes: bool) -> None:
    """Complete a config's `launch` section, in place. Hosts mean SSH, on all of them unless `has_own_nodes`."""
    hosts = launch["hosts"] = _names(launch.get("hosts"))
    if not hosts:
        if launch.get("engine") == "ssh":
            launch["engine"] = "local"
        return
    if launch.get("engine") == "slurm":
        raise UserError("launch.hosts is for SSH, and Slurm chooses its own nodes; leave out one of the two")
    launch["engine"] = "ssh"
    if not has_own_nodes:
        launch["nodes"] = len(hosts)


def _names(given: Any) -> list[str] | None:
    if not given:
        return None
    listed = given if isinstance(given, list | tuple) else _first_words(Path(str(given)).expanduser())
    names = list(dict.fromkeys(map(str, listed)))  # PBS names a host once for each of its cores
    if not 0 < len(names) <= RANKS:
        raise UserError(f"launch.hosts names {len(names):,} hosts, and must name from 1 to {RANKS:,}")
    for name in names:
        if not _NAME.fullmatch(name):
            raise UserError(
                f"launch.hosts has {name[:80]!r}, which is no HOST or USER@HOST. A host file has one on each line; "
                "ports and keys go in ~/.ssh/config"
            )
        if name.count(":") == 1:
            raise UserError(
                f"launch.hosts has {name!r}; name the host alone, with no count, and give any port in ~/.ssh/config"
            )
    return names


def _first_words(path: Path) -> list[str]:
    """The hosts in a file as MPI and DeepSpeed have it: `HOST slots=8`, with comments after a #."""
    if not path.is_file():
        raise UserError(f"launch.hosts: there is no file {path}; to name hosts, write launch.hosts=[a,b]")
    if path.stat().st_size > _MOST_BYTES:
        raise UserError(f"launch.hosts: {path} is over 1 MB, and so no host file")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"launch.hosts: {path} is not UTF-8; save it as that") from None

    hosts = []
    for number, line in enumerate(text.splitlines(), start=1):
        words = line.partition("#")[0].split()
        if any("=" not in word for word in words[1:]):
            raise UserError(f"launch.hosts: line {number} of {path} should be one host, with at most slots=N after it")
        hosts += words[:1]
    return hosts
