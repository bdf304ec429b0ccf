"""fp8 for the blocks' projections: E4M3 forward, E5M2 for gradients, one scale a tensor, fp32 accumulation.

Dynamic scaling is torchao's. torchao has no delayed scaling, so that is built here on its casts.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.float8.config import Float8GemmConfig
from torchao.float8.float8_utils import amax_to_scale, to_fp8_saturated

from .decoder import Decoder, Linear

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def use_dynamic_scaling(model: Decoder, emulate: bool) -> None:
    exact = Float8GemmConfig(use_fast_accum=False)
    convert_to_float8_training(model.blocks, config=Float8LinearConfig(emulate=emulate, gemm_config_output=exact))


def _product(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, dtype: torch.dtype, emulate: bool) -> Tensor:
    """a [M, K] x b [N, K] transposed, both fp8."""
    if emulate:
        return ((a.float() / a_scale) @ (b.float() / b_scale).T).to(dtype)
    return torch._scaled_mm(a.contiguous(), b.contiguous().T, 1 / a_scale, 1 / b_scale, out_dtype=dtype)


class _DelayedProduct(torch.autograd.Function):
    """The maxima that it sees leave as the "gradient" of `scales`.

    So nothing is mutated inside the graph, which compile and activation checkpointing both need.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scales: Tensor, emulate: bool) -> Tensor:
        x8 = to_fp8_saturated(x.float() * scales[0], E4M3)
        weight8 = to_fp8_saturated(weight.float() * scales[1], E4M3)
        ctx.save_for_backward(x8, weight8, scales, torch.stack((x.abs().amax(), weight.abs().amax())))
        ctx.emulate = emulate
        return _product(x8, weight8, scales[0], scales[1], x.dtype, emulate)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x8, weight8, scales, maxima = ctx.saved_tensors
        grad8 = to_fp8_saturated(grad.float() * scales[2], E5M2)
        d_x = _product(grad8, weight8.T, scales[2], scales[1], grad.dtype, ctx.emulate)
        d_weight = _product(grad8.T, x8.T, scales[2], scales[0], grad.dtype, ctx.emulate)
        return d_x, d_weight, torch.cat((maxima, grad.abs().amax()[None])).float(), None


class DelayedLinear(nn.Module):
    scales: Tensor  # of the input, the weight and the output's gradient; set before each step

    def __init__(self, linear: Linear, emulate: bool) -> None:
        super().__init__()
        self.weight = linear.weight
        self.emulate = emulate

    def forward(self, x: Tensor) -> Tensor:
        y = _DelayedProduct.apply(x.flatten(0, -2), self.weight.to(x.dtype), self.scales, self.emulate)
        return y.unflatten(0, x.shape[:-1])


class DelayedScaling(nn.Module):
    """Each step's scales, from the maxima of the last few steps."""

    history: Tensor  # [steps, layers, 3], newest first; zero where nothing was seen yet

    def __init__(self, model: Decoder, steps: int, emulate: bool) -> None:
        super().__init__()
        self._layers: list[DelayedLinear] = []
        for name, module in list(model.blocks.named_modules()):
            if isinstance(module, Linear):
                self._layers.append(DelayedLinear(module, emulate))
                model.blocks.set_submodule(name, self._layers[-1])
        self.register_buffer("history", torch.zeros(steps, len(self._layers), 3))

    def begin_step(self) -> None:
        largest = self.history.amax(dim=0)
        scales = torch.cat((amax_to_scale(largest[:, :2], E4M3), amax_to_scale(largest[:, 2:], E5M2)), dim=1)
        for layer, own in zip(self._layers, scales.where(largest > 0, 1.0), strict=True):
            layer.scales = own.clone().requires_grad_()
        self.seen = torch.zeros_like(largest)

    def after_pass(self) -> None:
        """Autograd would add up the maxima of several micro-batches, so they are taken after each."""
        self.seen = self.seen.maximum(torch.stack([layer.scales.grad for layer in self._layers]))  # type: ignore[misc]
        for layer in self._layers:
            layer.scales.grad = None

    def remember(self, maxima: Tensor) -> None:
        self.history.copy_(torch.cat((maxima[None], self.history[:-1])))
