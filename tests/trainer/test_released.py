"""What earlier releases stored still opens. Each folder in tests/released was written by that format's release."""

import shutil
from pathlib import Path

import pytest

from support import column
from widthwise.launch import resume
from widthwise.trainer.loop import Trainer
from widthwise.trainer.tracking.lines import Lines
from widthwise.trainer.world import World


@pytest.mark.parametrize("cached", [True, False])
def test_a_version_1_run_goes_on_as_that_release_went_on(tmp_path, monkeypatch, cached):
    shutil.copytree(Path(__file__).parents[1] / "released" / "v1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(resume, "run_job", lambda folder: Trainer(folder.config(), folder, World()).run())
    if not cached:
        shutil.rmtree("cache")
    resume.resume("run", ("launch.nproc=1", "launch.device=cpu"))
    expected = {row["step"]: row["train/loss"] for row in Lines(tmp_path / "finished-metrics.jsonl").rows()}
    folder = resume.find_run("run")
    assert column(folder, "train/loss") == pytest.approx(expected, abs=1e-5)
    assert folder.summary()["val_loss"] == pytest.approx(6.1492, abs=1e-4)
