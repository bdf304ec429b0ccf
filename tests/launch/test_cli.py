"""What is refused or answered before any rank starts."""

import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from quick_hydra import quick_compose
from support import CLI, column, tiny, train_here, widthwise
from widthwise._src.launch.cli.shell import main
from widthwise._src.launch.config.compose import compose
from widthwise._src.launch.config.request import Request, expand
from widthwise._src.launch.config.resolve import requested
from widthwise._src.launch.config.sections import Sections
from widthwise._src.trainer.config import Config, flatten, keys_of
from widthwise._src.trainer.run.folder import RunFolder

pytestmark = pytest.mark.usefixtures("real_hydra")


def contents(path):
    return {p: p.read_bytes() for p in path.rglob("*") if p.is_file() and p.suffix != ".lock"}


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("model.widht=64", "did you mean model.width?"),
        ("lr=0.1", "did you mean optim.lr?"),
        ("+optim.bata1=0.1", "did you mean optim.beta1?"),
        ("model=1B", "The choices are"),
        ("optim.lr=-1", "optim.lr=-1 should be greater than 0"),
        ("optim.lr=nan", "finite"),
        ("optim.lr=50", "must be under 1"),
        ("optim.lr=1,2", "add -m"),
        ("train.steps=many", "train.steps='many' should be a valid integer"),
        ("train.tokens=1000", "give one"),
        ("precision=int4", "'bf16'"),
        ("model.width=36", "try 32 or 40"),
        ("model.vocab_size=100", "257"),
        ("model.seq_len=100000", "too little training text"),
        ("data.val_fraction=0.0001", "too little validation text"),
        ("data.train=nowhere.txt", "there is no file"),
        ("data.val=empty.txt", "is empty"),
        ("data.tokenizer=words", "data.tokenizer"),
        ("run.dir=empty.txt", "is a file"),
        ("hello", "KEY=VALUE"),
        ("mine/big.yaml", "-cd mine -cn big"),
        ("launch.partition=gpu", "add launch=slurm"),
        ("ramp.schedule=[0.1,24]", "[[WHEN,BATCH],...]"),
        ("data.train=a.txt,b.txt", "data.train=[A,B]"),
    ],
)
def test_mistakes_exit_2_and_leave_nothing(tmp_path, text, monkeypatch, capsys, override, said):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").touch()
    assert main(["train", *Request(tiny(override)).beneath(f"data.train={text}").overrides]) == 2
    assert said in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["empty.txt"]


def test_a_run_is_neither_overwritten_nor_changed_in_meaning(tmp_path, text, capsys):
    folder = train_here(tmp_path / "run", text, "train.stop_after=5").folder
    before = contents(folder.path)
    for words, said in (
        (["train", *tiny(f"run.dir={folder.path}")], "already holds a run"),
        (["resume", str(folder.path), "model.width=64"], "model.width is 32 in this run"),
        (["resume", str(folder.path), "train.steps=40"], "warm-up-stable-decay"),
        (["resume", str(folder.path), "optim.lrr=1"], "optim.lr?"),
        (["resume", str(folder.path), f"data.train={__file__}"], "not what this run began with"),
        (["resume", str(tmp_path)], "not a run folder"),
    ):
        assert main(words) == 2
        assert said in capsys.readouterr().err
    with folder.locked():
        assert main(["resume", str(folder.path)]) == 2
    assert "another job" in capsys.readouterr().err
    assert contents(folder.path) == before


def test_the_users_own_groups_and_config_files(tmp_path, capsys):
    own = tmp_path / "my conf"
    (own / "model").mkdir(parents=True)
    (own / "model" / "mine.yaml").write_bytes(b"\xef\xbb\xbfwidth: 96\r\n")
    (own / "full.yaml").write_text("defaults: [config, _self_]\noptim: {lr: 1e-2}\n")
    (own / "bare.yaml").write_text("seed: 7\n")

    def shown(*words):
        assert main(["train", "--cfg", "job", "--config-dir", str(own), *words]) == 0
        return yaml.safe_load(capsys.readouterr().out)

    assert shown("model=mine", "run.name=007")["model"]["width"] == 96
    assert shown("run.name=007")["run"]["name"] == "007"
    full = shown("--config-name", "full", "model=1b")
    assert (full["optim"]["lr"], full["model"]["width"]) == (0.01, 2048)
    assert shown("-cn", "bare") == {**shown(), "seed": 7}
    assert main(["--json", "train", "--cfg", "job", "+experiment=shakespeare", "data.train=a"]) == 0
    assert json.loads(capsys.readouterr().out)["train"]["steps"] == 800


@pytest.mark.long
def test_a_typed_launch_beats_a_config_file_and_other_groups_that_lose_are_named(tmp_path, capsys):
    for engine in ("local", "slurm"):
        own = f"model: {{depth: 3}}\nlaunch: {{engine: {engine}, nodes: 8, partition: gpu}}"
        (tmp_path / f"{engine}.yaml").write_text(f"defaults: [config, _self_]\n{own}")

    def place(name, *words):
        launch = requested(Request(words, str(tmp_path), name)).launch
        return launch.engine, launch.nodes

    assert place("local", "launch=slurm") == place("slurm") == ("slurm", 8)
    assert place("slurm", "launch=local") == place("slurm", "launch=cpu") == ("local", 1)
    assert place("slurm", "launch=local", "launch.nodes=2") == ("local", 2)
    assert main(["train", "--cfg", "job", "-cd", str(tmp_path), "-cn", "local", "model=1b", "schedule=wsd"]) == 0
    assert capsys.readouterr().err == "warning: local overrules model=1b; to have it, add model.depth=16\n"


def test_an_unfinished_run_lends_its_tokenizer_and_is_exported_with_a_warning(tmp_path, text, capsys):
    run = str(train_here(tmp_path / "run", text, "train.stop_after=5").folder.path)
    assert requested(Request((f"data.tokenizer={run}",))).data.tokenizer == "bytes"
    assert main(["export", run, str(tmp_path / "out")]) == 0
    assert "has not finished, and its newest checkpoint is of step 5" in capsys.readouterr().err
    assert main(["sample", run, "The end"]) == 2 and "--prompt 'The end'" in capsys.readouterr().err


def test_sizes_follow_from_the_others():
    config = requested(Request(("model.width=512", "train.tokens=1e6", "train.batch_size=10", "model.seq_len=128")))
    assert config.model.heads * config.model.head_dim == 512
    assert config.train.steps == 782


def test_multirun_is_the_product_of_its_lists():
    jobs = expand(Request(("optim.lr=0.1,0.2", "seed=range(2)", "model=tiny")))
    assert [job.overrides[:2] for job in jobs] == [(f"optim.lr={r}", f"seed={s}") for r in (0.1, 0.2) for s in (0, 1)]


@pytest.mark.process
def test_help_imports_no_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "widthwise.launch.cli", "--help"], capture_output=True, text=True
    )
    assert "train" in done.stdout and "argparse" in done.stderr and "torch" not in done.stderr


@pytest.mark.process
def test_the_shown_config_is_the_one_that_would_run_and_a_reader_may_leave(capsys):
    assert main(["train", "--cfg", "job", "train.tokens=1024000"]) == 0
    shown = yaml.safe_load(capsys.readouterr().out)
    assert (shown["train"]["steps"], shown["schedule"]["warmup"], shown["model"]["vocab_size"]) == (500, 100, 257)
    assert main(["train", "--cfg", "job", "data.tokenizer=nowhere.json"]) == 0
    assert "tokenizer: nowhere.json" in (shown := capsys.readouterr()).out and "values as given" in shown.err
    with subprocess.Popen([*CLI, "train", "--cfg", "job"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b"" and process.wait() == 0


def test_a_saved_config_is_launched_again_as_a_new_run(tmp_path, text, in_process):
    first = train_here(tmp_path / "first", text, "train.stop_after=5", "eval.prompt='\\${a} b'").folder
    again, _ = widthwise("train", "-cd", first.path, "-cn", "config", f"run.root={tmp_path}", "run.name=again")
    second = RunFolder(tmp_path / "again")
    assert again["step"] == 20 and second.config().eval.prompt == first.config().eval.prompt == "${a} b"
    assert column(first, "train/loss").items() <= column(second, "train/loss").items()
    assert main(["train", "-cd", str(first.path), "-cn", "config", "experiment=transfer"]) == 2
    released = Path(__file__).parents[1] / "released" / "v1" / "run"
    wider = requested(Request(("model.width=16",), str(released), "config.yaml"))
    assert (wider.model.width, wider.train.steps, wider.run.dir) == (16, 12, None)


@pytest.mark.process
def test_a_launcher_of_cpu_ranks_imports_no_torch(tmp_path, text):
    options = tiny(f"data.train={text}", f"run.dir={tmp_path}", "train.steps=2", "train.stop_after=1", "precision=auto")
    program = (
        f"import sys, widthwise as w; w.train(*{options!r}); w.resume({str(tmp_path)!r}); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"


def test_the_defaults_and_the_declarations_list_the_same_keys():
    assert set(flatten(compose(Request()))) == {*keys_of(Config), *keys_of(Sections)}


@pytest.mark.parametrize(
    "words",
    [
        (
            "model.depth=3",
            "model=1b",
            "optim=muon",
            "optim.lr=1e-2",
            "schedule=wsd",
            "launch=slurm",
            "launch.time=1:00",
        ),
        (
            "data.train=[a b.txt,c]",
            "data.phases=[[0.5,{a:1}]]",
            "data.weights={a:1,b:2}",
            "eval.every=null",
            "seed=007",
        ),
    ],
)
def test_the_other_tests_shortcut_gives_what_hydra_gives(words):
    assert quick_compose(Request(words)) == compose(Request(words))


def test_text_that_the_locale_lacks_is_shown_escaped(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("Bië. " * 2000, encoding="utf-8")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    assert main(["prepare", f"data.train={tmp_path / 'a.txt'}"]) == 0
    assert rb"Bi\xeb." in sys.stdout.buffer.getvalue()
