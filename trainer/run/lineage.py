"""lineage.json: the run and the step that a branch began from, and the curve that led there."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from .. import files
from .lines import Row

VERSION = 1
NAME = "lineage.json"


@dataclass(frozen=True)
class Lineage:
    parent: str  # its folder, as it was then
    step: int
    tokens: int
    root: str  # the first run of the line
    changes: dict[str, list[object]] = field(default_factory=dict)  # key: [the parent's value, the branch's]
    curve: list[Row] = field(default_factory=list)  # thinned, and kept here since the parent may be deleted

    def write(self, run: Path) -> None:
        files.write_json(run / NAME, VERSION, asdict(self))


def lineage_of(run: Path) -> Lineage | None:
    return Lineage(**files.read_json(run / NAME, VERSION)) if (run / NAME).exists() else None
