"""A study's result: into study.json, into its plot, and into a summary run in its W&B group.

Run as a module, this is the process that talks to W&B.
"""

import sys
import uuid
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ....trainer import files
from ....trainer.config import WandbConfig
from ...dashboard import figures
from ...stored.find import STUDY_VERSION
from ...terminal.output import say
from ...views.wandb import client as wandb_client


def conclude(path: Path, kind: str, result: dict[str, Any], plot: str | None, wandb: WandbConfig) -> dict[str, Any]:
    """`plot` is the file name to draw it under. Returns the result with its folder and its plot's path."""
    listing, result = path / "study.json", {"dir": str(path), **result}
    if plot and (figure := figures.of_study(path, kind, files.finite(result))):
        result["plot"] = figures.save(figure, path / plot)
    saved = files.read_json(listing, STUDY_VERSION) if listing.exists() else {"kind": kind, "identity": {}}
    saved = {
        "wandb_id": uuid.uuid4().hex[:12],
        **saved,
        "wandb": asdict(replace(wandb, group=wandb.group or path.name)),
    }
    files.write_json(listing, STUDY_VERSION, {**saved, "result": result})
    if warning := wandb_client.Sender(__spec__.name, path, wandb.mode).close():
        say(f"warning: {warning}")
    return result


def _publish(path: Path) -> None:
    saved = files.read_json(path / "study.json", STUDY_VERSION)
    kind, result = saved["kind"], saved["result"]
    settings, identity = WandbConfig(**saved["wandb"]), saved["identity"]
    wandb_client.confine_to(path, own_id=True)
    run = wandb_client.start(settings, path, saved["wandb_id"], f"{path.name}-summary", identity, job_type=kind)
    found = {key: value for key, value in result.items() if isinstance(value, str | int | float) and key != "plot"}
    if figure := figures.of_study(path, kind, result):
        found["plot"] = wandb_client.client().Plotly(figure)
    for key, end in zip(("critical_batch_low", "critical_batch_high"), result.get("interval_tokens", ()), strict=False):
        found |= {key: end} if end else {}
    run.log({f"study/{key}": value for key, value in found.items()})
    run.finish()


if __name__ == "__main__":
    _publish(Path(sys.argv[1]))
