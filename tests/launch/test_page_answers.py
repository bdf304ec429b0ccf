"""What the dashboard's views answer: whether a branch helped, how far a study is, and what its trials varied."""

import json
from pathlib import Path

import pytest

from support import column, tiny, train_here, widthwise
from widthwise._src.launch.dashboard.library import Library
from widthwise._src.launch.dashboard.study_progress import Work, progress_facts
from widthwise._src.launch.studies.base.trial_table import varied_keys
from widthwise._src.launch.studies.coord_check import run as coord_check
from widthwise._src.trainer.loop import Trainer
from widthwise._src.trainer.run.folder import RunFolder

SMALL_CHECK = ("coord_check.widths=[32,64,96,128]", "coord_check.seeds=1")


def test_a_branch_says_whether_it_helped_or_that_it_cannot_tell(tmp_path, text, in_process):
    parent = train_here(tmp_path / "base", text, "schedule=wsd", "schedule.floor=1").folder
    widthwise("branch", parent.path, "--cooldown", f"run.dir={tmp_path / 'cooled'}")
    widthwise("branch", parent.path, "--cooldown", "model.seq_len=64", f"run.dir={tmp_path / 'longer'}")
    before, after = column(parent, "val/loss")[20], column(RunFolder(tmp_path / "cooled"), "val/loss")[25]
    library = Library(tmp_path)
    words = f"was {before:.3f} at the branch, and is {after:.3f} at the end: {before - after:.3f} lower"
    assert words in library.run("cooled")["gain"] and library.run("base")["gain"] is None
    assert library.run("longer")["gain"].startswith("Cannot tell")


def test_a_run_that_is_worse_than_guessing_is_never_green(tmp_path, text):
    for steps in (5, 40, 120):
        train_here(tmp_path / str(steps), text, "optim.lr=1e-5", "train.steps=800", f"train.stop_after={steps}")
    assert all(run["verdict"]["tone"] != "good" for run in Library(tmp_path).index()["runs"])


@pytest.mark.long
def test_a_sweep_shows_its_progress_and_then_its_trials_and_its_target(tmp_path, text, in_process):
    seen = []

    def looking(*arguments):
        seen.append(Library(tmp_path).study("tune"))
        return Trainer(*arguments)

    in_process.trainer = looking
    words = ("sweep.lrs=[0.002,0.01,0.03]", "sweep.widen=0", "sweep.parallel=1", "train.steps=40", "sweep.launch=true")
    found = widthwise(
        "sweep", *tiny(*words, f"data.train={text}", f"run.root={tmp_path}", f"sweep.dir={tmp_path}/tune")
    )[0]
    progress = seen[2]["progress"]
    flops = 2 * 40 * 8 * 32 * RunFolder(Path(seen[2]["runs"][0]["dir"])).config().model.flops_per_token
    assert progress["Trials"] == "2 of 3 or more" and progress["Spent"] == f"{flops:.3g} FLOPs"
    assert progress["Time left"].startswith("about") and "The best so far" in seen[2]["finding"][1]

    view = Library(tmp_path).study("tune")
    assert sorted(run["varied"]["optim.lr"] for run in view["runs"]) == [0.002, 0.01, 0.03]
    assert list(view["runs"][0]["varied"]) == ["optim.lr"]  # and not the decay, which follows from it
    assert [run["val_loss"] for run in view["runs"] if run["is_best"]] == [min(run["val_loss"] for run in view["runs"])]
    assert f"finished, with a validation loss of {found['run']['val_loss']:.3f}." in view["targets_in_words"][0]


def test_a_derived_key_is_shown_only_if_nothing_else_tells_trials_apart():
    trials = [{"optim.lr": lr, "optim.weight_decay": 1 / lr, "train.steps": steps} for lr in (1, 2) for steps in (5, 9)]
    assert varied_keys(trials) == ["optim.lr", "train.steps"]
    branches = [{"train.batch_size": size, "optim.lr": size**0.5} for size in (4, 16)]
    assert varied_keys(branches) == ["train.batch_size", "optim.lr"]


def test_the_time_left_is_the_work_left_at_the_speed_so_far():
    standing = {"stage": "the ladder", "state": "running", "trials_done": 1, "trials_left": 3}
    trials = [Work(100, 100, 1, False), Work(40, 100, 1, True), Work(0, 100, None, True)]
    assert progress_facts(standing, {}, trials)["Time left"].startswith("about 2")  # 260 s of work, two at a time
    facts = progress_facts(standing, {"planned": 200, "whole": 1000, "whole_in_words": "5 GPU-hours"}, trials)
    assert facts["Time left"] == "about 30 s" and facts["Spent"].startswith("14.0% of 5 GPU-hours")
    assert progress_facts(standing, {}, trials[2:])["Time left"] == "cannot tell yet"


@pytest.mark.long
def test_a_study_with_bad_news_or_no_answer_is_not_listed_as_finished(tmp_path, text, in_process, monkeypatch):
    seen = []
    measure = coord_check.activation_sizes
    monkeypatch.setattr(
        coord_check, "activation_sizes", lambda *words: seen.append(Library(tmp_path).index()) or measure(*words)
    )
    words = (f"data.train={text}", f"run.root={tmp_path}")
    widthwise("coord-check", *tiny(*words, *SMALL_CHECK, "model.parametrization=standard"))
    widthwise("sweep", *tiny(*words, "sweep.lrs=[1e-9]", "sweep.widen=0", "sweep.steps=200"), expect=1)
    outcomes = {study["kind"]: study["outcome"] for study in Library(tmp_path).index()["studies"]}
    assert outcomes == {"coord-check": "failed", "sweep": "no_answer"}
    assert seen[1]["studies"][0]["finding"] == "Running: width 64, of 32 to 128."


def test_a_check_of_the_machines_has_a_page(tmp_path, text):
    folder = train_here(tmp_path / ".check-1", text, "train.steps=1").folder
    rows = [{"name": "links", "status": "failed", "message": "slow", "fallbacks": []}]
    (folder.path / "check.json").write_text(json.dumps({"version": 1, "grace": None}))
    assert Library(tmp_path).index()["studies"][0]["outcome"] == "killed"
    (folder.path / "check.json").write_text(json.dumps({"version": 1, "grace": None, "checks": rows}))
    view = Library(tmp_path).study(".check-1")
    assert view["outcome"] == "failed" and view["table"][1] == ["links", "failed", "slow"]
    assert not Library(tmp_path).index()["runs"]
