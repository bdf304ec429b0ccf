"""The process of one rank of a check: `python -m ...checks.rank RUN_FOLDER LAUNCHER_PID short|full GRACE_SECONDS`.

The ranks go through the checks in step, and each sees all results, so they agree on what to try next. Where a fast path
fails, the check is made again without it, and the later checks do without it too, as the run would.
"""

import gc
import itertools
import os
import sys
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

# The compiler and the loop are imported here, once, so that no check's process has to.
import torch._dynamo  # noqa: F401

from .. import fallback, loop, process  # noqa: F401
from ..config import Config
from ..cost.hardware import Card, Place
from ..run.folder import RunFolder
from ..run.lines import Lines
from .apart import Apart
from .bench import Bench, Peers
from .result import Result, of_all_ranks
from .table import RESULTS, Check, checks_for


class Checker:
    def __init__(self, folder: RunFolder, short: bool, grace: float | None) -> None:
        config = folder.config()
        self._bench = Bench("", config, folder, folder.corpus().is_masked(config.data), short, grace, attempt="")
        self._peers = Peers(config.launch.ranks, "checker")
        self._places = [Place(*place) for place in self._peers.gather(self._bench.place)]
        self._attempts = itertools.count()
        self._card: Card | None = None  # known once the check `gpus` has run

    def run(self) -> None:
        bench = self._bench
        config = bench.config
        results = Lines(bench.folder.logs / RESULTS)
        for check in checks_for(config, bench.folder.corpus(), bench.short):
            if check.applies(config, bench.masked):
                result, config = self._with_fallbacks(check, config)
            else:
                result = Result(check.name, "not_checked", "the run has given that up, for the reason above")
            if "card" in result.facts:
                self._card = Card(**result.facts["card"])
            if self._peers.rank == 0:
                results.append(asdict(result))
        self._peers.gather(None)

    def _with_fallbacks(self, check: Check, config: Config) -> tuple[Result, Config]:
        """Return the check's result, and the config to go on with. That has changed only if the check then passes."""
        first = self._on_all_ranks(check, config)
        latest = first
        taken: list[fallback.Fallback] = []
        while latest.suspect:
            one = fallback.give_way(taken[-1].config if taken else config, latest.suspect, self._card)
            if one is None:
                break
            taken.append(one)
            if check.applies(one.config, self._bench.masked):
                latest = self._on_all_ranks(check, one.config)
            else:
                latest = replace(latest, status="passed")
            # A kernel that only drew a warning gives way only to one that passes, which confirms the threshold.
            if latest.status == "passed" or (first.status == "failed" and latest.status != "failed"):
                return _cured(first, latest, taken), one.config
            if first.status == "warned":
                break
        return first, config

    def _on_all_ranks(self, check: Check, config: Config) -> Result:
        attempt = f"attempt-{next(self._attempts)}"
        store = self._peers.store
        bench = replace(self._bench, name=check.name, config=config, attempt=attempt)
        with closing(Apart(check, bench)) as apart:
            # A rank that has come to its end by an error will never meet the others, so they stop waiting for it.
            own = apart.result(is_pointless=lambda: check.together and store.check([f"{attempt}/broken"]))
            if apart.has_broken:
                store.set(f"{attempt}/broken", "yes")
            everyone = self._peers.gather(own and asdict(own))
        blameless = Result(check.name, "passed", "it was cut short")
        results = [Result(**values) if values else blameless for values in everyone]
        return of_all_ranks(results, self._places, check.by_node)


def _cured(first: Result, latest: Result, taken: list[fallback.Fallback]) -> Result:
    ways = " and ".join({one.suspect: one.in_words for one in taken}.values())
    message = f"{first.message}. A run goes on {ways}"
    fallbacks = [one.suspect for one in taken]
    return replace(
        first, status="failed", message=message, fallbacks=fallbacks, facts=latest.facts | {"cause": first.message}
    )


def main() -> None:
    folder, launcher_id, form, grace = sys.argv[1:]
    process.end_with_the_job(int(launcher_id))
    gc.freeze()  # so that no forked process searches what the imports have made, and copies it by doing so
    Checker(RunFolder(Path(folder)), form == "short", float(grace) or None).run()
    os._exit(0)


if __name__ == "__main__":
    main()
