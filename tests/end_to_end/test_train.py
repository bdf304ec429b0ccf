"""The command, as a user runs it."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from support import column, events, tiny, wandb_history, widthwise
from widthwise._src.trainer.run.folder import RunFolder

pytestmark = pytest.mark.process

REPOSITORY = Path(__file__).parents[2]


def test_two_ranks_stop_and_resume_on_one_with_half_the_rate(tmp_path, text):
    folder = RunFolder(tmp_path / "a run [1] $(x)")
    options = ("launch.nproc=2", "wandb.mode=auto", "eval.sample_tokens=40", "schedule=wsd", "schedule.warmup=2")
    first, shown = widthwise(
        "train", *tiny(f"data.train={text}", f"run.dir={folder.path}", "train.stop_after=8", *options)
    )
    assert (first["status"], first["step"]) == ("stopped", 8)
    assert "tokens/s" in shown and "left" in shown
    assert len(list(folder.checkpoint(8).glob("*.safetensors"))) == 2

    shutil.rmtree(folder.corpus().train.folder)
    rate = folder.config().optim.lr
    last, _ = widthwise("resume", folder.path, "launch.nproc=1", f"optim.lr={rate / 2}", "train.steps=30")
    assert (last["status"], last["step"], last["mfu"]) == ("finished", 30, None)
    assert last["val_loss"] < first["val_loss"] and last["sample"] and last["tokens_per_s"] > 0
    assert [column(folder, "train/lr")[step] for step in (8, 9, 24)] == [rate, rate / 2, rate / 2]
    assert events(folder, "config_change")[0]["changes"]["optim.lr"] == [rate, rate / 2]
    mirrored = wandb_history(folder, "train/*,val/*,perf/*")
    assert len({path.name.rpartition("-")[2] for path in folder.path.glob("wandb/offline-run-*")}) == 1
    for key in ("train/loss", "val/loss", "train/grad_norm", "train/clip_rate", "train/lr", "perf/memory_bytes"):
        assert {row["step"]: row[key] for row in mirrored if key in row} == column(folder, key)


def test_an_installed_wheel_trains_each_job_of_a_multirun_without_wandb_or_datasets(tmp_path, text):
    source = tmp_path / "source"
    for part in ("api", "conf", "model", "trainer", "launch"):
        shutil.copytree(REPOSITORY / part, source / part, ignore=shutil.ignore_patterns("__pycache__"))
    for part in ("pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY / part, source)
    build = f"from setuptools.build_meta import build_wheel; build_wheel({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    shipped = {path.relative_to(site / "widthwise") for path in (site / "widthwise").rglob("*.*")}
    places = {"api": "", "conf": "conf", "model": "_src/model", "trainer": "_src/trainer", "launch": "_src/launch"}
    assert shipped == {
        Path(place, path.relative_to(source / part))
        for part, place in places.items()
        for path in (source / part).rglob("*.*")
    }
    for name in ("wandb", "datasets"):
        (site / f"{name}.py").write_text("raise SystemExit('must not be imported')")

    options = tiny(f"data.train={text}", "train.steps=3", "seed=1,2", "run.dir=jobs")
    result, _ = widthwise("train", "-m", *options, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert [(run["status"], Path(run["dir"]).name) for run in result["runs"]] == [("finished", "0"), ("finished", "1")]
    assert result["runs"][0]["val_loss"] != pytest.approx(result["runs"][1]["val_loss"], abs=1e-6)
