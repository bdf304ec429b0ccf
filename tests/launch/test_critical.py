import math
import random

import pytest

from support import column, train_here, wandb_history
from widthwise._src.launch.studies.base.report import as_text
from widthwise._src.launch.studies.critical_batch.run import critical_batch
from widthwise._src.launch.studies.critical_batch.tradeoff import fit, steps_to, thrifty_batch, waste
from widthwise._src.trainer.errors import UserError
from widthwise._src.trainer.run.folder import RunFolder

BATCHES = [256 * 2**n for n in range(6)]


def test_the_fit_finds_the_bend_and_its_interval_holds_it():
    exact = fit(BATCHES, [50 + 50 * 1500 / batch for batch in BATCHES])
    assert (exact.critical, exact.fewest_steps) == pytest.approx((1500, 50), rel=0.01)
    assert waste(1500, 1500) == 0.5 and waste(thrifty_batch(1500), 1500) == pytest.approx(0.2)
    rng = random.Random(0)
    fits = [fit(BATCHES, [(1 + 1500 / b) * rng.lognormvariate(0, 0.1) for b in BATCHES]) for _ in range(300)]
    assert 0.85 < sum(one.low <= 1500 <= one.high for one in fits) / 300 < 0.95


@pytest.mark.parametrize(("bend", "bound"), [(1e6, "at least"), (5, "at most")])
def test_a_bend_outside_the_branches_is_a_bound(bend, bound):
    found = fit(BATCHES, [1 + bend / batch for batch in BATCHES])
    assert (found.critical, found.bound) == (None, bound) and (found.low or 0) <= bend <= (found.high or bend)


def test_steps_to_a_loss_are_read_off_the_trend():
    steps = list(range(10, 200, 10))
    assert steps_to(3 - 0.2 * 4.8, steps, [3 - 0.2 * math.log(s) for s in steps]) == pytest.approx(121.5, rel=1e-3)
    assert steps_to(1, steps, [2.0] * len(steps)) is None


@pytest.mark.process
def test_branches_are_runs_that_go_on_from_the_checkpoint_and_leave_the_parent_alone(tmp_path, text, in_process):
    steady = ("schedule.floor=1", "train.steps=30", "checkpoint.every=10", "model.depth=1", "eval.tokens=512")
    parent = train_here(tmp_path / "parent", text, *steady).folder
    before = {path: path.read_bytes() for path in parent.path.rglob("*") if path.is_file()}
    options = ("step=10", "steps=20", "batch_sizes=[2,32,128]", "parallel=1")
    result = critical_batch(str(parent.path), (*(f"critical_batch.{o}" for o in options), "wandb.mode=offline"))
    assert before == {path: path.read_bytes() for path in parent.path.rglob("*") if path.is_file()}

    study, branches = (
        RunFolder(tmp_path / result["dir"]),
        {b["batch_size"]: b for b in result["branches"] if b["fitted"]},
    )
    own, losses = column(RunFolder(study.path / branches[8]["name"]), "train/loss"), column(parent, "train/loss")
    assert [own[step] for step in range(1, 21)] == pytest.approx([losses[step] for step in range(11, 31)], abs=1e-4)
    assert (
        branches[32]["lr"] == pytest.approx(0.006)
        and branches[2]["steps"] > branches[8]["steps"] > branches[32]["steps"]
    )
    assert "wastes" in as_text("critical-batch", result) and (study.path / "critical-batch.html").exists()
    (row,) = wandb_history(study, "study/waste")
    assert row["study/waste"] == pytest.approx(result["waste"])

    with pytest.raises(UserError, match=r"critical_batch\.step can be"):
        critical_batch(str(parent.path), ("critical_batch.step=11",))
    with pytest.raises(UserError, match="cannot become"):
        critical_batch(str(parent.path), ("model.width=64",))
