import functools

import pytest
import torch

from support import column, train_here
from widthwise._src.model import decoder, documents

pytestmark = pytest.mark.compile


def test_compiled_training_matches_eager_and_a_changing_rate_recompiles_nothing(tmp_path, text):
    options = ("train.micro_batch_size=3", "eval.every=7", "eval.sample_tokens=3", "model.z_loss=1e-4")
    eager = train_here(tmp_path / "eager", text, *options)
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    with torch._dynamo.config.patch(error_on_recompile=True):
        compiled = train_here(tmp_path / "compiled", text, "compile=true", *options)
    assert counters["stats"]["unique_graphs"] == 3  # the block, the last norm and the softmax
    assert len(set(column(compiled.folder, "train/lr").values())) == 20
    assert column(compiled.folder, "train/loss") == pytest.approx(column(eager.folder, "train/loss"), abs=1e-4)
    assert compiled.batching.noise.plain.means == pytest.approx(eager.batching.noise.plain.means, rel=1e-3)


@pytest.mark.parametrize("scaling", ["dynamic", "delayed"])
def test_fp8_compiles_whole_and_new_scales_recompile_nothing(tmp_path, text, scaling):
    options = ("precision=fp8", "fp8.emulate=true", f"fp8.scaling={scaling}", "model.head_dim=16", "train.steps=4")
    options += ("train.micro_batch_size=4",)
    eager = train_here(tmp_path / "eager", text, *options)
    torch.compiler.reset()
    # Traced and partitioned in full; generating C++ for it would take minutes.
    with torch._dynamo.config.patch(error_on_recompile=True), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager_decomp_partition"))
        compiled = train_here(tmp_path / "compiled", text, "compile=true", *options)
    for key, tolerance in (("train/loss", 0.005), ("train/grad_norm", 0.05)):
        assert column(compiled.folder, key) == pytest.approx(column(eager.folder, key), rel=tolerance)


@pytest.mark.parametrize("compiled", ["true", "false"])
def test_the_gpus_document_mask_compiles_whole_and_trains_as_the_plain_one(tmp_path, text, monkeypatch, compiled):
    (lines := tmp_path / "lines.csv").write_text("text\n" + text.read_text())
    options = ("data.mask_documents=true", "model.kv_group=2", "model.seq_len=300", "train.steps=4", "eval.every=2")
    options += ("parallel.activation_checkpointing=true", "train.micro_batch_size=4", "eval.sample_tokens=3")
    plain = train_here(tmp_path / "plain", lines, *options)
    torch.compiler.reset()
    # The GPU's route, with PyTorch's reference FlexAttention in place of the kernel.
    monkeypatch.setattr(decoder, "mask_between", lambda ends, fused: documents.mask_between(ends, fused=True))
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    uncached = documents._compiled_flex_attention.__wrapped__
    monkeypatch.setattr(documents, "_compiled_flex_attention", functools.cache(uncached))
    counters = torch._dynamo.utils.counters
    counters.clear()
    fused = train_here(tmp_path / "fused", lines, f"compile={compiled}", *options)
    # Attention for validation, and for training either that again or the block, the last norm and the softmax.
    assert counters["stats"]["unique_graphs"] == (4 if compiled == "true" else 2)
    for key in ("train/loss", "train/grad_norm", "val/loss"):
        assert column(fused.folder, key) == pytest.approx(column(plain.folder, key), rel=1e-4)
