"""`widthwise node` on two hosts, killed and started again as Kubernetes would."""

import os
import subprocess

import pytest

from cluster import inside, kill_all, two_hosts
from support import CLI, events, identical, stored, tiny, trains_on, widthwise
from widthwise._src.trainer.run.folder import RunFolder

pytestmark = pytest.mark.process

RUN = ("model.depth=1", "train.steps=1000000", "schedule.warmup=20", "checkpoint.every=10")
RETRY = 75


def test_only_the_pod_that_ended_is_started_again_and_the_run_loses_no_bit(tmp_path, text):
    folder, unbroken = RunFolder(tmp_path / "run"), RunFolder(tmp_path / "unbroken")
    options = tiny(*RUN, f"data.train={text}", "launch.nodes=2", f"run.dir={folder.path}")
    with two_hosts() as hosts:

        def pod(index, *more):
            environment = os.environ | {"JOB_COMPLETION_INDEX": str(index)}
            return subprocess.Popen([*inside(hosts[index]), *CLI, "node", *options, *more], env=environment)

        pods = {index: pod(index) for index in (1, 0)}
        trains_on(folder)
        for index in (1, 0):  # its machine is gone
            kill_all(hosts[index])
            pods[index] = pod(index)
            trains_on(folder)
        for index in (1, 0):  # it is evicted, with a warning
            pods[index].terminate()
            assert pods[index].wait(60) == RETRY
            assert folder.checkpoint_steps()[-1] == folder.metrics.last_rows()[-1]["step"]
            pods[index] = pod(index)
            trains_on(folder)

        widthwise("stop", folder.path)
        assert [pod.wait(60) for pod in pods.values()] == [0, 0] and not events(folder, "failed")
        last = f"train.stop_after={folder.summary()['step'] + 5}"
        for _ in range(2):  # the second time there is nothing left to do
            assert [one.wait(120) for one in (pod(1, last), pod(0, last))] == [0, 0]

    widthwise("train", *tiny(*RUN, f"data.train={text}", "launch.nproc=2", last, f"run.dir={unbroken.path}"))
    assert identical(stored(folder), stored(unbroken))


def test_the_exit_code_says_whether_to_retry(tmp_path, text):
    def node(name, *more, expect):
        return widthwise("node", *tiny(f"data.train={text}", f"run.dir={tmp_path / name}", *more), expect=expect)[0]

    wsd = ("schedule=wsd", "checkpoint.every=4")
    assert node("a", *wsd, expect=0)["status"] == node("a", *wsd, expect=0)["status"] == "finished"
    assert len(RunFolder(tmp_path / "a").metrics.rows()) == 20
    assert "model.width is 32 in this run" in node("a", *wsd, "model.width=64", expect=2)["error"]
    second = ("launch.nodes=2", "launch.node_rank=1")
    assert "model.width is 32 in this run" in node("a", *wsd, *second, "model.width=64", expect=2)["error"]
    assert "launch.timeout" in node("new", *second, "launch.timeout=abc", expect=2)["error"]
    (tmp_path / "a" / "node.json").unlink()  # as if `train` had made it
    assert node("a", *wsd, "train.steps=30", expect=0)["step"] == 30

    wild = ("optim.lr=1e12", "optim.weight_decay=0", "health.max_rewinds=0", "health.patience=10", "train.steps=80")
    assert node("b", *wild, expect=1)["status"] == node("b", *wild, expect=1)["status"] == "diverged"

    alone = ("launch.nodes=2", "launch.node_rank=0", "launch.timeout=0.5", "launch.address=127.0.0.1")
    assert node("c", *alone, "launch.max_restarts=1", expect=RETRY)["retry"]
