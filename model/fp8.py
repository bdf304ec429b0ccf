"""fp8 for the blocks' projections: E4M3 forward, E5M2 for gradients, one scale a tensor, fp32 accumulation.

fp8 products are twice as fast, so the casts around them decide the gain. They are written so that the compiler
fuses each into the kernel that makes its input; `make rehearse` counts the bytes that they move.
"""

from typing import Any

import torch
from torch import Tensor, nn

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def _largest(x: Tensor) -> Tensor:
    """Row by row first, which fuses with the norm or the activation that made the rows."""
    return x.abs().amax(dim=-1).amax().float()


def _scale_for(largest: Tensor, dtype: torch.dtype) -> Tensor:
    """In float64, where eager and compiled division agree."""
    return (torch.finfo(dtype).max / largest.double().clamp(min=1e-12)).float()


def _cast(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    limit = torch.finfo(dtype).max
    return (x.float() * scale).clamp(-limit, limit).to(dtype)


def _stored(x8: Tensor) -> Tensor:
    """The same tensor. Asking for its strides makes the compiler write it once, and not once for each reader."""
    return x8.as_strided(x8.shape, x8.stride())


@torch.library.custom_op("widthwise::transposed", mutates_args=())
def _transposed(x8: Tensor) -> Tensor:
    """An operator, so that the compiler does not make the result from the 16-bit values all over again."""
    if not x8.is_cuda:
        return x8.T.clone(memory_format=torch.contiguous_format)
    from .transpose import transposed  # needs Triton, which only a CUDA build brings

    return transposed(x8)


_transposed.register_fake(lambda x8: x8.new_empty(x8.T.shape))


def _product(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, dtype: torch.dtype, emulate: bool) -> Tensor:
    """a [M, K] x b [N, K] transposed, both fp8. The tensor cores want K contiguous in both."""
    if emulate:
        return ((a.float() / a_scale) @ (b.float() / b_scale).T).to(dtype)
    return torch._scaled_mm(a.contiguous(), b.contiguous().T, 1 / a_scale, 1 / b_scale, out_dtype=dtype)


class _Projection(torch.autograd.Function):
    """x [M, K] x weight [N, K] transposed. With no `scales`, each tensor's own maximum gives its scale.

    With them, the maxima leave as their "gradient". So nothing is mutated inside the graph, which compile and
    activation checkpointing both need.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scales: Tensor | None, emulate: bool) -> Tensor:
        maxima = torch.stack((_largest(x), _largest(weight)))
        x_scale, weight_scale = _scale_for(maxima, E4M3) if scales is None else scales[:2]
        x8, weight8 = _stored(_cast(x, x_scale, E4M3)), _cast(weight, weight_scale, E4M3)
        # The weight is cast again in backward: a kept copy would be whole on every rank.
        ctx.save_for_backward(x8, weight, x_scale, weight_scale, scales, maxima)
        ctx.emulate = emulate
        # The cast would hide an infinity. This also keeps the compiler from putting off the maximum until backward.
        checked_scale = x_scale.where(maxima[0].isfinite(), torch.nan)
        return _product(x8, weight8, checked_scale, weight_scale, x.dtype, emulate)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        x8, weight, x_scale, weight_scale, scales, maxima = ctx.saved_tensors
        largest = _largest(grad)
        scale = _scale_for(largest, E5M2) if scales is None else scales[2]
        grad8 = _stored(_cast(grad, scale, E5M2))
        d_x = _product(grad8, _cast(weight.T, weight_scale, E4M3), scale, weight_scale, grad.dtype, ctx.emulate)
        # A dynamic cast has a kernel to itself, which can write both layouts. A delayed one is fused, and cannot.
        grad8_t = grad8.T if scales is None else _transposed(grad8)
        d_weight = _product(grad8_t, _transposed(x8), scale, x_scale, grad.dtype, ctx.emulate)
        return d_x, d_weight, None if scales is None else torch.cat((maxima, largest[None])), None


class _DynamicLinear(nn.Module):
    scales: Tensor | None = None

    def __init__(self, linear: nn.Linear, emulate: bool) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias
        self.emulate = emulate

    def forward(self, x: Tensor) -> Tensor:
        y = _Projection.apply(x.flatten(0, -2), self.weight.to(x.dtype), self.scales, self.emulate)
        y = y if self.bias is None else y + self.bias.to(y.dtype)
        return y.unflatten(0, x.shape[:-1])


class DelayedLinear(_DynamicLinear):
    scales: Tensor  # of the input, the weight and the output's gradient; set before each step


def _replace_projections(model: nn.Module, kind: type[_DynamicLinear], emulate: bool) -> list[Any]:
    layers, blocks = [], model.get_submodule("blocks")
    for name, module in list(blocks.named_modules()):
        if isinstance(module, nn.Linear):
            layers.append(kind(module, emulate))
            blocks.set_submodule(name, layers[-1])
    return layers


def use_dynamic_scaling(model: nn.Module, emulate: bool) -> None:
    _replace_projections(model, _DynamicLinear, emulate)


class DelayedScaling(nn.Module):
    """Each step's scales, from the maxima of the last few steps."""

    history: Tensor  # [steps, layers, 3], newest first; zero where nothing was seen yet

    def __init__(self, model: nn.Module, steps: int, emulate: bool) -> None:
        super().__init__()
        self._layers: list[DelayedLinear] = _replace_projections(model, DelayedLinear, emulate)
        self.register_buffer("history", torch.zeros(steps, len(self._layers), 3))

    def begin_step(self) -> None:
        largest = self.history.amax(dim=0)
        scales = torch.cat((_scale_for(largest[:, :2], E4M3), _scale_for(largest[:, 2:], E5M2)), dim=1)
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
