"""The real W&B client: its offline files, and a stand-in for its server on loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from support import (
    CLI,
    TROUBLED,
    Troubled,
    config_of,
    new_run,
    refusal,
    tiny,
    train_here,
    trains_on,
    wait_for,
    widthwise,
)
from wandb_server import KEY, stand_in
from widthwise._src.launch.cli.shell import main
from widthwise._src.launch.health.band import band_rows
from widthwise._src.launch.views.wandb import account as wandb_account
from widthwise._src.launch.views.wandb import mirror as wandb_mirror
from widthwise._src.trainer.loop import Trainer
from widthwise._src.trainer.parallel.world import World
from widthwise._src.trainer.run.folder import RunFolder

pytestmark = pytest.mark.process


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
    (held,) = troubled.path.glob("wandb/checkpoints/*/*.safetensors")
    assert held.samefile(troubled.checkpoint(150) / held.name) and not list(Path.home().rglob("artifacts/staging/*"))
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


def test_the_workspace_shows_only_what_runs_log(troubled):
    with stand_in() as server:
        made, _ = widthwise("workspace", "wandb.project=mine", env=server.environment)
    assert "/lab/mine?nw=" in made["url"]
    spec = json.loads(next(one for one in server.asked if "upsertView" in one.get("query", ""))["variables"]["spec"])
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
    with stand_in() as server:
        assert len(widthwise("upload", cwd=tmp_path, env=server.environment)[0]["uploaded"]) == 1
        assert widthwise("upload", "a", cwd=tmp_path, env=server.environment)[0]["uploaded"] == []
    rows = [(row["step"], row["tokens"]) for row in server.history() if "train/loss" in row]
    assert rows == [(n, 256 * n) for n in range(1, 21)]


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
    with stand_in() as server:
        assert widthwise("upload", folder.path, env=server.environment)[0]["uploaded"]
        assert not widthwise("upload", folder.path, env=server.environment)[0]["uploaded"]
    assert server.steps() == list(range(1, steps + 2))


@pytest.fixture
def server(monkeypatch):
    with stand_in() as found:
        for key, value in found.variables.items():
            monkeypatch.setenv(key, value)
        yield found


def copied(folder, mode="online", **variables):
    """One launch's copy to W&B, of a run that is trained in this process. Returns the warning."""
    with pytest.MonkeyPatch.context() as patch:
        for key, value in variables.items():
            patch.setenv(key, value)
        folder.write_config(replace(saved := folder.config(), wandb=replace(saved.wandb, mode=mode)))
        return wandb_mirror.Mirror(folder, mode).close()


def train_to(folder, step):
    saved = folder.config()
    Trainer(replace(saved, train=replace(saved.train, stop_after=step)), folder, World()).run()


def test_no_row_is_lost_or_doubled_through_an_offline_launch_a_401_and_a_new_project(tmp_path, text, server):
    folder = train_here(tmp_path / "run", text, "train.stop_after=4").folder
    assert not copied(folder)
    train_to(folder, 8)
    assert not copied(folder, "offline")
    train_to(folder, 12)
    assert not copied(folder) and server.steps() == list(range(1, 13))
    train_to(folder, 19)
    server.refusing = True
    assert "401" in copied(folder)
    server.refusing = False
    assert widthwise("upload", folder.path)[0]["uploaded"] and server.steps() == list(range(1, 20))
    assert "wandb.entity" in refusal("resume", folder.path, "wandb.project=lab/llm")
    widthwise("resume", folder.path, "wandb.project=llm")
    assert server.steps("llm") == list(range(1, 21)) and not widthwise("upload", folder.path)[0]["uploaded"]


def test_a_refused_upload_is_tried_again_and_so_is_an_older_releases_offline_run(tmp_path, text, server):
    folder = train_here(tmp_path / "run", text).folder
    copied(folder, "offline")
    older = RunFolder(shutil.copytree(folder.path, tmp_path / "older", symlinks=True))
    server.refusing = True
    assert "did not take all" in widthwise("upload", folder.path, expect=1)[0]["error"]
    server.refusing = False
    assert widthwise("upload", folder.path)[0]["uploaded"] and server.steps() == list(range(1, 21))
    saved = json.loads((older.path / "wandb.json").read_text())
    (older.path / "wandb.json").write_text(json.dumps({key: saved[key] for key in saved if key != "asked"}))
    assert wandb_mirror.was_cut_off(older)


def test_a_run_begun_by_an_agent_stays_one_run(tmp_path, text, server):
    folder = train_here(tmp_path / "run", text, "train.stop_after=4").folder
    copied(folder, WANDB_SWEEP_ID="s", WANDB_RUN_ID="theirs", WANDB_PROJECT="swept")
    train_to(folder, 8)
    copied(folder)
    assert [place for place, lines in server.lines.items() if lines] == [("swept", "theirs")]
    assert server.steps("swept") == list(range(1, 9))


def test_a_sigterm_to_every_process_is_a_stop_in_wandb_and_a_dead_client_is_reported(tmp_path, text, server):
    folder = RunFolder(tmp_path / "run")
    options = tiny(f"data.train={text}", f"run.dir={folder.path}", "wandb.mode=online", "train.steps=100000")

    def clients():
        return [one for one in psutil.Process(job.pid).children(recursive=True) if one.name() == "wandb-core"]

    with subprocess.Popen([*CLI, "train", *options], stderr=subprocess.PIPE, text=True) as job:
        trains_on(folder)
        wait_for(lambda: (folder.path / "wandb.json").exists())
        clients()[0].kill()
        next(line for line in job.stderr if "the copy to W&B has stopped" in line)
        before = (folder.path / "wandb.json").stat().st_mtime
        wait_for(lambda: (folder.path / "wandb.json").stat().st_mtime > before and clients())
        for process in (*psutil.Process(job.pid).children(recursive=True), job):
            with suppress(psutil.NoSuchProcess):  # the client's own short-lived helpers
                process.terminate()
        assert "may lack" not in job.stderr.read() and job.wait() == 0
    assert server.steps() == list(range(1, folder.summary()["step"] + 1))
    assert [one["exitcode"] for one in server.asked if one.get("complete")][-1] == 0
    assert any((one.get("variables") or {}).get("title") == "Widthwise: stopped" for one in server.asked)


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
