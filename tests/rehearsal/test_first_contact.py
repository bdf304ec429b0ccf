"""The product's own commands on the stand-in GPU: `check`, the fallbacks, and what can run of tests/gpu."""

import re
import subprocess
import sys

import pytest

import stand_in
from support import events, widthwise
from widthwise._src.trainer.run.folder import RunFolder

pytestmark = pytest.mark.process

SMALL = ("model=30m", "model.depth=1", "model.vocab_size=8192", "model.kv_group=2", "wandb.mode=disabled")


def command(name, tmp_path, text, *words, faults=(), expect=0, **variables):
    environment = stand_in.for_real_jobs(tmp_path, *faults) | variables
    words = (*SMALL, f"data.train={text}", f"run.dir={tmp_path / 'run'}", "eval.sample_tokens=0", *words)
    return widthwise(name, *words, env=environment, expect=expect)[0]


def test_every_check_runs_and_none_blames_a_device_that_it_cannot_judge(tmp_path, text):
    words = ("train.batch_size=4", "precision=fp8", "optim=muon", "data.mask_documents=true")
    found = command("check", tmp_path, text, *words)
    rows = {row["name"]: row for row in found["checks"]}
    print(*(f"{name} {row['status']}: {row['message']}" for name, row in rows.items()), sep="\n")
    assert not [row for row in rows.values() if "the check itself" in row["message"] or row["status"] == "warned"]
    assert rows["gpus"]["status"] == rows["compiler"]["status"] == "passed" and "H100" in rows["gpus"]["message"]
    for name in ("products", "attention", "masks", "compiled_block", "fp8", "newton_schulz", "steps"):
        assert rows[name]["status"] == "not_checked" and "zero" in rows[name]["message"]


def test_a_run_gives_up_cudnn_the_compiler_flex_and_its_layout(tmp_path, text):
    (long_text := tmp_path / "long.txt").write_text(text.read_text() * 10)
    words = ("train.steps=2", "train.batch_size=256", "data.mask_documents=true", "eval.tokens=1024")
    cold = {"CC": "/missing/gcc", "TRITON_HOME": str(tmp_path), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cold")}
    summary = command("train", tmp_path, long_text, *words, faults=("cudnn_raises", "most_memory_taken"), **cold)
    folder = RunFolder(tmp_path / "run")
    suspects = [event["suspect"] for event in events(folder, "fallback")]
    print(*(event["message"] for event in folder.events.rows()), sep="\n")
    assert summary["status"] == "finished" and list(dict.fromkeys(suspects)) == ["compile", "flex", "cudnn", "memory"]
    assert not events(folder, "restart") and folder.config().train.batch_size == 256


def test_a_run_gives_up_expandable_segments_on_a_gpu_that_cannot_map_memory(tmp_path, text):
    words = ("train.steps=2", "train.batch_size=2", "compile=false", "eval.tokens=1024")
    summary = command("train", tmp_path, text, *words, STAND_IN_NO_MAPPING="1")
    folder = RunFolder(tmp_path / "run")
    assert summary["status"] == "finished" and folder.config().train.avoid == ("expandable_segments",)


def test_all_of_tests_gpu_runs_up_to_its_numbers(tmp_path):
    words = [sys.executable, "-m", "pytest", "-q", "-rsf", "--show-capture=no", f"--basetemp={tmp_path / 'a'}"]
    words.append(stand_in.HERE.parent / "gpu")
    done = subprocess.run(words, env=stand_in.for_real_jobs(tmp_path), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:]
    reasons = set(re.findall(r"^SKIPPED .*: (.*)$", done.stdout, re.MULTILINE))
    assert reasons == {"it ran, but the stand-in computes nothing", "needs two GPUs"} and "4 passed" in done.stdout
