"""The advice at real size, against figures of published runs, and answers that must not read as surer than they are."""

import itertools
import math
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from support import column, model_of, tiny, train_here, widthwise
from widthwise._src.launch.config.request import Request
from widthwise._src.launch.config.resolve import requested
from widthwise._src.launch.config.warnings import hazards
from widthwise._src.launch.dashboard.library import Library
from widthwise._src.launch.health import verdict
from widthwise._src.launch.studies.base.proxy import corrections_between
from widthwise._src.launch.studies.base.rates import Point, fit, search
from widthwise._src.launch.studies.ladder.family import family_of
from widthwise._src.launch.tools.forecast.forecaster import Forecaster
from widthwise._src.launch.tools.forecast.law import Law, Runs
from widthwise._src.trainer import build
from widthwise._src.trainer.config.rules import RunSize
from widthwise._src.trainer.run.folder import RunFolder
from widthwise._src.trainer.run.recovery import Recovery

SEVEN_B = ("model=7b", "train.tokens=140e9", "train.batch_size=1024")
# Best runs of Marin and of Step Law: optimizer, width, depth, MLP ratio, tokens, batch in tokens, lr, weight decay.
PUBLISHED = [
    ("adamw", 512, 32, 4, 2.7e9, 2**19, 0.008, 0.1),
    ("adamw", 768, 32, 4, 24e9, 2**20, 0.008, 0.1),
    ("adamw", 1536, 32, 4, 24e9, 2**20, 0.002, 0.2),
    ("adamw", 1536, 32, 4, 193e9, 2**20, 0.002, 0.2),
    ("adamw", 960, 7, 9.75, 100e9, 2**21, 0.0078, 0.1),
    ("adamw", 2048, 16, 4, 20e9, 2**19, 0.0014, 0.1),
    ("muon", 512, 32, 4, 2.7e9, 2**19, 0.016, 0.1),
    ("muon", 1536, 32, 4, 97e9, 2**20, 0.004, 0.1),
]


def larger_batch(train):
    return replace(train, batch_size=16 * train.batch_size, steps=train.steps // 16)


def timescale_of(config):
    """By the definition, from what the optimizer really applies to a hidden matrix."""
    optimizer = build.build_optimizer(model := model_of(config), config)
    matrix = model.blocks[0].mlp.down.weight
    before = matrix.detach().clone()
    for weight in model.parameters():
        weight.grad = 0 * weight.detach()
    optimizer.step()
    return 1 / (1 - (matrix.norm() / before.norm()).item()) / config.train.steps


@pytest.mark.parametrize("words", ["", "optim=muon", "model.parametrization=standard", "model.without=[hidden_decay]"])
def test_plan_gives_the_timescale_that_the_optimizer_applies(words):
    options = tiny("model.width=128", "optim.lr=0.02", "optim.weight_decay=0.5", *words.split())
    found, _ = widthwise("plan", *options)
    assert found["decay_timescale"] == pytest.approx(timescale_of(requested(Request(options))), rel=1e-3)
    assert found["hidden_lr"] * found["hidden_weight_decay"] * 20 * found["decay_timescale"] == pytest.approx(1)


@pytest.mark.parametrize("hours", [3, 100, 2000, 5000])
def test_a_first_answer_has_the_published_rate_and_timescale(hours):
    found, _ = widthwise("plan", f"auto.gpu_hours={hours}", f"plan.gpus={8 if hours < 1000 else 64}", "optim=adamw")
    again = requested(Request(tuple(found["overrides"])))
    assert 1.5 < found["hidden_lr"] * again.model.width < 3.5 and 0.09 < found["decay_timescale"] < 0.25
    assert again.decay_timescale == found["decay_timescale"] and not found["warnings"]
    assert again.batch_tokens <= 0.58 * found["tokens"] ** 0.571


@pytest.mark.parametrize("hours", [3, 100, 2000])
def test_a_first_answer_under_muon_is_within_marins_best_runs(hours):
    found, _ = widthwise("plan", f"auto.gpu_hours={hours}", f"plan.gpus={8 if hours < 1000 else 64}")
    again = requested(Request(tuple(found["overrides"])))
    assert again.optim.is_muon and again.optim.muon_normalize and again.model.zero_init
    # Their best rates lie from 0.004 to 0.016, and fall with the size. None is as large as the last of these models.
    assert 0.002 < found["hidden_lr"] < 0.016 and 0.06 < found["decay_timescale"] < 0.15
    assert again.decay_timescale == found["decay_timescale"] and not found["warnings"]


def test_what_the_user_sets_is_kept_and_warned_of_if_far_off():
    found, _ = widthwise("plan", "auto.gpu_hours=2000", "plan.gpus=64", "optim.weight_decay=0.1")
    assert "far too strong" in found["warnings"][0] and found["hidden_weight_decay"] > 2
    for decay, said in ((0, "far too weak"), (1e-4, "far too weak"), (0.01, None)):
        found, _ = widthwise("plan", *SEVEN_B, "optim.lr=0.025", f"optim.weight_decay={decay}")
        assert [said in warning for warning in found["warnings"]] == ([True] if said else [])


@pytest.mark.parametrize("optim", ["adamw", "muon"])
def test_a_large_presets_defaults_are_warned_of_and_its_advice_is_not(optim):
    words = (*SEVEN_B, f"optim={optim}", "launch.nproc=1", "precision=bf16")
    (warning,) = (one for one in hazards(requested(Request(words)), True) if "optim.lr" in one)
    advice = warning.rpartition("or use ")[2].rstrip(".").split() if "or use" in warning else None
    assert "by default" in warning and not hazards(requested(Request((*words, *advice))), True)


@pytest.mark.parametrize(("optim", "width", "depth", "mlp", "tokens", "batch", "lr", "decay"), PUBLISHED)
def test_a_published_best_run_raises_no_alarm_and_is_near_the_untuned_answer(
    optim, width, depth, mlp, tokens, batch, lr, decay
):
    words = (f"model.width={width}", f"model.depth={depth}", f"model.mlp_ratio={mlp}", "model.seq_len=4096")
    words += (f"train.tokens={tokens}", f"train.batch_size={batch // 4096}", f"optim={optim}", "launch.nproc=1")
    m = 1 if optim == "muon" else width / 128
    config = requested(Request((*words, f"optim.lr={lr * m}", f"optim.weight_decay={decay / m}")))
    assert config.hidden_lr == pytest.approx(lr) and not hazards(config, True)
    assert 0.45 < config.untuned_lr / config.optim.lr < 2
    assert "critical batch" in str(hazards(replace(config, train=larger_batch(config.train)), True))
    recurring = Recovery(tries=1, last_trouble=90).after_divergence(80, 90, 50, config)
    assert recurring.lr_scale == 0.5


@pytest.mark.long
@pytest.mark.parametrize("words", ["", "optim=muon", "optim.weight_decay=0.1"])
def test_a_sweep_holds_the_timescale_over_its_rates_unless_the_decay_is_set(tmp_path, text, in_process, words):
    options = (
        "model.width=64",
        "sweep.width=32",
        "sweep.steps=30",
        "train.steps=600",
        "model.depth=1",
        "sweep.widen=0",
    )
    options += ("sweep.lrs=[0.01,0.02]", f"data.train={text}", f"run.root={tmp_path}", "sweep.parallel=1")
    found, _ = widthwise("sweep", *tiny(*options, *words.split()))
    low, high = (folder.config() for folder in in_process.submitted)
    config_dir = Path(found["config"]).parent
    target = requested(Request((), str(config_dir), "target"))
    rungs = widthwise("ladder", "-cd", config_dir, "-cn", "target", "launch.dry_run=true")[0]["rungs"]
    decays = {low.optim.weight_decay, target.optim.weight_decay, *(rung["weight_decay"] for rung in rungs)}
    if "weight_decay" in words:
        assert decays == {0.1}
    else:
        assert low.decay_timescale == pytest.approx(high.decay_timescale, rel=0.01) and len(decays) > 3
        assert target.decay_timescale < low.decay_timescale and "timescale" not in str(hazards(target, True))


def test_a_sweep_and_a_ladder_for_7b_start_at_the_published_settings():
    found, _ = widthwise("sweep", *SEVEN_B, "launch.dry_run=true")
    assert 1.5 < found["lrs"][2] * 128 < 4
    assert widthwise("sweep", *SEVEN_B, "optim.lr=0.003", "launch.dry_run=true")[0]["lrs"][2] == 0.003
    for rung in widthwise("ladder", *SEVEN_B, "optim.lr=0.025", "launch.dry_run=true")[0]["rungs"][1::3]:
        steps = rung["tokens"] / rung["batch_size"] / 4096
        assert 0.11 < 1 / (rung["lr"] * rung["weight_decay"] * steps) < 0.45


@pytest.mark.parametrize("model", ["small", "30m", "124m", "350m", "1b", "3b", "7b", "32b"])
def test_a_ladders_sizes_are_one_family(model):
    target = requested(Request((f"model={model}",))).model
    sizes = family_of(target)
    assert len(sizes) == 4 and all(a.width < b.width and a.depth <= b.depth for a, b in itertools.pairwise(sizes))
    aspects = [size.width / size.depth for size in sizes if size.depth > 2]
    assert max(aspects, default=1) < 1.35 * min(aspects, default=1)


def test_a_proxy_of_about_the_familys_shape_is_one_of_its_sizes():
    target, shallow, deep = (
        requested(Request(("model=7b", *words))).model
        for words in ((), ("model.width=1024", "model.depth=6"), ("model.width=512",))
    )
    assert (1024, 6, False) in family_of(target, shallow) and family_of(target, deep) == family_of(target)


@pytest.mark.parametrize("rates", [[1e-4, 1e-3, 2], [1e-6, 0.03, 0.05], [1e-5, 1e-3, 0.1]])
def test_a_rate_far_away_is_no_bracket(rates):
    def measure(wanted):
        losses = [2 + 0.04 * math.log2(rate / 0.008) ** 2 if rate < 0.06 else math.inf for rate in wanted]
        return [Point(*pair, "finished" if pair[1] < 99 else "diverged") for pair in zip(wanted, losses, strict=True)]

    assert not fit(measure(rates)).bracketed
    curve = search(measure, rates, most=11, ceiling=10)
    assert curve.bracketed and curve.best_lr == pytest.approx(0.008, rel=0.05)


def test_the_batchs_power_is_capped_above_the_suited_size():
    def factor(times):
        proxy = RunSize(1e8, 512, 1e10, 0.58 * 1e10**0.571)
        target = proxy._replace(batch_tokens=times * proxy.batch_tokens)
        return math.prod(one.factor for one in corrections_between(proxy, target, standard=False))

    assert [factor(1 / 8), factor(8)] == pytest.approx([8**-0.7, 8**0.3])


@pytest.mark.parametrize(
    ("best_ratio", "noise", "can_tell"), [(200, 0.001, True), (30, 0.001, False), (200, 0.03, False)]
)
def test_a_ladder_tells_two_sizes_apart_only_beyond_its_scatter(best_ratio, noise, can_tell):
    law, rng = Law(1.5, 300, 300 * best_ratio**0.3, 0.3), np.random.default_rng(0)
    sizes = np.repeat([2e7, 5e7, 1.2e8, 3e8], 3)
    tokens = sizes * np.tile([10, 20, 40], 4)
    forecaster = Forecaster(Runs(sizes, tokens, law.loss(sizes, tokens) * rng.lognormal(0, noise, 12)), "it")
    shrink = (min(best_ratio, 80) / 20) ** 0.5
    assert forecaster.is_surely_better((1e9 / shrink, 2e10 * shrink), (1e9, 2e10)) == can_tell


@pytest.mark.long
def test_critical_batch_branches_from_before_the_cooldown(tmp_path, text, in_process):
    options = ("schedule=wsd", "schedule.floor=0", "train.steps=100", "model.depth=1", "checkpoint.every=10")
    folder = train_here(tmp_path / "run", text, *options).folder
    words = ("critical_batch.batch_sizes=[8,16]", "critical_batch.steps=16", "critical_batch.parallel=1")
    found, _ = widthwise("critical-batch", folder.path, *words, expect=1)
    assert found["step"] == 80 and found["branches"][0]["lr"] == pytest.approx(0.003)
    for step in folder.checkpoint_steps()[:-1]:
        (folder.checkpoint(step) / "manifest.json").unlink()
    assert "before its cooldown" in widthwise("critical-batch", folder.path, *words, expect=2)[0]["error"]


@pytest.mark.long
def test_a_batch_far_too_large_gets_a_closed_band_and_never_reads_as_fine(tmp_path, text):
    options = ("model.depth=1", "train.batch_size=128", "train.micro_batch_size=64", "train.steps=70", "optim.lr=0.01")
    folder = train_here(tmp_path / "run", text, *options).folder
    tops = column(folder, "noise/high_tokens")
    assert all(tops[step] for step in range(20, 71))

    (open_band := RunFolder(folder.path)).metrics.append(
        folder.metrics.last_rows()[-1] | {"noise/scale_tokens": 200, "noise/low_tokens": 90, "noise/high_tokens": None}
    )
    page = Library(tmp_path).run(open_band.path.name)["verdict"]
    assert page["tone"] == "warn" and "too uncertain" in str(page) and "no sign" not in str(page)
    assert "its timescale is 14.3 of the run" in page["details"][-1]


@pytest.mark.long
@pytest.mark.parametrize("own_validation", [False, True])
def test_a_run_whose_last_phase_is_garbage_does_not_end_healthy(tmp_path, text, own_validation):
    rng = random.Random(0)
    (garbage := tmp_path / "garbage.txt").write_text("".join(chr(rng.randrange(33, 127)) for _ in range(60_000)))
    options = ("data.weights=[1,0]", "data.phases=[[0.6,[0,1]]]", "train.steps=120", "model.depth=1", "optim.lr=0.01")
    options += (f"data.val={text}",) * own_validation
    folder = train_here(tmp_path / "run", f"[{text},{garbage}]", *options).folder
    assert verdict.of_folder(folder)["tone"] != "good"


def test_a_ramp_is_advised_as_the_batch_that_takes_its_tokens():
    words = ("model=1b", "train.tokens=2e10", "launch.nproc=1", "precision=bf16", "optim.weight_decay=0.01")
    flat = requested(Request((*words, "train.batch_size=128", "optim.lr=0.02")))
    ramp = requested(Request((*words, "train.batch_size=8", "optim.lr=0.005", "ramp.schedule=[[0.001,128]]")))
    assert ramp.decay_timescale == pytest.approx(flat.decay_timescale, rel=0.01) and not hazards(ramp, True)
    assert ramp.untuned_lr == pytest.approx(flat.untuned_lr / 4, rel=0.01)
    huge = requested(Request((*words, "train.batch_size=128", "optim.lr=0.002", "ramp.schedule=[[0.05,65536]]")))
    assert "critical batch" in str(hazards(huge, True))


def test_a_large_muon_run_and_its_ladder_are_warned_of_a_rate_that_suits_a_small_one():
    _, said = widthwise("ladder", *SEVEN_B, "optim=muon", "optim.lr=0.03", "launch.dry_run=true")
    assert "far above" in said
