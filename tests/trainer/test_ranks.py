"""Real gloo ranks against one process. Three launches carry every check; see rank_checks.py."""

import json
from pathlib import Path

import pytest
import torch

from support import TROUBLED, Troubled, column, events, identical, on_ranks, stored, train_here
from widthwise._src.trainer.run.folder import RunFolder

# 32 sequences do not divide among 3 ranks, and 40 steps go well into the second epoch.
RUN = ["train.steps=40", "train.batch_size=32", "train.micro_batch_size=5", "model.tie_embeddings=true"]
RUN += ["data.val_fraction=0.6", "model.depth=1"]
HYBRID = [*RUN, "parallel.sharding=hybrid", "parallel.shard_size=2"]
FP8 = ["precision=fp8", "fp8.emulate=true", "model.head_dim=16", "train.steps=6", "train.micro_batch_size=2"]
DELAYED = [*FP8, "fp8.scaling=delayed", "parallel.activation_checkpointing=true"]
PLAN = {
    4: [("moved", 12, RUN), ("four", None, HYBRID)],
    2: [("moved", 27, RUN), ("two", None, RUN), *(("broken", step, RUN) for step in (31, 36, None))],
    3: [("moved", None, RUN)],
}
PLAN[2] += [("dynamic", None, FP8), ("delayed", None, DELAYED), *(("again", n, DELAYED) for n in (3, None))]
MUON = ["optim=muon", "train.steps=12", "model.kv_group=2", "model.depth=1", "train.batch_size=12"]
PLAN[4] += [("muon-moved", 4, MUON), ("muon-hybrid", None, [*MUON, *HYBRID[-2:]])]
PLAN[2] += [("muon-moved", 8, MUON), ("muon", None, MUON), *(("muon-broken", step, MUON) for step in (5, None))]
PLAN[3] += [("muon-moved", None, MUON)]
SPLIT = ["train.steps=12", "train.batch_size=6", "model.depth=1", "optim=muon"]
PLAN[4] += [("split-moved", step, [*SPLIT, f"parallel.context={degree}"]) for step, degree in ((3, 4), (6, 2))]
PLAN[2] += [("split-moved", 9, [*SPLIT, "parallel.context=2"])]
PLAN[3] += [("split-moved", None, SPLIT)]


@pytest.fixture(scope="module")
def root(tmp_path_factory, text, documents, chats):
    root = tmp_path_factory.mktemp("ranks")
    for ranks, runs in PLAN.items():
        arguments = (ranks, "cpu", text, root, json.dumps(runs), documents, chats)
        on_ranks(ranks, Path(__file__).with_name("rank_checks.py"), *arguments)
    return root


@pytest.fixture(scope="module")
def alone(tmp_path_factory, text):
    return train_here(tmp_path_factory.mktemp("alone") / "run", text, *RUN[:2], *RUN[3:])


def notes(root, name):
    return [json.loads(path.read_text()) for path in (root / name).glob("seen-*.json")]


@pytest.mark.process
@pytest.mark.parametrize("name", ["two", "four", "moved", "broken"])
def test_any_ranks_train_as_one_does(root, alone, name):
    folder = RunFolder(root / name)
    assert column(folder, "train/loss") == pytest.approx(column(alone.folder, "train/loss"), abs=1e-4)
    assert folder.summary()["val_loss"] == pytest.approx(alone.folder.summary()["val_loss"], abs=1e-4)
    torch.testing.assert_close(stored(folder), stored(alone.folder), atol=1e-3, rtol=0)
    for step, rate in column(alone.folder, "train/lr").items():
        seen = [note["steps"][str(step)] for note in notes(root, name) if str(step) in note["steps"]]
        expected = [alone.loader.sequences.read(i)[:-1].tolist() for i in alone.loader.ids(32 * (step - 1), 32)]
        assert sorted(row for rank in seen for row in rank["rows"]) == sorted(expected)
        assert {rank["rate"] for rank in seen} == {rate}


@pytest.mark.process
def test_each_of_two_ranks_holds_half_the_state_and_a_tied_matrix_counts_once(root, alone):
    parameters = alone.config.model.parameters
    assert [note["state"] for note in notes(root, "two")] == [parameters, parameters]  # two moments, halved
    weights = {name: t for name, t in stored(RunFolder(root / "broken")).items() if name.startswith("model/")}
    assert "model/head" not in weights and sum(t.numel() for t in weights.values()) == parameters


@pytest.mark.process
def test_stopping_twice_in_the_second_epoch_changes_no_bit(root):
    unbroken, broken = RunFolder(root / "two"), RunFolder(root / "broken")
    assert 1 < column(broken, "train/epoch")[31] < column(broken, "train/epoch")[36] < 2
    assert column(broken, "train/loss") == column(unbroken, "train/loss")
    assert identical(stored(broken), stored(unbroken))
    assert {row["attempt"] for row in broken.metrics.rows()} == {0, 1, 2}


@pytest.mark.process
def test_fp8_under_fsdp_follows_bf16_and_its_history_is_resumed(root, tmp_path, text):
    plain = train_here(tmp_path / "run", text, "precision=bf16", *FP8[2:]).folder
    for name in ("dynamic", "delayed"):
        assert column(RunFolder(root / name), "train/loss") == pytest.approx(column(plain, "train/loss"), rel=0.01)
    whole = stored(RunFolder(root / "delayed"))
    assert (whole["buffer/fp8.history"][:6] > 0).all() and identical(whole, stored(RunFolder(root / "again")))


@pytest.mark.process
def test_muon_trains_on_any_ranks_as_on_one_and_resumes_bit_for_bit(root, tmp_path, text):
    one = train_here(tmp_path / "run", text, *MUON).folder
    for name in ("muon", "muon-hybrid", "muon-moved"):
        assert column(RunFolder(root / name), "train/loss") == pytest.approx(column(one, "train/loss"), abs=1e-4)
        torch.testing.assert_close(stored(RunFolder(root / name)), stored(one), atol=1e-3, rtol=0)
    assert identical(stored(RunFolder(root / "muon-broken")), stored(RunFolder(root / "muon")))
    shape = one.config().model
    assert [note["state"] for note in notes(root, "muon")] == [shape.parameters - shape.block_matmul_parameters / 2] * 2


@pytest.mark.process
def test_a_checkpoint_resumes_at_other_degrees_of_context_parallelism(root, tmp_path, text):
    moved, one = RunFolder(root / "split-moved"), train_here(tmp_path / "run", text, *SPLIT).folder
    assert column(moved, "train/loss") == pytest.approx(column(one, "train/loss"), abs=1e-4)
    torch.testing.assert_close(stored(moved), stored(one), atol=1e-3, rtol=0)
    lengths = {
        int(step): len(seen["rows"][0]) for note in notes(root, "split-moved") for step, seen in note["steps"].items()
    }
    assert [lengths[step] for step in (3, 6, 9, 12)] == [8, 16, 16, 32]


@pytest.mark.process
def test_a_nan_on_one_rank_is_explained(root):
    (spike,) = events(RunFolder(root / "nan"), "spike")
    assert spike["step"] == 5 and spike["layers"][0]["layer"] == "embedding"


@pytest.mark.process
def test_two_ranks_skip_a_finite_spike_and_rewind_as_one_rank_does(root, tmp_path, text):
    two, one = RunFolder(root / "troubled"), train_here(tmp_path / "run", text, *TROUBLED, kind=Troubled).folder
    happened = [[(event["kind"], event["step"]) for event in run.events.rows()] for run in (two, one)]
    assert happened[0] == happened[1] and {("spike", 60), ("skip", 60)} <= set(happened[0])
    assert len(events(two, "rewind")) == 1 and two.summary()["status"] == "finished"
    assert column(two, "train/loss")[60] == pytest.approx(column(one, "train/loss")[60], rel=0.01)  # and so, finite
    assert two.recovery() == one.recovery()
    assert two.summary()["val_loss"] == pytest.approx(one.summary()["val_loss"], abs=0.02)
