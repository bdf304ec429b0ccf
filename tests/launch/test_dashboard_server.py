"""The dashboard's index and its server, without a browser."""

import json
import shutil

import numpy as np
import pytest

from support import TROUBLED, Troubled, column, tiny, train_here
from widthwise._src.launch.config.request import Request
from widthwise._src.launch.dashboard.library import Library
from widthwise._src.launch.dashboard.server import application
from widthwise._src.launch.studies.ablate.run import start as ablate
from widthwise._src.launch.studies.sweep.run import start as sweep
from widthwise._src.launch.views import series as indexing
from widthwise._src.launch.views.series import Series
from widthwise._src.launch.views.thinning import extremes


def test_thinning_keeps_every_spike():
    rng = np.random.default_rng(0)
    for length in (999, 1001, 77_777, 1_000_000):
        values, spikes = rng.normal(size=length), np.arange(3, length, length // 97)
        values[spikes] += 50
        kept = extremes(values, 500)
        assert len(kept) <= 1002 and {0, length - 1, *spikes} <= set(kept)


@pytest.mark.long
def test_a_refresh_reads_only_what_is_new_and_passes_over_damage(tmp_path, text, monkeypatch):
    folder = train_here(tmp_path / "run", text, *TROUBLED, kind=Troubled).folder
    whole, expected, read = folder.metrics.path.read_bytes(), column(folder, "train/loss"), []
    monkeypatch.setattr(indexing, "_BLOCK", 5000)
    monkeypatch.setattr(indexing, "_table", lambda block, parse=indexing._table: read.append(block) or parse(block))
    cut = whole.index(b"\n", len(whole) // 2) + 1
    damaged, series = whole[:cut] + b'{"step": oops\n[1]\n{"train/loss": "x"}\n' + whole[cut:], Series(folder)
    for size in (1000, 1000, len(whole) // 3, len(damaged)):  # which tear lines
        folder.metrics.path.write_bytes(damaged[:size])
        series.refresh()
    rows, losses = series.column("train/loss")
    standing = ~series.abandoned[rows]
    assert b"".join(read) == damaged and standing.sum() == 150
    assert dict(zip(series.step[rows[standing]], losses[standing], strict=True)) == expected
    shutil.rmtree(folder.path)
    train_here(folder.path, text, "train.steps=3")
    assert series.refresh().step.tolist() == [1, 2, 3] and len(series.events) == 2


def test_the_server_answers_only_its_own_name_and_only_from_its_folder(tmp_path, text):
    root, outside = tmp_path / "runs", train_here(tmp_path / "outside", text, "train.steps=2").folder.path
    train_here(root / "good", text)
    (root / "link").symlink_to(outside)
    shutil.copytree(outside, root / "leaky")
    (root / "leaky" / "summary.json").unlink()
    (root / "leaky" / "summary.json").symlink_to(outside / "summary.json")
    (root / "study").mkdir()
    variants = [{"name": "../../outside", "val_loss": 1}]
    (root / "study" / "study.json").write_text(
        json.dumps({"version": 1, "kind": "ablate", "result": {"variants": variants}})
    )
    before = {path: path.lstat().st_mtime_ns for path in tmp_path.rglob("*")}
    client = application(root).test_client()
    assert {run["name"]: run["state"] for run in client.get("/api/index").json["runs"]} == {
        "good": "finished",
        "leaky": "damaged",
    }
    assert client.get("/api/index", headers={"Host": "example.org"}).status_code == 400
    assert client.post("/api/index").status_code == 405
    for path in (
        "/api/run?name=../outside",
        f"/api/run?name={outside}",
        "/api/run?name=link",
        "/../page.py",
        "/api/study?name=study",
    ):
        assert client.get(path).status_code == 404
    assert client.get("/api/run?name=leaky").status_code == 422
    first = client.get("/api/run?name=good")
    assert first.json["verdict"]["headline"] == "Cannot tell whether it learned"
    assert client.get("/api/run?name=good", headers={"If-None-Match": first.headers["ETag"]}).status_code == 304
    assert before == {path: path.lstat().st_mtime_ns for path in tmp_path.rglob("*")}


@pytest.mark.long
def test_the_verdict_names_a_divergence_and_a_batch_far_too_large(tmp_path, text):
    train_here(tmp_path / "diverged", text, *TROUBLED, "health.max_rewinds=0", kind=Troubled)
    train_here(tmp_path / "large", text, "train.batch_size=64", "train.micro_batch_size=32", "optim.lr=1e-4")
    diverged, large = (Library(tmp_path).run(name)["verdict"] for name in ("diverged", "large"))
    assert (diverged["tone"], diverged["headline"]) == ("bad", "Diverged") and "optim.lr=" in diverged["details"][0]
    assert large["tone"] == "warn" and large["headline"].endswith("x above the estimate")


def test_a_ramps_short_last_step_is_not_taken_for_its_batch(tmp_path, text):
    ramp = ("train.steps=202", "train.batch_size=4", "model.seq_len=16", "ramp.schedule=[[0.1,16]]", "noise.every=1")
    folder = train_here(tmp_path / "run", text, *ramp, "schedule.warmup=1").folder
    assert folder.metrics.rows()[-1]["noise/batch_tokens"] < 256
    assert Library(tmp_path).run("run")["verdict"]["details"][0].startswith("The batch is 256 tokens")


@pytest.mark.parametrize("narrow", [False, True])
def test_studies_give_their_answer_their_figure_and_their_runs(tmp_path, text, in_process, narrow):
    options = tiny(f"data.train={text}", "train.steps=4", "sweep.parallel=1", "ablate.parallel=1", "sweep.widen=0")
    best = sweep(Request((*options, "sweep.width=16", "sweep.lrs=[0.001,0.01]", f"sweep.dir={tmp_path / 's'}")))[
        "best_lr"
    ]
    full, sgd = ablate(Request((*options, "ablate.levers=[sgd]", f"ablate.dir={tmp_path / 'a'}")))["variants"]
    swept, ablated = (Library(tmp_path).study(name, narrow) for name in "sa")
    assert f"rate of {best:.3g}" in swept["finding"][0] and swept["figure"]["data"][-1]["x"] == [best]
    assert (
        f"sgd {sgd['val_loss'] - full['val_loss']:+.3f}" in ablated["finding"][1]
        and len(ablated["runs"]) == len(swept["runs"]) == 2
    )
    assert (ablated["figure"]["layout"]["xaxis2"]["domain"][0] == 0) == narrow
