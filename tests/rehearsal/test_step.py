"""One step of the real, compiled trainer at full size, counted on the stand-in GPU."""

import json

import pytest
from filelock import FileLock

import stand_in
from widthwise._src.launch.config.request import Request
from widthwise._src.launch.config.resolve import requested
from widthwise._src.launch.tools.plan import plan

pytestmark = pytest.mark.process

GB = 1e9
ONE_B = "model=1b train.batch_size=128"
FRUGAL = "train.micro_batch_size=2 parallel.reshard_after_backward=true parallel.reduce_each_micro_batch=true"
# Ranks, overrides, and the attention kernel that they ask for.
CASES = {
    "7b-hybrid": (64, "model=7b train.batch_size=1024 parallel.sharding=hybrid", "cudnn"),
    "7b-muon": (64, "model=7b train.batch_size=1024 parallel.sharding=hybrid optim=muon", "cudnn"),
    "1b": (8, ONE_B, "cudnn"),
    "fp8-dynamic": (8, f"{ONE_B} precision=fp8", "cudnn"),
    "fp8-delayed": (8, f"{ONE_B} precision=fp8 fp8.scaling=delayed", "cudnn"),
    "fp16-replicated": (8, "model=350m train.batch_size=256 precision=fp16 parallel.sharding=replicated", "cudnn"),
    "masks-selective": (8, f"{ONE_B} data.mask_documents=true parallel.activation_checkpointing=selective", "flex"),
    "deterministic-recomputed": (
        8,
        f"model=3b train.batch_size=32 {FRUGAL} parallel.reshard_after_forward=true deterministic=true "
        "parallel.activation_checkpointing=true",
        "flash",
    ),
    # Only tuning's own use of recomputation lets this fit.
    "long-context": (8, "model=7b model.seq_len=32768 train.batch_size=16 parallel.context=1", "cudnn"),
    "128k": (8, "model=7b model.seq_len=131072 train.batch_size=1", "cudnn"),
    "128k-masks": (8, "model=7b model.seq_len=131072 train.batch_size=1 data.mask_documents=true", "flex"),
    "32b": (64, "model=32b model.seq_len=65536 train.batch_size=8", "cudnn"),
    "small-blocks": (8, "model=124m train.batch_size=512", "cudnn"),
    "one-gpu": (1, "model=124m train.batch_size=128", "cudnn"),
}


@pytest.fixture(scope="session")
def counted(tmp_path_factory, text, worker_id):
    """A case's counts. The workers share them."""
    shared = tmp_path_factory.getbasetemp() if worker_id == "master" else tmp_path_factory.getbasetemp().parent
    (long_text := tmp_path_factory.mktemp("text") / "long.txt").write_text(text.read_text() * 20)

    def counts(name):
        ranks, overrides, _ = CASES[name]
        path = shared / f"{name}.json"
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                path.write_text(
                    json.dumps(stand_in.run("one_step.py", ranks, *overrides.split(), f"data.train={long_text}"))
                )
        return json.loads(path.read_text())

    return counts


def expected_collectives(shape, planned):
    """By following the step unit by unit, as FSDP2 does."""
    ranks, shards, how = planned["gpus"], planned["shards"], planned["parallel"]
    table = shape.padded_vocab * shape.width
    block = (shape.parameters - shape.width - table * (2 - shape.tie_embeddings)) / shape.depth
    gathered = reduced = 0
    for number in range(1, planned["accumulation_steps"] + 1 if shards > 1 else 0):
        gathered += shape.parameters * (number == 1 or how["reshard_after_backward"])
        gathered += block * (shape.depth - 1) * how["reshard_after_forward"]
        reduced += shape.parameters * (number == planned["accumulation_steps"] or how["reduce_each_micro_batch"])
    between_replicas = shape.parameters / shards * (shards < ranks)
    expected = {"all_gather": 2 * gathered, "reduce_scatter": 4 * reduced, "all_reduce": 4 * between_replicas}
    if planned["context"] > 1:  # q, k, v and the output, in each of a block's passes
        tokens = planned["accumulation_steps"] * planned["micro_batch_size"] * shape.seq_len / planned["context"]
        heads = 2 * shape.heads + 2 * shape.kv_heads
        expected["all_to_all"] = 2 * tokens * heads * shape.head_dim * (2 * shape.depth + how["recomputed_blocks"])
    return expected


@pytest.mark.parametrize("name", CASES)
def test_a_step_does_what_was_planned(counted, name):
    ranks, overrides, kernel = CASES[name]
    found, request = counted(name), Request(tuple(overrides.split()))
    planned = plan(request.beneath(f"plan.gpus={ranks}", "plan.card=h100"))
    shown = {key: value for key, value in found.items() if key != "most_bytes"}
    print(name, planned["step"], f"planned peak {planned['rank_bytes']['peak']}", shown)
    assert found["updates"] == 3 and found["syncs"] == 1 and found["new_graphs"] == 0
    # The step's metrics add a few kilobytes.
    expected = pytest.approx(expected_collectives(requested(request).model, planned), rel=1e-3, abs=1e5)
    assert found["collectives"] == pytest.approx(planned["traffic_bytes"], rel=1e-3, abs=1e5)
    assert "optim=muon" in overrides or found["collectives"] == expected
    assert found["batched_flops"] == planned["optimizer_flops"]
    assert planned["rank_bytes"]["peak"] == pytest.approx(found["peak_bytes"], rel=0.05)
    assert found["peak_bytes"] < 0.9 * found["card_bytes"]
    assert found["attention"] == [kernel]
    assert found["expandable"] and found["reserved_bytes"] < 1.06 * planned["rank_bytes"]["reserved"] + GB


LLAMA_1B = {"hidden_size": 2048, "num_hidden_layers": 16, "num_attention_heads": 16, "num_key_value_heads": 8}


@pytest.mark.parametrize("ranks", [8, 1])
def test_a_llama_of_transformers_takes_a_step_with_one_sync(tmp_path, text, ranks):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "intermediate_size": 6144, **LLAMA_1B}))
    (tmp_path / "long.txt").write_text(text.read_text() * 20)
    sizes = ("model.vocab_size=50304", "model.seq_len=4096", f"train.batch_size={16 * ranks}")
    words = (f"model.config={tmp_path}", *sizes)
    found = stand_in.run("one_step.py", ranks, *words, f"data.train={tmp_path / 'long.txt'}")
    planned = plan(Request(words).beneath(f"plan.gpus={ranks}", "plan.card=h100"))
    print(planned["parameters"], planned["step"], planned["rank_bytes"], found | {"most_bytes": None})
    assert planned["parameters"] > 1e9 and found["updates"] == 3 and found["syncs"] == 1 and found["new_graphs"] == 0
    assert sum(found["collectives"].values()) == pytest.approx(
        sum(planned["traffic_bytes"].values()), rel=0.01, abs=1e5
    )
    # The plan counts what eager code keeps, and compiled code keeps less.
    assert 0.5 < found["peak_bytes"] / planned["rank_bytes"]["peak"] < 1.02


def test_7b_stays_within_its_traffic_and_launches(counted):
    found = counted("7b-hybrid")
    assert sum(found["collectives"].values()) < 300 * GB and found["launches"] < 12_000
    assert found["norm_calls"] == 8 * (32 * 4 + 2 + 1)  # in each pass: one a matrix, and one for all gains


def test_muon_adds_little_to_7b_and_needs_less_memory(counted):
    muon, adamw = counted("7b-muon"), counted("7b-hybrid")
    config = requested(Request(tuple(CASES["7b-muon"][1].split())))
    more_flops = muon["batched_flops"] / (config.batch_tokens * config.model.flops_per_token / 64)
    more_bytes = sum(muon["collectives"].values()) / sum(adamw["collectives"].values()) - 1
    print(f"Muon: {more_flops:.2%} more FLOPs, and {more_bytes:.2%} more bytes")
    assert 0 < more_flops < 0.02 and more_bytes < 0.1 and muon["peak_bytes"] < adamw["peak_bytes"]
    assert muon["collectives"]["all_to_all"] > 0


def test_1b_gathers_and_reduces_once(counted):
    assert sum(counted("1b")["collectives"].values()) < 8 * GB


@pytest.mark.parametrize(("scaling", "most"), [("delayed", 1.3), ("dynamic", 1.6)])
def test_fp8_casts_add_little_memory_traffic(counted, scaling, most):
    ratio = counted(f"fp8-{scaling}")["bytes_outside_products"] / counted("1b")["bytes_outside_products"]
    print(f"fp8 {scaling}: {ratio:.2f}x")
    assert 1 < ratio < most


@pytest.mark.parametrize("scaling", ["delayed", "dynamic"])
def test_only_the_forward_product_of_fp8_accumulates_fast(counted, scaling):
    found = counted(f"fp8-{scaling}")
    assert 3 * found["fast_products"] == found["fp8_products"] == 3 * 2 * 16 * 4  # passes x blocks x projections


def test_a_warm_compile_cache_does_not_choose_the_attention_kernel(tmp_path, text):
    options = ("model=tiny", "model.depth=1", "model.head_dim=64", "train.micro_batch_size=8", f"data.train={text}")
    for asked, kernel in (("auto", "cudnn"), ("flash", "flash")):
        found = stand_in.run("one_step.py", 1, *options, f"train.attention={asked}", TORCHINDUCTOR_CACHE_DIR=tmp_path)
        assert found["attention"] == [kernel]
    assert any((tmp_path / "aotautograd").iterdir())  # the cache was in use
