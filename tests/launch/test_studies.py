import json
import math
import shlex
import subprocess
from pathlib import Path

import pytest
import torch

from support import CLI, config_of, model_of, tiny, train_here, wait_for, widthwise
from widthwise._src.launch.config.compose import compose
from widthwise._src.launch.config.request import Request
from widthwise._src.launch.config.resolve import requested
from widthwise._src.launch.config.sections import AblateConfig, SweepConfig
from widthwise._src.launch.studies.ablate.run import run_ablation
from widthwise._src.launch.studies.ablate.run import start as ablate
from widthwise._src.launch.studies.base.proxy import corrections, derive_proxy
from widthwise._src.launch.studies.base.rates import Point, fit, grid, search
from widthwise._src.launch.studies.base.report import as_text
from widthwise._src.launch.studies.coord_check.run import start as coordinate_check
from widthwise._src.launch.studies.sweep import knobs
from widthwise._src.launch.studies.sweep.run import start as sweep
from widthwise._src.launch.studies.transfer import longer_runs
from widthwise._src.launch.studies.transfer.run import start as transfer
from widthwise._src.model.parametrization import attention_scale, branch_scale, rule_for
from widthwise._src.trainer import build
from widthwise._src.trainer.config import parse
from widthwise._src.trainer.errors import UserError
from widthwise._src.trainer.run.folder import RunFolder


@pytest.mark.parametrize("tied", ["true", "false"])
def test_widths_share_the_embedding_std_and_the_shrinkage(tied):
    for width in (64, 512):
        config = config_of(f"model.width={width}", f"model.tie_embeddings={tied}", "model.init_std=0.02")
        model = model_of(config)
        assert model.embedding[:257].std().item() == pytest.approx(0.02, rel=0.03)
        assert model.blocks[0].mlp.gate_up.weight.std().item() == pytest.approx(0.02 * (32 / width) ** 0.5, rel=0.03)
        before = [weight.norm().item() for weight in model.parameters()]
        for weight in model.parameters():
            weight.grad = torch.zeros_like(weight)
        build.build_optimizer(model, config).step(lr=0.1)
        for weight, norm in zip(model.parameters(), before, strict=True):
            assert weight.norm().item() / norm == pytest.approx(0.99 if weight.ndim > 1 else 1, abs=1e-4)


def test_depth_and_head_size_rules():
    base, deep = (config_of(f"model.depth={depth}", "model.base_depth=2", "model.width=64").model for depth in (2, 8))
    rules = [rule_for("blocks.1.mlp.down.weight", shape) for shape in (base, deep)]
    assert (branch_scale(deep), rules[0].eps, rules[1].eps) == (1 / 4, 1 / 2, 1 / 8)
    assert rules[0].init_std == rules[1].init_std
    assert attention_scale(config_of("model.head_dim=16", "model.base_head_dim=4").model) == 1 / 8


@pytest.mark.parametrize(
    ("change", "passes"),
    [
        ("model.parametrization=mup", True),
        ("model.tie_embeddings=true", True),
        ("model.parametrization=standard", False),
        *((f"model.without=[{rule}]", False) for rule in ("hidden_lr", "logit_scale", "hidden_init")),
    ],
)
def test_coordinate_check(tmp_path, text, change, passes):
    small = ("coord_check.widths=[64,128,256,512]", "coord_check.seeds=1", "model.head_dim=16", "model.seq_len=32")
    small += ("wandb.mode=disabled",)
    result = coordinate_check(Request((change, *small, f"data.train={text}", f"coord_check.dir={tmp_path}")))
    assert result["passed"] is passes, as_text("coord-check", result)


def bowl(bottom, cliff=math.inf):
    def measure(rates):
        return [
            Point(r, 2 + math.log2(r / bottom) ** 2 / 50, "finished") if r < cliff else Point(r, math.inf, "diverged")
            for r in rates
        ]

    return measure


@pytest.mark.parametrize(("bottom", "cliff"), [(0.0013, math.inf), (0.05, math.inf), (2e-5, 1e-4)])
def test_the_search_widens_to_the_bottom_and_fits_it(bottom, cliff):
    curve = search(bowl(bottom, cliff), grid(1e-3, 5), 13, ceiling=10)
    assert curve.bracketed and curve.best_lr == pytest.approx(bottom) and curve.best_loss == pytest.approx(2)


def test_the_fit_outvotes_one_noisy_point_and_a_limit_is_reported():
    losses = [2.09, 1.998, 2.0, 2.02, 2.08]  # a bowl around the middle, with luck on its left
    assert abs(math.log2(fit([Point(2.0**i, loss, "finished") for i, loss in enumerate(losses, -2)]).best_lr)) < 0.3
    assert not search(bowl(5), grid(1e-3, 3), 5, ceiling=10).bracketed
    assert search(bowl(1, cliff=0), grid(1e-3, 3), 6, ceiling=10).best_lr is None


def test_a_proxy_for_1b_keeps_the_heads_and_states_its_corrections():
    request = Request(("model=1b", "sweep.width=256", "train.tokens=2e10", "train.batch_size=512"))
    target = requested(request)
    proxy = derive_proxy(target, parse(SweepConfig, compose(request)["sweep"]))
    assert (proxy.model.heads, proxy.model.kv_heads, proxy.model.mlp_width, proxy.model.depth) == (2, 1, 768, 16)
    tokens = proxy.train.steps * proxy.batch_tokens
    assert tokens == pytest.approx(20 * proxy.model.parameters, rel=0.01) and proxy.train.steps >= 1000
    assert proxy.batch_tokens == pytest.approx(0.58 * tokens**0.571, rel=0.05)  # the best batch, by Step Law
    asked = parse(SweepConfig, compose(request.plus("sweep.batch_exponent=0.4", "sweep.tokens_exponent=-0.1"))["sweep"])
    expected = [(512 / proxy.train.batch_size) ** 0.4, (2e10 / tokens) ** -0.1]
    assert [correction.factor for correction in corrections(proxy, target, asked)] == pytest.approx(expected, rel=1e-3)


def test_standard_parametrization_and_muon_are_corrected_by_the_width():
    for optim, factors in (("adamw", [1 / 4]), ("muon", [pytest.approx(2 ** (-1 / 3))])):
        request = Request(("model.width=256", "model.parametrization=standard", f"optim={optim}"))
        proxy = derive_proxy(target := requested(request), parse(SweepConfig, compose(request)["sweep"]))
        assert [correction.factor for correction in corrections(proxy, target)] == factors


def test_a_proxys_ramp_keeps_its_share_of_the_run_and_its_multiple_of_the_batch():
    words = ("train.steps=10000", "train.batch_size=64", "sweep.steps=500", "sweep.batch_size=8")
    request = Request((*words, "ramp.schedule=[[20480000,128]]"))  # after a quarter of the tokens
    settings = parse(SweepConfig, compose(request)["sweep"])
    proxy = derive_proxy(requested(request), settings)
    assert proxy.ramp.schedule == ((pytest.approx(500 * proxy.batch_tokens / 4), 16),)
    following = requested(Request((*words, "ramp.follow=true", "ramp.max_batch_size=256")))
    assert derive_proxy(following, settings).ramp.max_batch_size == 32


@pytest.mark.long
def test_transfer_tries_the_sweeps_advice_on_longer_runs(tmp_path, text, in_process):
    short = (f"data.train={text}", "model.depth=1", "eval.tokens=256", "model.width=16", "schedule.warmup=0")
    words = ("transfer.widths=[16]", "transfer.depths=[]", "transfer.parallel=1", "transfer.points=3", "optim.lr=0.03")
    words += (
        "train.steps=8",
        "transfer.targets=[[4,2]]",
        "transfer.decay_exponents=[1]",
        f"transfer.dir={tmp_path / 't'}",
    )
    result = transfer(Request(tiny(*short, *words)))
    (proxy,), (longer,) = (members.values() for members in result["families"].values())
    request = Request(tiny(*short, "train.steps=16", "train.batch_size=16", "sweep.steps=8", "sweep.batch_size=8"))
    advised = corrections(
        derive_proxy(requested(request), parse(SweepConfig, compose(request)["sweep"])), requested(request)
    )
    assert longer["advised_lr"] == pytest.approx(proxy["best_lr"] * math.prod(one.factor for one in advised))
    same = ("train.steps=16", "train.batch_size=16", f"optim.lr={longer['advised_lr']!r}", "optim.weight_decay=0.05")
    assert (
        longer["loss_at_proxy_lr"] == train_here(tmp_path / "one", text, *short[1:], *same).folder.summary()["val_loss"]
    )
    assert "4x tokens, 2x batch" in as_text("transfer", result)


def test_exponents_are_fitted_only_where_the_targets_tell_them_apart():
    def fitted(*ratios):
        members = [{"tokens": d, "batch": b, "best_lr": 0.01 * d**-0.3 * b**0.6, "bracketed": True} for d, b in ratios]
        return longer_runs.fitted_exponents(dict(enumerate(members)), 0.01)

    assert fitted((30, 1), (30, 4)) == {"sweep.tokens_exponent": -0.3, "sweep.batch_exponent": 0.6}
    assert fitted((8, 1)) == {"sweep.tokens_exponent": -0.3} and fitted((30, 4)) == fitted() == {}


@pytest.mark.long
def test_a_sweep_with_knobs_seeds_and_depth_writes_the_target(tmp_path, text, in_process):
    options = ("model.width=64", "model.depth=4", "train.steps=16", "sweep.width=16", "sweep.depth=1", "sweep.steps=8")
    options += (
        f"sweep.knobs=[{','.join(key for key in knobs.KEYS if key != 'adamw_lr')}]",
        "sweep.knob_trials=4",
        "sweep.seeds=2",
        "sweep.parallel=1",
    )
    options += ("sweep.lrs=[0.01,0.04]", "sweep.widen=2", f"data.train={text}", f"sweep.dir={tmp_path}")
    options += ("sweep.tokens_exponent=-0.2", "sweep.batch_exponent=0.7")
    result = sweep(Request(tiny(*options)))
    assert result["target_lr"] == pytest.approx(result["best_lr"] * 2**-0.2) and "tokens^-0.2" in as_text(
        "sweep", result
    )
    assert result["target_hidden_lr"] == result["target_lr"] / 2 and "hidden matrices get" in as_text("sweep", result)
    target = requested(Request((), str(tmp_path), "target"))
    assert (target.optim.lr, target.model.width, target.model.base_depth) == (result["target_lr"], 64, 1)
    assert target.optim.weight_decay == result["target_weight_decay"] < result["knobs"]["optim.weight_decay"]
    assert len({trial["loss"] for trial in result["knob_trials"]}) == 5
    for trial in result["knob_trials"]:  # each loss is that of its own two runs, and the lowest wins
        runs = tmp_path.glob(f"{knobs.prefix_of(trial['knobs'])}lr-{trial['lr']:.4g}*")
        losses = [run.summary()["val_loss"] for run in map(RunFolder, runs) if run.config().optim.lr == trial["lr"]]
        assert len(losses) == 2 and trial["loss"] == pytest.approx(sum(losses) / 2)
    winner = min(result["knob_trials"], key=lambda trial: trial["loss"])["knobs"]
    assert result["knobs"] == {".".join(knobs.KEYS[knob]): value for knob, value in winner.items()}
    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/metrics.jsonl")}
    again = sweep(Request(tiny(*options, "sweep.correct=false")))
    assert again["target_lr"] == result["best_lr"] and "not applied" in as_text("sweep", again)
    assert written == {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/metrics.jsonl")}
    with pytest.raises(UserError, match=r"another model\.qk_norm"):
        sweep(Request(tiny(*options, "model.qk_norm=true")))


@pytest.mark.process
def test_a_killed_sweep_goes_on_and_a_failed_trial_cannot_win(tmp_path, text):
    study = tmp_path / "a study"
    options = ("model.width=64", "sweep.width=32", "sweep.lrs=[0.001,0.01,0.0011]", "sweep.widen=0", "sweep.nproc=2")
    options = tiny(*options, "train.steps=6", "wandb.mode=offline", f"data.train={text}", f"sweep.dir={study}")
    first, middle, best = (RunFolder(study / f"lr-{rate}") for rate in ("0.001", "0.0011", "0.01"))
    process = subprocess.Popen([*CLI, "sweep", *options, "sweep.parallel=1"], stderr=subprocess.DEVNULL)
    try:
        wait_for(lambda: middle.holds_run)
    finally:
        process.kill()
        process.wait()
    done = first.metrics.path.stat().st_mtime_ns
    (middle.path / "checkpoints").touch()  # so it cannot save
    result, _ = widthwise("sweep", *options, "sweep.launch=true", f"run.dir={tmp_path / 'wide'}", "sweep.parallel=1")
    assert [point["status"] for point in result["points"]] == ["finished", "failed", "finished"]
    assert result["best_lr"] == 0.01 and first.metrics.path.stat().st_mtime_ns == done
    assert len({json.loads((run.path / "wandb.json").read_text())["id"] for run in (first, middle, best)}) == 3
    assert best.config().wandb.group == "a study" and str(study) in shlex.split(result["command"])
    wide = RunFolder(Path(result["run"]["dir"])).config()
    assert (result["run"]["status"], wide.model.width, wide.optim.lr) == ("finished", 64, 0.01)
    steps = sum(run.summary()["step"] for run in (first, middle, best))
    assert steps >= 12 and result["cost_share"] == pytest.approx(
        steps * best.config().model.flops_per_token / (6 * wide.model.flops_per_token)
    )


def test_diverged_trials_stop_early_and_name_no_winner(tmp_path, text, in_process):
    options = ("sweep.lrs=[1e12]", "optim.weight_decay=0", "sweep.widen=1", "train.steps=300", "sweep.parallel=1")
    result = sweep(Request(tiny(*options, f"data.train={text}", f"sweep.dir={tmp_path}")))
    assert result["best_lr"] is None and "no winner" in as_text("sweep", result)
    trials = [RunFolder(path.parent).summary() for path in tmp_path.glob("*/summary.json")]
    assert [trial["status"] for trial in trials] == ["diverged"] * 2 and all(trial["step"] < 30 for trial in trials)
    assert result["cost_share"] < 0.5 and not (tmp_path / "target.yaml").exists()


@pytest.mark.long
def test_transfer_and_ablate_report_their_runs(tmp_path, text, in_process):
    short = (f"data.train={text}", "train.steps=6", "model.depth=1", "eval.tokens=256")
    sizes = ("transfer.widths=[16,32]", "transfer.depths=[]", "transfer.parallel=1", f"transfer.dir={tmp_path / 't'}")
    result = transfer(Request(tiny(*short, *sizes)))
    narrow, wide = result["families"]["muP"].values()
    alone = train_here(tmp_path / "alone", text, *short[1:], f"optim.lr={narrow['best_lr']}")
    assert wide["loss_at_proxy_lr"] == alone.folder.summary()["val_loss"] and "Standard" in as_text("transfer", result)

    result = ablate(Request(tiny(*short[:2], "ablate.parallel=1", f"ablate.dir={tmp_path / 'a'}")))
    assert len({variant["val_loss"] for variant in result["variants"]}) == 8 and "sgd" in as_text("ablate", result)
    losses = {variant["name"]: variant["val_loss"] for variant in result["variants"]}
    for name, lever in (
        ("full-recipe", "seed=0"),
        ("no-clipping", "optim.clip=null"),
        ("no-warmup", "schedule.warmup=0"),
    ):
        assert losses[name] == train_here(tmp_path / name, text, short[1], lever).folder.summary()["val_loss"]


def test_a_study_takes_a_config(tmp_path, text, in_process):
    config = requested(Request(tiny(f"data.train={text}", "train.steps=3")))
    result = run_ablation(config, AblateConfig(str(tmp_path), ("sgd",), 100.0, 1))
    assert [variant["name"] for variant in result["variants"]] == ["full-recipe", "sgd"]
    assert RunFolder(tmp_path / "sgd").config().optim.lr == pytest.approx(100 * config.optim.lr)
