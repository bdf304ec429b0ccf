"""RMSNorm, RoPE and SwiGLU where nothing fuses them: on a CPU, uncompiled. decoder.py has their definitions.

There, each operator is one more pass over memory, and autograd's passes take longer than the matrix products. These
versions compute the same in half as many.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def applies(x: Tensor) -> bool:
    """Whether to use these for x. In 16 bits they would round at other places than the definitions do."""
    return x.is_cpu and x.element_size() >= 4 and not torch.compiler.is_compiling()


class RmsNorm(torch.autograd.Function):
    """x [..., D] over its root mean square, times the gains [D]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        mean_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1]
        inverse_rms = (mean_square + eps).rsqrt()
        ctx.save_for_backward(x, gain, inverse_rms)
        return (x * inverse_rms).mul_(gain)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, Tensor, None]:
        x, gain, inverse_rms = ctx.saved_tensors
        d_y = d_y.contiguous()

        # LayerNorm has a fused backward pass. Given a mean of zero, it differs only in centring the gradient.
        zero_mean = torch.zeros_like(inverse_rms)
        d_x, d_gain, _ = torch.ops.aten.native_layer_norm_backward(
            d_y, x, gain.shape, zero_mean, inverse_rms, gain, None, [True, True, False]
        )
        removed_mean = (d_y @ gain).unsqueeze(-1) * inverse_rms / len(gain)
        return d_x.add_(removed_mean), d_gain, None


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    y = x * torch.cat((cos, cos), dim=-1)
    (x1, x2), (y1, y2) = x.chunk(2, dim=-1), y.chunk(2, dim=-1)
    y1.addcmul_(x2, sin, value=-1)
    y2.addcmul_(x1, sin)
    return y


class Rotation(torch.autograd.Function):
    """RoPE. Its gradient is the opposite rotation of the output's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotated(d_y, cos, -sin), None, None


class SwiGlu(torch.autograd.Function):
    """silu(gate) * up, for the two side by side [..., 2M]. Their gradients are written side by side too."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        activated = F.silu(gate)
        ctx.save_for_backward(gate_up, activated)
        return activated * up

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> Tensor:
        gate_up, activated = ctx.saved_tensors
        d_gate_up = torch.empty_like(gate_up)
        (gate, up), (d_gate, d_up) = gate_up.chunk(2, dim=-1), d_gate_up.chunk(2, dim=-1)
        torch.mul(d_y, activated, out=d_up)
        torch.mul(d_y, up, out=d_gate)
        torch.ops.aten.silu_backward(d_gate, gate, grad_input=d_gate)
        return d_gate_up
