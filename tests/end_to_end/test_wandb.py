"""The real W&B client: its offline files, and a stand-in for its server on loopback."""

import gzip
import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from support import TROUBLED, Troubled, config_of, new_run, tiny, train_here, wait_for, widthwise
from widthwise.launch._health.band import band_rows
from widthwise.launch.cli import main
from widthwise.launch.wandb import account as wandb_account
from widthwise.launch.wandb import mirror as wandb_mirror
from widthwise.trainer.parallel.world import World
from widthwise.trainer.tracking.folder import RunFolder

KEY = {"WANDB_API_KEY": "0" * 40}


def records(folder, kind):
    found = []
    for path in sorted(folder.path.glob("wandb/offline-run-*")):
        lines = subprocess.check_output([sys.executable, "-m", "wandb", "leet", "inspect", "--json", path]).splitlines()
        found += [record for record in map(json.loads, lines) if record["type"] == kind]
    return found


@pytest.fixture(scope="module")
def troubled(tmp_path_factory, text):
    """Spikes, a rewind and a resume, in two launches of the mirror."""
    options = ("wandb.mode=offline", "train.stop_after=120", "eval.sample_tokens=9", "eval.sample_every=50")
    folder = new_run(tmp_path_factory.mktemp("wandb") / "run", text, *TROUBLED, *options)
    Troubled(folder.config(), folder, World()).run()
    widthwise("resume", folder.path, "train.stop_after=130")
    widthwise("resume", folder.path, "wandb.checkpoints=last")
    return folder


def test_troubles_samples_figures_and_the_checkpoint_reach_the_client(troubled):
    def table(name):
        path = max(troubled.path.glob(f"wandb/offline-run-*/files/media/table/tables/{name}_*"))
        saved = json.loads(path.read_text())
        return [dict(zip(saved["columns"], row, strict=True)) for row in saved["data"]]

    troubles = table("troubles")
    assert [row["kind"] for row in troubles] == ["spike", "spike", "divergence", "rewind"] and troubles[0][
        "source"
    ] == "toy.txt"
    assert table("samples")[-1] == {"step": 150, **{key: troubled.summary()[key] for key in ("prompt", "sample")}}
    alerts = json.dumps(records(troubled, "alert"))
    assert "Widthwise: spike" in alerts and "Widthwise: rewind" in alerts
    assert "step-00000150/manifest.json" in json.dumps(records(troubled, "artifact"))
    assert (
        "rewound to here"
        in max(troubled.path.glob("wandb/offline-run-*/files/media/plotly/figures/loss_*")).read_text()
    )


def test_the_verdict_reaches_the_client_and_a_dead_run_raises_an_alert(tmp_path, text, troubled):
    options = ("wandb.mode=offline", "optim.lr=3e-9", f"data.train={text}", f"run.dir={tmp_path}")
    summary, _ = widthwise("train", *tiny(*options))
    dead = RunFolder(tmp_path)
    assert summary["health"] == "not_learning" and "not_learning" in json.dumps(records(dead, "summary"))
    assert "Try a higher learning rate" in json.dumps(records(dead, "alert"))
    assert "Recovered from 2 spikes and 1 divergence" in json.dumps(records(troubled, "summary"))


class StandIn(BaseHTTPRequestHandler):
    """Says yes to everything, and keeps what it was sent."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        asked = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        self.server.asked.append(asked)
        project = {"id": "p", "name": "widthwise", "entity": {"id": "e", "name": "lab"}}
        data = {
            "viewer": {"id": "u", "entity": "lab", "username": "me", "teams": {"edges": []}},
            "upsertBucket": {
                "bucket": {"id": "b", "name": (asked.get("variables") or {}).get("name"), "project": project}
            },
            "upsertView": {"view": {"id": "v", "name": "nw-abc-v"}},
        }
        if "createRunFiles" in asked.get("query", ""):
            place = f"http://127.0.0.1:{self.server.server_port}/file"
            listed = [{"name": name, "uploadUrl": place} for name in asked["variables"]["files"]]
            data["createRunFiles"] = {"runID": "b", "uploadHeaders": [], "files": listed}
        self.answer(json.dumps({"data": data}).encode())

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.answer(b"")

    def answer(self, content):
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def stand_in():
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.asked, os.environ | KEY | {"WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}"}
        server.shutdown()


def test_the_workspace_shows_only_what_runs_log(troubled):
    with stand_in() as (asked, environment):
        made, _ = widthwise("workspace", "wandb.project=mine", env=environment)
    assert "/lab/mine?nw=" in made["url"]
    spec = json.loads(next(one for one in asked if "upsertView" in one.get("query", ""))["variables"]["spec"])
    panels = [panel for section in spec["section"]["panelBankConfig"]["sections"] for panel in section["panels"]]
    shown = {key for panel in panels for key in panel["config"].get("metrics", ())}
    forecast = band_rows(troubled, config_of("forecast.curve=[[256,1,2,3]]"))
    logged = {key for row in (*troubled.metrics.rows(), *forecast) for key in row}
    assert {"train/loss", "noise/scale_tokens", "noise/batch_tokens"} <= shown <= logged
    assert {panel["config"].get("xAxis") for panel in panels} >= {"step", "tokens"}


def test_an_upload_sends_each_launch_once_as_one_run_with_no_row_lost(tmp_path, text):
    widthwise(
        "train", *tiny(f"data.train={text}", "wandb.mode=offline", "train.stop_after=8", "run.name=a"), cwd=tmp_path
    )
    widthwise("resume", "a", cwd=tmp_path)
    assert "not logged in" in widthwise("upload", cwd=tmp_path, expect=2)[0]["error"]
    with stand_in() as (asked, environment):
        assert len(widthwise("upload", cwd=tmp_path, env=environment)[0]["uploaded"]) == 1
        assert widthwise("upload", "a", cwd=tmp_path, env=environment)[0]["uploaded"] == []
    sent = [one["files"]["wandb-history.jsonl"] for one in asked if "wandb-history.jsonl" in one.get("files", ())]
    rows = [json.loads(line) for part in sent for line in part["content"]]
    assert [row["_step"] for row in rows] == sorted({row["_step"] for row in rows})
    assert [(row["step"], row["tokens"]) for row in rows if "train/loss" in row] == [(n, 256 * n) for n in range(1, 21)]
    assert len({one["variables"]["name"] for one in asked if "upsertBucket" in one.get("query", "")}) == 1


@pytest.mark.parametrize(("steps", "blocks"), [(150, 5), (10, 0)])
def test_rows_that_a_killed_client_held_are_sent_again(tmp_path, text, steps, blocks):
    folder = train_here(
        tmp_path / "run", text, "wandb.mode=offline", "train.steps=200", f"train.stop_after={steps}"
    ).folder
    command, bookmark = [sys.executable, "-m", wandb_mirror.__name__, folder.path], folder.path / "wandb.json"
    with subprocess.Popen(command, stdin=subprocess.PIPE) as mirror:
        wait_for(bookmark.exists)
        (log,) = wait_for(lambda: list(folder.path.glob("wandb/offline-run-*/*.wandb")))
        wait_for(lambda: log.stat().st_size >= blocks * 2**15)
        for process in (*psutil.Process(mirror.pid).children(recursive=True), mirror):
            process.kill()
    os.truncate(log, blocks * 2**15)  # as if the last block had not been written yet, inside a record
    folder.metrics.append({"step": steps + 1, "attempt": 0, "train/loss": 1.0})
    with stand_in() as (asked, environment):
        assert widthwise("upload", folder.path, env=environment)[0]["uploaded"]
        assert not widthwise("upload", folder.path, env=environment)[0]["uploaded"]
    sent = [one["files"]["wandb-history.jsonl"] for one in asked if "wandb-history.jsonl" in one.get("files", ())]
    rows = [json.loads(line) for part in sent for line in part["content"]]
    assert {row["step"] for row in rows if "train/loss" in row} == set(range(1, steps + 2))
    assert [row["_step"] for row in rows] == sorted({row["_step"] for row in rows})


@pytest.mark.parametrize("hangs", [False, True])
def test_a_server_that_refuses_or_hangs_gives_a_message(troubled, monkeypatch, capsys, hangs):
    monkeypatch.setattr(wandb_account, "ANSWER_SECONDS", 8)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if hangs:
            server.listen()
        for key, value in (KEY | {"WANDB_BASE_URL": f"http://127.0.0.1:{server.getsockname()[1]}"}).items():
            monkeypatch.setenv(key, value)
        assert main(["upload", str(troubled.path)]) == 1
    assert "nothing was sent" in capsys.readouterr().err and not list(troubled.path.rglob("*.synced"))
