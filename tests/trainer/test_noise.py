import functools
import math
import random
from dataclasses import replace

import pytest
import torch

from noise_reference import as_read, brute_force
from support import column, events, new_run, train_here
from widthwise._src.trainer.batch.gradient_norms import NormProbe
from widthwise._src.trainer.batch.noise import Average, Sample
from widthwise._src.trainer.loop import Trainer
from widthwise._src.trainer.optim import AdamW
from widthwise._src.trainer.parallel.world import World


@pytest.mark.long
@pytest.mark.parametrize("parts", [(32, 32), (8, 8, 8, 8), (5, 40, 19)])
def test_linear_regression_has_its_closed_form_noise_scale(parts):
    """With x ~ N(0, I), an error e and label noise s, coordinate i has mean e_i and variance |e|^2 + e_i^2 + s^2."""
    size, label_noise, generator = 20, 2.0, torch.Generator().manual_seed(0)
    model = torch.nn.Linear(size, 1, bias=False)
    optimizer = AdamW(model.named_parameters())
    model.weight.grad = torch.linspace(0.5, 3, size)[None]
    optimizer.step()
    error = torch.linspace(0.5, 0, size)
    model.weight.data.copy_(error)
    probe, averages = NormProbe(model, optimizer, World()), (Average(), Average())
    for _ in range(3000):
        optimizer.zero_grad()
        with probe.watching(torch.tensor(parts), preconditioned=True):
            for count in parts:
                labels = label_noise * torch.randn(count, 1, generator=generator)
                misses = model(torch.randn(count, size, generator=generator)) - labels
                (misses.square().sum() / 2 / sum(parts)).backward()
        samples = probe.samples(probe.sums().tolist(), model.weight.grad.norm().item())
        for average, sample in zip(averages, samples, strict=True):
            average.add(sample, 3000)
    variances = error.square().sum() + error.square() + label_noise**2
    second = optimizer.state["weight"]["exp_avg_sq"][0]
    for average, weights in zip(averages, (1, 1 / (second + second.mean() / 100)), strict=True):
        exact = ((weights * variances).sum() / (weights * error.square()).sum()).item()
        print(f"exact {exact:.1f}, read {average.estimate().scale:.1f}")
        assert average.estimate().scale == pytest.approx(exact, rel=0.1)


def test_the_band_holds_the_truth_nine_times_in_ten():
    rng, held = random.Random(0), 0
    for _ in range(400):
        average = Average()
        for _ in range(200):
            average.add(Sample(rng.gauss(1000, 300), rng.gauss(1, 2)), 40)
        held += average.estimate().low <= 1000 <= average.estimate().high
    assert 0.85 < held / 400 < 0.95


def test_a_signal_lost_in_the_noise_gives_only_a_floor():
    average = Average()
    for index in range(100):
        average.add(Sample(1000, (-1) ** index - 0.05), 50)
    assert average.estimate().scale == math.inf and 0 < average.estimate().low < math.inf


@pytest.mark.long
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_language_model_matches_per_sequence_gradients(tmp_path, text, precision):
    folder = train_here(tmp_path / "run", text, "model.depth=1", "train.steps=40", f"precision={precision}").folder
    assert as_read(folder, World(), 150).scale == pytest.approx(brute_force(folder, 600), rel=0.2)


def test_one_pass_is_split_now_and_then_and_training_is_the_same(tmp_path, text):
    options = ("train.batch_size=7", "noise.every=2", "noise.preconditioned=true")
    watched = train_here(tmp_path / "on", text, *options)
    blind = train_here(tmp_path / "off", text, *options, "noise.enabled=false")
    assert (watched.batching.noise.plain.count, watched.batching.noise.adam.count) == (10, 9)
    assert column(watched.folder, "train/loss") == pytest.approx(column(blind.folder, "train/loss"), abs=1e-5)
    last = watched.folder.metrics.rows()[-1]
    assert last["noise/low_tokens"] < last["noise/scale_tokens"] and last["noise/batch_tokens"] == 7 * 32
    assert last["noise/adam_scale_tokens"] == watched.folder.summary()["noise"]["scale"]
    assert not column(blind.folder, "noise/scale_tokens")


RUN = ("train.steps=150", "model.depth=1", "train.micro_batch_size=4", "checkpoint.every=10", "health.patience=12")


@pytest.mark.long
def test_the_estimate_survives_a_resume_and_a_rewind_and_skipped_steps_stay_out(tmp_path, text):
    class Corrupted(Trainer):
        def backward(self):
            if self.progress.step == 99 and not self.history.recovery.rewinds:
                self.model.head.data.normal_(generator=torch.Generator().manual_seed(0))
            return super().backward()

    whole = train_here(tmp_path / "whole", text, *RUN, "optim.lr=0.01", kind=Corrupted)
    rows, (rewind,) = whole.folder.metrics.rows(), events(whole.folder, "rewind")
    assert len({row["noise/scale_tokens"] for row in rows if row["attempt"] == 0 and row["step"] >= 99}) == 1
    assert whole.batching.noise.plain.count == 150 - whole.progress.skipped and rewind["step"] > 0

    folder = new_run(tmp_path / "broken", text, *RUN, "optim.lr=0.01")
    config = folder.config()
    for stop in (33, None):
        Corrupted(replace(config, train=replace(config.train, stop_after=stop)), folder, World()).run()
    assert column(folder, "noise/scale_tokens") == column(whole.folder, "noise/scale_tokens")


@pytest.mark.parametrize(("key", "left"), [("preconditioned", {"noise/scale_tokens"}), ("enabled", set())])
def test_an_estimate_that_a_resume_turns_off_is_forgotten(tmp_path, text, key, left):
    options = ("train.micro_batch_size=4", "noise.preconditioned=true", "noise.every=1", "train.stop_after=15")
    folder, keys = (
        train_here(tmp_path / "run", text, *options).folder,
        {"noise/scale_tokens", "noise/adam_scale_tokens"},
    )
    assert keys <= folder.metrics.rows()[-1].keys()
    config = folder.config()
    noise = replace(config.noise, **{"preconditioned": False, key: False})
    Trainer(replace(config, noise=noise, train=replace(config.train, stop_after=None)), folder, World()).run()
    assert keys & folder.metrics.rows()[-1].keys() == left


@pytest.mark.long
def test_a_batch_far_above_the_estimate_is_warned_of_once(tmp_path, text):
    options = ("model.depth=1", "train.steps=40", "train.micro_batch_size=32", "noise.window=5", "optim.lr=1e-4")
    large = new_run(tmp_path / "large", text, *options, "train.batch_size=64")
    config = large.config()
    for stop in (25, None):
        Trainer(replace(config, train=replace(config.train, stop_after=stop)), large, World()).run()
    (warning,) = events(large, "large_batch")
    assert warning["ratio"] > 4 and "proxy" in warning["message"]
    small = train_here(tmp_path / "small", text, *options[:2], "train.batch_size=2", "noise.every=1", options[3])
    assert not events(small.folder, "large_batch")


@pytest.mark.compile
def test_a_compiled_ramp_reads_the_same_noise_and_recompiles_nothing(tmp_path, text, monkeypatch):
    options = ("ramp.schedule=[[0.3,16],[0.6,20]]", "train.steps=40", "noise.every=1", "model.depth=1")
    eager = train_here(tmp_path / "eager", text, *options, "train.micro_batch_size=4").folder
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    with torch._dynamo.config.patch(error_on_recompile=True):
        compiled = train_here(tmp_path / "compiled", text, *options, "compile=true").folder
    assert column(compiled, "noise/low_tokens") == pytest.approx(column(eager, "noise/low_tokens"), rel=1e-2)
