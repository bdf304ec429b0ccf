"""Whatever goes on from a checkpoint takes the settings that were in force there, and knows which run it came from."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from support import TROUBLED, Troubled, column, refusal, tiny, widthwise
from widthwise._src.launch.dashboard.library import Library
from widthwise._src.trainer.checkpoint import Checkpoint
from widthwise._src.trainer.run.folder import RunFolder

pytestmark = pytest.mark.usefixtures("in_process")
STEADY = ("schedule=wsd", "schedule.warmup=0", "schedule.floor=1", "model.depth=1", "eval.tokens=512")
KEPT = ("checkpoint.every=10", "checkpoint.keep=20")
PLACE = ("launch.device=cpu", "launch.nproc=1", "precision=fp32", "wandb.mode=disabled", "eval.sample_tokens=0")


def made(*words):
    return RunFolder(Path(widthwise(*words)[0]["dir"]))


@pytest.fixture
def train(tmp_path, text):
    def train(name, *more):
        return made("train", *tiny(f"data.train={text}", f"run.dir={tmp_path / name}", *STEADY, *KEPT, *more))

    return train


def from_checkpoint(key, parent, step, name, *more):
    source = f"{key}={parent.checkpoint(step)}"
    return made("train", source, f"run.dir={parent.path.with_name(name)}", "train.steps=2", *STEADY[:3], *PLACE, *more)


def first_rate(folder):
    return next(iter(column(folder, "train/lr").values()))


@pytest.mark.long
@pytest.mark.parametrize(("step", "lr", "decay", "beta2"), [(10, 0.003, 0.1, 0.95), (30, 0.0003, 0.05, 0.9)])
def test_every_way_to_go_on_takes_the_settings_of_its_step(train, tmp_path, text, step, lr, decay, beta2):
    parent = train("parent", "optim.lr=0.003", "train.steps=40", "train.stop_after=20")
    widthwise("resume", parent.path, "optim.lr=0.0003", "optim.weight_decay=0.05", "optim.beta2=0.9")

    race = (f"critical_batch.step={step}", "critical_batch.steps=16", "critical_batch.batch_sizes=[4,8]")
    study = widthwise("critical-batch", parent.path, *race, "critical_batch.parallel=1", expect=1)[0]
    (own,) = (branch["name"] for branch in study["branches"] if branch["batch_size"] == 8)
    for child in (
        made("branch", parent.path, "--step", step, f"train.stop_after={step + 1}"),
        from_checkpoint("train.branch_from", parent, step, "anew"),
        RunFolder(Path(study["dir"], own)),
    ):
        optim = child.config().optim
        assert (first_rate(child), optim.weight_decay, optim.beta2) == pytest.approx((lr, decay, beta2)), child

    assert first_rate(from_checkpoint("model.init_from", parent, step, "tuned", f"data.train={text}")) == lr / 10
    widthwise("export", parent.path, tmp_path / "export", "--step", step)
    assert f"| Peak learning rate | {lr:.3g}," in (tmp_path / "export/README.md").read_text()


@pytest.mark.long
def test_a_rate_that_a_rewind_lowered_holds_until_the_user_types_one_again(train, in_process):
    in_process.trainer = Troubled
    parent = train("parent", *TROUBLED[1:], "train.steps=200", "train.stop_after=130")
    # As a second rewind would have left it.
    recovery = parent.recovery()
    assert recovery.rewinds == 1
    parent.write_recovery(replace(recovery, lr_scale=0.5))
    rows = [json.loads(line) for line in parent.events.path.read_text().splitlines()]
    rows = [row | {"lr": 0.005} if row["kind"] == "rewind" else row for row in rows]
    parent.events.path.write_text("".join(json.dumps(row) + "\n" for row in rows))

    child = made("branch", parent.path, "--step", 120, "train.stop_after=131")
    widthwise("resume", child.path, "optim.weight_decay=0.2", "train.stop_after=132")
    widthwise("resume", parent.path, "optim.lr=0.01", "train.stop_after=131")
    for run, step, lr in ((parent, 20, 0.01), (parent, 120, 0.005), (parent, 131, 0.01), (child, 130, 0.005)):
        assert first_rate(from_checkpoint("train.branch_from", run, step, f"{run.path.name}-{step}")) == lr


@pytest.mark.parametrize("recorded", [True, False], ids=["by its id", "made by an earlier release"])
def test_a_run_that_takes_a_removed_parents_name_is_not_the_parent(train, tmp_path, text, recorded):
    parent = train("a")
    branch = made("branch", parent.path, "--step", 10, "run.name=b")
    tuned = from_checkpoint("model.init_from", parent, 20, "c", f"data.train={text}")
    if not recorded:
        for child in (branch, tuned):
            (child.path / "ancestry.json").unlink()
    assert Library(tmp_path).run("b")["family"]["parent"] == "a"
    assert "did not branch" not in widthwise("average", parent.path, branch.path, tuned.path)[1]

    shutil.rmtree(parent.path)
    namesake = from_checkpoint("model.init_from", tuned, 2, "a", f"data.train={text}")
    assert Library(tmp_path).run("b")["family"]["parent"] is None
    assert Library(tmp_path).run("a")["family"]["branches"] == []
    assert "did not branch" not in widthwise("average", namesake.path, tuned.path, "--out", "related")[1]

    shutil.rmtree(namesake.path)
    stranger = train("a", "seed=1")
    assert "did not branch" in widthwise("average", stranger.path, branch.path, "--out", "unrelated")[1]


@pytest.mark.long
def test_an_older_run_that_is_moved_to_the_parents_name_is_not_the_parent_and_a_moved_family_stays_one(train, tmp_path):
    older, parent = train("runs/older", "seed=1"), train("runs/a")
    made("branch", parent.path, "--step", 10, "run.name=b")
    race = ("critical_batch.steps=16", "critical_batch.batch_sizes=[4,8]", "critical_batch.parallel=1")
    study = Path(widthwise("critical-batch", parent.path, *race, expect=1)[0]["dir"])
    shutil.copytree(tmp_path / "runs", tmp_path / "moved")
    shutil.rmtree(parent.path)
    older.path.rename(parent.path)

    for root, name in (("runs", None), ("moved", "a")):
        library = Library(tmp_path / root)
        assert library.run("b")["family"]["parent"] == library.study(study.name)["parent"] == name
    assert "no longer the run" in refusal("resume", study, "critical_batch.batch_sizes=[16]")


@pytest.mark.long
@pytest.mark.parametrize("recorded", [True, False], ids=["by its attempt", "written by an earlier release"])
def test_a_checkpoint_that_was_left_behind_and_a_mean_keep_their_own_settings(train, tmp_path, recorded):
    run = train("run", "optim.lr=0.004", "train.steps=40", "train.stop_after=20")
    widthwise("resume", run.path, "optim.lr=0.001", "train.stop_after=31")
    mean = made("average", run.path, "--steps", "10,20", "--out", "mean")
    assert mean.config().optim.lr == 0.004

    widthwise("resume", run.path, "--from-step", 10, "optim.lr=0.02")
    abandoned = Checkpoint(run.checkpoint(30).with_suffix(".abandoned"))
    if not recorded:
        abandoned.restate({key: value for key, value in abandoned.state().items() if key != "attempt"})
    for path, lr in ((abandoned.path, 0.001), (run.checkpoint(30), 0.02)):
        assert widthwise("train", f"train.branch_from={path}", "--cfg", "job")[0]["optim"]["lr"] == lr
