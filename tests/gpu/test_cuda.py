"""The checks that need CUDA. The rehearsal runs each of them up to its first look at a number."""

import json
import os
from pathlib import Path

import pytest
import torch

from no_cudnn import replace_cudnn
from support import column, config_of, identical, model_of, on_ranks, stored, tiny, train_here, widthwise
from widthwise._src.launch.tools.bench.contenders import Ours
from widthwise._src.launch.tools.bench.timing import observe
from widthwise._src.trainer.cost.memory import rank_memory
from widthwise._src.trainer.data.tokens.prepare import prepare
from widthwise._src.trainer.kernels import attention_kernels
from widthwise._src.trainer.loop import Trainer
from widthwise._src.trainer.optim import AdamW
from widthwise._src.trainer.parallel.world import World
from widthwise._src.trainer.run.folder import RunFolder

pytestmark = [pytest.mark.process, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
CUDA = World(device=torch.device("cuda", 0))
SHAPE = ("model.width=256", "model.head_dim=64", "model.kv_group=2", "model.seq_len=128")


@pytest.fixture(scope="session", autouse=True)
def cudnn_of_the_stand_in():
    if os.environ.get("STAND_IN"):
        replace_cudnn()


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def ours(tmp_path, text, *overrides):
    config = config_of(f"data.train={text}", "launch.device=cuda", "precision=auto", *overrides)
    return Ours(config, prepare(config.data), tmp_path / "run", CUDA)


def needs_arithmetic():
    if os.environ.get("STAND_IN"):
        pytest.skip("it ran, but the stand-in computes nothing")


@pytest.mark.parametrize("option", ["compile=true", "compile=false", "train.avoid=[flex]"])
def test_masked_documents_have_the_gradient_of_a_cpu_with_the_mask_and_not_of_one_without(option):
    tokens, targets = torch.randint(256, (2, 4, 128), generator=torch.Generator().manual_seed(0))
    tokens[:, [9, 30, 31, 70, 100]] = 256

    def gradient(model, document_end):
        model.document_end = document_end
        device = model.embedding.device
        model(tokens.to(device), targets.to(device)).objective.backward()
        return model.blocks[0].attention.qkv.weight.grad.float().cpu()

    on_cpu = model_of(config_of(*SHAPE))
    config = config_of(*SHAPE, "launch.device=cuda", "precision=auto", "data.mask_documents=true", option)
    on_gpu = model_of(config, CUDA)
    on_gpu.load_state_dict(on_cpu.state_dict())
    with attention_kernels(config):
        found = gradient(on_gpu, 256)
    masked, unmasked = gradient(on_cpu, 256), gradient(model_of(config_of(*SHAPE)), None)
    assert (unmasked - masked).norm() > 0.5 * masked.norm()
    needs_arithmetic()
    assert (found - masked).norm() < 0.1 * masked.norm()


def test_adamw_matches_pytorch():
    a = torch.randn(7000, 5000, device="cuda", requires_grad=True)
    b = a.detach().clone().requires_grad_()
    mine, theirs = AdamW([("a", a)]), torch.optim.AdamW([b], betas=(0.9, 0.95), weight_decay=0.1)
    for _ in range(3):
        a.grad = torch.randn_like(a)
        b.grad = a.grad / a.grad.norm()
        mine.step(clip=1.0)
        theirs.step()
    needs_arithmetic()
    torch.testing.assert_close(a, b)


@pytest.mark.parametrize(
    "precision", ["bf16", "bf16 optim=muon", "fp16", "fp8 fp8.scaling=dynamic", "fp8 fp8.scaling=delayed"]
)
def test_the_tuned_path_follows_fp32_on_a_cpu(tmp_path, text, precision):
    if "fp8" in precision and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs fp8 tensor cores")
    options = (*SHAPE, "launch.device=cuda", *f"precision={precision}".split())
    on_gpu = train_here(tmp_path / "gpu", text, *options, kind=lambda config, folder, _: Trainer(config, folder, CUDA))
    assert on_gpu.config.compile is True
    needs_arithmetic()
    optimizer = [word for word in options if word.startswith("optim=")]
    expected = column(train_here(tmp_path / "cpu", text, *SHAPE, *optimizer).folder, "train/loss")
    assert column(on_gpu.folder, "train/loss") == pytest.approx(expected, rel=0.03)


def test_forward_and_backward_never_wait_for_the_device(tmp_path, text):
    step = ours(tmp_path, text, *SHAPE)
    for _ in range(3):
        step.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.compiler.set_stance("fail_on_recompile"):  # compiling waits for the device
            losses = step.backward()
        with pytest.raises(RuntimeError, match="synchronizing"):
            losses.means.cpu()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses.means.cpu().isfinite().all()


@pytest.mark.parametrize("shape", [(), ("train.micro_batch_size=4",), ("parallel.activation_checkpointing=true",)])
def test_planned_memory_and_a_fused_attention_kernel(tmp_path, text, shape):
    sizes = ("model.width=768", "model.depth=12", "model.head_dim=64", "model.seq_len=1024", "model.vocab_size=50304")
    step = ours(tmp_path, text, *sizes, "train.batch_size=16", *shape)
    step.step()
    added, kernel = observe(step.step, CUDA.device)
    assert rank_memory(step.trainer.config).peak == pytest.approx(step.state_bytes + added, rel=0.15)
    assert any(name in kernel for name in ("cudnn", "flash", "efficient"))


def test_a_deterministic_run_resumes_bit_for_bit(tmp_path, text):
    options = (*SHAPE, f"data.train={text}", "launch.device=cuda", "precision=auto", "deterministic=true")
    widthwise("train", *tiny(*options, f"run.dir={tmp_path / 'whole'}"))
    widthwise("train", *tiny(*options, f"run.dir={tmp_path / 'cut'}", "train.stop_after=9"))
    widthwise("resume", tmp_path / "cut")
    needs_arithmetic()
    assert identical(stored(RunFolder(tmp_path / "whole")), stored(RunFolder(tmp_path / "cut")))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_nccl_ranks_pass_the_checks_that_gloo_ranks_pass(tmp_path, text, documents, chats):
    script = Path(__file__).parents[1] / "trainer" / "rank_checks.py"
    on_ranks(2, script, 2, "cuda", text, tmp_path, json.dumps([]), documents, chats, device="cuda")
