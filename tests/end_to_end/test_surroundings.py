"""A closed terminal, a hang, a slow rank, a file system with no locks, and being told."""

import errno
import fcntl
import json
import os
import pty
import signal
import socket
import subprocess
import sys
import threading
import time
import tracemalloc
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import psutil
import pytest
import torch
from functorch.compile import make_boxed_func
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd

from support import CLI, column, events, refusal, tiny, train_here, trains_on, widthwise
from widthwise._src.launch.jobs import notify, watchdog
from widthwise._src.launch.jobs.rank_status import RankStatus, culprit
from widthwise._src.launch.jobs.schedulers.slurm import commands, slurm_queue
from widthwise._src.launch.jobs.watchdog import Watchdog
from widthwise._src.model.decoder import Decoder
from widthwise._src.trainer import locks
from widthwise._src.trainer import rank as trainer_rank
from widthwise._src.trainer.checkpoint import origin
from widthwise._src.trainer.checkpoint.staging import Staging
from widthwise._src.trainer.data.loading.batches import Loader
from widthwise._src.trainer.errors import UserError
from widthwise._src.trainer.optim import AdamW
from widthwise._src.trainer.run import phase
from widthwise._src.trainer.run.folder import RunFolder
from widthwise._src.trainer.run.phase import Phase


@pytest.mark.process
@pytest.mark.parametrize("opened", [os.pipe, pty.openpty])
def test_a_console_that_goes_away_costs_no_step(tmp_path, text, opened):
    folder, (reader, writer) = RunFolder(tmp_path), opened()
    options = tiny(f"data.train={text}", f"run.dir={tmp_path}", "train.steps=80")
    with subprocess.Popen([*CLI, "train", *options], stdout=writer, stderr=writer) as job:
        os.close(writer)
        os.read(reader, 10)
        os.close(reader)
        trains_on(folder)
        for process in (job, *psutil.Process(job.pid).children(recursive=True)):
            process.send_signal(signal.SIGHUP)
        assert job.wait(120) == 0
    assert [row["step"] for row in folder.metrics.rows()] == list(range(1, 81))


@pytest.fixture
def webhook(monkeypatch):
    """The messages that reach it."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WIDTHWISE_NOTIFY", f"json://127.0.0.1:{server.server_port}/a-secret-path")
        yield received
        server.shutdown()


# Rank 1 is slow in its first launch, and then stuck.
SICK = """
import os, sys, time
if os.environ.get("RANK") == "1" and "widthwise.trainer.rank" in sys.orig_argv and not os.path.exists({mark!r}):
    open({mark!r}, "w")
    from widthwise._src.model.decoder import MLP
    forward, calls = MLP.forward, []
    def limping(self, x):
        calls.append(1)
        time.sleep(0.09 if len(calls) < 85 else 999)
        return forward(self, x)
    MLP.forward = limping
"""


@pytest.mark.process
def test_a_slow_rank_and_then_a_hung_one_are_named_and_someone_is_told(tmp_path, text, webhook, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(SICK.format(mark=str(tmp_path / "mark")))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(watchdog, "_LEAST_SECONDS", 4)
    folder, host = RunFolder(tmp_path / "<!channel> <b>"), socket.gethostname()
    options = ("launch.nproc=2", "model.depth=1", "train.steps=90", "checkpoint.every=40", f"run.dir={folder.path}")
    assert widthwise("train", *tiny(f"data.train={text}", *options))[0]["status"] == "finished"
    assert [(one["rank"], one["host"]) for one in events(folder, "straggler")] == [(1, host)]
    assert column(folder, "perf/rank_seconds/1")[40] > 0.09
    (restart,) = events(folder, "restart")
    assert f"rank 1 on {host} is in sitecustomize.py:9 limping < decoder.py" in restart["message"]
    assert "more are stuck" not in restart["message"]
    titles = [message["title"].replace("\u200b", "") for message in webhook]
    assert titles == [f"Widthwise: {folder.path.name} has {what}" for what in ("stalled", "finished")]
    assert "<!channel>" not in json.dumps(webhook) and "limping" in webhook[0]["message"]
    assert not any(b"a-secret-path" in path.read_bytes() for path in folder.path.rglob("*") if path.is_file())


@pytest.mark.process
def test_a_failure_is_told_and_a_server_that_hangs_holds_nothing_up(tmp_path, text, webhook, monkeypatch):
    options = tiny(f"data.train={text}", "launch.nodes=2", "launch.timeout=0.1", "launch.address=127.0.0.1")
    widthwise("train", *options, f"run.dir={tmp_path / 'a'}", expect=1)
    assert webhook[0]["title"] == "Widthwise: a has failed" and "did not join" in webhook[0]["message"]
    monkeypatch.setattr(notify, "_WAIT_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("WIDTHWISE_NOTIFY", f"json://127.0.0.1:{silent.getsockname()[1]}")
        assert "not delivered" in widthwise("train", *options, f"run.dir={tmp_path / 'b'}", expect=1)[1]
    monkeypatch.setenv("WIDTHWISE_NOTIFY", "pigeon://a-secret")
    assert "address 1 of" in (said := refusal("train", *options, f"run.dir={tmp_path / 'c'}")) and "secret" not in said


def status(rank, phase, position=7, place="a.py:1 f"):
    return RankStatus(rank, "n1", phase, position, place)


@pytest.mark.parametrize(
    ("doing", "seconds"), [("BACKWARD", 120), ("EVALUATING", 600), ("SAVING", 1800), ("COMPILING", 1800)]
)
def test_validation_and_saving_get_longer_than_a_step_and_a_suspension_does_not_count(
    tmp_path, text, monkeypatch, doing, seconds
):
    folder, clock = train_here(tmp_path / "run", text, "train.steps=3").folder, [0.0]
    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    dog = Watchdog(folder, 1800, lambda: [status(0, Phase[doing])])
    os.utime(folder.heartbeat, (1, 1))
    assert not dog.hang()
    clock[0] = 5000
    while not dog.hang():
        clock[0] += 1
    assert clock[0] - 5000 == pytest.approx(seconds, abs=10)


def test_the_culprit_is_a_rank_that_is_frozen_or_behind_and_otherwise_no_guess_is_made():
    waiting = [status(rank, Phase.REDUCING) for rank in range(3)]
    assert culprit([*waiting, status(3, Phase.REDUCING, place=None)]).startswith("rank 3 on n1 does not answer")
    assert culprit([*waiting, status(3, Phase.READING, 2)]) == "rank 3 on n1 is in a.py:1 f (phase: reading)"
    assert culprit([*waiting, status(3, Phase.REDUCING, place="b.py:2 g")]).startswith("rank 3 on n1 is in b.py:2 g")
    assert culprit(waiting).startswith("no rank is behind the others")
    assert culprit([status(rank, Phase.READING) for rank in range(3)]).endswith("and 2 more are stuck")


def test_a_rank_reports_each_phase_of_its_life(tmp_path, text, monkeypatch):
    monkeypatch.setattr(phase, "_report", bytearray(phase._report))
    phase.publish_at(tmp_path / "report")
    seen = {}

    def spy_on(owner, name):
        plain = getattr(owner, name)

        def spying(*arguments, **options):
            seen.setdefault(name, set()).add(phase.read_report(tmp_path / "report").phase)
            return plain(*arguments, **options)

        monkeypatch.setattr(owner, name, spying)

    for owner, name in ((Loader, "batch"), (Decoder, "forward"), (Tensor, "backward"), (AdamW, "survey")):
        spy_on(owner, name)
    for owner, name in ((AdamW, "step"), (Staging, "copy"), (origin, "begin")):
        spy_on(owner, name)
    train_here(tmp_path / "run", text, "train.steps=2")
    assert seen == {
        "begin": {Phase.LOADING},
        "batch": {Phase.READING},
        "forward": {Phase.FORWARD, Phase.EVALUATING},
        "backward": {Phase.BACKWARD},
        "survey": {Phase.REDUCING},
        "step": {Phase.UPDATING},
        "copy": {Phase.SAVING},
    }


@pytest.mark.process
def test_without_flock_a_lock_is_exclusive_and_dies_with_its_holder(tmp_path, monkeypatch):
    def no_flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", no_flock)
    code = "import sys, pathlib; from widthwise._src.trainer import locks; locks._try_flock = lambda *_: None\n"
    code += "with locks.held(pathlib.Path(sys.argv[1]), 0): print(flush=True); input()"
    folder, lock, lease = RunFolder(tmp_path), tmp_path / ".job.lock", tmp_path / ".job.lock.lease"
    with subprocess.Popen([sys.executable, "-c", code, lock], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(UserError, match="another job"), folder.locked():
            pass
        holder.kill()
    with folder.locked():
        assert locks.is_held(lock)
    lease.write_text("another-host 1 1")
    assert locks.is_held(lock)
    os.utime(lease, (time.time() - 61,) * 2)
    assert not locks.is_held(lock)


def test_a_job_on_another_cluster_is_looked_for_there(monkeypatch):
    def squeue(*words):
        return "CLUSTER: far\n7|RUNNING|a|None\n" if "--clusters=far" in words else ""

    monkeypatch.setattr(commands, "ask_once", squeue)
    assert slurm_queue.queue(["7;far", "7"]) == {"7;far": slurm_queue.Queued("RUNNING", "a", "None")}


def test_logs_holds_no_more_than_a_few_rows(tmp_path, text):
    folder = train_here(tmp_path / "run", text).folder
    widthwise("logs", folder.path)  # for the imports
    folder.metrics.path.write_bytes(folder.metrics.path.read_bytes() * 500)
    tracemalloc.start()
    said = widthwise("logs", folder.path)[1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "20/20" in said and peak < folder.metrics.path.stat().st_size / 3


@pytest.mark.compile
def test_a_backward_graph_that_compiles_off_the_main_thread_is_reported_as_compiling():
    phases = []

    def noting(graph, _):
        phases.append((threading.current_thread().name, phase._parsed(phase._report).phase))
        return make_boxed_func(graph.forward)

    torch.compiler.reset()
    trainer_rank._report_compiling()
    function = torch.compile(lambda x: x.sin().sum(), backend=aot_autograd(fw_compiler=noting, bw_compiler=noting))
    loss = function(torch.ones(3, requires_grad=True))
    phase.advance(Phase.BACKWARD)
    (thread := threading.Thread(target=loss.backward, name="autograd")).start()  # as on a GPU
    thread.join()
    torch.compiler.reset()
    assert phases[1:] == [("autograd", Phase.COMPILING)] and phase._parsed(phase._report).phase == Phase.BACKWARD
