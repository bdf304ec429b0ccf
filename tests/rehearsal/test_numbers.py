"""The kernels that are generated for an H100, run in Triton's interpreter."""

import pytest

import stand_in

pytestmark = pytest.mark.process


def test_the_loss_and_every_gradient_are_the_cpus():
    shape = ("model=tiny", "model.depth=1", "model.head_dim=32", "model.kv_group=2", "model.seq_len=300")
    extras = ("model.qk_norm=true", "model.z_loss=1e-4", "parallel.activation_checkpointing=selective")
    found = stand_in.run("interpreted.py", *shape, *extras, STAND_IN_MEMORY="1", TRITON_INTERPRET="1")
    print(f"largest relative error {max(found['errors'].values()):.1e}")
    assert len(found["errors"]) == 12 and max(found["errors"].values()) < 1e-5
    for part in ("flex_attention_split", "flex_attention_backward", "rms_norm_backward", "silu_backward", "exp_log"):
        assert any(part in kernel for kernel in found["kernels"]), part
    assert found["bf16_head"] < 0.02  # bf16's rounding of the logits; a lost chunk would give 0.5
    assert found["transposes"]
