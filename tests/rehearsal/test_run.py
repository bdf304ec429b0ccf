"""Whole runs: on the stand-in GPU, and on real CPU ranks with this environment's torch."""

import subprocess

import psutil
import pytest

import stand_in
from support import CLI, column, events, identical, ranks_among, stored, tiny, wait_for, widthwise
from widthwise._src.trainer.run.folder import RunFolder

pytestmark = pytest.mark.process


def test_a_run_goes_through_a_ramp_saves_validation_a_rewind_and_sampling(tmp_path, text):
    model = ("model=30m", "model.depth=2", "model.tie_embeddings=false", "model.vocab_size=8192", f"data.train={text}")
    run = ("train.steps=60", "train.batch_size=16", "ramp.schedule=[[0.25,32]]", "health.skip_batches=1")
    chores = ("checkpoint.every=4", "eval.every=10", "eval.sample_tokens=300", "log.layers_every=0")
    found = stand_in.run("whole_run.py", tmp_path, 8, 22, *model, *run, *chores)
    folder, steps = RunFolder(tmp_path), found["steps"]
    assert folder.summary()["status"] == "finished" and "sample" in folder.summary()
    assert len(events(folder, "rewind")) == 1 and len(folder.checkpoint_steps()) >= 3
    assert {10, 20, 30} <= column(folder, "val/loss").keys()

    # The ramp's second stage has its own shape. Nothing else compiles: not the rewind, nor the short last batch.
    assert [step["step"] for step in steps if step["graphs"]] == [1, 16] and steps[-1]["batch"] < 32
    assert {(2, 6, 1024, 64), (4, 6, 1024, 64)} < set(map(tuple, found["cudnn_shapes"]))
    assert len(found["cudnn_shapes"]) == 3  # and the sample's prompt
    # After a load, the optimizer looks over its moments on the device, and that needs no read of its own.
    assert {step["syncs"] for step in steps if step["verdict"] == "ok" and not step["graphs"]} == {1}


def test_a_driver_that_is_too_old_stops_the_launch(tmp_path, text):
    options = tiny(f"data.train={text}", f"run.dir={tmp_path / 'run'}", "launch.device=auto")
    environment = stand_in.environment() | {"STAND_IN_OLD_DRIVER": "1"}
    done = subprocess.run([*CLI, "train", *options], env=environment, capture_output=True, text=True)
    assert done.returncode == 2 and "too old" in done.stderr and "launch.device=cpu" in done.stderr
    assert "Traceback" not in done.stderr and not (tmp_path / "run").exists()


def test_two_real_cpu_ranks_restart_by_themselves_and_lose_no_bit(tmp_path, text):
    options = tiny(f"data.train={text}", "launch.nproc=2", "train.steps=80", "train.micro_batch_size=2")
    options += ("checkpoint.every=10",)
    whole, killed = RunFolder(tmp_path / "whole"), RunFolder(tmp_path / "killed")
    widthwise("train", *options, f"run.dir={whole.path}")
    with subprocess.Popen([*CLI, "train", *options, f"run.dir={killed.path}"]) as job:
        wait_for(lambda: killed.path.exists() and 10 in killed.checkpoint_steps())
        ranks_among(psutil.Process(job.pid).children(recursive=True))[-1].kill()
        assert job.wait(300) == 0
    assert len(events(killed, "restart")) == 1 and identical(stored(killed), stored(whole))
    assert killed.config().parallel.reduce_each_micro_batch is False  # the tuned path
