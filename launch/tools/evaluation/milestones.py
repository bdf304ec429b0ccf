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


def unscored(folder: RunFolder) -> dict[int, Path]:
    config, summary = folder.config(), folder.summary()
    scores = task_scores(folder.metrics, folder.events.rows())
    done = {row["step"] for row in scores if set(config.eval.tasks) <= set(row.get("tasks", "").split(","))}
    last = summary["step"] if summary["status"] == "finished" else None
    saved = model_checkpoints(folder, own_line=True)
    return {
        step: path for step, path in saved.items() if (is_milestone(config, step) or step == last) and step not in done
    }


def _attempt(folder: RunFolder) -> int:
    return max((event["attempt"] for event in folder.events.rows() if event["kind"] in BEGINNINGS), default=0)


def _score(folder: RunFolder, step: int, path: Path, attempt: int) -> None:
    from .harness import harness_scores

    settings, tokens = folder.config().eval, Checkpoint(path).progress().tokens
    found = harness_scores(
        folder, path, list(settings.tasks), settings.task_path, settings.task_limit, settings.task_shots
    )
    scores = {
        f"tasks/{task}/{key}": value
        for task, row in found.items()
        for key, value in row.items()
        if "_stderr" not in key
    }
    head = {"step": step, "attempt": attempt, "time": round(time.time(), 3)}
    folder.metrics.append(head | {"tokens": tokens, "tasks": ",".join(settings.tasks), **scores})
    message = "scored " + ", ".join(f"{key.removeprefix('tasks/')} {value:.4g}" for key, value in scores.items())
    folder.events.append(head | {"kind": "scores", "message": message})


def main() -> None:
    folder, finishing = RunFolder(Path(sys.argv[1])), threading.Event()
    os.nice(10)

    def watch_input() -> None:
        while sys.stdin.buffer.readline():
            finishing.set()
        os._exit(1)

    threading.Thread(target=watch_input, daemon=True).start()
    while True:
        last_look, attempt = finishing.is_set(), _attempt(folder)  # in this order, so that nothing is missed
        for step, path in list(unscored(folder).items())[:1]:
            try:
                _score(folder, step, path, attempt)
            except Exception as error:
                if path.exists():  # or else a rewind has abandoned it
                    say(message := f"eval.tasks cannot be scored, and training goes on without: {error}")
                    head = {"step": step, "attempt": attempt, "time": round(time.time(), 3)}
                    folder.events.append(head | {"kind": "scores_failed", "message": message, "alert": True})
                    os._exit(1)
            break
        else:
            if last_look:
                os._exit(0)  # an ordinary exit would wait for the thread that reads standard input
            finishing.wait(5)


if __name__ == "__main__":
    main()
