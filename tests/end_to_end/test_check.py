"""`widthwise check` and fallbacks in real jobs, with faults injected into their ranks."""

import os

import pytest

import faults
from support import column, events, tiny, train_here, widthwise
from widthwise._src.trainer.run.folder import RunFolder

pytestmark = pytest.mark.process


def test_a_check_on_two_ranks_names_each_fault_and_its_rank(tmp_path, text):
    environment = os.environ | faults.environment(tmp_path, "off@0", "flipped_bit@1", "flipped_bit_on_arrival@1")
    options = tiny(f"data.train={text}", f"run.root={tmp_path / 'runs'}", "launch.nproc=2")
    found, _ = widthwise("check", *options, env=environment, expect=1)
    failed = {row["name"]: row["message"] for row in found["checks"] if row["status"] in ("failed", "warned")}
    assert not found["passed"] and failed.keys() == {"attention", "products", "collectives"}
    assert failed["attention"].startswith("rank 0 (CPU on ") and failed["products"].startswith("rank 1 (CPU on ")
    assert "the all-reduce" in failed["collectives"] and "link of rank 1" in failed["collectives"]
    assert widthwise("runs", tmp_path / "runs")[0]["runs"] == []


def test_a_run_gets_around_a_missing_compiler_and_too_little_memory(tmp_path, chats):
    options = ("model.seq_len=256", "train.steps=4", "train.batch_size=3")
    expected = train_here(tmp_path / "clean", chats, *options).folder
    environment = os.environ | faults.environment(tmp_path, "little_memory")
    environment |= {"CXX": "/missing/g++", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cold")}
    folder = RunFolder(tmp_path / "run")
    options += (f"data.train={chats}", f"run.dir={folder.path}", "compile=true", "check.enabled=true")
    widthwise("train", *tiny(*options), env=environment)
    suspects = [event["suspect"] for event in events(folder, "fallback")]
    assert suspects[0] == "compile" and set(suspects[1:]) == {"memory"} and not events(folder, "restart")
    assert column(folder, "train/loss") == pytest.approx(column(expected, "train/loss"), abs=1e-5)
