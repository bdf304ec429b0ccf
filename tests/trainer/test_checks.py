"""The checks of one rank, each in its own process as in `widthwise check`, with a fault injected or none."""

import os
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import faults
from support import new_run
from widthwise._src.model import loss
from widthwise._src.trainer.checks import attention, collectives, kernels, node, rank, storage
from widthwise._src.trainer.checks.bench import Bench
from widthwise._src.trainer.checks.result import Result, of_all_ranks
from widthwise._src.trainer.checks.table import RESULTS, checks_for
from widthwise._src.trainer.cost import hardware
from widthwise._src.trainer.cost.hardware import Place
from widthwise._src.trainer.optim import newton_schulz
from widthwise._src.trainer.run.lines import Lines


@pytest.fixture
def checked(tmp_path, text, monkeypatch):
    """Makes the named checks as a rank does, and returns their results."""

    def check(names, *overrides, grace=None):
        folder = new_run(tmp_path / "run", text, *overrides)
        folder.logs.mkdir(exist_ok=True)
        chosen = [one for one in checks_for(folder.config(), folder.corpus()) if one.name in names.split()]
        monkeypatch.setattr(rank, "checks_for", lambda *_: chosen)
        rank.Checker(folder, False, grace).run()
        results = [Result(**row) for row in Lines(folder.logs / RESULTS).rows()]
        assert [result.name for result in results] == names.split()
        return results

    return check


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_healthy_kernels_pass(checked, precision):
    options = (f"precision={precision}", "optim=muon", "data.mask_documents=true", "model.kv_group=2")
    results = checked("attention masks loss fused_adamw newton_schulz", *options, "model.z_loss=1e-4")
    assert {result.status for result in results} == {"passed"}, results


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("length", "head"), [(32, 16), (16, 8), (8, 32), (64, 16)])
def test_a_healthy_kernel_passes_on_short_sequences(checked, precision, length, head):
    shape = (f"model.seq_len={length}", f"model.head_dim={head}", "train.batch_size=16")
    assert checked("attention", f"precision={precision}", *shape)[0].status == "passed"


def test_a_kernel_that_masks_with_a_finite_score_is_caught(checked, monkeypatch):
    def attend(q, k, v, scale, mask):
        future = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).triu(1)
        return (q @ k.mT * scale).masked_fill(future, -250).softmax(dim=-1) @ v

    monkeypatch.setattr(attention, "attend_with_mask", attend)
    assert "with very negative logits" in checked("attention")[0].message


@pytest.mark.parametrize(
    ("fault", "name", "words"),
    [
        (faults.raises, "attention", "raised RuntimeError: no execution plan"),
        (faults.nan_on_large_logits, "attention", "NaN or infinity in the gradient of q, with large logits"),
        (faults.off, "attention", "is 5.0% off in the output"),
        (faults.ignores_mask, "masks", "ignores the mask: queries see other documents"),
    ],
)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_faulty_kernel_is_named_and_gives_way(checked, monkeypatch, fault, name, words, precision):
    fault(monkeypatch.setattr)
    (result,) = checked(name, f"precision={precision}", "data.mask_documents=true")
    assert result.status == "failed" and words in result.message and "the CPU's attention kernel" in result.message
    assert result.fallbacks == ["cpu_attention"] and hardware.host_name() in result.message


@pytest.mark.long
def test_a_kernel_that_hangs_is_ended_at_its_deadline(checked, monkeypatch):
    faults.hangs(monkeypatch.setattr)
    (result,) = checked("attention", "check.deadline=5")
    assert "kernel hung for 5 s" in result.message and result.fallbacks == ["cpu_attention"]


def test_a_kernel_that_crashes_ends_only_its_own_check(checked, monkeypatch):
    faults.crashes(monkeypatch.setattr)
    crashed, later = checked("attention steps")
    assert "crashed with SIGTRAP" in crashed.message and later.status == "passed"
    assert "bit for bit" in later.message and later.facts["tokens_per_s"] > 0


def test_a_check_that_breaks_by_itself_is_not_checked(checked, monkeypatch):
    monkeypatch.setattr(attention, "_inputs", lambda _: 1 / 0)
    monkeypatch.setattr(node, "caches", lambda _: os._exit(3))
    results = checked("caches attention")
    assert [result.status for result in results] == ["not_checked"] * 2
    assert "exit code 3" in results[0].message and "ZeroDivisionError" in results[1].message


def test_a_flipped_bit_points_to_the_hardware(checked, monkeypatch):
    faults.flipped_bit(monkeypatch.setattr)
    (result,) = checked("products")
    assert (result.status, result.suspect, result.hosts) == ("failed", "hardware", [hardware.host_name()])


def test_the_other_fast_paths_are_held_to_plain_arithmetic(checked, monkeypatch):
    fused = torch._fused_adamw_
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *words, lr, **rest: fused(*words, lr=1.05 * lr, **rest))
    monkeypatch.setattr(kernels, "orthogonalize", lambda x: 1.05 * newton_schulz.orthogonalize(x))
    monkeypatch.setattr(kernels, "softmax_rows", lambda logits, *rest: loss.softmax_rows(logits.mul_(1.05), *rest))
    results = checked("loss fused_adamw newton_schulz", "optim=muon")
    assert [(result.status, result.fallbacks) for result in results] == [
        ("failed", []),
        ("failed", ["fused_adamw"]),
        ("failed", []),
    ]


@pytest.mark.parametrize("scaling", ["dynamic", "delayed"])
def test_emulated_fp8_passes(checked, scaling):
    (result,) = checked("fp8", "precision=fp8", "fp8.emulate=true", f"fp8.scaling={scaling}")
    assert result.status == "passed", result


def test_without_a_compiler_the_later_checks_run_eagerly(checked, monkeypatch):
    monkeypatch.setenv("CXX", "/missing/g++")
    compiler, block, of_the_loss = checked("compiler compiled_block loss", "compile=true")
    assert "there is no C++ compiler" in compiler.message and compiler.fallbacks == ["compile"]
    assert (block.status, of_the_loss.status) == ("not_checked", "passed")


@pytest.mark.long
@pytest.mark.parametrize(("micro_batch", "fallbacks"), [("null", {"memory"}), ("8", set())])
def test_running_out_of_memory_gives_way_only_where_tuning_chose(checked, monkeypatch, micro_batch, fallbacks):
    faults.little_memory(monkeypatch.setattr)
    (result,) = checked("steps", f"train.micro_batch_size={micro_batch}")
    assert result.status == "failed" and "ran out of memory" in result.message and set(result.fallbacks) == fallbacks


@pytest.mark.parametrize(
    ("free", "grace", "status"), [(1e12, 300, "passed"), (1e5, 300, "failed"), (1e12, 1, "warned")]
)
def test_storage_must_be_large_and_fast_enough(checked, monkeypatch, free, grace, status):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    monkeypatch.setattr(storage, "stored_bytes", lambda _: 10**6)
    clock = iter(range(0, 1000, 10))  # so 8 MB take 10 s
    monkeypatch.setattr(storage, "time", SimpleNamespace(perf_counter=lambda: next(clock), monotonic=lambda: 0))
    (result,) = checked("storage", grace=grace)
    assert result.status == status and ("Set launch.grace=4" in result.message) == (status == "warned")


# What only a GPU machine has: nvidia-smi, NCCL's log, and bounds that only warn.


@pytest.fixture
def gpu_bench(tmp_path, text, monkeypatch):
    """Makes the bench of a GPU rank whose nvidia-smi is that shell code, among ranks that report `others`."""
    folder = new_run(tmp_path / "run", text)
    config = replace(folder.config(), launch=replace(folder.config().launch, device="cuda", nproc=2))
    gpu = SimpleNamespace(name="NVIDIA H100 80GB HBM3", uuid="1", total_memory=2**36, major=9, minor=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def bench(script="exit 1", others=()):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        made = Bench("name", config, folder, False, False, None, "attempt")
        made.peers = SimpleNamespace(gather=lambda own: [own, *others], rank=0)
        return made

    return bench


@pytest.mark.parametrize(
    ("script", "status"),
    [("echo 0", "passed"), ("echo 2", "warned"), ("echo '[N/A]'", "not_checked"), ("exit 9", "not_checked")],
)
def test_memory_errors_are_read_from_nvidia_smi(gpu_bench, script, status):
    assert node.ecc(gpu_bench(script)).status == status


@pytest.mark.parametrize(("lanes", "status"), [(16, "passed"), (8, "warned")])
def test_a_gpu_with_fewer_lanes_than_the_others_is_named(gpu_bench, lanes, status):
    script = f'if [ "$1" = nvlink ]; then echo "Link 0: 26.562 GB/s"; else echo {lanes}; fi'
    assert node.links(gpu_bench(script, [{"PCIe lanes": 16, "active NVLinks": 1}])).status == status


def test_a_node_with_another_torch_fails(gpu_bench):
    bench = gpu_bench()
    bench.config = replace(bench.config, launch=replace(bench.config.launch, device="cpu"))
    usual = node.versions(bench).facts["versions"] | {"torch": "2.0"}
    bench.peers.gather = lambda own: [own, usual, usual]
    result = node.versions(bench)
    assert result.status == "failed" and "where other nodes have 2.0" in result.message


def test_on_a_gpu_a_bound_only_warns_and_a_nan_still_fails(gpu_bench):
    right = {"output": torch.ones(9)}
    for found, status in ((1.05, "warned"), (torch.nan, "failed")):
        case = attention.Case("as usual", {"output": torch.full((9,), found)}, right)
        assert attention.judged(gpu_bench(), "it", [case], "cudnn").status == status


def test_the_transport_is_read_from_nccls_log():
    log = "n1:7:7 [0] NCCL INFO NET/IB : No device found.\nn1:7:7 [0] NCCL INFO Using network Socket\n"
    assert collectives.transport_in(log) == "Socket" and collectives.transport_in("") is None


@pytest.mark.parametrize("nodes", [3, 4, 5, 8])
def test_the_node_in_every_slow_pair_is_the_slow_one(gpu_bench, nodes):
    places = [Place(rank, f"n{rank // 2}", "GPU") for rank in range(2 * nodes)]
    rounds = collectives._rounds(places, nodes, short=False)
    for groups in rounds:  # those of a round run at once
        ranks = [rank for group in groups for rank in group.ranks]
        assert len(ranks) == len(set(ranks))
    groups = [group for groups in rounds for group in groups]
    for slow in range(nodes):
        rates = [(one, 5e10 if one.kind == "pair" and 2 * slow in one.ranks else 2e11) for one in groups]
        assert collectives._of_speed(gpu_bench(), rates).startswith(f"node {slow} (n{slow}) has a slow link")
    assert collectives._of_speed(gpu_bench(), [(one, 2e11) for one in groups]) is None


def test_the_gravest_result_stands_for_all_ranks_and_names_where_it_was():
    places = [Place(rank, f"n{rank // 2}", f"GPU {rank % 2}") for rank in range(4)]
    results = [Result("a", status, status) for status in ("passed", "warned", "not_checked", "failed")]
    found = of_all_ranks(results, places, by_node=False)
    assert (found.message, found.hosts) == ("rank 3 (GPU 1 on n1): failed", ["n1"])
    assert of_all_ranks(results[:1] + results[2:3], places[:2], by_node=True).status == "not_checked"
