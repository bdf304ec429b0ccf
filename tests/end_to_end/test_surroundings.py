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

from support import CLI, column, events, refusal, tiny, train_here, trains_on, widthwise
from widthwise.launch.jobs import _hangs, _notify, slurm
from widthwise.launch.jobs import _slurm_commands as commands
from widthwise.trainer import _locks
from widthwise.trainer.errors import UserError
from widthwise.trainer.tracking.folder import RunFolder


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
    from widthwise.model.decoder import MLP
    forward, calls = MLP.forward, []
    def limping(self, x):
        calls.append(1)
        time.sleep(0.09 if len(calls) < 85 else 999)
        return forward(self, x)
    MLP.forward = limping
"""


def test_a_slow_rank_and_then_a_hung_one_are_named_and_someone_is_told(tmp_path, text, webhook, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(SICK.format(mark=str(tmp_path / "mark")))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(_hangs, "_LEAST_SECONDS", 4)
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


def test_a_failure_is_told_and_a_server_that_hangs_holds_nothing_up(tmp_path, text, webhook, monkeypatch):
    options = tiny(f"data.train={text}", "launch.nodes=2", "launch.timeout=0.1", "launch.address=127.0.0.1")
    widthwise("train", *options, f"run.dir={tmp_path / 'a'}", expect=1)
    assert webhook[0]["title"] == "Widthwise: a has failed" and "did not join" in webhook[0]["message"]
    monkeypatch.setattr(_notify, "_WAIT_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("WIDTHWISE_NOTIFY", f"json://127.0.0.1:{silent.getsockname()[1]}")
        assert "not delivered" in widthwise("train", *options, f"run.dir={tmp_path / 'b'}", expect=1)[1]
    monkeypatch.setenv("WIDTHWISE_NOTIFY", "pigeon://a-secret")
    assert "address 1 of" in (said := refusal("train", *options, f"run.dir={tmp_path / 'c'}")) and "secret" not in said


def stack(rank, file, function):
    other = 'Thread 1:\n  File "threading.py", line 1 in wait\n'
    return _hangs.Stack.parsed(rank, "n1", f'{other}\nThread 2:\n  File "{file}", line 1 in {function}\n')


@pytest.mark.parametrize(("file", "seconds"), [("step.py", 120), ("evaluate.py", 600), ("checkpoint/saver.py", 1800)])
def test_validation_and_saving_get_longer_than_a_step_and_a_suspension_does_not_count(
    tmp_path, text, monkeypatch, file, seconds
):
    folder, clock = train_here(tmp_path / "run", text, "train.steps=3").folder, [0.0]
    monkeypatch.setattr(_hangs, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    watchdog = _hangs.Watchdog(folder, 1800, lambda: [stack(0, f"/widthwise/trainer/{file}", "work")])
    os.utime(folder.heartbeat, (1, 1))
    assert not watchdog.hang()
    clock[0] = 5000
    while not watchdog.hang():
        clock[0] += 1
    assert clock[0] - 5000 == pytest.approx(seconds, abs=10)


def test_a_rank_that_does_not_answer_is_the_culprit_and_otherwise_no_guess_is_made():
    waiting = [stack(rank, "/torch/distributed/distributed_c10d.py", "all_reduce") for rank in range(3)]
    assert _hangs.culprit([*waiting, _hangs.Stack.parsed(3, "n2", "")]).startswith("rank 3 on n2 does not answer")
    assert _hangs.culprit(waiting).startswith("every rank waits")


def test_without_flock_a_lock_is_exclusive_and_dies_with_its_holder(tmp_path, monkeypatch):
    def no_flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", no_flock)
    code = "import sys, pathlib; from widthwise.trainer import _locks; _locks._try_flock = lambda *_: None\n"
    code += "with _locks.held(pathlib.Path(sys.argv[1]), 0): print(flush=True); input()"
    folder, lock, lease = RunFolder(tmp_path), tmp_path / ".job.lock", tmp_path / ".job.lock.lease"
    with subprocess.Popen([sys.executable, "-c", code, lock], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(UserError, match="another job"), folder.locked():
            pass
        holder.kill()
    with folder.locked():
        assert _locks.is_held(lock)
    lease.write_text("another-host 1 1")
    assert _locks.is_held(lock)
    os.utime(lease, (time.time() - 61,) * 2)
    assert not _locks.is_held(lock)


def test_a_job_on_another_cluster_is_looked_for_there(monkeypatch):
    def squeue(*words):
        return "CLUSTER: far\n7|RUNNING|a|None\n" if "--clusters=far" in words else ""

    monkeypatch.setattr(commands, "ask_once", squeue)
    assert slurm.queue(["7;far", "7"]) == {"7;far": slurm.Queued("RUNNING", "a", "None")}


def test_logs_holds_no_more_than_a_few_rows(tmp_path, text):
    folder = train_here(tmp_path / "run", text).folder
    widthwise("logs", folder.path)  # for the imports
    folder.metrics.path.write_bytes(folder.metrics.path.read_bytes() * 500)
    tracemalloc.start()
    said = widthwise("logs", folder.path)[1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "20/20" in said and peak < folder.metrics.path.stat().st_size / 3
