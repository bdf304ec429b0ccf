import functools

import pytest
import torch

from support import column, train_here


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
