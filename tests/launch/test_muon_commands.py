"""The commands, with optim=muon."""

import shlex

import pytest

from support import column, config_of, identical, stored, tiny, train_here, widthwise
from widthwise._src.launch.config.request import Request
from widthwise._src.launch.config.resolve import requested
from widthwise._src.launch.config.warnings import hazards
from widthwise._src.trainer.errors import UserError
from widthwise._src.trainer.run.folder import RunFolder


@pytest.fixture(scope="module")
def runs(tmp_path_factory, text):
    root = tmp_path_factory.mktemp("muon")
    options = ("checkpoint.every=10", "optim.lr=0.01")
    return {name: train_here(root / name, text, f"optim={name}", *options).folder for name in ("muon", "adamw")}


def test_a_branch_repeats_its_parent(runs, tmp_path, in_process):
    widthwise("branch", runs["muon"].path, "--step", 10, f"run.dir={tmp_path / 'branch'}")
    branch = RunFolder(tmp_path / "branch")
    assert identical(stored(branch), stored(runs["muon"]))
    assert column(branch, "train/loss")[20] == column(runs["muon"], "train/loss")[20]


@pytest.mark.parametrize(("have", "asked"), [("muon", "adamw"), ("adamw", "muon")])
def test_changing_the_optimizer_is_refused_with_a_way_that_works(runs, text, have, asked):
    run = runs[have]
    ways = [("resume", run.path), ("branch", run.path), ("train", *tiny(f"train.branch_from={run.checkpoint(10)}"))]
    for command in ways:
        for word in (f"optim={asked}", f"optim.algorithm={asked}"):
            message = widthwise(*command, word, expect=2)[0]["error"]
            assert f"is {have} in that run and cannot become {asked}" in message
    words = shlex.split(message.partition("widthwise train ")[2].replace("...", str(text)))
    config = config_of(*words)
    assert config.optim.algorithm == asked and config.model.init_from == str(run.checkpoint(20))
    # A tenth of the parent's, in the other optimizer's units. Their usual ones are 1 / width and 0.04.
    assert config.optim.lr == pytest.approx(0.001 * (0.04 * 32) ** (1 if asked == "muon" else -1))


def test_a_muon_run_is_continued_at_its_own_learning_rate(runs):
    assert config_of("optim=muon", f"model.init_from={runs['muon'].path}").optim.lr == pytest.approx(0.001)
    inherited = config_of(f"model.init_from={runs['muon'].path}").optim
    assert inherited == config_of("optim=muon", f"model.init_from={runs['muon'].path}").optim
    assert config_of("optim=muon", f"train.branch_from={runs['muon'].checkpoint(10)}").optim.lr == 0.01


@pytest.mark.parametrize("head", ["", "defaults: [config, _self_]\n"])
def test_a_config_file_that_names_muon_gets_its_defaults_beneath_its_own_keys(tmp_path, head):
    for own, expected in (("", (0.02, 0.02)), (", lr: 0.003, weight_decay: 0.1", (0.003, 0.1))):
        (tmp_path / "my.yaml").write_text(f"{head}optim: {{algorithm: muon{own}}}\n")
        optim = requested(Request((), str(tmp_path), "my")).optim
        assert (optim.lr, optim.weight_decay) == expected


def test_settings_that_would_do_nothing_or_harm_are_named():
    assert config_of("optim.algorithm=muon").optim == config_of("optim=muon").optim
    for words, message in [
        (["optim.muon_momentum=0.9"], "no effect on adamw"),
        (["optim.adamw_lr_mult=1"], "no effect on adamw"),
        (["optim=muon", "noise.preconditioned=true"], "second moments"),
        (["optim=muon", "optim.lr=15", "model.base_width=128", "model.without=[hidden_lr]"], "remove all of a weight"),
    ]:
        with pytest.raises(UserError, match=message):
            config_of(*words)
    warned = {lr: " ".join(hazards(config_of("optim=muon", f"optim.lr={lr}"), True)) for lr in (0.003, 0.02, 0.5)}
    assert "low for Muon" in warned[0.003] and not warned[0.02] and "far above" in warned[0.5]


@pytest.mark.long
def test_the_coordinate_check_passes_and_fails_under_adams_rule(tmp_path, text):
    words = ("optim=muon", f"data.train={text}", "coord_check.widths=[32,64,128,256]", "coord_check.seeds=1")
    words += ("model.head_dim=16", "model.base_width=32", "wandb.mode=disabled", f"run.root={tmp_path}")
    assert widthwise("coord-check", *words)[0]["passed"]
    wrong = widthwise("coord-check", *words, "model.without=[hidden_lr]", "optim.adamw_lr_mult=3")[0]
    assert not wrong["passed"] and wrong["layers"]["blocks.0.attention"]["change"]["slope"] < -0.7


def test_plan_counts_what_a_checkpoint_holds(runs):
    for name, run in runs.items():
        planned = widthwise("plan", *tiny(f"optim={name}"))[0]
        assert planned["checkpoint_bytes"] == sum(tensor.nbytes for tensor in stored(run).values())
        assert planned["state_bytes"] == pytest.approx(sum(planned["ledger"].values()) * planned["parameters"])


def test_a_proxy_is_wider_for_muon_and_its_width_is_corrected_for():
    words = ("sweep", "optim=muon", "model.width=256", "launch.dry_run=true")
    usual, narrow = widthwise(*words)[0], widthwise(*words, "sweep.width=64")[0]
    assert usual["proxy"]["width"] == 128 and narrow["corrections"][0]["factor"] == pytest.approx(4 ** (-1 / 3))


@pytest.mark.long
def test_sweep_tunes_the_adamw_part_as_a_knob(tmp_path, text, in_process):
    words = tiny(f"data.train={text}", f"run.root={tmp_path}", "train.steps=30", "model.depth=1")
    words += ("sweep.points=3", "sweep.widen=0", "sweep.knobs=[adamw_lr]", "sweep.knob_trials=2", "sweep.parallel=1")
    assert "optim=muon" in widthwise("sweep", *words, expect=2)[0]["error"]
    widthwise("sweep", *words, "optim=muon", f"sweep.dir={tmp_path / 'sweep'}")
    tried = [RunFolder(path).config().optim for path in (tmp_path / "sweep").glob("*lr-*")]
    assert {one.algorithm for one in tried} == {"muon"} and len({one.adamw_lr_mult for one in tried}) == 3


def test_ablate_takes_muon_away_at_adamws_own_learning_rate(tmp_path, text, in_process):
    words = tiny(
        f"data.train={text}",
        f"ablate.dir={tmp_path}",
        "model.depth=1",
        "ablate.levers=[adamw,sgd]",
        "ablate.parallel=1",
    )
    assert "optim=muon" in widthwise("ablate", *words, expect=2)[0]["error"]
    variants = widthwise("ablate", *words, "optim=muon", "optim.adamw_lr_mult=0.4")[0]["variants"]
    assert [one["status"] for one in variants] == ["finished"] * 3
    without = RunFolder(tmp_path / "adamw").config().optim
    assert (without.algorithm, without.lr) == ("adamw", pytest.approx(0.5 / 32))
