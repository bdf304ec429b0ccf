"""Muon for hidden matrices and AdamW for the other parameters, in one all-or-nothing step.

For a matrix W with the gradient G:

    M = momentum M + (1 - momentum) G
    X = orthogonalize(momentum M + (1 - momentum) G)        with Nesterov's look-ahead, or else orthogonalize(M)
    W = (1 - lr wd) W - lr sqrt(max(1, rows / columns)) X
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..cost.muon_owners import Piece, pieces_of
from . import checks
from .adamw import AdamW, Factors
from .clipping import Transform
from .errors import HyperparameterError, OptimizerError
from .exchange import Axis, Exchange, Part, axes_of
from .newton_schulz import POLAR_EXPRESS, Coefficients, orthogonalize, with_even_neurons
from .update import Hyper, Slot, Trace, momentum_stages

_FIRST_MOMENTUM = 0.85  # from which its warm-up starts


class Muon(AdamW):
    """Muon, with the guarantees of `AdamW`, whose docstring explains the arguments that they share.

    `matrices` names the parameters that Muon trains. The others have AdamW's rule, at `adamw_lr_mult` times `lr`.
    `splits` gives the rows of each part of a fused matrix, such as queries, keys and values, which are orthogonalized
    apart. With `splits`, a tensor of more axes is a stack of matrices, such as one for each expert, and all axes but
    its last count as rows. Over the first `momentum_warmup` steps the momentum rises from 0.85, since early gradients
    are soon out of date. `dtype` is that of the orthogonalization: by default bf16 on a GPU, and else the state's.
    With `normalize`, X is then scaled so that every neuron gets an update of the same size.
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
        normalize: bool = False,
    ) -> None:
        # Check the arguments that AdamW does not know.
        given = checks.by_name(named_parameters)
        splits = splits or {}
        factors = dict(factors or {})
        matrix_names = checks.known(matrices, given, "matrices")
        checks.known(splits.keys(), matrix_names, "splits")
        if not matrix_names:
            raise OptimizerError("matrices is empty, which would leave every parameter to AdamW")
        if not coefficients or not all(isinstance(step, Sequence) and len(step) == 3 for step in coefficients):
            raise HyperparameterError("coefficients holds a triple for each step, as in [(a, b, c)] * 5")
        if not 0 <= momentum < 1:
            raise HyperparameterError(f"momentum must be in [0, 1), not {momentum}")

        # AdamW's constructor calls methods that read these.
        trainable = [name for name in sorted(matrix_names) if given[name].requires_grad]
        self._pieces = {name: _checked_pieces(name, given[name], splits.get(name)) for name in trainable}
        self.steps = 0
        self._warmup = momentum_warmup
        self._nesterov = nesterov
        self._normalize = normalize
        self._coefficients = tuple(coefficients)

        for name in given.keys() - matrix_names:
            factor = factors.get(name, Factors())
            factors[name] = factor._replace(lr=factor.lr * adamw_lr_mult)
        super().__init__(given.items(), lr, betas, eps, weight_decay, no_decay, decay=decay, factors=factors)
        for group in self.param_groups:  # a matrix's beta1 is Muon's momentum
            if group["param_names"][0] in self._pieces:
                group["betas"] = (momentum, betas[1])
        self._exchanges = self._plan_exchanges(dtype)
        self._directions: dict[str, Tensor] = {}  # each matrix's, during a step that is taken stage by stage
        self._norms: dict[Piece, Tensor] = {}  # of this rank's rows of the last step's X

    def _has_second_moment(self, name: str) -> bool:
        return name not in self._pieces

    def _hypers(self, lr: float | None) -> dict[str, Hyper]:
        """Return each parameter's hyperparameters, with the matrices' momentum lowered during its warm-up."""
        hypers = super()._hypers(lr)
        if self.steps < self._warmup:
            warmup_left = 1 - self.steps / self._warmup
            for name in self._pieces:
                momentum = hypers[name].beta1
                shortfall = max(0.0, momentum - _FIRST_MOMENTUM) * warmup_left
                hypers[name] = hypers[name]._replace(beta1=momentum - shortfall)
        return hypers

    def _plan_exchanges(self, dtype: torch.dtype | None) -> list[Exchange]:
        """Return an exchange for each set of pieces that share their ranks, device and dtype. Usually there is one."""
        pieces_by_place: dict[tuple[Axis, Axis, torch.device, torch.dtype], list[Piece]] = defaultdict(list)
        for name, pieces in self._pieces.items():
            parameter = self.parameters[name]
            replicas, shards = axes_of(name, parameter)
            default_dtype = torch.bfloat16 if parameter.is_cuda else self.state[name]["exp_avg"].dtype
            pieces_by_place[replicas, shards, parameter.device, dtype or default_dtype] += pieces
        return [Exchange(pieces, *place) for place, pieces in pieces_by_place.items()]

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
            # The careful way: orthogonalize first, and then AdamW tries and writes every step through `_stages`.
            try:
                self._directions, norms = self._find_directions(slots, transform, hypers)
                traces = super()._update(slots, transform, hypers, proven, trace, keep_gradients)
            finally:
                self._directions = {}
        else:
            # The fast way: AdamW takes its own parameters, and the matrices are updated in place.
            others = {name: slot for name, slot in slots.items() if name not in self._pieces}
            traces = super()._update(others, transform, hypers, proven, trace, keep_gradients)
            norms = self._update_in_place(slots, transform.scale, hypers)
        self._norms = norms
        return traces

    def _orthogonalized(self, fill: Callable[[Part], None], norms: dict[Piece, Tensor]) -> Iterator[Part]:
        """Yield this rank's rows of every X, and put their norms in `norms`. `fill` writes what is orthogonalized."""
        for exchange in self._exchanges:
            for parts in exchange.run(fill, self._direction):
                if not parts:
                    continue
                norm_dtype = torch.promote_types(parts[0].values.dtype, torch.float32)
                part_norms = torch._foreach_norm([part.values for part in parts], dtype=norm_dtype)
                norms.update(zip([part.piece for part in parts], part_norms, strict=True))
                yield from parts

    def _direction(self, matrices: Tensor) -> Tensor:
        """Return X for each whole matrix of a stack [count, rows, columns]."""
        x = orthogonalize(matrices, self._coefficients)
        return with_even_neurons(x) if self._normalize else x

    def _look_ahead(self, momentum: float) -> float:
        """Return the gradient's weight in X, beside a weight of 1 on M. Only their ratio survives orthogonalizing."""
        return (1 - momentum) / momentum if self._nesterov and momentum else 0.0

    def _update_in_place(self, slots: dict[str, Slot], scale: float, hypers: dict[str, Hyper]) -> dict[Piece, Tensor]:
        """Take the matrices' step, which the statistics have proved finite. Return the norms of this rank's X."""
        # Update the momenta and decay the weights.
        slots_by_hyper = defaultdict(list)
        for name in self._pieces:
            slots_by_hyper[hypers[name]].append(slots[name])
        for hyper, batch in slots_by_hyper.items():
            momenta = [slot.first for slot in batch]
            torch._foreach_mul_(momenta, hyper.beta1)
            torch._foreach_add_(momenta, [slot.grad for slot in batch], alpha=(1 - hyper.beta1) * scale)
            torch._foreach_mul_([slot.value for slot in batch], 1 - hyper.lr * hyper.weight_decay)

        def fill(part: Part) -> None:
            slot = slots[part.piece.name]
            gradient_weight = self._look_ahead(hypers[part.piece.name].beta1) * scale
            torch.add(_rows(slot.first)[part.rows], _rows(slot.grad)[part.rows], alpha=gradient_weight, out=part.values)

        # Orthogonalize, and subtract each result as it arrives.
        norms: dict[Piece, Tensor] = {}
        for piece, rows, values in self._orthogonalized(fill, norms):
            _rows(slots[piece.name].value)[rows].sub_(values, alpha=hypers[piece.name].lr * _gain(piece))
        return norms

    def _find_directions(
        self, slots: dict[str, Slot], transform: Transform, hypers: dict[str, Hyper]
    ) -> tuple[dict[str, Tensor], dict[Piece, Tensor]]:
        """Return what each matrix's learning rate multiplies, and the norms of this rank's X.

        It writes to no weight or state, so that the step can still be refused.
        """

        def fill(part: Part) -> None:
            slot = slots[part.piece.name]
            momentum = hypers[part.piece.name].beta1
            gradient = transform.apply(_rows(slot.grad)[part.rows].to(slot.first.dtype))
            first = momentum * _rows(slot.first)[part.rows] + (1 - momentum) * gradient
            torch.add(first, gradient, alpha=self._look_ahead(momentum), out=part.values)

        directions = {name: torch.empty_like(slots[name].first) for name in self._pieces}
        norms: dict[Piece, Tensor] = {}
        for piece, rows, values in self._orthogonalized(fill, norms):
            _rows(directions[piece.name])[rows].copy_(values).mul_(_gain(piece))
        return directions, norms

    def _stages(self, name: str, slot: Slot, transform: Transform, hyper: Hyper) -> Trace:
        if name not in self._pieces:
            return super()._stages(name, slot, transform, hyper)
        before = slot.before()
        gradient = transform.apply(slot.grad.to(slot.first.dtype))
        first = hyper.beta1 * slot.first + (1 - hyper.beta1) * gradient
        return momentum_stages(before, gradient, first, self._directions[name], slot.second, hyper)

    def _squared_delta(self, name: str, slot: Slot, hyper: Hyper) -> Tensor:
        if name not in self._pieces:
            return super()._squared_delta(name, slot, hyper)
        held = [piece for piece in self._pieces[name] if piece in self._norms]  # those of which this rank has rows
        norms = [self._norms[piece] * (hyper.lr * _gain(piece)) for piece in held]
        zero = self._spread.shares.new_zeros(1)
        return sum((norm.double().square() for norm in norms), start=zero)

    def __getstate__(self) -> dict[str, Any]:
        keys = ("_pieces", "_warmup", "_nesterov", "_normalize", "_coefficients", "_exchanges", "_directions", "_norms")
        return super().__getstate__() | {key: getattr(self, key) for key in keys}


def _rows(tensor: Tensor) -> Tensor:
    """Return a matrix as it is, and a stack of matrices as a view with all their rows."""
    return tensor if tensor.ndim == 2 else tensor.view(-1, tensor.shape[-1])


def _gain(piece: Piece) -> float:
    """Return the factor with which an update changes a layer's outputs as much, whether it widens its input or not."""
    return math.sqrt(max(1.0, piece.rows / piece.columns))


def _checked_pieces(name: str, matrix: Tensor, splits: Sequence[int] | None) -> list[Piece]:
    """Return the pieces into which `splits` cuts the matrix, or raise if Muon cannot train it so."""
    if matrix.ndim < 2 or (matrix.ndim > 2 and splits is None) or not matrix.numel():
        raise OptimizerError(f"{name}: Muon trains matrices, and this has the shape {list(matrix.shape)}")
    rows = math.prod(matrix.shape[:-1])
    if splits is None:
        splits = (rows,)
    if not isinstance(splits, Sequence) or sum(splits) != rows or min(splits) < 1:
        raise OptimizerError(f"{name}: splits must list positive counts that add up to its {rows} rows, not {splits}")
    return list(pieces_of(name, splits, matrix.shape[-1], slab=rows // len(matrix)))
