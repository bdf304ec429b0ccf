"""`import widthwise`."""

import importlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hydra
import pytest
import torch
import torch.nn.functional as F
from hydra.core.global_hydra import GlobalHydra
from hydra.core.utils import JobRuntime

import support
import widthwise
from support import TROUBLED, Troubled, column, new_run, tiny, train_here
from widthwise._src.launch.cli.table import COMMANDS
from widthwise._src.trainer.data.loading.batches import Sequences


@pytest.mark.process
def test_the_import_loads_nothing_heavy():
    program = "import sys, widthwise; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "widthwise" in loaded and not loaded & {"torch", "hydra", "numpy", "pydantic", "yaml"}


def test_every_command_is_a_function_with_a_handler():
    assert len(COMMANDS) > 20
    for name, command in COMMANDS.items():
        module, _, handler = command.handler.partition(".")
        assert callable(getattr(importlib.import_module(f"widthwise._src.launch.cli.{module}"), handler))
        assert command.summary in getattr(widthwise, name.replace("-", "_")).__doc__


@pytest.mark.parametrize("value", [False, None, True, 0])
def test_no_keyword_is_accepted_to_do_nothing(value):
    with pytest.raises(
        widthwise.UserError, match='no option --compile; a setting is a string, such as "compile=false"'
    ):
        widthwise.train(compile=value)
    with pytest.raises(widthwise.UserError, match="no option --verbose"):
        widthwise.runs(verbose=value)


def test_a_negative_flag_can_be_given_as_its_opposite(tmp_path, text):
    folder = new_run(tmp_path / "run", text)
    with folder.locked():  # a job that never ends
        assert widthwise.logs(folder.path, follow=False)["state"] == "running"
        assert widthwise.stop(folder.path, wait=False)["state"] == "running" and folder.halt_request.exists()


def test_a_call_inside_a_hydra_program_works_and_leaves_its_hydra_as_it_was(tmp_path, real_hydra):
    (tmp_path / "config.yaml").write_text("theirs: 1")
    with hydra.initialize_config_dir(str(tmp_path), job_name="theirs", version_base="1.2"):
        before = GlobalHydra.instance().hydra, hydra.version.getbase(), JobRuntime().get("name")
        assert widthwise.train("seed=3", cfg="job")["seed"] == 3
        assert (GlobalHydra.instance().hydra, hydra.version.getbase(), JobRuntime().get("name")) == before
        assert hydra.compose("config") == {"theirs": 1}


@pytest.mark.long
def test_a_launch_records_the_call_and_not_the_program_that_made_it(tmp_path, text, in_process, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["notebook.py", "--their-secret"])
    words = tiny(f"data.train={text}", f"run.root={tmp_path}", "train.steps=30")
    run = widthwise.train(*words, "run.name=a")["dir"]
    study = widthwise.ablate(*words, "ablate.levers=[]", "ablate.parallel=1")["dir"]
    widthwise.branch(run, cooldown=True)
    for path, command in (
        (Path(run), ["train", *words, "run.name=a"]),
        (Path(study, "full-recipe"), ["ablate", *words, "ablate.levers=[]", "ablate.parallel=1"]),
        (tmp_path / "a-from-30", ["branch", run, "--cooldown"]),
    ):
        assert json.loads((path / "launches.jsonl").read_text())["command"] == ["widthwise", *command]


def test_a_command_composes_its_request_once(tmp_path, text, in_process, real_hydra, monkeypatch):
    widthwise.plan("auto.flops=1e18")  # our own defaults and presets are composed once in a process
    calls = []
    monkeypatch.setattr(hydra, "compose", lambda *given, plain=hydra.compose: calls.append(given) or plain(*given))
    widthwise.plan("auto.flops=1e18")
    widthwise.train(*tiny(f"data.train={text}", f"run.dir={tmp_path / 'a'}", "train.steps=1"))
    widthwise.train(f"model.init_from={tmp_path / 'a'}", cfg="job")
    assert len(calls) == 3


@pytest.mark.process
def test_a_function_returns_what_json_prints(tmp_path, text, capsys):
    with ThreadPoolExecutor() as pool:  # as a notebook's background job would
        summary = pool.submit(widthwise.train, *tiny(f"data.train={text}", f"run.dir={tmp_path / 'run'}")).result()
    assert summary["status"] == "finished" and summary == widthwise.load_run(tmp_path / "run").summary()
    found = widthwise.sample(widthwise.load_run(tmp_path / "run"), prompt="-the", tokens=5, top_k=None)
    assert found == support.widthwise("sample", summary["dir"], "--prompt=-the", "--tokens", 5)[0]
    assert widthwise.plan("model=1b", "plan.gpus=8") == support.widthwise("plan", "model=1b", "plan.gpus=8")[0]
    assert capsys.readouterr().out == ""


def test_commands_can_be_called_from_several_threads(real_hydra):
    with ThreadPoolExecutor(4) as pool:
        configs = list(pool.map(lambda seed: widthwise.train(f"seed={seed}", cfg="job"), range(8)))
    assert [config["seed"] for config in configs] == list(range(8))


def test_errors_are_typed(tmp_path, text, in_process):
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
