"""Jobs inside bubblewrap, on this machine and under a real Slurm."""

import os
import sys

import psutil
import pytest

import faults
from cluster import another_widthwise, bubblewrap, processes, run
from support import events, identical, ranks_among, refusal, stored, tiny, trains_on, wait_for, widthwise
from widthwise._src.launch.jobs.record import read_record
from widthwise._src.trainer.run.folder import RunFolder

pytestmark = pytest.mark.process

NAME = """it's a "run" $(touch gotcha) `x` 5%j"""
RUN = ("model.depth=1", "train.steps=1000000", "schedule.warmup=20", "checkpoint.every=10")
CLEARED = ("--clearenv", "--new-session", "--setenv", "PATH", os.environ["PATH"])


def is_inside(process):
    return os.readlink(f"/proc/{process.pid}/ns/pid") != os.readlink("/proc/self/ns/pid")


def unbroken_weights(folder, text, ranks):
    unbroken = RunFolder(folder.path.with_name("unbroken"))
    options = (f"launch.nproc={ranks}", f"train.stop_after={folder.summary()['step']}", f"run.dir={unbroken.path}")
    widthwise("train", *tiny(*RUN, f"data.train={text}", *options))
    return stored(unbroken)


def test_a_job_that_sees_no_slurm_saves_and_requeues_at_every_signal(cluster, slurm, tmp_path, text):
    (name, prefix), folder = cluster, RunFolder(tmp_path / "runs" / NAME)
    changed = another_widthwise(tmp_path / "other", lambda copy: (copy / "_src/model/new.py").write_text("new = 1"))
    options = ("launch=slurm", "launch.nodes=2", "launch.srun_options=['--comment=a $(touch gotcha)']")
    options += (f"run.name={NAME}", bubblewrap(*CLEARED, "--setenv", "PYTHONPATH", changed))
    job = slurm("train", *tiny(*RUN, f"data.train={text}", *options))["slurm_id"]
    trains_on(folder)
    assert [is_inside(rank) for rank in ranks_among(processes(name)) if "python" in rank.name()] == [True, True]
    warnings = [event["message"] for event in events(folder, "check_warning")]
    assert [warning.partition(" has Widthwise ")[0] for warning in warnings] == ["n1", "n2"]

    run(*prefix, "scancel", "--signal=USR1", job)
    trains_on(folder)
    run(*prefix, "sbatch", "-p", "urgent", "-N", "2", "-o", "/dev/null", "--wrap", "true")
    trains_on(folder)
    steps = [row["step"] for row in folder.metrics.rows()]
    assert steps == list(range(1, len(steps) + 1)) and "time limit" in events(folder, "requeue")[0]["message"]

    wait_for(lambda: len(folder.metrics.rows()) > len(steps) + 12)
    leader = next(one for one in processes(name) if "python" in one.name() and one.environ()["SLURM_NODEID"] == "0")
    next(one for one in (leader, *leader.parents()) if one.cmdline()[-1] == "--slurm").kill()
    trains_on(folder)
    assert "first process was killed" in events(folder, "requeue")[-1]["message"]

    run(*prefix, "scancel", job)
    wait_for(lambda: not run(*prefix, "squeue", "-h"))
    assert folder.summary()["status"] == "stopped" and identical(stored(folder), unbroken_weights(folder, text, 2))
    assert not list(tmp_path.rglob("gotcha"))


def test_it_leaves_a_node_whose_device_fails_twice(cluster, slurm, tmp_path, text):
    prefix, folder = cluster[1], RunFolder(tmp_path / "runs" / "a")
    options = tiny(*RUN, f"data.train={text}", "launch=slurm", "run.name=a", "train.stop_after=300", bubblewrap())
    job = slurm("train", *options, env=os.environ | faults.environment(tmp_path, "glitches@n1"))["slurm_id"]
    wait_for(lambda: folder.summary()["step"] == 300 and not run(*prefix, "squeue", "-h"), 240)
    assert {"ExcNodeList=n1", "NodeList=n2"} <= set(run(*prefix, "scontrol", "show", "job", job).split())


@pytest.mark.parametrize("contained", [False, True])
def test_a_job_that_slurm_might_soon_hold_gives_way_to_a_new_one(cluster, slurm, tmp_path, text, contained):
    """The soak loses real nodes until this happens. Here Slurm is only made to requeue it before it can begin."""
    prefix, folder = cluster[1], RunFolder(tmp_path / "runs" / "a")
    cut_off = "'[ ${SLURM_RESTART_COUNT:-0} = 3 -o -e cut ] || { scontrol requeue $SLURM_JOB_ID; sleep 60; }'"
    options = (
        "launch=slurm",
        "launch.nodes=2",
        "run.name=a",
        f"launch.setup=[{cut_off},'touch cut']".replace("${", "\\${"),
    )
    job = slurm("train", *tiny(f"data.train={text}", *options, *[bubblewrap()] * contained))["slurm_id"]
    found = slurm("logs", "a")
    assert found["state"] == "finished" and found["slurm_id"] != job
    assert f"job {job} has been cut off 3 times" in events(folder, "requeue")[0]["message"]
    assert "Restarts=0" in run(*prefix, "scontrol", "show", "job", found["slurm_id"])


def test_a_container_with_an_older_widthwise_says_so(slurm, tmp_path, text):
    older = another_widthwise(tmp_path / "older", lambda copy: (copy / "_src/launch/jobs/release.py").unlink())
    options = tiny(f"data.train={text}", "run.name=a", bubblewrap("--setenv", "PYTHONPATH", older))
    assert "an older version than the command's" in refusal("train", *options)
    slurm("train", *options, "launch=slurm")
    wait_for(lambda: slurm("runs")["runs"][0]["state"] == "failed")
    assert "an older version than the command's" in slurm("runs")["runs"][0]["message"]


def test_on_this_machine_every_rank_trial_and_check_is_wrapped(tmp_path, text):
    folder, calls = RunFolder(tmp_path / "run"), tmp_path / "calls"
    (python := tmp_path / "my python").write_text(f'#!/bin/sh\necho $$ "$@" >> {calls}\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    common = (f"data.train={text}", f"run.root={tmp_path}", bubblewrap(*CLEARED), f"launch.python={python}")
    assert widthwise("check", *tiny(*common))[0]["passed"]
    widthwise("sweep", *tiny(*common, "model.width=64", "sweep.width=32", "sweep.lrs=[0.001,0.01]", "sweep.widen=0"))
    lines = calls.read_text().splitlines()
    assert all(line.startswith("2 ") for line in lines)  # its process id in the container
    assert [sum(module in line for line in lines) for module in ("checks.rank", "trainer.rank")] == [1, 2]

    widthwise("train", *tiny(*RUN, *common, "launch.nproc=2", "launch.detach=true", f"run.dir={folder.path}"))
    trains_on(folder)
    job = psutil.Process(read_record(folder).pid)
    ranks = ranks_among(job.children(recursive=True))
    assert list(map(is_inside, ranks)) == [True, True]
    job.kill()
    assert not psutil.wait_procs(ranks, timeout=20)[1]


def test_a_container_that_lacks_the_runs_folder_says_so(tmp_path, text):
    (runs := tmp_path / "runs").mkdir()
    found, _ = widthwise(
        "train", *tiny(f"data.train={text}", f"run.root={runs}", bubblewrap("--tmpfs", runs)), expect=1
    )
    assert "have launch.wrapper mount it" in found["message"]
