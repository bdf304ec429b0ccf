"""`widthwise eval --tasks`: lm-evaluation-harness, on an open model or a temporary export."""

import contextlib
import importlib.util
import os
import re
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any

from ....trainer.config import Trait
from ....trainer.cost import hardware
from ....trainer.errors import UserError
from ....trainer.run.folder import RunFolder
from ...config.request import override_values
from ...terminal.table import table
from ..export.export import write_export
from ..loading import ChosenModel

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def require_harness(include_path: str | None) -> None:
    """Refuse, before any model is loaded, if the harness or the folder of the user's own tasks is missing."""
    if importlib.util.find_spec("lm_eval") is None:
        raise UserError(
            "--tasks needs lm-evaluation-harness, which is the eval extra: pip install lm-eval transformers"
        )
    if include_path and not Path(include_path).is_dir():
        raise UserError(f"--include-path: there is no folder {include_path}")


def score_on_tasks(
    chosen: ChosenModel,
    tasks: list[str],
    include_path: str | None,
    limit: int | None,
    shots: int | None,
    overrides: tuple[str, ...] = (),
) -> dict[str, Any]:
    """The model's scores on those tasks. It runs in fp32, unless `overrides` set a precision."""
    changes = override_values(overrides)
    config = chosen.config_with(changes, Trait.EVAL, "eval")
    options: dict[str, Any] = {"device": config.launch.device, "dtype": "float32"}
    if "precision" in changes:
        options["dtype"] = _DTYPES[config.precision]
    if "model.seq_len" in changes:
        options["max_length"] = config.model.seq_len
    scores = harness_scores(chosen.run, chosen.path, tasks, include_path, limit, shots, **options)
    return chosen.about | {"tasks": scores}


def _task_manager(tasks: list[str], include_path: str | None) -> Any:
    from lm_eval.tasks import TaskManager

    # Listing the harness's own thousands of tasks takes seconds, so the user's are tried alone first.
    manager = TaskManager(include_path=include_path, include_defaults=False)
    if not set(tasks) <= set(manager.all_tasks):
        manager = TaskManager(include_path=include_path)
    if unknown := [task for task in tasks if task not in manager.all_tasks]:
        raise UserError(f"there is no task {unknown[0]}; a task of your own needs --include-path or eval.task_path")
    return manager


def _refusal(error: AssertionError, model: Any) -> UserError:
    """The harness refuses by assertions, often with no words, so the cause is read from the line that failed."""
    check = f"{traceback.extract_tb(error.__traceback__)[-1].line} {error}"
    if re.search("max_length|max_ctx_len", check):
        return UserError(
            f"a task has an answer that is longer than the model's context of {model.max_length:,} tokens. Leave "
            "that task out, or give `eval` a longer model.seq_len, at which the model may do badly"
        )
    return UserError(f"the harness cannot run a task, since this does not hold: {check}")


def _metrics(row: dict[str, Any]) -> dict[str, Any]:
    """The metrics in a task's row of results. The harness calls each "METRIC,FILTER", and the usual filter "none"."""
    return {key.removesuffix(",none"): value for key, value in row.items() if "," in key and value != "N/A"}


def harness_scores(
    folder: RunFolder | None,
    path: Path,
    tasks: list[str],
    include_path: str | None,
    limit: int | None,
    shots: int | None,
    **options: Any,
) -> dict[str, dict[str, Any]]:
    """Each task's metrics, for a run's checkpoint or, with no run, a model's folder. `options` are for `HFLM`."""
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        if folder:
            write_export(folder, path, Path(scratch))
        import lm_eval
        from lm_eval.models.huggingface import HFLM

        manager = _task_manager(tasks, include_path)
        options = {"device": "cuda" if hardware.gpu_count() else "cpu", "batch_size": 8} | options
        model = HFLM(scratch if folder else str(path), trust_remote_code=False, **options)
        try:
            evaluation = lm_eval.simple_evaluate(
                model, tasks=tasks, task_manager=manager, limit=limit, num_fewshot=shots, log_samples=False
            )
        except (ConnectionError, FileNotFoundError) as error:
            raise UserError(f"a task's data cannot be loaded: {error}") from None
        except AssertionError as error:
            raise _refusal(error, model) from None
    return {task: _metrics(row) for task, row in evaluation["results"].items()}


def describe_tasks(result: dict[str, Any]) -> str:
    rows = [[task, key, f"{value:.4f}"] for task, row in result["tasks"].items() for key, value in row.items()]
    return table(["Task", "metric", "value"], rows)
