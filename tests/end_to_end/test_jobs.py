"""Detached jobs on one machine."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest

from support import CLI, config_of, events, new_run, ranks_among, tiny, train_here, trains_on, wait_for, widthwise
from widthwise._src.launch.cli.shell import main
from widthwise._src.launch.dashboard.library import Library
from widthwise._src.launch.dashboard.listing import runs as list_runs
from widthwise._src.launch.jobs import control, gpus, supervisor
from widthwise._src.launch.jobs.nodes import follower, group
from widthwise._src.launch.jobs.ranks import rank_command, rank_environment
from widthwise._src.launch.jobs.record import JobRecord, read_record, write_record
from widthwise._src.launch.jobs.state import standing_now
from widthwise._src.trainer.run.folder import RunFolder


def listing(root):
    return list_runs(str(root))["runs"]


@pytest.mark.process
def test_a_detached_job_is_listed_followed_stopped_resumed_and_found_dead(tmp_path, text):
    folder, secret = RunFolder(tmp_path / "runs" / "my run"), "0123456789abcdef" * 2
    here = {"cwd": tmp_path, "env": os.environ | {"LAB_API_KEY": secret}}
    subprocess.run(
        "git init -q && git -c user.name=t -c user.email=t@t commit -q --allow-empty -m t",
        shell=True,
        check=True,
        **here,
    )
    options = (f"data.train={text}", "run.name=my run", "train.steps=1000000", "launch.nproc=2", "launch.detach=true")
    # The terminal's whole process group is hung up as soon as the command returns.
    subprocess.run(
        ["sh", "-c", '"$@"; kill -HUP 0', "sh", *CLI, "train", *tiny(*options)], start_new_session=True, **here
    )
    try:
        follower = subprocess.Popen([*CLI, "logs", "my run"], stdout=subprocess.PIPE, text=True, **here)
        trains_on(folder)
        (listed,) = widthwise("runs", **here)[0]["runs"]
        assert (
            listed["state"] == "running" and 0 < listed["progress"] < 0.1 and listed["loss"] and listed["seconds_left"]
        )
        family = psutil.Process(read_record(folder).pid).children(recursive=True)
        for frozen in (ranks_among(family)[:1], [psutil.Process(read_record(folder).pid), *family]):
            for process in frozen:
                process.suspend()
            try:
                stalled = wait_for(lambda: [run for run in listing(tmp_path) if run["health"] == "stalled"], 25)[0]
            finally:
                for process in frozen:
                    process.resume()
            assert (stalled["state"], stalled["seconds_left"], stalled["tokens_per_s"]) == ("running", None, None)
            assert stalled["verdict"]["headline"].startswith("No step for ") and stalled["seconds_since_step"] > 2
            wait_for(lambda: listing(tmp_path)[0]["seconds_left"])
        listening = {c.laddr.ip for process in family for c in process.net_connections() if c.status == "LISTEN"}
        assert listening == {"127.0.0.1"}
        assert "another job" in widthwise("resume", "my run", expect=2, **here)[0]["error"]
        stopped, _ = widthwise("stop", "my run", **here)
        assert stopped["state"] == "stopped" and folder.checkpoint_steps()[-1] == stopped["step"]
        shown = follower.communicate(timeout=60)[0]
        assert "tokens/s" in shown and f"step {stopped['step']}: stopped" in shown

        widthwise("resume", "my run", "launch.detach=true", "launch.nproc=1", **here)
        trains_on(folder)
    finally:
        with suppress(psutil.NoSuchProcess):
            psutil.Process(read_record(folder).pid).kill()
    wait_for(lambda: list_runs(str(tmp_path))["runs"][0]["state"] == "failed")
    assert Library(tmp_path).run("runs/my run")["events"][-1]["kind"] == "killed"

    command, machine, again, _ = map(json.loads, (folder.path / "launches.jsonl").read_text().splitlines())
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=tmp_path, text=True).strip()
    assert "run.name=my run" in command["command"] and again["command"][1] == "resume"
    assert command["git"]["commit"] == commit and machine["packages"]["psutil"] == psutil.__version__
    assert not any(secret.encode() in path.read_bytes() for path in folder.path.rglob("*") if path.is_file())


@pytest.mark.process
def test_a_job_on_another_machine_is_followed_through_its_folder(tmp_path, text):
    if subprocess.run(["unshare", "--uts", "true"], capture_output=True).returncode:
        pytest.skip("needs the right to give a process a host name of its own")
    folder = RunFolder(tmp_path / "far")
    words = tiny(f"data.train={text}", f"run.dir={folder.path}", "train.steps=1000000", "train.stop_after=50000")
    elsewhere = ["unshare", "--uts", "sh", "-c", 'hostname elsewhere && exec "$@"', "sh"]
    with subprocess.Popen([*elsewhere, *CLI, "train", *words], stderr=subprocess.DEVNULL) as far:
        try:
            trains_on(folder)
            (run,) = listing(tmp_path)
            assert read_record(folder).host == "elsewhere" and run["state"] == "running"
            assert run["seconds_left"] == pytest.approx((50000 - run["step"]) * 256 / run["tokens_per_s"])
        finally:
            for process in (*psutil.Process(far.pid).children(recursive=True), far):
                process.kill()
    now = time.time()
    for later, state, health in ((60, "running", "stalled"), (130, "failed", "failed")):
        with patch("time.time", return_value=now + later):
            (run,) = listing(tmp_path)
        assert (run["state"], run["health"], run["seconds_left"]) == (state, health, None)
    step = folder.metrics.rows()[-1]["step"]
    os.utime(folder.path / "job.json", (0, 0))
    summary, _ = widthwise("resume", folder.path, "train.stop_after=30")
    assert [event["step"] for event in events(folder, "killed")] == [step]
    assert summary["verdict"]["headline"] == "Recovered from 1 kill; too early to tell"


@pytest.mark.process
def test_a_process_that_took_over_the_jobs_id_is_not_the_job(tmp_path, text):
    folder = new_run(tmp_path / "run", text)
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as stranger:
        record = JobRecord.of_process(stranger.pid, logged=True)
        write_record(folder, record)
        assert standing_now(folder)["state"] == "running"
        write_record(folder, replace(record, born=record.born - 60))
        assert control.stop(folder)["state"] == "failed" and stranger.poll() is None
        stranger.communicate(b"\n")
    write_record(folder, replace(record, host="elsewhere"))
    assert standing_now(folder)["state"] == "running"
    os.utime(folder.path / "job.json", (0, 0))
    assert standing_now(folder)["state"] == "failed"


def test_a_damaged_run_is_listed_and_a_foreground_run_has_logs(tmp_path, text, capsys):
    train_here(tmp_path / "good", text)
    (new_run(tmp_path / "bad", text).path / "summary.json").write_text("{")
    assert main(["runs", str(tmp_path)]) == main(["logs", str(tmp_path / "good")]) == 0
    shown = capsys.readouterr().out
    assert [line.split()[:2] for line in shown.splitlines()[1:3]] == [["good", "finished"], ["bad", "damaged"]]
    assert "step 20: finished" in shown


@pytest.mark.parametrize(
    "line",
    [
        "export WANDB_API_KEY=abc123",
        "git pull https://me:hunter2@host/x",
        f"git pull https://ghp_{'a' * 36}@host/x",
        f"wandb login --relogin {'0' * 40}",
        "hf auth login --token abc123",
    ],
)
def test_a_secret_in_the_config_is_refused(capsys, line):
    assert main(["train", "launch=slurm", "launch.dry_run=true", f"launch.setup=['{line}']"]) == 2
    assert "launch.setup holds a secret" in capsys.readouterr().err
    fine = "['export HF_TOKEN=$(cat ~/token) TOKENIZERS_PARALLELISM=false','hf auth login --token $HF_TOKEN']"
    assert main(["train", "launch=slurm", "launch.dry_run=true", f"launch.setup={fine}"]) == 0


def test_gpus_asked_for_by_an_option_are_not_left_idle(capsys):
    words = ["train", "launch=slurm", "launch.dry_run=true", "launch.options=['--gres=gpu:8']"]
    assert main(words) == 2 and "launch.nproc" in capsys.readouterr().err
    assert main([*words, "launch.nproc=8"]) == 0


@pytest.mark.process
def test_a_sigterm_to_the_launcher_leaves_the_ranks_to_save(tmp_path):
    (script := tmp_path / "rank.py").write_text(
        "import os, time\nopen(os.environ['RANK'], 'w')\nwhile not os.path.exists('go'): time.sleep(0.05)"
    )
    launch = config_of("launch.nproc=2").launch
    with subprocess.Popen(rank_command(launch, [str(script)]), env=rank_environment(launch), cwd=tmp_path) as agent:
        try:
            wait_for(lambda: (tmp_path / "0").exists() and (tmp_path / "1").exists())
            agent.terminate()
        finally:
            (tmp_path / "go").touch()
    assert agent.returncode == 0


@pytest.fixture
def cards(tmp_path, monkeypatch):
    """Four cards as nvidia-smi would list them. Someone else's program fills card 3."""
    rows = "".join(f"{index}, GPU-{index}abc, {70_000 * (index == 3)}, 81559\n" for index in range(4))
    (program := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{rows}'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(gpus, "LOCKS", tmp_path)


def test_claims_do_not_overlap_however_a_card_is_named(cards):
    with gpus.claimed(["0", "1", "2", "3"], 2, lambda: False) as first:
        assert first == ["0", "1"] and gpus.free(["GPU-1abc", "GPU-2abc", "3"]) == ["GPU-2abc"]
        with gpus.claimed(["1", "2", "3"], 2, lambda: False) as second:
            assert second is None and gpus.free(["2"]) == ["2"]
    assert gpus.free(["0", "1"]) == ["0", "1"]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as two users")
def test_users_share_the_locks(monkeypatch):
    def as_user(uid):
        if not (child := os.fork()):
            try:
                os.umask(0o077)
                os.setuid(uid)
                os._exit(len(gpus.free(["0", "1"])))
            finally:
                os._exit(99)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    monkeypatch.setattr(gpus, "_idle", lambda names: {name: name for name in names})
    with tempfile.TemporaryDirectory() as sticky:
        os.chmod(sticky, 0o1777)
        monkeypatch.setattr(gpus, "LOCKS", Path(sticky))
        assert as_user(61001) == as_user(61002) == 2
        with gpus.claimed(["0"], 1):
            assert as_user(61002) == 1


@pytest.mark.long
def test_another_node_takes_free_cards_or_says_that_it_has_none(tmp_path, text, cards, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,3")
    given = []
    monkeypatch.setattr(follower, "Ranks", lambda _, __, cards, *___: given.append(cards))
    folder = new_run(tmp_path / "run", text)
    config = folder.config()
    for count in (1, 2):
        launch = replace(config.launch, device="cuda", nproc=count, detach=True, nodes=2, address="127.0.0.1")
        folder.write_config(replace(config, launch=launch))
        nodes = group.NodeGroup(folder, launch)
        with gpus.claimed(["0"], 1), ThreadPoolExecutor() as pool:
            following = pool.submit(follower.follow, folder, 1, 60, lambda: False)
            assert nodes.gather(lambda: False) is None and nodes.next_launch()
            try:
                found = wait_for(nodes.trouble if count == 2 else lambda: given)
            finally:
                nodes.dismiss("")
            following.result()
    assert given == ["1"] and found.final and "node 1: it lacks 2 free GPUs" in found.message


@pytest.mark.long
def test_a_detached_job_waits_for_its_visible_cards(tmp_path, text, cards, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,2,1")
    monkeypatch.setattr(supervisor.hardware, "device_name", lambda _: "card")
    monkeypatch.setattr(
        supervisor.Job, "_launch_once", lambda self, _: self.folder.update_summary(status="finished", on=self._gpus)
    )
    folders, threads = [new_run(tmp_path / name, text, "check.enabled=false") for name in "ab"], []
    with gpus.claimed(["1"], 1, lambda: False):
        for folder in folders:
            config = folder.config()
            folder.write_config(replace(config, launch=replace(config.launch, device="cuda", nproc=2, detach=True)))
            waiting = supervisor.Job(folder, lambda: False, quiet=True, record=JobRecord.of_process(os.getpid(), True))
            threads.append(threading.Thread(target=waiting.run, daemon=True))
            threads[-1].start()
            wait_for(lambda folder=folder: standing_now(folder)["state"] == "queued")
        waits = Library(tmp_path).run("a")["verdict"]
        assert (waits["headline"], waits["details"]) == ("Waiting to start", ["waiting for 2 free GPUs"])
        with gpus.claimed(["3", "2", "1"], 1) as in_the_foreground:
            assert in_the_foreground == ["2"]
        control.stop(folders[0], wait=False)
        threads[0].join(60)
    threads[1].join(60)
    assert [(f.summary()["status"], f.summary().get("on")) for f in folders] == [("stopped", None), ("finished", "2,1")]
