"""`import widthwise`."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import support
import widthwise
from support import TROUBLED, Troubled, column, tiny, train_here
from widthwise._src.launch.cli.main import build_parser
from widthwise._src.trainer.data.loading.batches import Sequences


def test_the_import_loads_nothing_heavy():
    program = "import sys, widthwise; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "widthwise" in loaded and not loaded & {"torch", "hydra", "numpy", "pydantic", "yaml"}


def test_every_command_is_a_function():
    (commands,) = (action.choices for action in build_parser()._actions if action.dest == "command")
    assert len(commands) > 20 and all(callable(getattr(widthwise, name.replace("-", "_"))) for name in commands)


def test_a_function_returns_what_json_prints(tmp_path, text, capsys):
    with ThreadPoolExecutor() as pool:  # as a notebook's background job would
        summary = pool.submit(widthwise.train, *tiny(f"data.train={text}", f"run.dir={tmp_path / 'run'}")).result()
    assert summary["status"] == "finished" and summary == widthwise.load_run(tmp_path / "run").summary()
    found = widthwise.sample(widthwise.load_run(tmp_path / "run"), prompt="-the", tokens=5, top_k=None)
    assert found == support.widthwise("sample", summary["dir"], "--prompt=-the", "--tokens", 5)[0]
    assert widthwise.plan("model=1b", "plan.gpus=8") == support.widthwise("plan", "model=1b", "plan.gpus=8")[0]
    assert capsys.readouterr().out == ""


def test_commands_can_be_called_from_several_threads():
    with ThreadPoolExecutor(4) as pool:
        configs = list(pool.map(lambda seed: widthwise.train(f"seed={seed}", cfg="job"), range(8)))
    assert [config["seed"] for config in configs] == list(range(8))


def test_errors_are_typed(tmp_path, text):
    for call, said in (
        (lambda: widthwise.train("model.widht=8"), "did you mean model.width"),
        (lambda: widthwise.train(steps=5), "no option --steps"),
        (lambda: widthwise.sample("run", tokens="many"), "invalid int value"),
        (lambda: widthwise.export(), "required"),
        (lambda: widthwise.load_run(tmp_path), "not a run folder"),
    ):
        with pytest.raises(widthwise.UserError, match=said):
            call()
    options = ("optim.lr=1e12", "optim.weight_decay=0", "health.max_rewinds=0", f"run.dir={tmp_path}")
    with pytest.raises(widthwise.RunError, match="diverged") as raised:
        widthwise.train(*tiny(f"data.train={text}", *options))
    assert raised.value.result["status"] == "diverged"


def test_a_runs_metrics_events_and_model_are_loaded(tmp_path, text):
    folder = train_here(tmp_path / "run", text, *TROUBLED, "eval.tokens=100000", kind=Troubled).folder
    run = widthwise.load_run(folder.path)
    assert [(row["step"], row["train/loss"]) for row in run.metrics()] == sorted(column(folder, "train/loss").items())
    assert len(run.metrics(abandoned=True)) > 150 and "rewind" in [event["kind"] for event in run.events()]
    val = Sequences(folder.corpus().val, run.config().model.seq_len)
    ids = torch.stack([torch.from_numpy(val.read(index)) for index in range(val.count)])
    loss = F.cross_entropy(run.model()(ids[:, :-1]).transpose(1, 2), ids[:, 1:])
    assert loss.item() == pytest.approx(run.summary()["val_loss"], abs=1e-5)
    assert not run.model(run.checkpoints()[0]).head.equal(run.model().head)
    assert run.tokenizer().decode(ids[0]) in text.read_text()
