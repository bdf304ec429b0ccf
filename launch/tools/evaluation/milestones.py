"""Scores a run's milestones as they appear: `python -m widthwise._src.launch.tools.evaluation.milestones RUN`.

A line on standard input asks it to score what is left and exit. It exits at once if its job is gone.
"""

import os
import sys
import threading
import time
from pathlib import Path

from ....trainer.checkpoint import Checkpoint
from ....trainer.checkpoint.keeping import is_milestone
from ....trainer.run.folder import RunFolder
from ....trainer.run.standing import BEGINNINGS, task_scores
from ...stored.checkpoints import model_checkpoints
from ...terminal.output import say

_POLL_SECONDS = 5


def _unscored(folder: RunFolder) -> dict[int, Path]:
    """The checkpoints that are due for scores and lack some, by step: the milestones, and a finished run's last."""
    config = folder.config()
    summary = folder.summary()
    scores = task_scores(folder.metrics, folder.events.rows())
    done = {row["step"] for row in scores if set(config.eval.tasks) <= set(row.get("tasks", "").split(","))}
    last = summary["step"] if summary["status"] == "finished" else None
    saved = model_checkpoints(folder, own_line=True)
    return {
        step: path for step, path in saved.items() if (is_milestone(config, step) or step == last) and step not in done
    }


def _current_attempt(folder: RunFolder) -> int:
    return max((event["attempt"] for event in folder.events.rows() if event["kind"] in BEGINNINGS), default=0)


def _stamp(step: int, attempt: int) -> dict[str, float]:
    return {"step": step, "attempt": attempt, "time": round(time.time(), 3)}


def _score(folder: RunFolder, step: int, path: Path, attempt: int) -> None:
    """Score one checkpoint, and append its scores to the run's metrics and events."""
    from .harness import harness_scores

    settings = folder.config().eval
    tokens = Checkpoint(path).progress().tokens
    by_task = harness_scores(
        folder, path, list(settings.tasks), settings.task_path, settings.task_limit, settings.task_shots
    )
    scores = {
        f"tasks/{task}/{key}": value
        for task, metrics in by_task.items()
        for key, value in metrics.items()
        if "_stderr" not in key
    }
    stamp = _stamp(step, attempt)
    folder.metrics.append({**stamp, "tokens": tokens, "tasks": ",".join(settings.tasks), **scores})
    message = "scored " + ", ".join(f"{key.removeprefix('tasks/')} {value:.4g}" for key, value in scores.items())
    folder.events.append({**stamp, "kind": "scores", "message": message})


def _score_or_exit(folder: RunFolder, step: int, path: Path, attempt: int) -> None:
    try:
        _score(folder, step, path, attempt)
    except Exception as error:
        if not path.exists():  # a rewind has abandoned it
            return
        message = f"eval.tasks cannot be scored, and training goes on without: {error}"
        say(message)
        folder.events.append({**_stamp(step, attempt), "kind": "scores_failed", "message": message, "alert": True})
        os._exit(1)


def main() -> None:
    folder = RunFolder(Path(sys.argv[1]))
    finishing = threading.Event()
    os.nice(10)

    def watch_input() -> None:
        while sys.stdin.buffer.readline():
            finishing.set()
        os._exit(1)

    threading.Thread(target=watch_input, daemon=True).start()
    while True:
        # Both are read before the checkpoints are listed, so that nothing is missed.
        is_last_look = finishing.is_set()
        attempt = _current_attempt(folder)
        if waiting := _unscored(folder):
            step, path = next(iter(waiting.items()))
            _score_or_exit(folder, step, path, attempt)
        elif is_last_look:
            os._exit(0)  # an ordinary exit would wait for the thread that reads standard input
        else:
            finishing.wait(_POLL_SECONDS)


if __name__ == "__main__":
    main()
