"""What tuning chooses for a GPU. tests/rehearsal checks that the trainer then does it, in the memory planned."""

import itertools
import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from support import config_of, model_of, new_run, tiny
from widthwise._src.launch.config.changes import overridden
from widthwise._src.launch.config.machine import fitted_to_machine
from widthwise._src.launch.config.request import Request
from widthwise._src.launch.config.resolve import requested
from widthwise._src.launch.config.warnings import hazards
from widthwise._src.launch.jobs.banner import banner
from widthwise._src.launch.studies.base.study import open_study
from widthwise._src.launch.tools.plan import describe_plan, plan
from widthwise._src.trainer.cost import hardware, memory
from widthwise._src.trainer.cost.hardware import CARDS, card_named
from widthwise._src.trainer.cost.layout import micro_batch, rows_at
from widthwise._src.trainer.cost.step_time import _stage_tokens
from widthwise._src.trainer.cost.strategy import Strategy, recomputed_flops, stages, strategy
from widthwise._src.trainer.cost.tuning import with_values
from widthwise._src.trainer.errors import UserError
from widthwise._src.trainer.run.folder import RunFolder

H100 = card_named("h100")
BIG_RUN = ("model=7b", "train.batch_size=1024", "parallel.sharding=hybrid")


def placed_on(config, gpus, card=H100):
    return fitted_to_machine(
        config, replace(config.launch, device="cuda", nproc=min(8, gpus), nodes=-(-gpus // 8)), card
    )


def tuned(gpus, *overrides, card=H100):
    return placed_on(requested(Request(overrides)), gpus, card)


def resumed(config, card=H100, **changes):
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    config = overridden(config, changes, ("",), "on resume")
    return fitted_to_machine(config, config.launch, card)


def planned(*overrides):
    return plan(Request(overrides).beneath("plan.card=h100"))


def test_the_big_run_takes_two_sequences_a_pass_and_plan_shows_the_choice():
    found = planned(*BIG_RUN, "plan.gpus=64")
    assert (found["accumulation_steps"], found["micro_batch_size"], found["padding"]) == (8, 2, 0)
    shown = describe_plan(found)
    assert "8 x 2 sequences" in shown
    assert (
        "weights gathered once per step, gradients reduced once per micro-batch, no activation checkpointing" in shown
    )
    assert "all-gather 13.98 GB, reduce-scatter 223.65 GB, all-reduce 3.49 GB" in shown


def seconds_from_first_principles(config, card):
    """A step's time if traffic hides behind computing, and if none does. It calls none of the tuner's formulas.

    The FLOPs run at half of the card's peak. Each collective goes round a ring, at the speed of its slowest link.
    """
    shape, launch, plan = config.model, config.launch, strategy(config)
    passes, rows = micro_batch(config)
    tokens = passes * rows * shape.seq_len // config.context_ranks  # on one rank, padding included

    # A product takes 2 FLOPs for each weight, and backward takes twice what forward does.
    attention_weights = shape.width * shape.head_dim * 2 * (shape.heads + shape.kv_heads)
    block_weights = attention_weights + 3 * shape.width * shape.mlp_width
    table_weights = shape.vocab_size * shape.width
    block_forward = 2 * block_weights + 2 * 2 * shape.seq_len * shape.heads * shape.head_dim
    flops = 3 * (shape.depth * block_forward + 2 * table_weights)
    if plan.recompute is True:
        flops += plan.recomputed_blocks * block_forward
    computing = tokens * flops / (0.5 * card.tflops * 1e12)

    def ring_seconds(size, ranks, crosses_nodes):
        network = 200e9 / 8  # 200 Gbit/s for each GPU
        return size * (ranks - 1) / ranks / (min(card.link, network) if crosses_nodes else card.link)

    # Walk through the passes. Weights are gathered in bf16, and gradients are reduced in fp32.
    weights = shape.depth * block_weights + table_weights * (1 if shape.tie_embeddings else 2)
    among_shards, is_gathered = 0, False
    for index in range(passes):
        if not is_gathered:
            among_shards += 2 * weights
        if plan.reshard_after_forward:
            among_shards += 2 * shape.depth * block_weights
        if plan.reduce_each_micro_batch or index == passes - 1:
            among_shards += 4 * weights
        is_gathered = not plan.reshard_after_backward
    shards = launch.nproc if config.parallel.sharding == "hybrid" else launch.ranks
    sending = ring_seconds(among_shards, shards, crosses_nodes=shards > launch.nproc)
    sending += 2 * ring_seconds(4 * weights / shards, launch.ranks // shards, crosses_nodes=True)

    return max(computing, sending), computing + sending


def assert_no_rival_is_much_faster(chosen, card):
    room = card.memory_gib * 2**30
    keys = ("train.micro_batch_size", "parallel.reshard_after_forward", "parallel.reshard_after_backward")
    keys += ("parallel.reduce_each_micro_batch", "parallel.activation_checkpointing", "parallel.checkpointed_blocks")
    grid = itertools.product(range(1, 5), *[(False, True)] * 3, (False, "selective", True), (1, 5, 12, 20, None))
    rivals = [with_values(chosen, dict(zip(keys, values, strict=True))) for values in grid]
    assert memory.fits(chosen, room) == any(memory.fits(rival, room) for rival in rivals)
    overlapped, in_series = seconds_from_first_principles(chosen, card)
    for rival in rivals:
        if memory.fits(rival, room / 1.05):
            # A real step lies between the two times, so a rival is surely faster only if it wins on both.
            rival_overlapped, rival_in_series = seconds_from_first_principles(rival, card)
            gain = min(overlapped / rival_overlapped, in_series / rival_in_series)
            assert gain <= 1.021, (micro_batch(rival), strategy(rival))


@pytest.mark.parametrize("seed", range(12))
def test_no_choice_that_fits_is_much_faster_than_the_one_taken(seed):
    draw = random.Random(seed)
    card, gpus = draw.choice([card for card in CARDS if card.has_bf16]), draw.choice([1, 2, 4, 8, 16, 64])
    asked = (f"model={draw.choice(['350m', '1b', '3b', '7b'])}", f"model.seq_len={draw.choice([2048, 4096, 16384])}")
    asked += (f"train.batch_size={gpus * draw.randint(1, 7)}", f"parallel.sharding={draw.choice(['full', 'hybrid'])}")
    assert_no_rival_is_much_faster(tuned(gpus, *asked, card=card), card)


@pytest.mark.parametrize(
    ("card", "gpus", "asked"),
    [
        ("h100", 64, "model=7b train.batch_size=1024"),
        ("h100", 8, "model=7b train.batch_size=128"),
        ("a100-40gb", 16, "model=3b train.batch_size=128"),
        ("l40s", 8, "model=3b train.batch_size=64"),
        ("rtx 4090", 4, "model=1b train.batch_size=48"),
    ],
)
def test_nor_is_one_where_memory_must_be_traded_against_traffic(card, gpus, asked):
    card = card_named(card)
    assert_no_rival_is_much_faster(tuned(gpus, *asked.split(), card=card), card)


def test_a_batch_that_fits_whole_takes_one_pass():
    config = tuned(1, "model=350m", "train.batch_size=4")
    assert micro_batch(config) == (1, 4) and not strategy(config).recompute


def test_a_lone_gpu_takes_more_passes_rather_than_recompute():
    # It has no traffic to save, and recomputing adds up to a third to the FLOPs.
    config = tuned(1, "model=1b", "train.batch_size=64")
    passes, rows = micro_batch(config)
    assert passes > 1 and passes * rows == 64 and not strategy(config).recompute


def test_long_sequences_go_one_at_a_time_rather_than_with_padding():
    # Seven is prime, so any other micro-batch that fits computes at least eight rows, 14% more.
    config = tuned(1, "model=1b", "model.seq_len=8192", "train.batch_size=7")
    room = H100.memory_gib * 2**30 / 1.05
    assert memory.fits(memory.with_micro_batch(config, 2), room)
    assert not memory.fits(memory.with_micro_batch(config, 7), room)
    assert micro_batch(config) == (7, 1)


def test_a_small_model_on_pcie_is_gathered_and_reduced_once_a_step():
    # Whole weights and gradients take 2 GB of a card's 44, and would take 0.1 s a pass to send.
    config = tuned(8, "model=350m", "train.batch_size=512", card=card_named("l40s"))
    assert micro_batch(config)[0] > 1 and strategy(config) == Strategy(False, False, False, False, 0)


def test_products_are_not_recomputed_where_recomputing_the_rest_makes_room():
    config = tuned(1, "model=1b", "model.seq_len=65536", "train.batch_size=1")
    assert not memory.fits(with_values(config, {"parallel.activation_checkpointing": False}), H100.memory_gib * 2**30)
    assert strategy(config).recompute == "selective"


def test_a_slow_network_is_spared_at_the_price_of_recomputation():
    across_nodes = strategy(tuned(64, "model=7b", "train.batch_size=1024", "parallel.sharding=full"))
    assert across_nodes.recompute == "selective" and not across_nodes.reduce_each_micro_batch


def test_what_the_user_sets_stands():
    config = tuned(64, *BIG_RUN, "parallel.reshard_after_backward=true", "parallel.activation_checkpointing=true")
    assert strategy(config).reshard_after_backward and strategy(config)[3:] == (True, 32)
    assert strategy(tuned(8, "model=1b", "parallel.checkpointed_blocks=3"))[3:] == (True, 3)
    # Recomputation could make this fit, and would cost a quarter of the run's time without a word.
    too_large = planned("model=1b", "train.batch_size=32", "train.micro_batch_size=32", "plan.gpus=1")
    assert not too_large["fits"] and not too_large["parallel"]["recompute"] and too_large["to_fit"]
    assert planned("model=7b", "model.seq_len=32768", "train.micro_batch_size=1", "plan.gpus=8")["fits"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("asked", "advice"),
    [
        ("plan.gpus=8 train.micro_batch_size=8", "train.micro_batch_size=null"),
        (
            "plan.gpus=8 plan.card=rtx4090 parallel.activation_checkpointing=false",
            "parallel.activation_checkpointing=true",
        ),
        (
            "plan.gpus=3 plan.card=l4 parallel.sharding=hybrid parallel.shard_size=3",
            "plan.gpus=8 parallel.sharding=full",
        ),
    ],
)
def test_plan_names_only_the_changes_that_are_needed(asked, advice):
    request = Request(("model=7b", "train.batch_size=128", *asked.split()))
    assert planned(*request.overrides)["to_fit"] == advice.split()
    assert planned(*Request(tuple(advice.split())).beneath(*request.overrides).overrides)["fits"]


def test_unset_has_two_spellings_and_a_contradiction_is_refused():
    either = ("parallel.reshard_after_forward=null", "parallel.activation_checkpointing=auto")
    assert requested(Request(either)) == requested(Request())
    with pytest.raises(UserError, match="checkpointed_blocks needs"):
        requested(Request(("parallel.activation_checkpointing=false", "parallel.checkpointed_blocks=2")))


def test_a_resume_keeps_the_choice_until_it_is_outdated():
    first = tuned(64, *BIG_RUN)
    assert resumed(first, optim__lr=1e-3).parallel == resumed(first, card_named("h200")).parallel == first.parallel
    # After running out of memory, a smaller micro-batch must not be spent on something else.
    smaller = resumed(first, train__micro_batch_size=1)
    assert strategy(smaller) == strategy(first) and "train.micro_batch_size" not in smaller.parallel.chosen
    assert micro_batch(resumed(smaller, launch__nodes=4)) == (32, 1)
    full = resumed(first, parallel__sharding="full")
    assert full == tuned(64, *BIG_RUN[:2], "parallel.sharding=full") and strategy(full).recomputed_blocks < 32
    assert strategy(resumed(full, parallel__activation_checkpointing=True))[3:] == (True, 32)
    assert strategy(resumed(full, parallel__checkpointed_blocks=28))[3:] == ("selective", 28)
    assert strategy(resumed(first, parallel__checkpointed_blocks=2))[3:] == (True, 2)
    small_card = card_named("a100-40gb")
    assert resumed(first, small_card) == tuned(64, *BIG_RUN, card=small_card)


def test_a_version_1_run_keeps_the_settings_that_it_saved():
    saved = RunFolder(Path(__file__).parents[1] / "released" / "v1" / "run").config()
    wide = requested(Request(BIG_RUN))
    config = placed_on(replace(wide, parallel=replace(saved.parallel, sharding="hybrid")), 64)
    assert micro_batch(config) == (16, 1) and strategy(config) == Strategy(True, True, True, False, 0)
    assert resumed(config) == config


def test_a_study_of_version_1_is_found_and_accepted(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "released" / "v1-study", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    (stored,) = tmp_path.glob("runs/*")
    config = requested(Request(tiny()))
    config = replace(config, data=replace(config.data, train="text.txt"))
    with open_study("sweep", config, None, {}) as study:
        assert study.path == stored


def test_a_compiled_ramp_grows_its_micro_batch_and_a_short_last_batch_needs_no_new_shape():
    config = tuned(8, "model=1b", "train.batch_size=16", "ramp.follow=true", "ramp.max_batch_size=256")
    assert stages(config) == [(16, 1, 2), (32, 1, 4), (64, 1, 8), (128, 2, 8), (256, 4, 8)]
    assert {rows_at(config, size) for size in range(1, 257)} == {stage.rows for stage in stages(config)}
    assert memory.fits(config, H100.memory_gib * 2**30)


def test_padding_takes_time_and_is_warned_of():
    full, padded = (
        planned("model=7b", "train.tokens=60e9", "plan.gpus=64", "plan.network_gb_per_s=100", f"train.batch_size={n}")
        for n in (1024, 16)
    )
    assert padded["hours"] == pytest.approx(4 * full["hours"], rel=1e-3) and "75% padding" in describe_plan(padded)
    assert not any("padding" in warning for warning in full["warnings"])
    assert "48 of them hold nothing else" in padded["warnings"][-1]
    # Half of its tokens at a batch that fills half of the GPUs.
    ramp = planned("model=1b", "plan.gpus=8", "train.batch_size=4", "ramp.schedule=[[0.5,8]]")
    assert ramp["padding"] == pytest.approx(1 / 3)
    for options, advice in (
        (("launch.nproc=4", "train.batch_size=5"), "Use a batch of 4 or 8"),
        (("launch.nproc=2", "train.batch_size=9"), "10% padding"),
        (("train.batch_size=16", "train.micro_batch_size=3"), "divides 16"),
    ):
        (warning,) = hazards(config_of(*options), has_bf16=False)
        assert advice in warning


def test_a_measured_mfu_is_not_charged_for_its_padding_twice(tmp_path):
    options = ("model=1b", "train.batch_size=4")
    run = RunFolder(tmp_path)
    run.write_config(tuned(8, *options))
    run.update_summary(mfu=0.2)
    found = planned(*options, "plan.gpus=8", f"plan.run={tmp_path}")
    assert found["gpu_hours"] == pytest.approx(found["flops"] / (0.2 * 989e12) / 3600)


@pytest.mark.parametrize("how", ["selective", "true"])
def test_recomputation_gives_the_same_gradients_for_the_flops_that_are_planned(how):
    options = ("model.depth=3", "model.qk_norm=true", "model.seq_len=16")
    config = config_of(*options, f"parallel.activation_checkpointing={how}", "parallel.checkpointed_blocks=2")
    tokens, found = torch.randint(257, (2, 16), generator=torch.Generator().manual_seed(0)), []
    for model in (model_of(config_of(*options)), model_of(config)):
        with FlopCounterMode(display=False) as counter:
            model(tokens, tokens).objective.backward()
        found.append(([weight.grad for weight in model.parameters()], counter.get_total_flops()))
    (plain, flops), (again, more_flops) = found
    assert all(map(torch.equal, plain, again))
    # PyTorch counts nothing for a CPU's attention, and a block's last product need not be repeated.
    assert 0.6 * recomputed_flops(config) <= (more_flops - flops) / tokens.numel() <= recomputed_flops(config)


@pytest.mark.parametrize(
    ("program", "visible", "said"),
    [
        ("echo 'NVIDIA H100, 535.54'", None, "NVIDIA H100, driver 535.54"),
        ("echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18", None, "version mismatch"),
        ("echo 'NVIDIA H100, 535.54'", "", None),
        ("echo 'No devices were found'; exit 6", None, None),
    ],
)
def test_a_gpu_that_torch_cannot_use_stops_a_launch(tmp_path, monkeypatch, program, visible, said):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{program}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert config_of("launch.device=cpu").launch.device == "cpu"
    if said is None:
        assert config_of("launch.device=auto").launch.device == "cpu"
    else:
        with pytest.raises(UserError, match=f"{said}.*cannot use it.*launch.device=cpu"):
            config_of("launch.device=auto")


def test_a_ramps_stages_count_by_their_tokens_even_in_a_proxy_that_ends_early():
    config = requested(Request(("train.steps=100", "ramp.schedule=[[0.1,32],[0.6,64]]")))
    step = config.batch_tokens
    assert _stage_tokens(config) == [10 * step, 50 * step, 40 * step]
    assert _stage_tokens(with_values(config, {"train.steps": 30})) == [10 * step, 20 * step, 0]


def test_train_warns_of_a_run_that_may_not_fit(tmp_path, text, monkeypatch):
    monkeypatch.setattr(hardware, "installed_card", lambda: H100)
    folder = new_run(tmp_path / "run", text)
    for rows, warned in ((8, False), (32, True)):
        config = tuned(1, "model=1b", "train.batch_size=32", f"train.micro_batch_size={rows}")
        assert ("may not fit" in banner(config, folder)) is warned
