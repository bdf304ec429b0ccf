from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.flop_counter import FlopCounterMode

from support import config_of, model_of, tiny, widthwise
from widthwise._src.launch.config.request import Request
from widthwise._src.launch.config.resolve import requested
from widthwise._src.launch.jobs.this_machine import on_this_machine
from widthwise._src.launch.tools.bench.contenders import Ours
from widthwise._src.launch.tools.bench.timing import observe
from widthwise._src.launch.tools.plan import describe_plan, plan
from widthwise._src.trainer import build
from widthwise._src.trainer.cost.memory import rank_memory
from widthwise._src.trainer.data.tokens.prepare import prepare
from widthwise._src.trainer.errors import UserError
from widthwise._src.trainer.optim.shards import local
from widthwise._src.trainer.parallel.world import World


def planned(*overrides):
    return plan(Request(overrides).beneath("plan.card=h100", "plan.gpus=1"))


def test_7b_does_not_fit_one_card_and_the_named_change_does():
    found = planned("model=7b", "train.tokens=1e11", "train.batch_size=1024", "plan.mfu=0.5")
    assert found["state_bytes"] == pytest.approx(112e9, rel=0.01) and not found["fits"]
    assert found["gpu_hours"] == pytest.approx(found["flops"] / 494.5e12 / 3600)
    assert " ".join(found["to_fit"]) in describe_plan(found)
    assert planned("model=7b", "train.batch_size=1024", *found["to_fit"])["fits"]


def test_the_largest_micro_batch_is_the_last_that_fits():
    rows = planned("model=1b")["largest_micro_batch_size"]
    for size, fits in ((rows, True), (rows + 1, False)):
        assert planned("model=1b", f"train.micro_batch_size={size}", f"train.batch_size={2 * size}")["fits"] is fits


def test_flops_are_those_that_pytorch_counts():
    config = config_of("model.vocab_size=320", "model.kv_group=2", "precision=bf16")
    model, tokens = model_of(config), torch.zeros(1, 32, dtype=torch.int64)
    with FlopCounterMode(display=False) as counter:
        model(tokens).sum().backward()
    assert counter.get_total_flops() == 32 * config.model.flops_per_token


@pytest.mark.long
@pytest.mark.parametrize(
    "shape",
    [
        ("model.width=128", "model.depth=4", "model.seq_len=128"),
        ("model.width=256", "model.vocab_size=8192", "precision=bf16", "train.micro_batch_size=4", "model.seq_len=64"),
        (
            "model.width=128",
            "model.depth=6",
            "model.seq_len=256",
            "parallel.activation_checkpointing=true",
            "model.qk_norm=true",
        ),
    ],
)
def test_memory_is_within_15_percent_of_a_measurement(tmp_path, text, shape):
    config = config_of(f"data.train={text}", "model.head_dim=64", *shape)
    ours = Ours(config, prepare(config.data), tmp_path / "run", World())
    ours.backward()
    gradients = sum(weight.grad.nbytes for weight in ours.trainer.model.parameters())
    assert rank_memory(config).state == ours.state_bytes + gradients
    ours.step()
    measured = ours.state_bytes + observe(ours.step, torch.device("cpu"))[0]
    print(f"planned {rank_memory(config).peak:,}, measured {measured:,}")
    assert rank_memory(config).peak == pytest.approx(measured, rel=0.15)


@pytest.mark.long
def test_7b_on_64_fake_ranks_holds_a_64th_of_the_state():
    config = on_this_machine(requested(Request(("model=7b", "launch=cpu", "launch.nproc=64", "precision=bf16"))))
    config = replace(config, model=replace(config.model, seq_len=16))
    dist.init_process_group("fake", store=FakeStore(), rank=5, world_size=64)
    try:
        mesh = dist.device_mesh.init_device_mesh("cpu", (64,), mesh_dim_names=("shard",))
        with pytest.MonkeyPatch.context() as patch, FakeTensorMode(allow_non_fake_inputs=True):
            patch.setattr("widthwise._src.trainer.parallel.fsdp.init_device_mesh", lambda *_, **__: mesh)
            patch.setattr(build.Decoder, "to_empty", lambda model, device: model)
            patch.setattr(build, "META", torch.device("cpu"))  # fake tensors allocate nothing anyway
            model = build.empty_model(config, World(5, 64))
            optimizer = build.build_optimizer(model, config)
            tokens = torch.zeros(1, 16, dtype=torch.int64)
            model(tokens, tokens).objective.backward()
            held = [t for n, p in optimizer.parameters.items() for t in (p, p.grad, *optimizer.state[n].values())]
            held_bytes = sum(local(t).numel() * t.element_size() for t in held)
    finally:
        dist.destroy_process_group()
    found = planned("model=7b", "plan.gpus=64", "train.batch_size=1024", "parallel.sharding=full")
    assert found["fits"] and held_bytes == found["rank_bytes"]["state"] == found["state_bytes"] // 64


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["schedule.warmup=0"], "warm-up"),
        (["schedule.warmup=900"], "longer than the run"),
        (["optim.algorithm=adam_l2"], "coupled"),
        (["optim.clip=null"], "clipping is off"),
        (["optim.lr=0.3"], "far above"),
        (["optim.beta2=0.999"], "beta2"),
        (["precision=fp16"], "fp16"),
        (["precision=bf16", "plan.card=v100"], "no bf16"),
        (["train.batch_size=100000"], "critical batch"),
    ],
)
def test_each_known_way_to_lose_a_run_is_warned_of(overrides, said):
    assert planned()["warnings"] == []
    (warning,) = planned(*overrides)["warnings"]
    assert said in warning


def test_cards():
    with pytest.raises(UserError, match=r"8\.9.*a100 has 8\.0"):
        planned("model=1b", "precision=fp8", "plan.card=a100")
    with pytest.raises(UserError, match=r"plan\.memory_gb"):
        planned("plan.card=other")
    assert not planned("model=1b", "plan.card=other", "plan.memory_gb=8", "plan.tflops=50")["fits"]


@pytest.mark.process
def test_out_of_memory_names_the_settings_and_train_warns_as_plan_does(tmp_path, text, monkeypatch):
    monkeypatch.setattr(
        "widthwise._src.launch.jobs.this_machine.require_room", lambda *_: None
    )  # which would refuse it
    huge = ("model.vocab_size=4000000", "model.width=131072", "model.head_dim=128")
    options = tiny(f"data.train={text}", f"run.dir={tmp_path}", *huge, "optim.clip=0")
    summary, shown = widthwise("train", *options, "parallel.tune=false", expect=1)
    assert summary["status"] == "failed" and "train.micro_batch_size=2" in summary["message"]
    assert "clipping is off" in shown and "Traceback" not in shown


def test_plan_gives_the_host_memory_and_whether_a_save_fits_the_grace_time():
    asked = ("plan", "model=7b", "plan.gpus=64", "train.batch_size=1024", "parallel.sharding=hybrid")
    found, slow = widthwise(*asked)[0], (*asked, "plan.write_gb_per_s=0.2", "launch=slurm")
    assert found["checkpoint_bytes"] / 8 <= found["staged_bytes"] < found["checkpoint_bytes"] / 6 < found["host_bytes"]
    assert found["save_fits_grace"] and not (late := widthwise(*slow)[0])["save_fits_grace"]
    assert widthwise(*slow, f"launch.grace={late['grace_needed']}")[0]["save_fits_grace"]
