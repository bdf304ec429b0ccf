"""A study's result: into study.json, into its page, and into a summary run in its W&B group.

Run as a module, this is the process that talks to W&B.
"""

import sys
import uuid
from dataclasses import asdict, replace
from pathlib import Path

from ....trainer.config import WandbConfig
from ...stored.study_folder import StudyFolder
from ...terminal.output import say
from ...views.wandb import client as wandb_client
from ..kinds import Result
from . import figures
from .report import as_text, report_of
from .view import save_page


def conclude(path: Path, kind: str, result: Result, plot: str | None, wandb: WandbConfig) -> Result:
    """`plot` is the file name of its page. Returns the result with its folder and its page's path."""
    study = StudyFolder(path)
    result = {"dir": str(path), **result}
    if plot and figures.of_study(path, kind, result):
        result["plot"] = str(path / plot)
        save_page(study, kind, result, plot)
    saved = study.saved() if study.exists else {}
    study.update(
        kind=saved.get("kind", kind),
        identity=saved.get("identity", {}),
        wandb_id=saved.get("wandb_id") or uuid.uuid4().hex[:12],
        wandb=asdict(replace(wandb, group=wandb.group or path.name)),
        result=result,
    )
    if warning := wandb_client.Sender(__spec__.name, path, wandb.mode).close():
        say(f"warning: {warning}")
    return result


def _publish(path: Path) -> None:
    saved = StudyFolder(path).saved()
    kind, result = saved["kind"], saved["result"]
    wandb_client.confine_to(path, own_id=True)
    settings = WandbConfig(**saved["wandb"])
    run = wandb_client.start(
        settings, path, saved["wandb_id"], f"{path.name}-summary", saved["identity"], job_type=kind
    )

    values = {key: value for key, value in result.items() if isinstance(value, str | int | float) and key != "plot"}
    values |= report_of(kind, result).numbers
    values["report"] = as_text(kind, result)
    if figure := figures.of_study(path, kind, result):
        values["plot"] = wandb_client.client().Plotly(figure)
    run.log({f"study/{key}": value for key, value in values.items()})
    run.finish()


if __name__ == "__main__":
    _publish(Path(sys.argv[1]))
