"""Two nodes: real network namespaces with their own addresses."""

import subprocess
import time

import pytest

from cluster import inside, kill_all, processes, run, two_hosts
from support import CLI, column, events, ranks_among, tiny, train_here, trains_on, wait_for, widthwise
from widthwise._src.trainer.run.folder import RunFolder

pytestmark = pytest.mark.process

TIMEOUT = 40
RUN = ("train.steps=100", "model.depth=1", "checkpoint.every=5", "optim.lr=1e-3")


def on_both(hosts, *words):
    """Node 1 is started first, before there is a job to join."""
    jobs = []
    for node in (1, 0):
        command = [*inside(hosts[node]), *CLI, *map(str, words), f"launch.node_rank={node}"]
        jobs.insert(0, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True))
    return jobs


def last_words(job, expect):
    began, output = time.monotonic(), job.communicate(timeout=300)[0]
    assert job.returncode == expect, output
    print(f"ended after {time.monotonic() - began:.1f} s:", output[-400:])
    return output


def test_two_nodes_train_as_one_and_outlive_a_lost_rank_a_lost_node_and_a_cut_cable(tmp_path, text):
    folder, alone = RunFolder(tmp_path / "run"), train_here(tmp_path / "alone", text, *RUN).folder
    options = ("launch.nodes=2", "launch.nproc=2", "parallel.sharding=hybrid", f"launch.timeout={TIMEOUT}")
    with two_hosts() as hosts:
        jobs = on_both(hosts, "train", *tiny(*RUN, *options, f"data.train={text}", f"run.dir={folder.path}"))
        trains_on(folder)
        listening = run(*inside(hosts[0]), "ss", "-Hltn").splitlines()
        assert listening and all(line.split()[3].startswith("10.99.0.1:") for line in listening)
        wait_for(lambda: len(folder.checkpoint_steps()) > 1)
        sizes = [path.stat().st_size for path in folder.checkpoint(folder.checkpoint_steps()[-1]).glob("*.safetensors")]
        (whole,) = alone.checkpoint(100).glob("*.safetensors")
        assert sum(sizes) == pytest.approx(whole.stat().st_size, rel=0.05) and max(sizes) < 0.3 * sum(sizes)
        kill_all(hosts[1])
        assert "node 1 is gone" in last_words(jobs[0], 1) and not ranks_among(processes(hosts[0]))
        jobs[1].communicate()

        jobs = on_both(hosts, "resume", folder.path, "launch.nproc=1", "parallel.sharding=full")
        trains_on(folder)
        ranks_among(processes(hosts[1]))[0].kill()
        wait_for(lambda: events(folder, "restart"))
        trains_on(folder)
        run("ip", "-n", hosts[1], "link", "set", "eth0", "down")
        assert f"node 1 has been silent for {TIMEOUT // 2} s" in last_words(jobs[0], 1)
        assert "node 0 has been silent" in last_words(jobs[1], 1) and not ranks_among(processes(hosts[1]))

        summary, _ = widthwise("resume", folder.path, "launch.nodes=1", via=inside(hosts[0]))
    losses, expected = column(folder, "train/loss"), column(alone, "train/loss")
    print("largest difference", max(abs(losses[step] - expected[step]) for step in expected))
    assert summary["status"] == "finished" and losses == pytest.approx(expected, abs=1e-4)


def test_a_node_that_never_comes_is_named(tmp_path, text):
    options = ("launch.nodes=2", "launch.timeout=1", "launch.address=127.0.0.1", f"run.dir={tmp_path / 'run'}")
    summary, _ = widthwise("train", *tiny(f"data.train={text}", *options), expect=1)
    assert "node 1 did not join" in summary["message"]
