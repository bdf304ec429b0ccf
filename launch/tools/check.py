"""`widthwise check`: test the machines and kernels for a run, in a job that is launched as the run's would be."""

import shutil
import sys
import textwrap
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...trainer import files
from ...trainer.checks.table import checks_for
from ...trainer.config import Config
from ...trainer.data.tokens.prepare import prepare, require_enough
from ...trainer.errors import RunError, UserError
from ...trainer.run.folder import RunFolder
from ..config.request import Request
from ..config.resolve import requested
from ..jobs import control
from ..jobs.check_job import FILE, VERSION
from ..jobs.placement import dry_run, placed
from ..jobs.record import LOG
from ..jobs.schedulers import scheduler_for
from ..jobs.start import run_job
from ..jobs.state import standing_now
from ..runs.new_folder import create, fresh_folder, named_folder, runs_root
from ..runs.train import join, require_nodes_can_meet
from ..terminal.output import printable, say

_LINE_WIDTH = 120


def check(request: Request) -> dict[str, Any]:
    """Check the machines for the run that a user asks for."""
    config = requested(request)
    require_nodes_can_meet(config)
    # Beside the run's folder, so that it tests the same storage and leaves the name free. Listings pass it over.
    named = named_folder(config)
    path = named.with_name(f".{named.name}-check") if named else None
    if config.launch.dry_run:
        return dry_run(_as_a_check(config), path or runs_root(config) / ".check")
    if config.launch.node_rank and path:
        return _as_another_node(config, RunFolder(path))
    return check_for(config, path)


def check_for(config: Config, path: Path | None) -> dict[str, Any]:
    """Run the check's job in that folder, or else in a new one, and wait for its answer."""
    grace = scheduler_for(config.launch).grace_seconds(config.launch)
    config = placed(_as_a_check(config))
    corpus = prepare(config.data, seq_len=config.model.seq_len)
    require_enough(corpus, config.model.seq_len, batch_size=1)  # a check may read its text again and again

    folder = RunFolder(path or fresh_folder(config.run.root, ".check-"))
    if (folder.path / FILE).exists():
        control.require_idle(folder)
    with folder.locked():
        _empty(folder.path)
        files.write_json(folder.path / FILE, VERSION, {"grace": grace})
        create(folder, config, corpus)
        launch = config.launch
        what = ", ".join(launch.hosts[: launch.nodes]) if launch.hosts else f"{launch.ranks} x {launch.device}"
        say(f"Checking {what}, in {folder.path}")
        job = run_job(folder)
    if job["status"] == "running":
        _wait_for(folder, job["slurm_id"])
    return _result_in(folder)


def _as_a_check(config: Config) -> Config:
    """The run without what needs another run or tells anyone. Its shapes and its launch stay."""
    return replace(
        config,
        model=replace(config.model, init_from=None),
        data=replace(config.data, phases=None),
        train=replace(config.train, branch_from=None, stop_after=None),
        eval=replace(config.eval, tasks=()),
        wandb=replace(config.wandb, mode="disabled"),
        launch=scheduler_for(config.launch).launch_of_check(config.launch),
    )


def _empty(path: Path) -> None:
    """Remove what an earlier check has left in the folder, and nothing else."""
    entries = [entry for entry in path.iterdir() if not entry.name.startswith(".job.lock")]
    if entries and not (path / FILE).exists():
        raise UserError(f"{path} is in the way, and holds no check; move it, or give another run.name")
    for entry in entries:
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink()


def _wait_for(folder: RunFolder, job: str | None) -> None:
    say(f"{f'Submitted as job {job}' if job else 'Started'}; waiting for it. Ctrl-C takes it back.")
    try:
        control.logs(folder, out=sys.stderr)
    except KeyboardInterrupt:
        control.ask_to_stop(folder)
        raise


def _as_another_node(config: Config, folder: RunFolder) -> dict[str, Any]:
    try:
        join(folder, replace(config.launch, detach=False))
    except RunError as error:
        return _result(folder, [{"name": "launch", "status": "failed", "message": str(error)}])
    return _result_in(folder)


def _result_in(folder: RunFolder) -> dict[str, Any]:
    if checks := files.read_json(folder.path / FILE, VERSION).get("checks"):
        return _result(folder, checks)
    if (folder.path / LOG).exists():
        cause = standing_now(folder)["message"] or f"the job ended with no answer; see {folder.path / LOG}"
    else:
        cause = (
            f"the job left no log, so {folder.path.parent} is not shared with its first node, or it was cancelled in "
            "the queue. Put run.root on storage that all nodes mount"
        )
    rest = checks_for(folder.config(), folder.corpus())
    rows = [{"name": one.name, "status": "not_checked", "message": "the job did not get that far"} for one in rest]
    return _result(folder, [{"name": "launch", "status": "failed", "message": cause}, *rows])


def _result(folder: RunFolder, checks: list[dict[str, Any]]) -> dict[str, Any]:
    rows: list[dict[str, Any]] = [{"hosts": [], "fallbacks": [], "facts": {}} | row for row in checks]
    keys = ("name", "status", "message", "hosts", "fallbacks", "facts")
    return {
        "passed": all(row["status"] != "failed" for row in rows),
        "checks": [{key: row[key] for key in keys} for row in rows],
        "dir": str(folder.path),
    }


def obstacles_in(result: dict[str, Any]) -> list[dict[str, Any]]:
    """The checks that failed in a way that a run would not get around by itself."""
    return [row for row in result["checks"] if row["status"] == "failed" and not row["fallbacks"]]


def summary_of(checks: list[dict[str, Any]]) -> str:
    """How many checks had each status, and what follows from those that failed."""
    counts = Counter(row["status"].replace("_", " ") for row in checks)
    words = ", ".join(f"{count} {status}" for status, count in counts.most_common()) + "."
    if obstacles_in({"checks": checks}):
        return f"{words} Mend what failed before you launch."
    if counts["failed"]:
        return f"{words} A run gets around what failed by itself, and may be slower for it."
    return words


def describe_check(result: dict[str, Any]) -> str:
    """The result of `check`, for the terminal."""
    if "script" in result:
        return str(result["script"]).rstrip()
    width = max(len(row["name"]) for row in result["checks"])
    lines = []
    for row in result["checks"]:
        status = row["status"].replace("_", " ")
        head = f"{row['name']:{width}}  {status.upper() if status in ('warned', 'failed') else status:11}  "
        lines += textwrap.wrap(
            row["message"],
            _LINE_WIDTH,
            initial_indent=head,
            subsequent_indent=" " * len(head),
            break_long_words=False,
            break_on_hyphens=False,
        )

    last = summary_of(result["checks"])
    return printable("\n".join([*lines, "", last, f"The ranks' output is in {result['dir']}/logs"]))
