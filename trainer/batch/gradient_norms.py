"""The norm of each micro-batch's own gradient on each rank, read as the backward pass makes it.

Tensor hooks see a gradient before it is accumulated or reduced, and run outside compiled graphs. Under FSDP2
the tensors that get gradients are the gathered weights, which stand in their modules only during a pass.
Ranks that split a sequence sum their gradients first, since its parts are not independent samples.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from ..optim import AdamW
from ..optim.shards import local, squared_norms
from ..parallel import fsdp
from ..parallel.world import World
from .noise import Sample, sample

# Added to the second moment, as a share of its tensor's mean. A rare token's row has almost none, and
# would swamp the norm, though Adam's real update of it is bounded.
_FLOOR = 0.01
_SMALL = 2**17  # on a CPU, one call is faster than BLAS up to here, and accurate enough


def _norm(gradient: Tensor) -> Tensor:
    if gradient.is_cuda or gradient.numel() <= _SMALL:
        return torch.linalg.vector_norm(gradient, dtype=torch.float32)
    return squared_norms([gradient], gradient.device)[0].sqrt()


class NormProbe:
    def __init__(self, model: nn.Module, optimizer: AdamW, world: World) -> None:
        self._model, self._optimizer, self._world = model, optimizer, world
        # Each FSDP2 unit, and where its own weights stand. Inner units come later, and take theirs over.
        names = {id(weight): name for name, weight in optimizer.parameters.items()}
        owners: dict[str, tuple[nn.Module, str]] = {}
        for unit in model.modules():
            if unit is model or issubclass(type(unit), FSDPModule):
                owners |= {names[id(w)]: (unit, path) for path, w in unit.named_parameters() if id(w) in names}
        self._places: dict[nn.Module, list[tuple[str, nn.Module, str]]] = {}
        for name, (unit, path) in owners.items():
            inner, _, leaf = path.rpartition(".")
            self._places.setdefault(unit, []).append((name, unit.get_submodule(inner), leaf))
        self.forget()

    def forget(self) -> None:
        self._norms: list[Tensor] = []
        self._gains: list[Tensor] = []  # this pass's gradients of them, which are measured together
        self._adam_norms: list[Tensor] = []
        self._floors: dict[str, Tensor] = {}

    @contextmanager
    def watching(self, scored: Tensor, preconditioned: bool = False) -> Iterator[None]:
        """Around a step's passes, which score `scored` [passes] tokens on this rank."""
        self.forget()
        self._scored = self._world.over_context(scored.double())
        hooked: dict[str, Tensor] = {}
        self._correction = 1 - self._optimizer.param_groups[0]["betas"][1] ** self._optimizer.steps  # Adam's, of bias
        preconditioned = preconditioned and self._correction > 0
        with ExitStack() as hooks:

            def attach(unit: nn.Module, _: object) -> None:
                for name, module, leaf in self._places[unit]:
                    if hooked.get(name) is not (weight := getattr(module, leaf)):
                        hooked[name] = weight
                        hooks.enter_context(weight.register_hook(partial(self._see, name, preconditioned)))

            for unit in self._places:
                hooks.enter_context(unit.register_forward_pre_hook(attach))
            # Before the next pass adds to them in place.
            hooks.enter_context(self._model.register_forward_pre_hook(lambda *_: self._measure_gains()))
            yield
            self._measure_gains()

    def _measure_gains(self) -> None:
        if self._gains:
            self._norms.append(_norm(self._world.over_context(torch.cat(self._gains))))
            self._gains = []

    def _see(self, name: str, preconditioned: bool, gradient: Tensor) -> None:
        if gradient.dim() == 1:
            self._gains.append(gradient.detach())
        if gradient.dim() > 1 or preconditioned:
            gradient = self._world.over_context(gradient)
        if gradient.dim() > 1:
            self._norms.append(_norm(gradient))
        if preconditioned:
            second = self._optimizer.state[name]["exp_avg_sq"]
            second = second.full_tensor() if isinstance(second, DTensor) else second
            self._floors[name] = _FLOOR * second.mean() + torch.finfo(second.dtype).tiny
            self._adam_norms.append(_norm(gradient * (second + self._floors[name]).rsqrt_()))

    @torch.no_grad()
    def sums(self) -> Tensor | None:
        """This rank's terms, to be summed over ranks with the step's other numbers."""
        if not self._norms:
            return None
        terms = [self._scored.sum(), self._scored.square().sum(), torch.stack(self._norms).double().square().sum()]
        copies = self._world.context_size  # ranks that have the same terms, but for their own rows of the whole
        if self._adam_norms:
            whole = [self._scored.new_zeros(())]
            for name, weight in self._optimizer.parameters.items():
                if weight.grad is not None and fsdp.is_first_copy(weight, self._world):
                    second = local(self._optimizer.state[name]["exp_avg_sq"])
                    whole.append(_norm(local(weight.grad) * (second + self._floors[name]).rsqrt_()).double())
            of_parts, of_whole = (torch.stack(norms).double().square().sum() for norms in (self._adam_norms, whole))
            terms += [of_parts, copies * of_whole]
        return torch.stack(terms) / copies

    def samples(
        self, sums: Sequence[float], grad_norm: float, loss_scale: float = 1.0
    ) -> tuple[Sample | None, Sample | None]:
        """The plain and the preconditioned sample, from the reduced `sums` and the unscaled norm."""
        tokens, squared_tokens, parts, *adam = sums
        unscale = (self._world.size * loss_scale) ** -2  # see `accumulate`
        plain = sample(grad_norm**2, parts * unscale, tokens, squared_tokens)
        if not adam:
            return plain, None
        whole = adam[1] * self._correction / loss_scale**2
        return plain, sample(whole, adam[0] * self._correction * unscale, tokens, squared_tokens)
