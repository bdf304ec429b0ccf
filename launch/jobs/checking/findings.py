"""What the checks have found before, so that a run need not repeat them.

It holds for one combination of versions, GPU and shapes. It is only a cache: if it is lost, the checks are made again.
"""

import hashlib
import os
import shutil
from contextlib import suppress
from importlib import metadata

from ....trainer import files
from ....trainer.checks.result import Result
from ....trainer.config import Config
from ....trainer.cost import hardware, measured
from ....trainer.run.corpus import Corpus
from ...stored.find import DAMAGE
from ..driver import first_card

_VERSION = 1
_MOST_PLACES = 100


def _key(config: Config, corpus: Corpus) -> str:
    versions = [metadata.version(name) for name in ("widthwise", "torch")]
    machine = first_card() if config.launch.device == "cuda" else hardware.device_name("cpu")
    compiler = [os.environ.get("CC"), os.environ.get("CXX"), shutil.which("gcc"), shutil.which("g++")]
    shapes = [measured.step_key(config), corpus.has_chats, config.train.micro_batch_size, config.train.avoid]
    return hashlib.sha256(repr((versions, machine, compiler, shapes)).encode()).hexdigest()[:24]


def fallbacks_in(results: list[Result]) -> list[list[str]]:
    """Each fast path that a check found at fault, with the cause."""
    return [[suspect, result.facts["cause"]] for result in results for suspect in result.fallbacks]


class Findings:
    """`fallbacks` hold on any node. `places` are the sets of nodes and GPUs whose hardware has passed."""

    def __init__(self, config: Config, corpus: Corpus) -> None:
        self._path = measured.folder() / f"found-{_key(config, corpus)}.json"
        self.fallbacks: list[list[str]] = []
        self.places: list[str] = []
        with suppress(*DAMAGE):
            stored = files.read_json(self._path, _VERSION)
            self.fallbacks, self.places = stored["fallbacks"], stored["places"]

    def note(self, results: list[Result], place: str, full: bool) -> None:
        """The full form has tried every fast path, so its word replaces what was known."""
        known = [] if full else self.fallbacks
        suspects = {suspect for suspect, _ in known}
        self.fallbacks = known + [[suspect, why] for suspect, why in fallbacks_in(results) if suspect not in suspects]
        self.places = [one for one in self.places if one != place][-_MOST_PLACES:]
        if all(result.status != "failed" or result.fallbacks for result in results):
            self.places.append(place)
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            files.write_json(self._path, _VERSION, {"fallbacks": self.fallbacks, "places": self.places})
