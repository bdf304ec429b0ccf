"""Muon for hidden matrices and AdamW for the other parameters, in one all-or-nothing step.

M = momentum M + (1 - momentum) G, and X = momentum M + (1 - momentum) G, orthogonalized. Then
W = (1 - lr wd) W - lr sqrt(max(1, rows / columns)) X.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..cost.muon_owners import Piece, pieces_of
from . import checks
from .adamw import AdamW, Factors
from .clipping import Transform
from .errors import HyperparameterError, OptimizerError
from .exchange import Axis, Exchange, Part, axes_of
from .newton_schulz import POLAR_EXPRESS, Coefficients, orthogonalize
from .update import Hyper, Slot, Trace

_FIRST_MOMENTUM = 0.85


class Muon(AdamW):
    """It keeps the contract of `AdamW`, which also explains the arguments that they share.

    `matrices` names the parameters that Muon trains. The others have AdamW's rule, at `adamw_lr_mult` times `lr`.
    `splits` gives the rows of each part of a fused matrix, such as queries, keys and values, which are orthogonalized
    apart. Over the first `momentum_warmup` steps the momentum rises from 0.85, since early gradients are soon out of
    date. `dtype` is that of the orthogonalization: by default bf16 on a GPU, and else the state's.
    """

    def __init__(
        self,
        named_parameters: Iterable[tuple[str, Tensor]],
        matrices: Collection[str],
        lr: float = 0.02,
        momentum: float = 0.95,
        weight_decay: float = 0.02,
        *,
        adamw_lr_mult: float = 0.5,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        no_decay: Collection[str] | None = None,
        decay: Collection[str] | None = None,
        factors: Mapping[str, Factors] | None = None,
        splits: Mapping[str, Sequence[int]] | None = None,
        momentum_warmup: int = 0,
        nesterov: bool = True,
        coefficients: Coefficients = POLAR_EXPRESS,
        dtype: torch.dtype | None = None,
    ) -> None:
        given, splits, factors = checks.by_name(named_parameters), splits or {}, dict(factors or {})
        named = checks.known(matrices, given, "matrices")
        checks.known(splits.keys(), named, "splits")
        if not named:
            raise OptimizerError("matrices is empty, which would leave every parameter to AdamW")
        if not coefficients or not all(isinstance(step, Sequence) and len(step) == 3 for step in coefficients):
            raise HyperparameterError("coefficients holds a triple for each step, as in [(a, b, c)] * 5")
        if not 0 <= momentum < 1:
            raise HyperparameterError(f"momentum must be in [0, 1), not {momentum}")
        self._pieces = {
            name: _pieces(name, given[name], splits.get(name)) for name in sorted(named) if given[name].requires_grad
        }
        for name in given.keys() - named:
            own = factors.get(name, Factors())
            factors[name] = own._replace(lr=own.lr * adamw_lr_mult)
        self.steps, self._warmup, self._nesterov, self._coefficients = 0, momentum_warmup, nesterov, tuple(coefficients)
        super().__init__(given.items(), lr, betas, eps, weight_decay, no_decay, decay=decay, factors=factors)
        for group in self.param_groups:
            if group["param_names"][0] in self._pieces:
                group["betas"] = (momentum, betas[1])
        self._exchanges = self._plan_exchanges(dtype)
        self._directions: dict[str, Tensor] = {}  # during a step that is taken stage by stage
        self._norms: dict[Piece, Tensor] = {}  # of this rank's rows of the last step's X

    def _has_second_moment(self, name: str) -> bool:
        return name not in self._pieces

    def _hypers(self, lr: float | None) -> dict[str, Hyper]:
        hypers = super()._hypers(lr)
        if self.steps < self._warmup:
            for name in self._pieces:
                shortfall = max(0.0, hypers[name].beta1 - _FIRST_MOMENTUM) * (1 - self.steps / self._warmup)
                hypers[name] = hypers[name]._replace(beta1=hypers[name].beta1 - shortfall)
        return hypers

    def _plan_exchanges(self, dtype: torch.dtype | None) -> list[Exchange]:
        alike: dict[tuple[Axis, Axis, torch.device, torch.dtype], list[Piece]] = defaultdict(list)
        for name, pieces in self._pieces.items():
            parameter = self.parameters[name]
            usual = torch.bfloat16 if parameter.is_cuda else self.state[name]["exp_avg"].dtype
            alike[*axes_of(name, parameter), parameter.device, dtype or usual] += pieces
        return [Exchange(pieces, *where) for where, pieces in alike.items()]

    def _update(
        self,
        slots: dict[str, Slot],
        transform: Transform,
        hypers: dict[str, Hyper],
        proven: Collection[str],
        trace: bool,
        keep_gradients: bool,
    ) -> dict[str, Trace]:
        if trace or any(name not in proven for name in self._pieces):
            try:
                self._directions, norms = self._find_directions(slots, transform, hypers)
                traces = super()._update(slots, transform, hypers, proven, trace, keep_gradients)
            finally:
                self._directions = {}
        else:
            others = {name: slot for name, slot in slots.items() if name not in self._pieces}
            traces = super()._update(others, transform, hypers, proven, trace, keep_gradients)
            norms = self._update_in_place(slots, transform.scale, hypers)
        self._norms = norms
        return traces

    def _orthogonalized(self, fill: Callable[[Part], None], norms: dict[Piece, Tensor]) -> Iterator[Part]:
        """This rank's rows of every X. Their norms are added to `norms`."""
        for exchange in self._exchanges:
            for parts in filter(None, exchange.run(fill, partial(orthogonalize, coefficients=self._coefficients))):
                wide = torch.promote_types(parts[0].values.dtype, torch.float32)
                sizes = torch._foreach_norm([part.values for part in parts], dtype=wide)
                norms.update(zip([part.piece for part in parts], sizes, strict=True))
                yield from parts

    def _look_ahead(self, momentum: float) -> float:
        """The gradient's weight in X, beside a weight of 1 on M. Only their ratio survives orthogonalization."""
        return (1 - momentum) / momentum if self._nesterov and momentum else 0.0

    def _update_in_place(self, slots: dict[str, Slot], scale: float, hypers: dict[str, Hyper]) -> dict[Piece, Tensor]:
        """The usual step, once the norms have proved it finite."""
        by_hyper = defaultdict(list)
        for name in self._pieces:
            by_hyper[hypers[name]].append(slots[name])
        for hyper, alike in by_hyper.items():
            firsts = [slot.first for slot in alike]
            torch._foreach_mul_(firsts, hyper.beta1)
            torch._foreach_add_(firsts, [slot.grad for slot in alike], alpha=(1 - hyper.beta1) * scale)
            torch._foreach_mul_([slot.value for slot in alike], 1 - hyper.lr * hyper.weight_decay)

        def fill(part: Part) -> None:
            slot, weight = slots[part.piece.name], self._look_ahead(hypers[part.piece.name].beta1) * scale
            torch.add(slot.first[part.rows], slot.grad[part.rows], alpha=weight, out=part.values)

        norms: dict[Piece, Tensor] = {}
        for piece, rows, values in self._orthogonalized(fill, norms):
            slots[piece.name].value[rows].sub_(values, alpha=hypers[piece.name].lr * _gain(piece))
        return norms

    def _find_directions(
        self, slots: dict[str, Slot], transform: Transform, hypers: dict[str, Hyper]
    ) -> tuple[dict[str, Tensor], dict[Piece, Tensor]]:
        """What each matrix's learning rate multiplies. It writes nothing, so that the step can still be refused."""

        def fill(part: Part) -> None:
            slot, momentum = slots[part.piece.name], hypers[part.piece.name].beta1
            gradient = transform.apply(slot.grad[part.rows].to(slot.first.dtype))
            first = momentum * slot.first[part.rows] + (1 - momentum) * gradient
            torch.add(first, gradient, alpha=self._look_ahead(momentum), out=part.values)

        directions = {name: torch.empty_like(slots[name].first) for name in self._pieces}
        norms: dict[Piece, Tensor] = {}
        for piece, rows, values in self._orthogonalized(fill, norms):
            directions[piece.name][rows].copy_(values).mul_(_gain(piece))
        return directions, norms

    def _stages(self, name: str, slot: Slot, transform: Transform, hyper: Hyper) -> Trace:
        if name not in self._pieces:
            return super()._stages(name, slot, transform, hyper)
        before, gradient, unused = slot.before(), transform.apply(slot.grad.to(slot.first.dtype)), slot.second
        first = hyper.beta1 * slot.first + (1 - hyper.beta1) * gradient
        delta, decay = hyper.lr * self._directions[name], (hyper.lr * hyper.weight_decay) * before
        return Trace(before, gradient, unused, first, unused, first, unused, delta, decay, before - delta - decay)

    def _squared_delta(self, name: str, slot: Slot, hyper: Hyper) -> Tensor:
        if name not in self._pieces:
            return super()._squared_delta(name, slot, hyper)
        sizes = [self._norms[piece] * (hyper.lr * _gain(piece)) for piece in self._pieces[name] if piece in self._norms]
        return sum((size.double().square() for size in sizes), self._spread.shares.new_zeros(1))

    def __getstate__(self) -> dict[str, Any]:
        own = ("_pieces", "_warmup", "_nesterov", "_coefficients", "_exchanges", "_directions", "_norms")
        return super().__getstate__() | {key: getattr(self, key) for key in own}


def _gain(piece: Piece) -> float:
    """With it, an update changes a layer's outputs by as much whether the layer widens its input or not."""
    return math.sqrt(max(1.0, piece.rows / piece.columns))


def _pieces(name: str, matrix: Tensor, splits: Sequence[int] | None) -> list[Piece]:
    if matrix.ndim != 2 or not matrix.numel():
        raise OptimizerError(f"{name}: Muon trains matrices, and this has the shape {list(matrix.shape)}")
    splits = (len(matrix),) if splits is None else splits
    if not isinstance(splits, Sequence) or sum(splits) != len(matrix) or min(splits) < 1:
        raise OptimizerError(
            f"{name}: splits must list positive counts that add up to its {len(matrix)} rows, not {splits}"
        )
    return list(pieces_of(name, splits, matrix.shape[1]))
