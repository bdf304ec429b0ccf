"""One parameter's update, twice over: stage by stage, and through PyTorch's fused kernel."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from typing import NamedTuple

import torch
from torch import Tensor

# A value is tame if it is at most this large. While the clipped gradients are, the moments stay within |m| <= TAME
# and 0 <= v <= TAME^2, being averages.
TAME = 1e9
_ALIGN = 16  # elements; the kernel vectorises only aligned tensors
_SAFE_MAX = 1e37  # under fp32's largest value, with space for a sum
# Elements of the gradients that are scaled at a time, where the stored ones must be kept.
_CPU_BUCKET = 2**20
_GPU_BUCKET = 2**25


class Hyper(NamedTuple):
    """One parameter's hyperparameters for one step."""

    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float

    def cannot_overflow(self, step: int) -> bool:
        """Whether tame moments and weights are sure to give finite values at every stage, in fp32."""
        corrected_first = TAME / (1 - self.beta1**step)
        corrected_second = TAME**2 / (1 - self.beta2**step)
        delta = max(self.lr, 1.0) * corrected_first / min(self.eps, 1.0)
        return max(corrected_second, delta, self.eps) < _SAFE_MAX


class Slot(NamedTuple):
    """This rank's part of one parameter, as plain tensors."""

    value: Tensor
    grad: Tensor
    first: Tensor  # the first moment
    second: Tensor  # the second moment; empty where the rule keeps none
    master: Tensor | None = None  # fp32, for a 16-bit parameter

    @property
    def fusable(self) -> bool:
        """Whether the fused kernel can take these tensors."""
        dense = self.value.is_contiguous() and self.grad.is_contiguous() and self.first.is_contiguous()
        return dense and self.master is None and self.value.device.type in ("cpu", "cuda")

    def before(self) -> Tensor:
        """Return a copy of the weights before the step, in the master's precision if there is one."""
        if self.master is None:
            return self.value.clone()
        # Where the user has written to the parameter since the last step, the parameter is right.
        return torch.where(self.master.to(self.value.dtype) == self.value, self.master, self.value)

    def write(self, trace: "Trace") -> None:
        """Store the weights and the moments that a step has computed."""
        self.value.copy_(trace.after)
        self.first.copy_(trace.first_moment)
        self.second.copy_(trace.second_moment)
        if self.master is not None:
            self.master.copy_(trace.after)


@dataclass(frozen=True)
class Trace:
    """Each stage of one parameter's step, in order; for a sharded parameter, this rank's rows."""

    before: Tensor
    gradient: Tensor  # after the clipping transform
    squared_gradient: Tensor = field(repr=False)
    first_moment: Tensor
    second_moment: Tensor
    corrected_first_moment: Tensor
    corrected_second_moment: Tensor
    adaptive_delta: Tensor
    decay_delta: Tensor
    after: Tensor

    def faults(self, stored_as: torch.dtype) -> Tensor:
        """Return a flag for each stage, on the device: whether it holds a non-finite value."""
        values = {stage: getattr(self, stage) for stage in STAGES}
        values["after"] = self.after.to(stored_as)  # it may overflow only when it is rounded
        return ~torch.stack([value.isfinite().all() for value in values.values()])


STAGES = [stage.name for stage in fields(Trace)]


def adamw_stages(before: Tensor, gradient: Tensor, slot: Slot, hyper: Hyper, step: int) -> Trace:
    """Return every stage of AdamW's step, and write nothing. This is the definition that the fused kernel follows."""
    squared = gradient.square()
    first = hyper.beta1 * slot.first + (1 - hyper.beta1) * gradient
    second = hyper.beta2 * slot.second + (1 - hyper.beta2) * squared
    first_hat = first / (1 - hyper.beta1**step)
    second_hat = second / (1 - hyper.beta2**step)
    adaptive = hyper.lr * first_hat / (second_hat.sqrt() + hyper.eps)
    decay = (hyper.lr * hyper.weight_decay) * before
    after = before - adaptive - decay
    return Trace(before, gradient, squared, first, second, first_hat, second_hat, adaptive, decay, after)


def momentum_stages(
    before: Tensor, gradient: Tensor, momentum: Tensor, direction: Tensor, unused: Tensor, hyper: Hyper
) -> Trace:
    """Return the stages of a step along `direction`, for a rule with no second moment. `unused` stands in for that."""
    delta = hyper.lr * direction
    decay = (hyper.lr * hyper.weight_decay) * before
    return Trace(
        before=before,
        gradient=gradient,
        squared_gradient=unused,
        first_moment=momentum,
        second_moment=unused,
        corrected_first_moment=momentum,
        corrected_second_moment=unused,
        adaptive_delta=delta,
        decay_delta=decay,
        after=before - delta - decay,
    )


def _scaled_buckets(slots: list[Slot], scale: float, limit: int) -> Iterator[list[Slot]]:
    """Yield the slots, cut and regrouped to `limit` elements at a time, with scaled gradients in one reused buffer."""
    all_elements = sum(slot.grad.numel() + _ALIGN for slot in slots)
    scratch = slots[0].grad.new_empty(min(limit, all_elements))
    bucket: list[Slot] = []
    used = 0
    for slot in slots:
        chunks = [tensor.view(-1).split(limit) for tensor in (slot.value, slot.grad, slot.first, slot.second)]
        for value, grad, first, second in zip(*chunks, strict=True):
            size = grad.numel()
            if used + size > limit:
                yield bucket
                bucket = []
                used = 0
            scaled_grad = torch.mul(grad, scale, out=scratch[used : used + size])
            bucket.append(Slot(value, scaled_grad, first, second))
            used += math.ceil(size / _ALIGN) * _ALIGN
    yield bucket


def fused_update(slots: list[Slot], scale: float, hyper: Hyper, step: int, keep_gradients: bool = True) -> None:
    """Update fusable slots of one device and dtype in place.

    The kernel's own `grad_scale` is the fastest, but overwrites the stored gradients. To keep them, a copy is
    scaled, a bucket at a time.
    """
    device = slots[0].value.device
    step_count = torch.full((), step, dtype=torch.float32, device=device)
    buckets: Iterable[list[Slot]] = [slots]
    divisor = None
    if scale != 1:
        kernel_can_scale = slots[0].grad.dtype == torch.float32 and 1 / _SAFE_MAX < scale < _SAFE_MAX
        if kernel_can_scale and not keep_gradients:
            divisor = torch.full((), 1 / scale, dtype=torch.float32, device=device)
        else:
            buckets = _scaled_buckets(slots, scale, _CPU_BUCKET if device.type == "cpu" else _GPU_BUCKET)
    for bucket in buckets:
        torch._fused_adamw_(
            [slot.value for slot in bucket],
            [slot.grad for slot in bucket],
            [slot.first for slot in bucket],
            [slot.second for slot in bucket],
            [],  # AMSGrad's maxima
            [step_count] * len(bucket),
            **hyper._asdict(),
            amsgrad=False,
            maximize=False,
            grad_scale=divisor,
        )
