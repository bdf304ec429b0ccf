"""The norm of each micro-batch's own gradient on each rank, read as the backward pass makes it.

Tensor hooks see a gradient before it is accumulated or reduced, and run outside compiled graphs. Under FSDP2
the tensors that get gradients are the gathered weights, which stand in their modules only during a pass.
Ranks that split a sequence sum their gradients first, since its parts are not independent samples.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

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
_SMALL = 2**17  # elements; on a CPU, one call is faster than BLAS up to here, and accurate enough


def _norm(gradient: Tensor) -> Tensor:
    if gradient.is_cuda or gradient.numel() <= _SMALL:
        return torch.linalg.vector_norm(gradient, dtype=torch.float32)
    return squared_norms([gradient], gradient.device)[0].sqrt()


def _sum_of_squares(norms: list[Tensor]) -> Tensor:
    return torch.stack(norms).double().square().sum()


class _Place(NamedTuple):
    """Where a weight is found during a pass: `getattr(module, attribute)`."""

    name: str  # the optimizer's
    module: nn.Module
    attribute: str


class _Sums(NamedTuple):
    """The terms of `NormProbe.sums`, in their order, after the reduction. A part is one micro-batch on one rank."""

    tokens: float
    squared_tokens: float  # the sum over parts of the square of each one's tokens
    parts: float  # the sum over parts of each one's squared gradient norm
    adam_parts: float | None = None  # the same, with the gradients divided as Adam divides them
    adam_whole: float | None = None  # and the squared norm of the whole batch's gradient, so divided


def _places_by_unit(model: nn.Module, optimizer: AdamW) -> dict[nn.Module, list[_Place]]:
    """Return the places of each FSDP2 unit's own weights. A model that is not sharded is one unit."""
    names = {id(weight): name for name, weight in optimizer.parameters.items()}
    owners: dict[str, tuple[nn.Module, str]] = {}
    for unit in model.modules():  # inner units come later, and take their weights over
        if unit is model or issubclass(type(unit), FSDPModule):
            for path, weight in unit.named_parameters():
                if id(weight) in names:
                    owners[names[id(weight)]] = (unit, path)

    places: dict[nn.Module, list[_Place]] = {}
    for name, (unit, path) in owners.items():
        module_path, _, attribute = path.rpartition(".")
        places.setdefault(unit, []).append(_Place(name, unit.get_submodule(module_path), attribute))
    return places


class NormProbe:
    """Measures what noise.py needs. Run a step's passes under `watching`, reduce `sums`, and then call `samples`."""

    def __init__(self, model: nn.Module, optimizer: AdamW, world: World) -> None:
        self._model = model
        self._optimizer = optimizer
        self._world = world
        self._places = _places_by_unit(model, optimizer)
        self.forget()

    def forget(self) -> None:
        """Drop what the last step measured."""
        self._norms: list[Tensor] = []
        self._vector_gradients: list[Tensor] = []  # of this pass's gains and biases, which are measured together
        self._adam_norms: list[Tensor] = []
        self._floors: dict[str, Tensor] = {}

    @contextmanager
    def watching(self, scored: Tensor, preconditioned: bool = False) -> Iterator[None]:
        """Measure the passes that run in this context, which score `scored` [passes] tokens on this rank.

        With `preconditioned`, each gradient is also measured after division by the root of Adam's second moment.
        """
        self.forget()
        self._scored = self._world.over_context(scored.double())
        _, beta2 = self._optimizer.param_groups[0]["betas"]
        self._bias_correction = 1 - beta2**self._optimizer.steps
        preconditioned = preconditioned and self._bias_correction > 0  # before the first step there is no moment

        hooked: dict[str, Tensor] = {}
        with ExitStack() as hooks:

            def hook_weights(unit: nn.Module, _: object) -> None:
                for name, module, attribute in self._places[unit]:
                    weight = getattr(module, attribute)
                    if hooked.get(name) is not weight:
                        hooked[name] = weight
                        hooks.enter_context(weight.register_hook(partial(self._measure, name, preconditioned)))

            for unit in self._places:
                hooks.enter_context(unit.register_forward_pre_hook(hook_weights))
            # One pass's vectors must be measured before the next pass adds to them in place.
            hooks.enter_context(self._model.register_forward_pre_hook(lambda *_: self._measure_vectors()))
            yield
            self._measure_vectors()

    def _measure_vectors(self) -> None:
        if self._vector_gradients:
            joined = self._world.over_context(torch.cat(self._vector_gradients))
            self._norms.append(_norm(joined))
            self._vector_gradients = []

    def _measure(self, name: str, preconditioned: bool, gradient: Tensor) -> None:
        """The hook on each weight, which sees one pass's own gradient."""
        is_matrix = gradient.dim() > 1
        if gradient.dim() == 1:
            self._vector_gradients.append(gradient.detach())
        if is_matrix or preconditioned:
            gradient = self._world.over_context(gradient)
        if is_matrix:
            self._norms.append(_norm(gradient))
        if preconditioned:
            second_moment = self._optimizer.state[name]["exp_avg_sq"]
            if isinstance(second_moment, DTensor):
                second_moment = second_moment.full_tensor()
            self._floors[name] = _FLOOR * second_moment.mean() + torch.finfo(second_moment.dtype).tiny
            self._adam_norms.append(self._adam_norm(name, gradient, second_moment))

    def _adam_norm(self, name: str, gradient: Tensor, second_moment: Tensor) -> Tensor:
        return _norm(gradient * (second_moment + self._floors[name]).rsqrt_())

    def _adam_norms_of_whole(self) -> list[Tensor]:
        """Return the preconditioned norms of this rank's rows of the accumulated gradient. Replicas count once."""
        norms = [self._scored.new_zeros(())]  # so that the list is never empty
        for name, weight in self._optimizer.parameters.items():
            if weight.grad is not None and fsdp.is_first_copy(weight, self._world):
                second_moment = local(self._optimizer.state[name]["exp_avg_sq"])
                norms.append(self._adam_norm(name, local(weight.grad), second_moment).double())
        return norms

    @torch.no_grad()
    def sums(self) -> Tensor | None:
        """Return this rank's terms of `_Sums`, to be summed over ranks, or None if nothing was measured."""
        if not self._norms:
            return None
        # Ranks that split the same sequences have the same terms, so each gives its share of them.
        copies = self._world.context_size
        tokens = self._scored.sum()
        squared_tokens = self._scored.square().sum()
        parts = _sum_of_squares(self._norms)
        terms = [tokens, squared_tokens, parts]
        if self._adam_norms:
            whole_norms = self._adam_norms_of_whole()
            adam_parts = _sum_of_squares(self._adam_norms)
            adam_whole = copies * _sum_of_squares(whole_norms)  # this one has no copies: each rank has its own rows
            terms += [adam_parts, adam_whole]
        return torch.stack(terms) / copies

    def samples(
        self, sums: Sequence[float], grad_norm: float, loss_scale: float = 1.0, relative: bool = False
    ) -> tuple[Sample | None, Sample | None]:
        """Return the plain and the preconditioned sample, from the reduced `sums` and the unscaled gradient norm.

        `relative` gives each in units of its parts' squared norms. The gradient's size moves by orders of magnitude
        within an average's memory, and would be taken for uncertainty, which opens the band's top.
        """
        total = _Sums(*sums)
        unscale = (self._world.size * loss_scale) ** -2  # `step.accumulate` multiplies each part by these

        def solved(whole: float, parts: float) -> Sample | None:
            unit = parts if relative and parts > 0 else 1.0
            return sample(whole / unit, parts / unit, total.tokens, total.squared_tokens)

        plain = solved(grad_norm**2, total.parts * unscale)
        if total.adam_parts is None or total.adam_whole is None:
            return plain, None
        adam_whole = total.adam_whole * self._bias_correction / loss_scale**2
        adam_parts = total.adam_parts * self._bias_correction * unscale
        return plain, solved(adam_whole, adam_parts)
