"""What earlier releases stored still opens. Each folder here was written by that format's release."""

import shutil
from pathlib import Path

import pytest

from support import column, events, widthwise
from widthwise._src.launch.dashboard.library import Library
from widthwise._src.launch.runs import resume
from widthwise._src.launch.stored.find import find_run
from widthwise._src.trainer.loop import Trainer
from widthwise._src.trainer.parallel.world import World
from widthwise._src.trainer.run.folder import RunFolder
from widthwise._src.trainer.run.lines import Lines

HERE = Path(__file__).parent


@pytest.fixture
def opened(tmp_path, monkeypatch):
    """Works in a copy of one of the folders."""

    def copy(name):
        shutil.copytree(HERE / name, tmp_path, dirs_exist_ok=True)
        monkeypatch.chdir(tmp_path)

    return copy


def finished_by_the_release(name, key):
    return {row["step"]: row[key] for row in Lines(Path(name)).rows()}


@pytest.mark.parametrize("cached", [True, False])
def test_a_version_1_run_goes_on_as_that_release_went_on(opened, monkeypatch, cached):
    opened("v1")
    monkeypatch.setattr(resume, "run_job", lambda folder: Trainer(folder.config(), folder, World()).run())
    if not cached:
        shutil.rmtree("cache")
    resume.resume("run", ("launch.nproc=1", "launch.device=cpu"))
    folder = find_run("run")
    expected = finished_by_the_release("finished-metrics.jsonl", "train/loss")
    assert column(folder, "train/loss") == pytest.approx(expected, abs=1e-5)
    assert folder.summary()["val_loss"] == pytest.approx(6.1492, abs=1e-4)


@pytest.mark.parametrize(("name", "ranks", "event"), [("mixture", 2, "batch_size"), ("rewound", 1, "rewind")])
def test_a_mixture_with_a_trained_bpe_and_a_ramp_and_a_rewound_run_both_go_on(opened, name, ranks, event):
    opened("v1-runs")
    folder = RunFolder(Path("runs", name))
    assert events(folder, event) and folder.config().launch.ranks == ranks
    assert widthwise("resume", name)[0]["status"] == "finished"  # without its cache, which it makes again
    for key in ("train/loss", "train/lr", "train/epoch", "noise/batch_tokens"):
        assert column(folder, key) == pytest.approx(finished_by_the_release(f"{name}-finished.jsonl", key), abs=1e-4)
    assert widthwise("eval", name)[0]["loss"] == pytest.approx(folder.summary()["val_loss"], abs=1e-4)


def test_a_version_1_run_can_be_branched(opened):
    opened("v1-runs")
    child = RunFolder(Path(widthwise("branch", "rewound")[0]["dir"]))
    expected, losses = finished_by_the_release("rewound-finished.jsonl", "train/loss"), column(child, "train/loss")
    assert max(losses) == max(expected) and losses == pytest.approx({step: expected[step] for step in losses}, abs=1e-4)


def test_a_sweep_opens_and_its_command_finds_its_trials_done(opened):
    opened("v1-runs")
    (study,) = Path("runs").absolute().glob("sweep-*")
    library = Library(Path("runs").absolute())
    assert len(library.study(study.name)["runs"]) == 2 and library.study(study.name)["figure"]["data"]
    assert all(run["state"] in ("finished", "stopped") for run in library.index()["runs"])
    written = {path: path.read_bytes() for path in study.glob("*/metrics.jsonl")}
    target = widthwise("train", "--cfg", "job", "-cd", study, "-cn", "target")[0]
    # The settings name the text by its absolute path, so the folder must be told where it now stands.
    listing = study / "study.json"
    listing.write_text(listing.read_text().replace('"birds.txt"', f'"{Path("birds.txt").absolute()}"'))
    again, _ = widthwise("sweep", *Path("sweep-overrides.txt").read_text().split(), f"sweep.dir={study}")
    assert again["target_lr"] == target["optim"]["lr"] and target["model"]["width"] == 8
    assert len(written) == 2 and written == {path: path.read_bytes() for path in study.glob("*/metrics.jsonl")}
