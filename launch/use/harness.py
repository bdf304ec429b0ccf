"""`widthwise eval --tasks`: lm-evaluation-harness, on a temporary export."""

import contextlib
import importlib.util
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from ...trainer.errors import UserError
from ...trainer.parallel import hardware
from ...trainer.tracking.folder import RunFolder
from ..stored import find_run, whole_checkpoint
from ..terminal.table import table
from .export import _exported
from .loading import step_of


def run_tasks(
    name: str, tasks: list[str], include_path: str | None, limit: int | None, shots: int | None, step: int | None
) -> dict[str, Any]:
    if importlib.util.find_spec("lm_eval") is None:
        raise UserError(
            "--tasks needs lm-evaluation-harness, which is the eval extra: pip install lm-eval transformers"
        )
    if include_path and not Path(include_path).is_dir():
        raise UserError(f"--include-path: there is no folder {include_path}")
    path = whole_checkpoint(folder := find_run(name), step, "--step")
    return {"step": step_of(path), "tasks": _scores_of(folder, path, tasks, include_path, limit, shots)}


def _scores_of(
    folder: RunFolder, path: Path, tasks: list[str], include_path: str | None, limit: int | None, shots: int | None
) -> dict[str, dict[str, Any]]:
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        _exported(folder, path, Path(scratch))
        import lm_eval
        from lm_eval.models.huggingface import HFLM
        from lm_eval.tasks import TaskManager

        # Listing the harness's own thousands of tasks takes seconds, so the user's are tried alone first.
        manager = TaskManager(include_path=include_path, include_defaults=False)
        if not set(tasks) <= set(manager.all_tasks):
            manager = TaskManager(include_path=include_path)
        if unknown := [task for task in tasks if task not in manager.all_tasks]:
            raise UserError(f"there is no task {unknown[0]}; a task of your own needs --include-path or eval.task_path")
        model = HFLM(scratch, device="cuda" if hardware.gpu_count() else "cpu", batch_size=8)
        try:
            found = lm_eval.simple_evaluate(
                model, tasks=tasks, task_manager=manager, limit=limit, num_fewshot=shots, log_samples=False
            )
        except (ConnectionError, FileNotFoundError) as error:
            raise UserError(f"a task's data cannot be loaded: {error}") from None
    return {
        task: {key.removesuffix(",none"): value for key, value in row.items() if "," in key and value != "N/A"}
        for task, row in found["results"].items()
    }


def describe_tasks(result: dict[str, Any]) -> str:
    rows = [[task, key, f"{value:.4f}"] for task, row in result["tasks"].items() for key, value in row.items()]
    return table(["Task", "metric", "value"], rows)
