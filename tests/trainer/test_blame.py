"""A step that is not finite is run again, so that a kernel or a GPU is not taken for the learning rate."""

import math
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import faults
from support import column, config_of, events, identical, new_run, stored, train_here, widthwise
from widthwise._src.launch.config.request import Request
from widthwise._src.launch.config.resolve import requested
from widthwise._src.launch.tools.plan import _spread_over
from widthwise._src.model import strips
from widthwise._src.model.decoder import Block
from widthwise._src.trainer import fallback
from widthwise._src.trainer.blame import suspect_of
from widthwise._src.trainer.cost import hardware, memory
from widthwise._src.trainer.cost.tuning import tuned
from widthwise._src.trainer.health.pace import Lag
from widthwise._src.trainer.loop import Trainer
from widthwise._src.trainer.parallel.world import World

H100 = hardware.card_named("NVIDIA H100 80GB HBM3")


def left_alone(folder):
    return not (events(folder, "skip") or events(folder, "rewind"))


@pytest.mark.parametrize("masked", [False, True])
def test_attention_in_strips_is_pytorchs(monkeypatch, masked):
    monkeypatch.setattr(strips, "_MOST_SCORES", 2000)  # six queries at a time
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, heads, 37, 8, requires_grad=True) for heads in (4, 2, 2))
    document = (torch.rand(2, 37) < 0.2).cumsum(dim=1) * masked
    sees = torch.ones(37, 37).tril().bool() & (document[:, None, :, None] == document[:, None, None, :])
    expected = F.scaled_dot_product_attention(q, k, v, sees, scale=0.3, enable_gqa=True)
    for kernel in (strips.plainly, strips.efficiently):
        found = strips.attend_in_strips(q, k, v, 0.3, document if masked else None, kernel)
        torch.testing.assert_close(found, expected)
        gradients = [torch.autograd.grad(x.square().sum(), (q, k, v), retain_graph=True) for x in (found, expected)]
        torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("options", ["", "data.mask_documents=true", "parallel.activation_checkpointing=true", "chats"])
def test_a_kernel_that_gives_nan_late_is_given_up_at_no_cost(tmp_path, documents, chats, monkeypatch, options):
    source, words = (chats, ["model.seq_len=256"]) if options == "chats" else (documents, options.split())
    words += ["train.steps=10", "train.micro_batch_size=4"]
    clean = train_here(tmp_path / "clean", source, *words).folder
    faults.nan_late(monkeypatch.setattr, first_step=6)
    folder = train_here(tmp_path / "faulty", source, *words).folder
    assert [(event["step"], event["suspect"]) for event in events(folder, "fallback")] == [(6, "cpu_attention")]
    assert left_alone(folder) and column(folder, "train/lr") == column(clean, "train/lr")
    assert column(folder, "train/loss") == pytest.approx(column(clean, "train/loss"), abs=1e-4)
    assert folder.config().train.avoid == ("cpu_attention",)


def test_a_fallback_outlives_a_resume(tmp_path, text, monkeypatch, in_process):
    faults.nan_late(monkeypatch.setattr, first_step=3)
    folder = train_here(tmp_path / "run", text, "train.stop_after=5").folder
    assert widthwise("resume", folder.path)[0]["status"] == "finished"
    assert len(events(folder, "fallback")) == 1 and left_alone(folder)


def test_a_nan_that_a_replay_cures_points_to_the_hardware_and_changes_no_bit(tmp_path, text, monkeypatch):
    clean = train_here(tmp_path / "clean", text, "noise.every=1").folder
    faults.glitches(monkeypatch.setattr)
    folder = train_here(tmp_path / "faulty", text, "noise.every=1").folder
    found = [(event["step"], event["host"], event["ranks"]) for event in events(folder, "hardware_fault")]
    assert found == [(step, hardware.host_name(), [0]) for step in (12, 18)]
    assert left_alone(folder) and not events(folder, "fallback") and identical(stored(folder), stored(clean))


def test_a_nan_that_nothing_cures_leaves_the_learning_rate_alone(tmp_path, text, monkeypatch):
    faults.broken_late(monkeypatch.setattr, first_step=25)
    folder = train_here(tmp_path / "run", text, "train.steps=60", "checkpoint.every=5", "model.depth=1").folder
    (verdict,) = events(folder, "diverged")
    assert "the software or the hardware" in verdict["message"] and "optim.lr" not in verdict["message"]
    assert len(events(folder, "rewind")) == 1 and not events(folder, "fallback")


@pytest.mark.long
def test_overflows_in_fp16_blame_nothing_but_its_kernel_can_be_blamed(tmp_path, text, monkeypatch):
    folder = new_run(tmp_path / "overflows", text, "precision=fp16")

    class Overflowing(Trainer):
        def backward(self):
            if self.progress.step == 2 and not column(folder, "train/skipped")[2] and self.progress.loss_scale > 1:
                self.progress.loss_scale = 2.0**24
            return super().backward()

    Overflowing(folder.config(), folder, World()).run()
    assert sum(column(folder, "train/skipped").values()) >= 2
    assert not events(folder, "fallback") and not events(folder, "hardware_fault")

    faults.nan_late(monkeypatch.setattr, first_step=10)
    folder = train_here(tmp_path / "kernel", text, "precision=fp16").folder
    assert [event["step"] for event in events(folder, "fallback")] == [11]


@pytest.mark.compile
def test_a_nan_from_compiled_code_leads_to_eager_code_with_the_same_kernel(tmp_path, text, monkeypatch):
    torch.compiler.reset()
    forward, poison = Block.forward, torch.ones(())

    class Poisoned(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, gradient: gradient * poison)

    class Late(Trainer):
        def backward(self):
            poison.fill_(math.nan if self.progress.step >= 3 else 1.0)
            return super().backward()

    def wrong_when_compiled(block, *words):
        output = forward(block, *words)
        return Poisoned.apply(output) if torch.compiler.is_compiling() else output

    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda *words, **options: real(*words, **options | {"backend": "aot_eager"}))
    monkeypatch.setattr(Block, "forward", wrong_when_compiled)
    folder = train_here(tmp_path / "run", text, "compile=true", "train.steps=6", "model.depth=1", kind=Late).folder
    assert [(event["step"], event["overrides"]) for event in events(folder, "fallback")] == [(4, ["compile=false"])]
    assert left_alone(folder) and folder.config().train.avoid == ()


@pytest.mark.parametrize(
    ("error", "suspect"),
    [
        (torch.OutOfMemoryError("CUDA"), "memory"),
        (torch.distributed.DistBackendError("NCCL error: Cuda failure 2 'out of memory'"), "memory"),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), "hardware"),
        (torch.distributed.DistBackendError("NCCL error: Failed to bind NVLink SHARP (NVLS) memory"), "sharp"),
        (RuntimeError("cuDNN Frontend error: No valid execution plans built."), "attention"),
        (RuntimeError("Connection closed by peer"), None),
        (KeyError("step"), None),
    ],
)
def test_what_an_error_points_to(error, suspect):
    assert suspect_of(error) == suspect


@pytest.mark.parametrize("kept", [(), ("train.micro_batch_size=2",), ("parallel.activation_checkpointing=false",)])
def test_each_step_down_in_memory_needs_less_and_keeps_what_the_user_set(kept):
    asked = requested(Request(("model=1b", "train.batch_size=128", "compile=true", "precision=bf16", *kept)))
    config = tuned(replace(asked, launch=_spread_over(asked.launch, 8)), H100)
    peaks = [memory.rank_memory(config).peak]
    while found := fallback.give_way(config, "memory", H100):
        config = found.config
        peaks.append(memory.rank_memory(config).peak)
        assert peaks[-1] < peaks[-2] and not {word.split("=")[0] for word in kept} & set(config.parallel.chosen)
        assert (config.train.batch_size, config.optim, config.precision) == (128, asked.optim, "bf16")
    assert 2 < len(peaks) < 20 and peaks[-1] < peaks[0] / 2


def test_sharp_is_turned_off_once():
    found = fallback.give_way(config_of(), "sharp", None)
    assert found.overrides == ["train.avoid=[sharp]"] and fallback.give_way(found.config, "sharp", None) is None


@pytest.mark.parametrize("scaling", ["dynamic", "delayed"])
def test_a_run_may_leave_fp8_for_bf16_and_not_go_back(tmp_path, text, in_process, scaling):
    options = ("precision=fp8", "fp8.emulate=true", f"fp8.scaling={scaling}", "train.steps=8", "model.depth=1")
    whole = train_here(tmp_path / "whole", text, *options).folder
    folder = train_here(tmp_path / "run", text, *options, "train.stop_after=4").folder
    assert "precision" in widthwise("resume", folder.path, "precision=fp32", expect=2)[0]["error"]
    widthwise("resume", folder.path, "precision=bf16", "train.stop_after=6")
    assert "precision" in widthwise("resume", folder.path, "precision=fp8", expect=2)[0]["error"]
    summary, _ = widthwise("resume", folder.path)
    assert summary["val_loss"] == pytest.approx(whole.summary()["val_loss"], rel=0.01)
    assert folder.config().precision == "bf16" and "precision" in events(folder, "config_change")[0]["message"]


@pytest.mark.parametrize(("slowness", "noise", "latest"), [(1.1, 0.0, 12), (1.1, 0.06, 40), (1.5, 0.06, 3)])
def test_a_slow_rank_is_found_even_among_noisy_timings(slowness, noise, latest):
    for seed in range(20):
        rng, lag = random.Random(seed), Lag()
        for _ in range(latest):
            lag.add(slowness * rng.lognormvariate(0, noise), 0)
        assert lag.ratio == pytest.approx(slowness, rel=0.1)


def test_noise_and_pauses_make_no_rank_slow():
    rng, lag = random.Random(0), Lag()
    for window in range(20_000):
        lag.add(30 if window % 1000 == 0 else rng.lognormvariate(0, 0.06), 0)
        assert lag.ratio is None
