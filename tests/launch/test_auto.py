"""From a budget to a model: the arithmetic of the choices, and a real `auto` that is cut off and resumed."""

import json
import math
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

import pytest

from support import column, widthwise
from widthwise._src.launch.config.compose import composed
from widthwise._src.launch.config.request import Request
from widthwise._src.launch.config.resolve import requested
from widthwise._src.launch.dashboard.library import Library
from widthwise._src.launch.studies.ladder.ladder import epoch_tokens
from widthwise._src.launch.tools.budget.brief import brief_of
from widthwise._src.launch.tools.budget.design import design
from widthwise._src.launch.tools.forecast.law import Law
from widthwise._src.trainer.loop import Trainer
from widthwise._src.trainer.run.corpus import Corpus, Split
from widthwise._src.trainer.run.folder import RunFolder

LAB = ("auto.gpu_hours=2000", "plan.gpus=64", "plan.card=h100")


def dry(*words, expect=0):
    return widthwise("auto", *words, "launch.dry_run=true", expect=expect)[0]


def designed(*words, **options):
    brief, budget = brief_of(composed(Request(words)))
    return design(brief, budget, budget.flops, **options)


def reason(found, what):
    return next(choice["reason"] for choice in found["choices"] if choice["what"] == what)


def test_the_studies_of_2000_gpu_hours_cost_under_4_percent_and_a_dry_run_makes_nothing(tmp_path):
    found = dry(*LAB, f"run.root={tmp_path}", f"data.train={tmp_path}")
    spending = found["spending"]
    assert spending["budget"] == pytest.approx(2000 * 3600 * 989e12 * 0.4)
    assert 0 < spending["sweep"] + spending["ladder"] < 0.04 * spending["budget"]
    assert spending["sweep"] + spending["ladder"] + spending["target"] == pytest.approx(spending["budget"], rel=1e-3)
    assert 20 <= found["target"]["tokens"] / found["target"]["parameters"] < 25
    assert found["target"]["batch_size"] % 64 == 0 and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("hours", "machine"),
    [
        (0.5, ("plan.gpus=1", "plan.card=t4")),
        (100, ("plan.gpus=6", "plan.card=a100", "optim=muon")),
        (2000, ("plan.gpus=64",)),
        (50_000, ("plan.gpus=64", "plan.card=a100-40gb")),
    ],
)
def test_the_overrides_of_a_budgets_plan_give_a_run_that_fits_and_spends_it(hours, machine):
    found = widthwise("plan", f"auto.gpu_hours={hours}", *machine)[0]
    again = widthwise("plan", *machine, *found["overrides"])[0]
    assert again["fits"] and again["parameters"] == found["parameters"]
    assert 0.98 * hours < again["gpu_hours"] <= 1.001 * hours


@pytest.mark.long
def test_a_budget_too_large_for_the_gpus_memory_gets_a_smaller_model_and_says_so():
    found = widthwise("plan", "auto.gpu_hours=20000", "plan.gpus=1", "plan.card=rtx4090")[0]
    assert found["fits"] and 12 * found["parameters"] < 24e9 and "memory" in reason(found, "Size")


@pytest.mark.parametrize("best", [15, 50])
def test_no_size_that_the_user_could_fix_is_better_by_the_law(best):
    law = Law(1.8, 400, 400 * best**0.3, 0.3)
    runs = [designed(*LAB, *words, law=law) for words in ((), *([f"auto.parameters={n}e9"] for n in (2.5, 4, 6)))]
    own, *others = (law.loss(run.config.model.parameters, run.tokens) for run in runs)
    assert own <= 1.0001 * min(others) and best / 2 < runs[0].tokens / runs[0].config.model.parameters < best * 1.2


@pytest.mark.parametrize(("best", "edge"), [(0.01, 10), (10_000, 80)])
def test_a_law_is_not_followed_far_beyond_its_runs(best, edge):
    found = designed(*LAB, law=Law(1.8, 400, 400 * best**0.3, 0.3))
    assert found.tokens / found.config.model.parameters == pytest.approx(edge, rel=0.25)


def test_a_small_corpus_limits_the_tokens_and_the_size():
    found = designed(*LAB, most_tokens=8e9)
    assert found.limit == "corpus" and 0.99 * 8e9 < found.tokens <= 8e9 and found.config.model.parameters <= 8e9 / 20


def test_an_epoch_ends_when_the_first_source_is_used_up_in_any_phase():
    large, small = Split("", "a", 0, 9000, "a", 1.0), Split("", "b", 0, 1000, "b", 0.0)
    config = designed("auto.flops=1e15", "data.phases=[[0.5,[1,1]]]").config
    assert epoch_tokens(Corpus(large, large, (small,)), config) == pytest.approx(1000 / 0.25, rel=0.01)


@pytest.mark.parametrize(
    ("word", "key", "value", "what"),
    [
        ("model=3b", "width", 3072, "Size"),
        ("auto.parameters=2e9", "parameters", pytest.approx(2e9, rel=0.05), "Size"),
        ("train.tokens=2e11", "tokens", pytest.approx(2e11, rel=1e-4), "Tokens"),
        ("train.batch_size=512", "batch_size", 512, "Batch size"),
        ("model.depth=20", "depth", 20, None),
        ("model.width=3200", "width", 3200, None),
        ("train.steps=50000", "steps", 50_000, None),
    ],
)
def test_any_choice_can_be_fixed_and_the_rest_fills_the_budget(word, key, value, what):
    found = dry(*LAB, word)
    assert found["target"][key] == value and (not what or reason(found, what) == "You set it.")
    spending = found["spending"]
    assert 0.8 < (spending["sweep"] + spending["ladder"] + spending["target"]) / spending["budget"] < 1.002


@pytest.mark.parametrize(("budget", "experiment"), [(LAB, "fast"), (("auto.flops=1e14",), "fast_small")])
def test_the_recipe_is_that_of_an_experiment_and_is_named(budget, experiment):
    config = designed(*budget).config
    same = requested(Request((f"experiment={experiment}",)))
    assert replace(config.optim, lr=same.optim.lr, weight_decay=same.optim.weight_decay) == same.optim
    assert config.model.zero_init and config.model.qk_norm and config.schedule.decay_fraction == 0.65
    values = [choice["value"] for choice in dry(*budget)["choices"]]
    assert f"Muon, as in experiment={experiment}" in values


@pytest.mark.parametrize(
    "word",
    ["optim=adamw", "optim.lr=0.003", "optim.weight_decay=0.1", "sweep.lrs=[1e-3,2e-3]", "noise.preconditioned=true"],
)
def test_a_setting_that_was_meant_for_adamw_keeps_adamw(word):
    config = designed(*LAB, word).config
    assert config.optim.algorithm == "adamw" and not config.model.zero_init and config.schedule.decay_fraction == 0.2
    assert "You set" in reason(dry(*LAB, word), "Recipe")


def test_the_recipe_leaves_what_the_user_has_set():
    config = designed(*LAB, "optim=muon", "optim.lr=0.01", "model.zero_init=false", "schedule=cosine").config
    assert config.optim.muon_normalize and config.optim.lr == 0.01 and not config.model.zero_init
    assert (config.schedule.kind, config.schedule.floor) == ("cosine", 0.1)


def test_a_study_of_an_earlier_release_keeps_its_recipe():
    folder = Path(__file__).parents[1] / "released/studies/runs/auto"
    assert designed("auto.flops=1e14", f"auto.dir={folder}").config.optim.algorithm == "adamw"


def test_a_config_file_fixes_even_a_default_and_a_fixed_learning_rate_needs_no_sweep(tmp_path):
    (tmp_path / "mine.yaml").write_text("defaults: [config, _self_]\ntrain: {batch_size: 16}\noptim: {lr: 0.003}\n")
    found = dry("auto.flops=1e17", "-cd", tmp_path, "-cn", "mine")
    assert found["target"]["batch_size"] == 16 and found["spending"]["sweep"] == 0


def test_a_group_in_a_config_file_is_kept(tmp_path):
    (tmp_path / "mine.yaml").write_text("defaults: [config, override schedule: cosine, override model: 3b, _self_]\n")
    found = dry(*LAB, "-cd", tmp_path, "-cn", "mine")
    assert reason(found, "Schedule") == reason(found, "Size") == "You set it." and found["target"]["width"] == 3072


@pytest.mark.parametrize(
    ("word", "note"),
    [
        ("train.batch_size=100", "padding"),
        ("train.tokens=1e9", "of the budget unspent"),
        ("data.train=not-there", "not-there"),
    ],
)
def test_a_dry_run_warns(word, note):
    assert note in " ".join(dry(*LAB, word)["notes"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((), "give one budget"),
        (("auto.flops=1e18", "auto.minutes=3"), "give one budget"),
        (("auto.flops=1e6",), "allows only"),
        (("auto.flops=2e11",), "the studies would take"),
        ((*LAB, "model=7b", "train.tokens=1e12"), "cost more than"),
        ((*LAB, "model=7b", "auto.parameters=1e9"), "both set its size"),
        (("auto.gpu_hours=2000", "plan.gpus=1", "model=7b"), "does not fit"),
        ((*LAB, "launch=slurm", "launch.gpus=5"), "leave one of them unset"),
        ((*LAB, "sweep.dir=elsewhere"), "give auto.dir"),
        ((*LAB, "optim.lr=0.01", "sweep.seeds=3"), "there is no sweep"),
    ],
)
def test_what_cannot_be_done_is_refused(words, message):
    assert message in dry(*words, expect=2)["error"]


def test_gpu_hours_are_not_spent_on_a_cpu(tmp_path, text, monkeypatch):
    monkeypatch.setattr("widthwise._src.trainer.cost.hardware.gpu_count", lambda: 0)
    found, said = widthwise("auto", *LAB, f"data.train={text}", f"run.root={tmp_path}", expect=2)
    assert "launch=slurm" in found["error"] and "2,000 GPU-hours" in said and not list(tmp_path.iterdir())


@pytest.mark.long
def test_a_study_that_was_cut_off_repeats_nothing_and_trains_its_target_once(tmp_path, in_process):
    (text := tmp_path / "prose.txt").write_text("".join(topics.values()))
    study, begun = tmp_path / "<b>", in_process.submitted
    words = (f"data.train={text}", f"run.root={tmp_path}", f"auto.dir={study}", "auto.flops=1.5e11", "auto.parallel=1")
    words += ("auto.epochs=0.3", "model.seq_len=16", "model.base_width=32", "precision=fp32", "eval.tokens=2048")
    words += ("launch=cpu", "launch.nproc=1", "launch.threads=1", "eval.sample_tokens=0", "wandb.mode=disabled")
    words += ("sweep.lrs=[0.003,0.01]", "sweep.widen=0", "sweep.steps=40", "sweep.batch_size=8", "auto.launch=true")
    words += ("ladder.shapes=[[16,1],[24,1],[40,1]]", "ladder.tokens_per_parameter=[1,2.5]")

    def interrupted_once(*arguments):
        if len(begun) == 6:
            raise KeyboardInterrupt
        return Trainer(*arguments)

    in_process.trainer = interrupted_once
    with pytest.raises(AssertionError, match="interrupted"):
        widthwise("auto", *words)
    result = widthwise("resume", study)[0]
    assert len(begun) == len(set(begun)) + 1

    target, chosen = RunFolder(Path(result["run"]["dir"])), result["target"]
    config, corpus = target.config(), target.corpus()
    assert result["run"]["status"] == "finished" and result["run"]["tokens"] == chosen["tokens"]
    assert 0.29 < chosen["tokens"] / corpus.train.tokens <= 0.3 and "corpus allows no more" in reason(result, "Tokens")
    larger = (config.train.batch_size / 8) ** 0.7 * (chosen["tokens"] / (40 * 8 * 16)) ** -0.3
    larger *= (max(1, config.batch_tokens / (0.58 * chosen["tokens"] ** 0.571)) / (128 / (0.58 * 5120**0.571))) ** -0.4
    assert max(column(target, "train/lr").values()) == pytest.approx(0.01 * larger)
    tokens, low, loss, high = config.forecast.curve[-1]
    assert tokens == chosen["tokens"] and len(config.forecast.curve) > 3
    assert [low, loss, high] == pytest.approx([result["forecast"][key] for key in ("low", "loss", "high")], abs=1e-4)
    assert math.isclose(widthwise("forecast", study)[0]["loss"], loss, abs_tol=1e-4)

    page, view = Path(result["page"]).read_text(), Library(tmp_path).study("<b>")
    assert f"forecast at {loss:.3f}" in page and "name: \\u003cb>-target" in page and "<b>-target" not in page
    gap = result["run"]["val_loss"] / loss - 1
    assert f"{abs(gap):.1%} {'above' if gap > 0 else 'under'} the forecast of {loss:.3f}" in view["targets_in_words"][0]
    assert [row[0] for row in view["table"][1:]] == [choice["what"] for choice in result["choices"]]
    assert "forecast" in json.dumps(Library(tmp_path).run(target.path.name)["charts"][0])

    before = len(begun), target.metrics.path.read_bytes()
    assert widthwise("auto", *words)[0]["target"] == chosen
    assert (len(begun), target.metrics.path.read_bytes()) == before
    assert "another" in widthwise("resume", study, "auto.flops=3e11", expect=2)[0]["error"]
