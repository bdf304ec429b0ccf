"""AdamW's ancestors, for comparison. They keep its checks and its all-or-nothing step."""

from torch import Tensor

from .adamw import AdamW
from .update import Hyper, Slot, Trace, adamw_stages, momentum_stages


class AdamL2(AdamW):
    """Adam with the decay added to the gradient, where the second moment rescales it."""

    fused = False

    @staticmethod
    def rule(before: Tensor, gradient: Tensor, slot: Slot, hyper: Hyper, step: int) -> Trace:
        coupled = gradient + hyper.weight_decay * before
        return adamw_stages(before, coupled, slot, hyper._replace(weight_decay=0.0), step)


class Momentum(AdamW):
    """u = beta1 u + g, and a step of lr u, with decoupled decay. With beta1 = 0 it is plain SGD."""

    fused = False

    @staticmethod
    def rule(before: Tensor, gradient: Tensor, slot: Slot, hyper: Hyper, step: int) -> Trace:
        velocity = hyper.beta1 * slot.first + gradient
        unused = slot.second.clone()
        return momentum_stages(before, gradient, velocity, velocity, unused, hyper)

    @staticmethod
    def delta(slot: Slot, hyper: Hyper, step: int) -> Tensor:
        return hyper.lr * slot.first
