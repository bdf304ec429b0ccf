"""fp8 for the blocks' projections: E4M3 forward, E5M2 for gradients, one scale a tensor.

fp8 products are twice as fast, so the casts around them decide the gain. They are written so that the compiler
fuses each into the kernel that makes its input; `make rehearse` counts the bytes that they move.
"""

from typing import Any

import torch
from torch import Tensor, nn

E4M3 = torch.float8_e4m3fn  # more precision, for inputs and weights
E5M2 = torch.float8_e5m2  # more range, for gradients

# A projection casts three tensors. These are their places in its maxima and in its scales.
_INPUT, _WEIGHT, _GRADIENT = range(3)
_SMALLEST_MAXIMUM = 1e-12  # so that a tensor of zeros gets a finite scale


def _abs_max(x: Tensor) -> Tensor:
    """Return max |x|. It is taken row by row first, which fuses with the norm or activation that made the rows."""
    return x.abs().amax(dim=-1).amax().float()


def _scale_for(maximum: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the factor that takes `maximum` to the largest value of `dtype`."""
    # In float64, eager and compiled division agree.
    return (torch.finfo(dtype).max / maximum.double().clamp(min=_SMALLEST_MAXIMUM)).float()


def _cast(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    limit = torch.finfo(dtype).max
    return (x.float() * scale).clamp(-limit, limit).to(dtype)


def _materialized(x8: Tensor) -> Tensor:
    """Return the same tensor. Asking for its strides makes the compiler write it once, and not once for each reader."""
    return x8.as_strided(x8.shape, x8.stride())


@torch.library.custom_op("widthwise::transposed", mutates_args=())
def _transposed_copy(x8: Tensor) -> Tensor:
    """Return a transposed copy. As an operator, it keeps the compiler from casting the 16-bit values all over again."""
    if not x8.is_cuda:
        return x8.T.clone(memory_format=torch.contiguous_format)
    from .transpose import transposed  # needs Triton, which only a CUDA build brings

    return transposed(x8)


_transposed_copy.register_fake(lambda x8: x8.new_empty(x8.T.shape))


def _transposed(x8: Tensor) -> Tensor:
    """Return the transpose. Eager code leaves the copy to `_matmul`, and so needs neither Triton nor a C compiler."""
    return _transposed_copy(x8) if torch.compiler.is_compiling() else x8.T


def _matmul(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, dtype: torch.dtype, emulate: bool, fast: bool = False
) -> Tensor:
    """Return a [M, K] @ b [N, K].T for two scaled fp8 matrices. The tensor cores want K contiguous in both.

    With `fast`, the sums stay in the tensor cores' narrower accumulator, and are not moved to fp32 along the way. That
    suits the forward product, which sums over a width. A weight's gradient sums over all tokens, and needs fp32.
    """
    if emulate:
        return ((a.float() / a_scale) @ (b.float() / b_scale).T).to(dtype)
    b = b.contiguous().T
    return torch._scaled_mm(a.contiguous(), b, 1 / a_scale, 1 / b_scale, out_dtype=dtype, use_fast_accum=fast)


class _Projection(torch.autograd.Function):
    """Computes x [M, K] @ weight [N, K].T, and both of its gradients, in fp8.

    With no `scales` (dynamic scaling), each tensor's own maximum gives its scale. With them (delayed scaling), this
    pass's maxima are returned as the "gradient" of `scales`. So nothing is mutated inside the graph, which compile and
    activation checkpointing both need.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scales: Tensor | None, emulate: bool) -> Tensor:
        maxima = torch.stack((_abs_max(x), _abs_max(weight)))
        if scales is None:
            x_scale, weight_scale = _scale_for(maxima, E4M3)
        else:
            x_scale, weight_scale = scales[:_GRADIENT]
        x8 = _materialized(_cast(x, x_scale, E4M3))
        weight8 = _cast(weight, weight_scale, E4M3)

        # The weight is cast again in backward: a kept copy would be whole on every rank.
        ctx.save_for_backward(x8, weight, x_scale, weight_scale, scales, maxima)
        ctx.emulate = emulate

        # The cast would hide an infinity. This also keeps the compiler from putting off the maximum until backward.
        checked_scale = x_scale.where(maxima[_INPUT].isfinite(), torch.nan)
        return _matmul(x8, weight8, checked_scale, weight_scale, x.dtype, emulate, fast=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        x8, weight, x_scale, weight_scale, scales, maxima = ctx.saved_tensors
        grad_max = _abs_max(grad)
        grad_scale = _scale_for(grad_max, E5M2) if scales is None else scales[_GRADIENT]
        grad8 = _materialized(_cast(grad, grad_scale, E5M2))  # [M, N]

        # d_x = grad @ weight
        d_x = _matmul(grad8, _cast(weight.T, weight_scale, E4M3), grad_scale, weight_scale, grad.dtype, ctx.emulate)

        # d_weight = grad.T @ x
        # A dynamic cast has a kernel to itself, which can write both layouts. A delayed one is fused, and cannot.
        grad8_t = grad8.T if scales is None else _transposed(grad8)
        d_weight = _matmul(grad8_t, _transposed(x8), grad_scale, x_scale, grad.dtype, ctx.emulate)

        all_maxima = None if scales is None else torch.cat((maxima, grad_max[None]))
        return d_x, d_weight, all_maxima, None


class _DynamicLinear(nn.Module):
    """Stands in for a linear layer, with the same parameters, and multiplies in fp8."""

    scales: Tensor | None = None

    def __init__(self, linear: nn.Linear, emulate: bool) -> None:
        super().__init__()
        self.weight = linear.weight
        self.bias = linear.bias
        self.emulate = emulate

    def forward(self, x: Tensor) -> Tensor:  # [..., K] -> [..., N]
        y = _Projection.apply(x.flatten(0, -2), self.weight.to(x.dtype), self.scales, self.emulate)
        if self.bias is not None:
            y = y + self.bias.to(y.dtype)
        return y.unflatten(0, x.shape[:-1])


class DelayedLinear(_DynamicLinear):
    """An fp8 linear layer whose scales `DelayedScaling` sets before each step."""

    scales: Tensor  # [3]: for the input, the weight and the output's gradient


def _replace_projections(model: nn.Module, kind: type[_DynamicLinear], emulate: bool) -> list[Any]:
    """Replace each linear layer in the model's blocks by one of that kind, and return the new layers."""
    blocks = model.get_submodule("blocks")
    layers = []
    for name, module in list(blocks.named_modules()):
        if isinstance(module, nn.Linear):
            layer = kind(module, emulate)
            blocks.set_submodule(name, layer)
            layers.append(layer)
    return layers


def use_dynamic_scaling(model: nn.Module, emulate: bool) -> None:
    """Make the blocks' projections multiply in fp8, with each tensor scaled by its own maximum."""
    _replace_projections(model, _DynamicLinear, emulate)


class DelayedScaling(nn.Module):
    """Makes the blocks' projections multiply in fp8, with scales from the maxima of the last few steps."""

    history: Tensor  # [steps, layers, 3], newest first; zero where nothing was seen yet

    def __init__(self, model: nn.Module, steps: int, emulate: bool) -> None:
        super().__init__()
        self._layers: list[DelayedLinear] = _replace_projections(model, DelayedLinear, emulate)
        self.register_buffer("history", torch.zeros(steps, len(self._layers), 3))

    def begin_step(self) -> None:
        """Give each layer its scales for this step, and start collecting the step's maxima in `seen`."""
        maxima = self.history.amax(dim=0)  # [layers, 3]
        forward_scales = _scale_for(maxima[:, :_GRADIENT], E4M3)
        gradient_scales = _scale_for(maxima[:, _GRADIENT:], E5M2)
        scales = torch.cat((forward_scales, gradient_scales), dim=1).where(maxima > 0, 1.0)
        for layer, layer_scales in zip(self._layers, scales, strict=True):
            layer.scales = layer_scales.clone().requires_grad_()
        self.seen = torch.zeros_like(maxima)

    def after_pass(self) -> None:
        """Take one micro-batch's maxima into `seen`. If they were left in `.grad`, autograd would add them up."""
        maxima = torch.stack([layer.scales.grad for layer in self._layers])  # type: ignore[misc]
        self.seen = self.seen.maximum(maxima)
        for layer in self._layers:
            layer.scales.grad = None

    def remember(self, maxima: Tensor) -> None:
        """Put a step's maxima [layers, 3] at the front of the history, and drop the oldest."""
        self.history.copy_(torch.cat((maxima[None], self.history[:-1])))
