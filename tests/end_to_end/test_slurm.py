"""A real Slurm with two nodes."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

import faults
from cluster import boot_node, flaky_commands, kill_node, processes, run
from support import column, events, identical, ranks_among, stored, tiny, trains_on, wait_for, wandb_history, widthwise
from widthwise._src.launch.jobs.record import read_record
from widthwise._src.trainer.run.folder import RunFolder

pytestmark = pytest.mark.process

NAME = """it's a "run" $(touch gotcha) `x` 5%j"""
RUN = ("model.depth=1", "train.steps=240")
HIDING_RUNS = """
import ctypes, os
if os.environ.get("SLURMD_NODENAME") == "n2":
    libc, NEW_MOUNTS, ALL_PRIVATE = ctypes.CDLL(None), 0x20000, 0x44000
    if libc.unshare(NEW_MOUNTS) == 0 and libc.mount(b"none", b"/", None, ALL_PRIVATE, None) == 0:
        libc.mount(b"none", {runs!r}.encode(), b"tmpfs", 0, None)
"""


def state(prefix, job):
    return run(*prefix, "squeue", "-h", "-t", "all", "-j", job, "-o", "%T").strip()


def goes_on(prefix, job, folder):
    wait_for(lambda: state(prefix, job) == "PENDING")
    trains_on(folder)


def test_a_two_node_job_requeues_at_each_signal_and_has_the_unbroken_runs_weights(cluster, slurm, tmp_path, text):
    (name, prefix), unbroken, folder = cluster, RunFolder(tmp_path / "unbroken"), RunFolder(tmp_path / "runs" / NAME)
    widthwise("train", *tiny(*RUN, f"data.train={text}", "launch.nproc=2", f"run.dir={unbroken.path}"))
    options = ("launch=slurm", "launch.nodes=2", "launch.time=60", "wandb.mode=offline", f"run.name={NAME}")
    options += ("launch.setup=['echo set up >> setup.txt']", """launch.options=['--comment=a "b" $(touch gotcha)']""")
    job = slurm("train", *tiny(*RUN, f"data.train={text}", *options))["slurm_id"]
    trains_on(folder)
    assert run(*prefix, "squeue", "-h", "-j", job, "-o", "%k").strip() == 'a "b" $(touch gotcha)'

    def only_a_launcher():
        next(p for p in processes(name) if p.cmdline()[2:4] == ["-m", "widthwise.launch.jobs.entry"]).send_signal(
            signal.SIGUSR1
        )

    def only_a_rank():
        ranks_among(processes(name))[-1].send_signal(signal.SIGUSR1)

    for send in (lambda: run(*prefix, "scancel", "--signal=USR1", job), only_a_launcher, only_a_rank):
        send()
        goes_on(prefix, job, folder)
    found = slurm("logs", NAME)
    assert found["state"] == "finished" and "Restarts=3" in run(*prefix, "scontrol", "show", "job", job)
    assert [event["step"] for event in events(folder, "requeue")] == [
        event["step"] for event in events(folder, "resume")
    ]
    assert [row["step"] for row in folder.metrics.rows()] == list(range(1, 241))
    assert column(folder, "train/loss") == column(unbroken, "train/loss") and identical(
        stored(folder), stored(unbroken)
    )
    assert len({path.name.rpartition("-")[2] for path in folder.path.glob("wandb/offline-run-*")}) == 1
    assert len(wandb_history(folder, "train/loss")) == 240
    assert (tmp_path / "setup.txt").read_text() == "set up\n" * 4 and not list(tmp_path.rglob("gotcha"))


def test_a_job_outlives_a_dead_node_a_purged_cache_and_a_killed_launcher_bit_for_bit(cluster, slurm, tmp_path, text):
    (name, prefix), unbroken, folder = cluster, RunFolder(tmp_path / "unbroken"), RunFolder(tmp_path / "runs" / "a")
    common = (*RUN, f"data.train={text}", "checkpoint.every=10")
    widthwise("train", *tiny(*common, "launch.nproc=2", f"run.dir={unbroken.path}"))
    options = ("launch=slurm", "launch.nodes=2", "run.name=a", f"data.cache={tmp_path / 'cache'}")
    job = slurm("train", *tiny(*common, *options))["slurm_id"]
    wait_for(lambda: 10 in folder.checkpoint_steps())
    kill_node(name, "n2")
    assert "node 1 is gone" in wait_for(lambda: events(folder, "requeue"))[0]["message"]
    shutil.rmtree(tmp_path / "cache")
    folder.update_summary(status="failed")  # as an earlier release left it
    boot_node(prefix, "n2")
    trains_on(folder)
    next(p for p in processes(name) if p.cmdline()[-1:] == ["--slurm"] and p.pid == read_record(folder).pid).kill()
    wait_for(lambda: state(prefix, job) == "COMPLETED", 240)
    assert folder.summary()["status"] == "finished" and identical(stored(folder), stored(unbroken))
    assert "first process was killed" in events(folder, "requeue")[-1]["message"] and not events(folder, "failed")


def test_a_slow_controller_and_a_misleading_environment_change_nothing(cluster, slurm, tmp_path, text):
    prefix, folder, tools = cluster[1], RunFolder(tmp_path / "runs" / "a"), tmp_path / "bin"
    leaks = {"SBATCH_PARTITION": "closed", "SBATCH_NO_REQUEUE": "1", "SBATCH_TIMELIMIT": "77", "SQUEUE_STATES": "CD"}
    leaks |= {"SLURM_CPU_BIND": "mask_cpu:0xff00", "SLURM_MEM_PER_CPU": "999999", "SLURM_RESTART_COUNT": "4"}
    environment = os.environ | leaks | {"PATH": flaky_commands(tools)}
    (tools / "sbatch.fails").write_text("once\n")
    (tools / "scontrol.fails").write_text("twice\n" * 2)
    options = ("launch=slurm", "launch.partition=main", "train.steps=1000000", "run.name=a")
    job = slurm("train", *tiny(f"data.train={text}", *options), env=environment)["slurm_id"]
    found = run(*prefix, "squeue", "-h", "-o", "%i %P %l %m").split()
    assert found[:3] == [job, "main", "1:17:00"] and 4000 < int(found[3].removesuffix("M")) < 8000 and len(found) == 4
    trains_on(folder)
    assert slurm("runs", env=environment)["runs"][0]["state"] == "running"
    run(*prefix, "scontrol", "update", "partition=main", "state=DOWN")
    try:
        run(*prefix, "scancel", "--signal=USR1", job)
        wait_for(lambda: state(prefix, job) == "PENDING")
        (tools / "squeue.fails").write_text("often\n" * 9)
        assert "another job is queued" in slurm("resume", "a", env=environment, expect=2)["error"]
    finally:
        run(*prefix, "scancel", job)
        run(*prefix, "scontrol", "update", "partition=main", "state=UP")
    assert len(events(folder, "requeue")) == 1 and not (tools / "scontrol.fails").read_text()


def test_slurms_own_time_limit_signal_requeues(cluster, slurm, tmp_path, text):
    options = ("launch=slurm", "launch.time=3", "launch.grace=170", "train.steps=1000000", "run.name=a")
    slurm("train", *tiny(f"data.train={text}", *options))
    (requeue,) = wait_for(lambda: events(RunFolder(tmp_path / "runs" / "a"), "requeue"))[:1]
    assert (
        requeue["step"] in RunFolder(tmp_path / "runs" / "a").checkpoint_steps() and "time limit" in requeue["message"]
    )


def test_a_hung_wandb_gets_only_part_of_the_grace(cluster, slurm, tmp_path, text):
    (name, prefix), folder = cluster, RunFolder(tmp_path / "runs" / "a")
    options = ("launch=slurm", "launch.grace=8", "wandb.mode=offline", "train.steps=1000000", "run.name=a")
    job = slurm("train", *tiny(f"data.train={text}", *options))["slurm_id"]
    trains_on(folder)
    next(p for p in processes(name) if "widthwise.launch.dashboard.wandb_figures" in p.cmdline()).suspend()
    run(*prefix, "scancel", "--signal=USR1", job)
    wait_for(lambda: events(folder, "requeue"))
    assert "not done in 2 s" in (folder.logs / "job.log").read_text()


@pytest.mark.parametrize("partition", ["main", "spot"])
def test_preemption_saves_and_requeues_but_scancel_and_stop_do_not(cluster, slurm, tmp_path, text, partition):
    prefix, folder = cluster[1], RunFolder(tmp_path / "runs" / "a")
    options = ("launch=slurm", "launch.nodes=2", f"launch.partition={partition}", "train.steps=1000000", "run.name=a")
    job = slurm("train", *tiny(f"data.train={text}", *options))["slurm_id"]
    trains_on(folder)
    run(*prefix, "sbatch", "-p", "urgent", "-N", "2", "-o", "/dev/null", "--wrap", "true")
    goes_on(prefix, job, folder)
    (listed,) = slurm("runs")["runs"]
    assert (listed["state"], listed["slurm_id"]) == ("running", job) and listed["seconds_left"] > 0
    if partition == "main":
        # Slurm takes seconds to suspend and resume, and meanwhile scancel would kill the job outright.
        ranks = ranks_among(processes(cluster[0]))
        run(*prefix, "scontrol", "suspend", job)
        wait_for(lambda: all(rank.status() == "stopped" for rank in ranks))
        (listed,) = slurm("runs")["runs"]
        assert (listed["state"], listed["seconds_left"], listed["verdict"]["tone"]) == ("queued", None, "idle")
        step = folder.metrics.last_rows()[-1]["step"]
        run(*prefix, "scontrol", "resume", job)
        wait_for(lambda: folder.metrics.last_rows()[-1]["step"] > step + 3)
    assert "another job is running" in slurm("resume", "a", expect=2)["error"]
    run(*prefix, "scancel", job) if partition == "main" else slurm("stop", "a")
    wait_for(lambda: state(prefix, job) == ("CANCELLED" if partition == "main" else "COMPLETED"))
    steps = [row["step"] for row in folder.metrics.rows()]
    assert steps == list(range(1, len(steps) + 1)) and folder.checkpoint_steps()[-1] == steps[-1]
    assert slurm("runs")["runs"][0]["state"] == "stopped"


def test_a_node_whose_device_fails_twice_is_left_and_the_run_loses_no_bit(cluster, slurm, tmp_path, text):
    prefix, unbroken, folder = cluster[1], RunFolder(tmp_path / "unbroken"), RunFolder(tmp_path / "runs" / "a")
    widthwise("train", *tiny(*RUN, f"data.train={text}", f"run.dir={unbroken.path}"))
    environment = os.environ | faults.environment(tmp_path, "glitches@n1")
    options = tiny(*RUN, f"data.train={text}", "launch=slurm", "run.name=a")
    run(*prefix, "scontrol", "update", "node=n2", "state=drain", "reason=test")  # so that it begins on n1
    try:
        job = slurm("train", *options, env=environment)["slurm_id"]
        wait_for(lambda: events(folder, "start"))
    finally:
        run(*prefix, "scontrol", "update", "node=n2", "state=resume")
    wait_for(lambda: state(prefix, job) == "COMPLETED", 240)
    assert {"ExcNodeList=n1", "NodeList=n2"} <= set(run(*prefix, "scontrol", "show", "job", job).split())
    assert [event["host"] for event in events(folder, "hardware_fault")] == ["n1", "n1"]
    assert folder.config().launch.exclude == ("n1",) and identical(stored(folder), stored(unbroken))


def test_a_check_goes_through_slurm_and_finds_a_folder_that_one_node_lacks(cluster, slurm, tmp_path, text):
    options = tiny(f"data.train={text}", "launch=slurm", "launch.nodes=2", f"data.cache={tmp_path / 'cache'}")
    found = slurm("check", *options)
    assert found["checks"][0]["message"] == "2 x cpu started, on n1, n2"
    assert {row["status"] for row in found["checks"]} == {"passed", "not_checked"}

    # On n2, the job's Python gets a mount namespace in which the runs' folder is empty.
    (tmp_path / "sitecustomize.py").write_text(HIDING_RUNS.format(runs=str(tmp_path / "runs")))
    found = slurm("check", *options, env=os.environ | {"PYTHONPATH": str(tmp_path)}, expect=1)
    assert "is not shared with node 1 (n2)" in found["checks"][0]["message"]


def test_the_queue_a_rejection_and_a_dry_run(cluster, slurm, tmp_path, text):
    options = tiny(f"data.train={text}", "launch=slurm", "run.name=a")
    assert "invalid partition" in slurm("train", *options, "launch.partition=nowhere", expect=2)["error"].lower()
    script = slurm("train", *options, "launch.dry_run=true", "launch.account=lab", "launch.time=1-12")["script"]
    assert "#SBATCH --account=lab\n" in script and "--time=1-12\n" in script and not (tmp_path / "runs" / "a").exists()
    run(*cluster[1], "sbatch", "--test-only", input=script)

    jobs = slurm("train", "-m", *options, "launch.partition=closed", "seed=1,2")["runs"]
    listed = slurm("runs")["runs"]
    assert [(one["state"], one["verdict"]["headline"]) for one in listed] == [("queued", "Waiting to start")] * 2
    assert "waiting for Slurm (Partition" in listed[0]["verdict"]["details"][0]
    assert slurm("stop", "a-0")["state"] == "stopped" and state(cluster[1], jobs[1]["slurm_id"]) == "PENDING"
    run(*cluster[1], "scancel", jobs[1]["slurm_id"])
    assert {one["name"]: one["state"] for one in slurm("runs")["runs"]} == {"a/0": "stopped", "a/1": "failed"}
    slurm("resume", "a/0", "launch.partition=main")
    assert slurm("logs", "a/0")["state"] == "finished"


def test_a_sweep_and_its_branches_go_out_as_jobs(slurm, text):
    options = ("launch=slurm", "model.width=64", "sweep.width=32", "sweep.lrs=[0.001,0.01]", "sweep.widen=0")
    found = slurm("sweep", *tiny(f"data.train={text}", *options))
    assert found["best_lr"] == 0.01
    branched = slurm(
        "critical-batch", "lr-0.001", "critical_batch.steps=16", "critical_batch.batch_sizes=[8,16]", expect=1
    )
    records = [json.loads(path.with_name("job.json").read_text()) for path in Path(found["dir"]).rglob("data.json")]
    assert len({record["slurm_id"] for record in records}) == 2 + len(branched["branches"]) >= 4


def test_two_tasks_share_the_tokenizing_and_get_the_digest_of_one(cluster, tmp_path):
    (corpus := tmp_path / "corpus").mkdir()
    for index in range(6):
        (corpus / f"{index}.txt").write_text(f"file {index} " * 2_500_000)
    noting = "import os, sys; from widthwise.launch.cli import main;"
    noting += "from widthwise._src.trainer.data.tokens.encode.encoding import EncodingPass as _Pass;"
    noting += "finish = _Pass.finish; _Pass.finish = lambda p: (print('made', p._files), finish(p)); sys.exit(main())"
    words = ("prepare", f"data.train={corpus}")
    out = run(*cluster[1], "srun", "--nodes=2", sys.executable, "-c", noting, *words, f"data.cache={tmp_path / 'two'}")
    digest = widthwise(*words, f"data.cache={tmp_path / 'one'}")[0]["digest"]
    assert out.count(f"Digest     {digest}") == 2 and out.count("made range") == 6
