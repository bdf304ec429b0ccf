"""A study gives an answer only when it has one, keeps its trials, and goes on after a kill."""

import json
from pathlib import Path

import psutil
import pytest

from support import tiny, train_here, wait_for, widthwise
from widthwise._src.launch.dashboard.library import Library
from widthwise._src.launch.jobs.record import read_record
from widthwise._src.launch.studies.base.rates import Point, grid, search
from widthwise._src.trainer.run.folder import RunFolder


@pytest.fixture
def study(tmp_path, text):
    def run(kind, *options, expect=0):
        small = (f"data.train={text}", f"run.root={tmp_path}", "model.depth=1", f"{kind}.parallel=1")
        return widthwise(kind, *tiny(*small, *options), expect=expect)[0]

    return run


def page(result):
    return Library(Path(result["dir"]).parent).study(Path(result["dir"]).name)


@pytest.mark.long
@pytest.mark.parametrize(
    ("rates", "steps", "advice"),
    [
        ("1000,100000", 80, "try lower learning rates"),
        ("10,30", 8, "try lower learning rates"),
        ("1e-9,1e-8", 20, "try higher learning rates"),
        ("1e-9,1000", 20, "try learning rates between"),
    ],
)
def test_a_dead_model_never_wins_and_the_advice_finds_a_live_one(study, in_process, rates, steps, advice):
    options = ("sweep.widen=0", "optim.weight_decay=0", f"train.steps={steps}")
    result = study("sweep", *options, f"sweep.lrs=[{rates}]", expect=1)
    assert result["best_lr"] is None and "command" not in result and advice in result["message"]
    assert page(result)["finding"] == ["There is no winner.", result["message"]]
    again = study("sweep", *options, result["message"].split("'")[1])
    assert 0.003 < again["best_lr"] < 0.1 and len(again["points"]) == 5


def test_the_search_goes_up_from_learning_rates_that_learn_nothing():
    def measure(rates):
        return [Point(rate, 6 - 100 * rate, "finished", rate > 1e-3) for rate in rates]

    assert search(measure, grid(1e-4, 3), 7, ceiling=10).best_lr == pytest.approx(3.2e-3)


@pytest.mark.long
def test_a_repeat_keeps_earlier_seeds_knobs_and_levers_and_threads_are_obeyed(study, in_process):
    short = ("train.steps=4", "launch.threads=3")
    knobs = ("sweep.seeds=2", "sweep.knobs=[weight_decay]", "sweep.knob_trials=1")
    first = study("sweep", *short, "sweep.widen=0", "sweep.lrs=[0.01]", *knobs)
    second = study("sweep", *short, "sweep.widen=0", "sweep.lrs=[0.001]")
    assert [one["knobs"] for one in first["knob_trials"]] == [one["knobs"] for one in second["knob_trials"]]
    assert {"lr-0.01", "lr-0.01-seed-1", "lr-0.001-seed-1"} <= {trial["name"] for trial in second["trials"]}
    assert RunFolder(Path(second["dir"]) / "lr-0.001").config().launch.threads == 3
    study("ablate", *short, "ablate.levers=[sgd]")
    assert len(study("ablate", *short, "ablate.levers=[no-warmup]")["variants"]) == 3


def test_an_ablation_whose_full_recipe_diverges_has_no_answer(study, in_process):
    result = study(
        "ablate", "optim.lr=1e12", "optim.weight_decay=0", "ablate.sgd_lr_mult=1e-13", "ablate.levers=[sgd]", expect=1
    )
    first, variants = page(result)["finding"]
    assert first.startswith("The full recipe diverged") and "inf" not in first
    assert variants == f"The variants: sgd ends at {result['variants'][1]['val_loss']:.3f}."


@pytest.mark.long
def test_critical_batch_asks_for_a_third_size_keeps_the_two_and_reaches_the_runs_page(tmp_path, text, in_process):
    steady = ("schedule.floor=1", "train.steps=30", "checkpoint.every=10", "model.depth=1", "eval.tokens=512")
    parent = train_here(tmp_path / "parent", text, *steady).folder
    options = ("critical_batch.step=10", "critical_batch.steps=20", "critical_batch.parallel=1")
    first, _ = widthwise("critical-batch", parent.path, *options, "critical_batch.batch_sizes=[2,8]", expect=1)
    assert "third batch size" in first["finding"] and "loss" not in first["finding"]
    parent.delete_checkpoint(10)
    second, _ = widthwise("resume", first["dir"], "critical_batch.batch_sizes=[32,64]")
    assert {branch["batch_size"] for branch in second["branches"] if branch["fitted"]} == {2, 8, 32, 64}
    assert page(second)["parent"] == "parent" and f"step 10 of {parent.path}" in page(second)["finding"][1]
    assert any(second["finding"] in detail for detail in Library(tmp_path).run("parent")["verdict"]["details"])


@pytest.mark.process
def test_a_detached_study_shows_its_progress_and_is_killed_resumed_stopped_and_finished(study, tmp_path):
    started = study("sweep", "sweep.lrs=[0.003,0.01,0.001]", "sweep.widen=0", "launch.detach=true")
    folder = RunFolder(Path(started["dir"]))
    process = psutil.Process(read_record(folder).pid)
    try:
        live = wait_for(lambda: (found := page(started))["trials_done"] == 1 and found)
        assert (live["state"], live["trials_left"], live["best"]["name"]) == ("running", 2, "lr-0.001")
        assert "another job" in widthwise("resume", folder.path, expect=2)[0]["error"]
    finally:
        process.kill()
    wait_for(lambda: page(started)["state"] == "killed")
    assert widthwise("runs", tmp_path)[0]["studies"][0]["command"] == f"widthwise resume {folder.path}"
    done = (folder.path / "lr-0.001/metrics.jsonl").read_bytes()
    widthwise("resume", folder.path, "launch.detach=true")
    assert widthwise("stop", folder.path)[0]["state"] == "stopped"
    widthwise("logs", folder.path)
    assert "cannot become" in widthwise("resume", folder.path, "model.width=64", expect=2)[0]["error"]
    result, _ = widthwise("resume", folder.path)
    assert result["best_lr"] == 0.01 and done == (folder.path / "lr-0.001/metrics.jsonl").read_bytes()
    assert (
        widthwise("resume", folder.path)[0] == result == json.loads((folder.path / "study.json").read_text())["result"]
    )
