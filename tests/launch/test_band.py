"""A run is held to the band that was forecast for it, and to no other run's."""

import pytest

from support import new_run, tiny, wandb_history, widthwise
from widthwise._src.launch.dashboard.library import Library
from widthwise._src.launch.health import verdict
from widthwise._src.launch.health.band import forecast_fingerprint
from widthwise._src.trainer.run.folder import RunFolder
from widthwise._src.trainer.run.recorder import Recorder

# Steps 100 and 400, of 256 tokens. Half way in log tokens, at step 200, the band is 2.4 to 2.6.
CURVE = "forecast.curve=[[25600,2.9,3.0,3.1],[102400,1.9,2.0,2.1]]"


def judged(path, text, losses, *overrides):
    folder = new_run(path, text, "train.steps=400", CURVE, *overrides)
    (record := Recorder(folder)).begin_attempt("start", 0, "started")
    for step in range(1, max(losses) + 1):
        row = {"train/loss": 3 - step / 400} | ({"val/loss": losses[step]} if step in losses else {})
        record.metrics(step, 256 * step, row)
    record.summary(status="finished" if 400 in losses else "stopped", step=max(losses))
    return verdict.of_folder(folder)


@pytest.mark.parametrize(
    ("losses", "health", "words"),
    [
        ({100: 3.05, 200: 2.59}, "healthy", ""),
        ({100: 3.11, 200: 2.61}, "off_forecast", "2.500 was forecast, within 2.400 to 2.600"),
        ({100: 3.0, 200: 2.9}, "healthy", ""),
        ({50: 4.0, 100: 3.5}, "healthy", ""),
        ({100: 3.2, 200: 2.7, 300: 2.2}, "healthy", ""),
        ({200: 2.5, 400: 2.11}, "off_forecast", "at step 400"),
        ({100: 2.8, 200: 2.3}, "healthy", "better than its forecast"),
    ],
)
def test_two_validations_above_the_band_or_the_last_one_are_a_warning(tmp_path, text, losses, health, words):
    found = judged(tmp_path / "run", text, losses)
    details = " ".join(found["details"])
    assert found["health"] == health and words in details and ("forecast" in details) == bool(words)


@pytest.mark.parametrize(
    ("change", "applies"),
    [
        ("optim.lr=0.2", True),
        ("seed=3", True),
        ("model.depth=1", False),
        ("train.batch_size=4", False),
        ("data.val_fraction=0.2", False),
        ("schedule=wsd", False),
    ],
)
def test_a_forecast_holds_only_for_the_run_that_it_was_made_for(tmp_path, text, change, applies):
    meant = new_run(tmp_path / "meant", text, "train.steps=400")
    mark = f"forecast.made_for={forecast_fingerprint(meant.config(), meant.corpus())}"
    found = judged(tmp_path / "run", text, {100: 3.5, 200: 3.0}, mark, change)
    drawn = [
        trace for trace in Library(tmp_path).run("run")["charts"][0]["figure"]["data"] if trace["name"] == "forecast"
    ]
    assert (found["health"] == "off_forecast") == applies
    assert [(one["x"], one["y"]) for one in drawn] == (
        [([100, 400, 400, 100], [3.1, 2.1, 1.9, 2.9]), ([100, 400], [3.0, 2.0])] if applies else []
    )


@pytest.mark.process
def test_wandb_gets_the_band_once_and_an_alert(tmp_path, text):
    folder, curve = RunFolder(tmp_path / "run"), "forecast.curve=[[256,0.9,1.0,1.1],[5120,0.4,0.5,0.6]]"
    words = tiny(f"data.train={text}", f"run.dir={folder.path}", curve, "wandb.mode=offline", "train.stop_after=10")
    assert "forecast to end at 0.500" in widthwise("train", *words)[1]
    assert widthwise("resume", folder.path)[0]["health"] == "off_forecast"
    rows = wandb_history(folder, "forecast/high")
    assert [row["forecast/high"] for row in rows] == [1.1, 0.6]
    assert any(b"Widthwise: off_forecast" in path.read_bytes() for path in folder.path.glob("wandb/offline-*/*.wandb"))
