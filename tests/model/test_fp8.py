import pytest
import torch

from support import config_of, model_of
from widthwise._src.model.decoder import Linear
from widthwise._src.model.fp8 import E4M3, E5M2, DelayedLinear, use_dynamic_scaling
from widthwise._src.trainer.data.loading.batches import Batch
from widthwise._src.trainer.errors import UserError
from widthwise._src.trainer.parallel.world import World
from widthwise._src.trainer.step import accumulate, calibrate_fp8

FP8 = ("precision=fp8", "fp8.emulate=true", "model.head_dim=16")


@pytest.mark.parametrize("emulate", [True, False])
def test_a_delayed_product_rounds_as_the_recipe_says(emulate):
    torch.manual_seed(0)
    layer, x, grad = (
        DelayedLinear(Linear(32, 48), emulate),
        torch.randn(16, 32, requires_grad=True),
        torch.randn(16, 48),
    )
    layer.scales = torch.tensor([256.0, 1024.0, 4096.0], requires_grad=True)  # the first one saturates
    y = layer(x)
    y.backward(grad)
    x8 = (x * 256).clamp(-448, 448).to(E4M3).float() / 256
    w8, g8 = (layer.weight * 1024).to(E4M3).float() / 1024, (grad * 4096).to(E5M2).float() / 4096
    torch.testing.assert_close((y, x.grad, layer.weight.grad), (x8 @ w8.T, g8 @ w8, g8.T @ x8), atol=1e-4, rtol=1e-4)
    assert layer.scales.grad.tolist() == [t.abs().max().item() for t in (x, layer.weight, grad)]


@pytest.mark.parametrize("scaling", ["dynamic", "delayed"])
def test_the_first_gradients_are_near_those_of_bf16(scaling):
    batch = Batch(*torch.randint(257, (2, 2, 4, 32), generator=torch.Generator().manual_seed(0)))
    exact, rounded = (
        model_of(config_of("precision=bf16", FP8[2])),
        model_of(config_of(*FP8, f"fp8.scaling={scaling}")),
    )
    for model in (exact, rounded):
        calibrate_fp8(model, batch, World())
        accumulate(model, batch, World())
    for (name, a), b in zip(exact.named_parameters(), rounded.parameters(), strict=True):
        assert 0.005 < (a.grad - b.grad).norm() / a.grad.norm() < 0.5, (
            name
        )  # a gradient that underflowed would be off by 1


def test_dynamic_scaling_is_torchaos():
    float8 = pytest.importorskip("torchao.float8")
    ours, theirs = (model_of(config_of("precision=bf16", FP8[2])).bfloat16() for _ in range(2))
    use_dynamic_scaling(ours, emulate=True)
    float8.convert_to_float8_training(theirs.blocks, config=float8.Float8LinearConfig(emulate=True))
    tokens = torch.randint(257, (4, 32), generator=torch.Generator().manual_seed(0))
    for model in (ours, theirs):
        model(tokens, tokens).objective.backward()
    for (name, a), b in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        assert (a.grad - b.grad).norm() <= 1e-3 * b.grad.norm(), name


def test_the_cast_does_not_hide_an_infinite_input():
    layer, x = DelayedLinear(Linear(32, 48), emulate=True), torch.randn(16, 32)
    layer.scales, x[3, 4] = torch.ones(3), torch.inf
    assert not layer(x).isfinite().any()


def test_fp8_is_refused_without_its_units():
    with pytest.raises(UserError, match="fp8 tensor cores"):
        config_of("precision=fp8")
