"""`widthwise workspace` and `upload`: the two commands that need a W&B account.

Run as a module, this asks the server who the user is.
"""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...trainer.config import WandbConfig
from ...trainer.errors import RunError, UserError
from ...trainer.tracking import wandb_client, wandb_mirror
from ...trainer.tracking.folder import RunFolder
from ..job import say
from ..jobs.overview import DAMAGE, standing_now, walk

ANSWER_SECONDS = 30
_LOGGED_OUT = 3


def _default_entity() -> str:
    """In a process of its own, because the client retries a dead server for ever."""
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", __name__], capture_output=True, text=True, timeout=ANSWER_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise RunError(f"W&B did not answer within {ANSWER_SECONDS} s; nothing was sent") from None
    if done.returncode == _LOGGED_OUT:
        raise UserError("you are not logged in to W&B; run `wandb login`, or set WANDB_API_KEY")
    if done.returncode:
        raise RunError(f"W&B cannot be reached, and nothing was sent: {done.stderr.strip().splitlines()[-1]}")
    return done.stdout.strip()


def _layout(entity: str, project: str) -> Any:
    wandb_client.client()
    import wandb_workspaces.reports.v2 as panels
    import wandb_workspaces.workspaces as spaces

    def line(title: str, *keys: str, x: str = "step", **more: Any) -> Any:
        return panels.LinePlot(title=title, x=x, y=list(keys), **more)

    losses, noise = ("train/loss", "val/loss"), [f"noise/{key}_tokens" for key in ("scale", "low", "high", "batch")]
    sections = {
        "Loss": [
            line("By step", *losses),
            line("By tokens", *losses, x="tokens"),
            panels.MediaBrowser(media_keys=["figures/loss"]),
        ],
        "Health": [
            line("Gradient norm", "train/grad_norm", log_y=True),
            line("Share of steps clipped", "train/clip_rate"),
            line("Learning rate", "train/lr"),
            line("Each layer's update over its weight", metric_regex="update_ratio/.*", log_y=True),
            panels.WeavePanelSummaryTable(table_name="tables/troubles"),
        ],
        "Batch": [line("Noise scale against batch, in tokens", *noise, log_y=True)],
        "Speed": [
            line("Tokens a second", "perf/tokens_per_s"),
            line("MFU", "perf/mfu"),
            line("Memory", "perf/memory_bytes"),
        ],
        "Samples": [panels.WeavePanelSummaryTable(table_name="tables/samples")],
        "Studies": [panels.MediaBrowser(media_keys=["study/plot"])],
    }
    listed = [spaces.Section(name=name, panels=some, is_open=True) for name, some in sections.items()]
    settings = spaces.WorkspaceSettings(x_axis="step")
    return spaces.Workspace(entity=entity, project=project, name="Widthwise", sections=listed, settings=settings)


def workspace(settings: WandbConfig) -> dict[str, Any]:
    default = _default_entity()
    layout = _layout(settings.entity or default, settings.project)
    try:
        return {"url": layout.save().url, "sections": [section.name for section in layout.sections]}
    except Exception as error:  # the client passes on whatever the server said
        raise RunError(f"W&B refused the workspace: {error}. It needs a project that has a run.") from None


def _unsent(folder: Path) -> list[Path]:
    """The client leaves a mark beside each file that it has synced. An online launch may have been cut off."""
    logs = [log for log in sorted(folder.glob("wandb/*run-*/*.wandb")) if log.stat().st_size > wandb_client.HEADER]
    cut_off = (folder / wandb_client.CUT_OFF).exists()
    waiting = [log for log in logs if log.parent.name.startswith("offline-") or cut_off]
    return [log for log in waiting if not log.parent.is_symlink() and not log.with_suffix(".wandb.synced").exists()]


def _caught_up(folder: RunFolder) -> bool:
    """Give the client the rows that a killed launch left out. Offline, so that they are sent after the earlier ones."""
    try:
        if standing_now(folder)["alive"]:
            say(f"{folder.path} is still running, so it is left for later")
            return False
        if wandb_mirror.is_behind(folder):
            command = [sys.executable, "-P", "-m", wandb_mirror.__name__, str(folder.path), "--offline"]
            subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    except (*DAMAGE, subprocess.CalledProcessError) as error:
        say(f"warning: {folder.path} is left out: {error}")
        return False
    for log in _unsent(folder.path):  # only now is it known that nothing writes them
        wandb_client.mend(log)
    return True


def upload(paths: Sequence[Path]) -> dict[str, Any]:
    """Every run and study under `paths` that W&B lacks."""
    waiting = {}
    for folder, is_run in (found for path in paths for found in walk(path)):
        if is_run and not _caught_up(RunFolder(folder)):
            continue
        if logs := _unsent(folder):
            waiting[folder] = logs
    if waiting:
        _default_entity()
        wandb_client.client()
    for folder, logs in waiting.items():
        command = [sys.executable, "-P", "-m", "wandb", "sync", "--yes", "--include-online"]
        subprocess.run(
            [*command, *(str(log.parent) for log in logs)], stdout=sys.stderr, stdin=subprocess.DEVNULL, cwd=folder
        )
        if _unsent(folder):
            raise RunError(f"W&B did not take all of {folder}; the same command tries again")
        (folder / wandb_client.CUT_OFF).unlink(missing_ok=True)
    return {"uploaded": [str(folder) for folder in waiting]}


if __name__ == "__main__":
    if not wandb_client.client().login(prompt=False, verify=False):
        sys.exit(_LOGGED_OUT)
    print(wandb_client.client().Api(timeout=10).default_entity)
