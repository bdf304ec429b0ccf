"""One launch of a job's ranks that makes the checks instead of training."""

import time
from collections.abc import Callable

from ....trainer.checks.result import Result
from ....trainer.checks.table import RESULTS, checks_for
from ....trainer.run.folder import RunFolder
from ....trainer.run.lines import Lines
from ..nodes.group import NodeGroup
from ..ranks import Ranks

_TICK_SECONDS = 0.1
_START_SECONDS = 300  # for the imports, and for the nodes to meet
_MOST_TRIES = 8  # of one check, each without one more fast path


def run_checks(
    folder: RunFolder,
    nodes: NodeGroup,
    gpus: str | None,
    stopping: Callable[[], bool],
    short: bool,
    grace: float | None = None,
    show: Callable[[Result], None] = lambda _: None,
) -> tuple[list[Result], str | None]:
    """Returns a result for each check and, if the ranks ended before all were made, why."""
    config = folder.config()
    checks = checks_for(config, folder.corpus(), short)
    lines = Lines(folder.logs / RESULTS)
    lines.path.unlink(missing_ok=True)
    results: list[Result] = []

    def read_results() -> None:
        for row in lines.new_rows():
            results.append(Result(**row))
            show(results[-1])

    # The ranks keep each check's deadline. This one is for ranks that never get that far.
    task = ["short" if short else "full", str(grace or 0)]
    ranks = Ranks(folder, config.launch, gpus, nodes.next_launch(task), task)
    cause = None
    try:
        while not cause and len(results) < len(checks):
            pending = len(results)
            deadline = time.monotonic() + _START_SECONDS + _MOST_TRIES * checks[pending].deadline(config)
            while not cause and len(results) == pending:
                is_running = ranks.running(wait=_TICK_SECONDS)
                read_results()
                cause = _why_no_more(is_running, ranks, nodes, stopping, deadline)
    finally:
        ranks.end()

    missing = [Result(check.name, "not_checked", "the checks ended before it") for check in checks[len(results) :]]
    return results + missing, cause if missing else None


def _why_no_more(
    is_running: bool, ranks: Ranks, nodes: NodeGroup, stopping: Callable[[], bool], deadline: float
) -> str | None:
    if stopping():
        return "it was stopped"
    if trouble := nodes.trouble():
        return trouble.message
    if not is_running:
        return f"{ranks.failure().message}; see {ranks.log}"
    return "the ranks hung" if time.monotonic() > deadline else None
