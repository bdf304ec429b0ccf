import json
import math
from dataclasses import replace

import pytest
import torch

from support import column, config_of, events, model_of, train_here
from widthwise._src.trainer.config.schedule import rate_share
from widthwise._src.trainer.cost import hardware
from widthwise._src.trainer.loop import Trainer
from widthwise._src.trainer.parallel.world import World


def test_cosine_and_wsd():
    cosine = config_of("schedule.warmup=10").schedule
    assert [rate_share(cosine, step, 110) for step in (1, 10, 60, 110)] == pytest.approx([0.1, 1, 0.55, 0.1])
    wsd = config_of("schedule=wsd", "schedule.warmup=0.1", "train.steps=100").schedule
    assert [rate_share(wsd, step, 100) for step in (5, 50, 80, 90, 100)] == pytest.approx([0.5, 1, 1, 0.55, 0.1])
    assert rate_share(config_of("schedule.warmup=0").schedule, 1, 1) == pytest.approx(0.1)


def test_the_loop_matches_a_plain_pytorch_loop(tmp_path, text):
    trainer = train_here(tmp_path / "run", text, "train.micro_batch_size=3", "schedule.warmup=4", "optim.clip=0.9")
    model = model_of(trainer.config)
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in model.parameters()]
    peak = trainer.config.optim.lr
    optimizer, losses, norms = torch.optim.AdamW(groups, betas=(0.9, 0.95)), [], []
    for step in range(1, 21):
        rows = [trainer.loader.sequences.read(index) for index in trainer.loader.ids(8 * (step - 1), 8)]
        batch = torch.stack([torch.from_numpy(row) for row in rows])
        loss = torch.nn.functional.cross_entropy(model(batch[:, :-1]).transpose(1, 2), batch[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.9).item())
        for group in optimizer.param_groups:
            group["lr"] = peak * (step / 4 if step <= 4 else 0.55 + 0.45 * math.cos(math.pi * (step - 4) / 16))
        optimizer.step()
        losses.append(loss.item())
    assert list(column(trainer.folder, "train/loss").values()) == pytest.approx(losses, abs=1e-4)
    assert list(column(trainer.folder, "train/grad_norm").values()) == pytest.approx(norms, rel=1e-3)
    assert column(trainer.folder, "train/clip_rate")[20] == sum(norm > 0.9 for norm in norms) / 20


@pytest.mark.parametrize(
    ("option", "tolerance"),
    [("precision=bf16", 0.03), ("precision=fp16", 0.03), ("parallel.activation_checkpointing=true", 0)],
)
def test_options_keep_the_loss_curve(tmp_path, text, option, tolerance):
    plain, other = train_here(tmp_path / "a", text), train_here(tmp_path / "b", text, option)
    assert column(other.folder, "train/loss") == pytest.approx(column(plain.folder, "train/loss"), abs=tolerance)
    assert {p.dtype for p in other.model.parameters()} == {torch.float32}


def test_bf16_compute_keeps_updates_that_bf16_cannot_hold(tmp_path, text):
    trainer = train_here(tmp_path / "run", text, "precision=bf16", "train.steps=1", "optim.lr=1e-9")
    for weight in trainer.model.parameters():
        weight.grad = torch.ones_like(weight) * 100
    for _ in range(100):
        trainer.optimizer.step(lr=1e-5)
    assert trainer.model.norm.weight[0].item() == pytest.approx(0.999, abs=5e-5)


def test_an_fp16_overflow_skips_the_step_and_halves_the_scale(tmp_path, text):
    trainer = train_here(tmp_path / "run", text, "precision=fp16", "train.steps=2")
    trainer.progress.loss_scale = 2.0**24
    before = trainer.model.embedding.clone()
    row = trainer.update(trainer.backward()).row
    assert row["train/skipped"] and row["train/loss_scale"] == 2.0**23
    assert torch.equal(trainer.model.embedding, before) and events(trainer.folder, "skip")


def test_logging_interval_and_retention(tmp_path, text):
    options = ("log.every=4", "checkpoint.every=3", "checkpoint.keep=2")
    trainer = train_here(tmp_path / "run", text, *options, "train.steps=10")
    assert column(trainer.folder, "tokens") == {4: 1024, 8: 2048, 10: 2560}
    assert trainer.folder.checkpoint_steps()[-2:] == [9, 10] and 6 not in trainer.folder.checkpoint_steps()


def test_mfu_is_unknown_on_a_device_that_is_not_in_the_table():
    assert hardware.mfu(1e5, 989 * 10**7, "NVIDIA H100 80GB HBM3", 2) == pytest.approx(0.5)
    assert hardware.card_named("NVIDIA H100 PCIe").tflops == 756
    assert hardware.mfu(1e5, 10**9, "NVIDIA L40", 1) is None and hardware.mfu(1e5, 10**9, "cpu", 1) is None


def test_profile_steps_writes_a_trace_of_those_steps(tmp_path, text):
    folder = train_here(tmp_path / "run", text, "profile.steps=[4,5]", "train.steps=6").folder
    names = [
        event["name"] for event in json.loads((folder.path / "profile/trace-step-4.json").read_text())["traceEvents"]
    ]
    assert {name for name in names if name.startswith("ProfilerStep")} == {"ProfilerStep#3", "ProfilerStep#4"}


def test_a_step_reads_from_the_device_once(tmp_path, text, monkeypatch):
    trainer, reads = train_here(tmp_path / "run", text, "train.steps=2", "train.micro_batch_size=2"), []
    for name in ("item", "tolist", "__bool__", "__float__", "__int__"):
        plain = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda t, plain=plain: (reads.append(t), plain(t))[1])
    trainer.update(trainer.backward())
    assert len(reads) == 1


def test_at_8x_width_the_hidden_rate_is_an_eighth_in_warm_up_at_the_floor_and_after_a_resume(tmp_path, text):
    rates = []

    class Watched(Trainer):
        def update(self, losses):
            outcome = super().update(losses)
            rates.append(self.optimizer.report.rates)
            return outcome

    folder = train_here(tmp_path / "run", text, "model.base_width=4", "train.stop_after=2", kind=Watched).folder
    config = folder.config()
    Watched(replace(config, train=replace(config.train, stop_after=None)), folder, World()).run()
    assert [rates[step]["embedding"] / config.optim.lr for step in (0, 2, 19)] == pytest.approx([0.25, 0.75, 0.1])
    assert all(own["blocks.1.attention.qkv.weight"] == own["embedding"] / 8 for own in rates)


def test_checkpoints_by_the_clock(tmp_path, text):
    class Slow(Trainer):
        def backward(self):
            self.saved_at -= 3600 * (self.progress.step == 6)
            return super().backward()

    assert train_here(tmp_path / "run", text, "checkpoint.every=null", kind=Slow).folder.checkpoint_steps() == [
        0,
        7,
        20,
    ]
