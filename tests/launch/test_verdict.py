"""One verdict for the page, `runs` and the end of `train`, and a true one."""

import json
import math
import random

import pytest

from support import TROUBLED, Troubled, events, new_run, tiny, train_here, widthwise
from widthwise._src.launch.cli.shell import main
from widthwise._src.launch.dashboard import listing
from widthwise._src.launch.dashboard.library import Library
from widthwise._src.trainer.parallel.world import World
from widthwise._src.trainer.run.recorder import Recorder

OFF = "health.enabled=false"


def listed(folder):
    return listing.runs(str(folder.path))["runs"][0]


@pytest.mark.long
@pytest.mark.parametrize(
    ("options", "health", "advice"),
    [
        (("optim.lr=0.01", "train.steps=200"), "healthy", ""),
        (("train.steps=20",), "unknown", "not yet clearly under"),
        (("train.steps=3",), "unknown", "too few steps"),
        (("optim.lr=3e-9",), "not_learning", "higher learning rate"),
        (("optim.lr=2e-5", "train.steps=200"), "not_learning", "higher learning rate"),
        (("optim.lr=5", "optim.weight_decay=0", "train.steps=60", OFF), "diverged", "lower learning rate"),
        (("optim.lr=1e12", "optim.weight_decay=0", OFF), "diverged", "not finite"),
        (("optim.lr=1", "train.steps=100", "optim.weight_decay=0.9", OFF), "not_learning", "lower learning rate"),
        (("optim.lr=0.16", "train.steps=100", OFF), "high_lr", "lower learning rate"),
    ],
)
def test_the_page_and_runs_agree_on_what_is_wrong(tmp_path, text, options, health, advice):
    folder = train_here(tmp_path / "run", text, "model.depth=1", *options).folder
    page = Library(tmp_path).run("run")["verdict"]
    assert listed(folder)["health"] == page["health"] == health and (page["tone"] == "good") == (health == "healthy")
    assert advice in " ".join(page["details"])


@pytest.mark.process
def test_the_end_of_train_and_the_table_give_the_verdict(tmp_path, text, capsys):
    assert main(["train", *tiny(f"data.train={text}", f"run.dir={tmp_path / 'run'}", "optim.lr=3e-9")]) == 0
    assert "Health           Not learning\n" in capsys.readouterr().out
    main(["runs", str(tmp_path)])
    header, row = (line.split() for line in capsys.readouterr().out.splitlines())
    assert row[header.index("health")] == "not_learning"


def test_text_that_cannot_be_learned_is_not_blamed_on_the_learning_rate(tmp_path):
    (noise := tmp_path / "noise.txt").write_text("".join(random.Random(0).choices("abcdefghijklmnop", k=200_000)))
    folder = train_here(tmp_path / "run", noise, "model.depth=1", "train.steps=80", "optim.lr=0.01").folder
    assert folder.summary()["unigram_loss"] == pytest.approx(math.log(16), abs=0.01)
    assert "Check that the data" in listed(folder)["verdict"]["details"][0]


def written(path, text, loss, grad_norm=lambda step: 1, val=lambda step: 2, steps=5000, epochs=1):
    """A finished run with those curves, and noise."""
    folder, rng = new_run(path, text, f"train.steps={steps}"), random.Random(0)
    (record := Recorder(folder)).begin_attempt("start", 0, "started")
    for step in range(1, steps + 1):
        row = {"train/loss": loss(step, rng), "train/grad_norm": grad_norm(step), "train/epoch": epochs * step / steps}
        record.metrics(step, 256 * step, row | ({} if step % 500 else {"val/loss": val(step)}))
    record.summary(status="finished", step=steps, val_loss=val(steps))
    return folder


@pytest.mark.parametrize(
    ("curves", "health"),
    [
        ({}, "healthy"),
        ({"loss": lambda step, rng: rng.choice((0.07, 1.5))}, "healthy"),
        ({"loss": lambda step, rng: (2 + 0.28 * step / 5000) * rng.gauss(1, 0.02)}, "rising"),
        ({"grad_norm": lambda step: 1000 ** (step / 5000)}, "unstable"),
        ({"val": lambda step: 2 + abs(step - 2000) / 10_000, "epochs": 9}, "overfitting"),
        ({"val": lambda step: 8, "epochs": 9}, "overfitting"),
        ({"val": lambda step: 8}, "worse"),
    ],
)
def test_slow_faults_of_a_long_run(tmp_path, text, curves, health):
    folder = written(tmp_path / "run", text, **{"loss": lambda step, rng: rng.gauss(2, 0.2), **curves})
    assert listed(folder)["health"] == health


@pytest.mark.long
def test_a_run_has_not_recovered_until_it_is_past_the_divergence(tmp_path, text):
    folder, seen = new_run(tmp_path / "run", text, *TROUBLED, "eval.every=25"), {}

    class Watched(Troubled):
        def backward(self):
            if self.history.recovery.rewinds:
                seen[self.progress.step] = listed(folder)
            return super().backward()

    with folder.locked():
        Watched(folder.config(), folder, World()).run()
    (rewind,) = events(folder, "rewind")
    back, before = rewind["step"], rewind["step"] // 25 * 25
    first_attempt = {row["step"]: row.get("val/loss") for row in folder.metrics.rows() if not row["attempt"]}
    assert (seen[back]["step"], seen[back]["val_loss"]) == (back, first_attempt[before]) != (back, first_attempt[100])
    assert {run["health"] for step, run in seen.items() if step <= rewind["from_step"]} == {"recovering"}
    assert seen[149]["health"] == "healthy" and seen[149]["verdict"]["headline"].startswith("Recovered")


@pytest.mark.process
def test_a_crash_is_survived_only_once_steps_follow(tmp_path, text):
    folder = train_here(tmp_path / "run", text, "train.steps=40", "train.stop_after=20").folder
    folder.update_summary(status="running")
    Recorder(folder).event("restart", 20, "rank 0 was killed; restart 1 of 3")
    with folder.locked():
        assert (listed(folder)["health"], listed(folder)["seconds_left"]) == ("restarting", None)
    assert widthwise("resume", folder.path)[0]["verdict"]["headline"].startswith("Recovered from 1 crash")


@pytest.mark.long
def test_a_continued_run_that_ends_worse_than_it_began_says_so(tmp_path, text):
    parent = train_here(tmp_path / "parent", text, "model.depth=1", "train.steps=200", "optim.lr=0.01").folder
    harsh = (
        "model.depth=1",
        f"model.init_from={parent.path}",
        "optim.lr=0.05",
        "schedule.floor=1",
        "train.batch_size=2",
    )
    assert listed(train_here(tmp_path / "run", text, *harsh).folder)["health"] == "worse"


def saved(path, content):
    path.write_text(content if isinstance(content, str) else json.dumps(content, indent=2))
    return widthwise("spikes", path)[0]


def found(result):
    return [(event["kind"], event["step"]) for event in result["events"]]


def test_spikes_reads_other_trainers_curves_and_names_its_columns(tmp_path):
    rng = random.Random(0)
    losses = {step: 3 + rng.gauss(0, 0.02) + 2 * (step == 250) for step in range(1, 501)}
    history = [{"step": step, "loss": loss, "grad_norm": 1.0, "epoch": 0.1} for step, loss in losses.items()]
    history += [{"step": 500, "eval_loss": 3.0}, {"step": 500, "train_loss": 3.1, "train_runtime": 9}]
    state = saved(tmp_path / "trainer_state.json", {"global_step": 500, "log_history": history})
    assert state["columns"] == {"step": "step", "loss": "loss", "grad_norm": "grad_norm"} and state["rows"] == 500
    assert "'train_loss' was passed over" in state["notes"][0]
    board = "Wall time,Step,Value\n" + "".join(f"{1.7e9 + step},{step},{loss}\n" for step, loss in losses.items())
    others = [
        saved(tmp_path / "board.csv", board),
        saved(tmp_path / "board.json", [[1.7e9, step, loss] for step, loss in losses.items()]),
        saved(tmp_path / "compact.json", json.dumps({"log_history": history})),
        widthwise("spikes", tmp_path)[0],
    ]
    assert all(found(result) == [("spike", 250)] for result in (state, *others))
    assert others[0]["columns"] == {"step": "Step", "loss": "Value", "grad_norm": None}

    def table(loss):
        return saved(tmp_path / "a.csv", "step,loss\n" + "".join(f"{step},{loss(step)}\n" for step in losses))

    assert found(table(lambda step: "nan" if step == 1 else losses[step])) == [("spike", 1), ("spike", 250)]
    assert found(table(lambda step: "nan")) == [("divergence", 1)]
    zeros = table(lambda step: losses[step] * (step < 300))
    assert found(zeros) == [("spike", 250), ("divergence", 300)] and "exactly 0.0" in zeros["notes"][0]
    assert not found(table(lambda step: round(0.95**step, 4)))
    assert "nearly empty: 5 of 500" in table(lambda step: "" if step % 100 else 3)["notes"][0]
    assert "last 200 rows have no loss" in table(lambda step: "" if step > 300 else 3)["notes"][0]
    for end in (0.0, 7.5):  # logged every 500 steps, as transformers does by default
        sparse = [{"step": 500 * n, "loss": loss} for n, loss in enumerate((3, 2.4, 2.2, 2.1, end, end), 1)]
        short = saved(tmp_path / "short.json", {"log_history": [*sparse, {"step": 3000, "train_loss": 2}]})
        assert found(short) == [("divergence", 2500)]
