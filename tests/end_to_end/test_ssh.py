"""Hosts with a real sshd, each in a network namespace of its own."""

import os
import signal
import subprocess

import psutil
import pytest

import faults
from cluster import bubblewrap, ssh_hosts
from support import CLI, events, identical, ranks_among, stored, tiny, trains_on, wait_for, widthwise
from widthwise._src.launch.jobs.record import read_record
from widthwise._src.trainer.run.folder import RunFolder

pytestmark = pytest.mark.process

NAME = """it's a "run" $(touch gotcha) `x`"""
RUN = ("model.depth=1", "train.steps=1000000", "schedule.warmup=20", "checkpoint.every=10", "launch.timeout=20")


@pytest.fixture
def hosts():
    with ssh_hosts("a", "b", "c") as found:
        yield found


@pytest.fixture
def typed(hosts, tmp_path):
    """The command, typed on the head node."""
    return lambda *words, **options: widthwise(*words, via=hosts.prefix, cwd=tmp_path, **options)[0]


def hosts_in_use(hosts):
    return [host for host in hosts.namespaces if ranks_among(hosts.processes(host))]


def has_unbroken_weights(folder, text, ranks):
    unbroken = RunFolder(folder.path.with_name("unbroken"))
    options = (f"launch.nproc={ranks}", f"train.stop_after={folder.summary()['step']}", f"run.dir={unbroken.path}")
    widthwise("train", *tiny(*RUN, f"data.train={text}", *options))
    return identical(stored(folder), stored(unbroken))


def test_a_spare_replaces_a_dead_host_and_one_that_comes_back_is_used_again(hosts, typed, tmp_path, text):
    folder = RunFolder(tmp_path / "runs" / NAME)
    options = ("launch.hosts=[a,b,c]", "launch.nodes=2", "launch.detach=true", f"run.name={NAME}")
    typed("train", *tiny(*RUN, f"data.train={text}", *options))
    trains_on(folder)
    assert hosts_in_use(hosts) == ["a", "b"]
    assert "another job is running" in typed("resume", NAME, expect=2)["error"]

    hosts.kill("a")
    trains_on(folder)
    assert hosts_in_use(hosts) == ["b", "c"] and "connection to a was lost" in events(folder, "requeue")[0]["message"]

    hosts.plug("c", "down")  # its processes live on, and must end by themselves
    wait_for(lambda: "a host" in (read_record(folder).waiting or ""))
    assert typed("runs")["runs"][0]["state"] == "queued"
    wait_for(lambda: not hosts_in_use(hosts))
    hosts.boot("a")
    trains_on(folder)
    assert hosts_in_use(hosts) == ["a", "b"]

    assert typed("stop", NAME)["state"] == "stopped"
    wait_for(lambda: not [one for one in hosts.left_behind() if not one.startswith("sshd")], 10)
    assert has_unbroken_weights(folder, text, 2) and not events(folder, "failed") and not list(tmp_path.rglob("gotcha"))


def test_ctrl_c_and_a_killed_keeper_both_save_and_leave_no_process(hosts, typed, tmp_path, text):
    folder = RunFolder(tmp_path / "run")
    (tmp_path / "hostfile").write_bytes(b"\xef\xbb\xbf# ours\r\na slots=8\r\n\r\nb\r\nb\r\n")
    options = tiny(*RUN, f"data.train={text}", "launch.hosts=hostfile", f"run.dir={folder.path}", bubblewrap())
    script = typed("train", *options, "launch.dry_run=true", env=os.environ | {"WANDB_API_KEY": "k" * 40})["script"]
    assert "# Node 1: ssh " in script and "k" * 40 not in script and not folder.path.exists()

    command = subprocess.Popen([*hosts.prefix, *CLI, "train", *options], cwd=tmp_path, stderr=subprocess.PIPE)
    trains_on(folder)
    command.send_signal(signal.SIGINT)
    assert b"Batch  8 on 2 x cpu" in command.communicate(timeout=60)[1] and command.returncode == 0
    assert folder.summary()["status"] == "stopped"
    wait_for(lambda: not hosts.left_behind(), 10)

    typed("resume", folder.path, "launch.detach=true", "launch.hosts=[c,b]")
    trains_on(folder)
    assert hosts_in_use(hosts) == ["b", "c"]
    psutil.Process(read_record(folder).pid).kill()
    wait_for(lambda: not hosts.left_behind(), 30)
    steps = [row["step"] for row in folder.metrics.rows()]
    assert steps == list(range(1, folder.checkpoint_steps()[-1] + 1)) and folder.summary()["status"] == "stopped"

    found = typed("resume", folder.path, f"train.stop_after={steps[-1] + 5}", "launch=cpu", "launch.wrapper=null")
    assert found["step"] == steps[-1] + 5 and folder.config().launch.engine == "local"


def test_a_host_whose_device_fails_twice_gives_way_to_the_spare(hosts, typed, tmp_path, text):
    folder = RunFolder(tmp_path / "run")
    options = ("launch.hosts=[a,b]", "launch.nodes=1", "train.stop_after=300", f"run.dir={folder.path}")
    options += (f"launch.setup=['export {faults.VARIABLE}=glitches@a']",)
    typed("train", *tiny(*RUN, f"data.train={text}", *options), env=os.environ | faults.environment(tmp_path))
    assert folder.config().launch.exclude == ("a",) and folder.summary()["step"] == 300
    assert has_unbroken_weights(folder, text, 1)


def test_mistakes_are_named_at_the_terminal_and_leave_nothing(hosts, typed, tmp_path, text):
    options = tiny(f"data.train={text}", "launch.hosts=[a,b]", "run.name=a")
    found = typed("train", *options, "launch.python=/no/such/python", expect=1)
    assert "name that Python with launch.python" in found["message"]
    found = typed("resume", "a", "launch.python=null", "launch.setup=['echo no such module; false']", expect=1)
    assert "no such module" in found["message"] and "launch.setup has failed" in found["message"]
    found = typed("resume", "a", "launch.setup=[]", "launch.wrapper=apptainerr exec x.sif", expect=1)
    assert "a node has no program apptainerr" in found["message"]
    typed("resume", "a", "launch.setup=['sleep 999']", "launch.detach=true")
    wait_for(lambda: "sleep 999" in hosts.left_behind())
    assert typed("stop", "a")["state"] == "stopped"

    known = hosts.root / "known_hosts"
    known.write_text(known.read_text().replace("10.99.0.2,", ""))
    error = typed("train", *options, "run.name=b", expect=2)["error"]
    assert "b: Host key verification failed" in error and not (tmp_path / "runs" / "b").exists()
    wait_for(lambda: not hosts.left_behind(), 10)


def test_a_check_and_a_sweep_use_the_hosts(typed, tmp_path, text):
    options = tiny(f"data.train={text}", "launch.hosts=[b,c]")
    assert typed("check", *options)["checks"][0]["message"] == "2 x cpu started, on b, c"
    found = typed("sweep", *options, "model.width=64", "sweep.width=32", "sweep.lrs=[0.001,0.01]", "sweep.widen=0")
    logs = [path.read_text() for path in sorted((tmp_path / "runs").glob("sweep-*/*/logs/job.log"))]
    assert found["best_lr"] == 0.01 and sorted(log.splitlines()[0] for log in logs) == ["Nodes  b", "Nodes  c"]
