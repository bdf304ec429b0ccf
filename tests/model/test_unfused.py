"""The uncompiled CPU's own norm, rotation and SwiGLU, against autograd on their definitions."""

import pytest
import torch
import torch.nn.functional as F

from support import config_of, model_of
from widthwise._src.model import unfused
from widthwise._src.model.decoder import RMSNorm


@pytest.mark.parametrize("options", [(), ("model.qk_norm=true", "model.kv_group=2", "model.qkv_bias=true")])
def test_a_model_has_the_loss_and_gradients_of_the_definitions(monkeypatch, options):
    model = model_of(config_of(*options))
    random = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():  # gains of one would hide a gain that is left out
            weight.add_(0.2 * torch.randn(weight.shape, generator=random))
    tokens, targets = torch.randint(256, (2, 3, 32), generator=random)

    def results():
        objective = model(tokens, targets).objective / targets.numel()
        return objective, *torch.autograd.grad(objective, list(model.parameters()))

    assert unfused.applies(model.embedding)
    found = results()
    monkeypatch.setattr(unfused, "applies", lambda _: False)
    torch.testing.assert_close(found, results(), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("size", [0.0, 1e-6, 1.0, 1e15])
def test_the_norm_is_pytorchs_at_any_size_and_far_from_a_mean_of_zero(size):
    torch.manual_seed(0)
    norm = RMSNorm(48, 1e-5)
    norm.weight.data.normal_()
    x = (size * (5 + torch.randn(3, 7, 96))).requires_grad_()
    d_y = 3 + torch.randn(3, 7, 48)

    def results(y):
        return y, *torch.autograd.grad(y, (x, norm.weight), d_y.to(y.dtype))

    expected = results(F.rms_norm(x[..., :48].double(), (48,), norm.weight.double(), 1e-5))
    for found, right in zip(results(norm(x[..., :48])), expected, strict=True):
        assert (found - right).abs().max() <= 1e-5 * right.abs().max()
