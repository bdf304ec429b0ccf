"""AdamW whose step is all or nothing, on plain tensors and on FSDP2's sharded ones.

A step first gathers the gradients' statistics, in one reduction. Nearly always, those prove that no value can
overflow, and PyTorch's fused kernel updates in place. Otherwise the step is first computed without writing anything,
and is written only if it was finite on all ranks. "Tame" means small enough for that proof; see `update.TAME`.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from . import checks
from .clipping import Transform, choose_transform
from .errors import LayoutError, NameSetError, NonFiniteError, OptimizerError
from .gradient_statistics import GradientStatistics, gather_statistics, gradient_peaks, layout_flag
from .shards import Spread, local, squared_norms
from .update import STAGES, TAME, Hyper, Slot, Trace, adamw_stages, fused_update

STATE_VERSION = 1


class Factors(NamedTuple):
    """One parameter's multipliers on the base values, as muP needs."""

    lr: float = 1.0
    weight_decay: float = 1.0
    eps: float = 1.0


class UpdateRule(Protocol):
    """How a group of parameters is updated. `AdamW` and the classes of ancestors.py are such rules themselves."""

    @property
    def fused(self) -> bool:
        """Whether AdamW's fused kernel computes it."""

    def rule(self, before: Tensor, gradient: Tensor, slot: Slot, hyper: Hyper, step: int) -> Trace:
        """Return every stage of one parameter's step. It writes nothing."""

    def delta(self, slot: Slot, hyper: Hyper, step: int) -> Tensor:
        """Return the last step's change without its decay, from the state that it left."""


@dataclass(frozen=True)
class Report:
    """What the last committed step did."""

    rates: dict[str, float]  # each parameter's learning rate
    grad_norm: float  # after `scale`, before clipping
    clipped: bool
    trace: dict[str, Trace] | None


class AdamW(torch.optim.Optimizer):
    """AdamW with state keyed by name. A step that raises has changed nothing, on any rank.

    `no_decay` and `decay` are collections of names. One that is left out is the rest; with neither,
    parameters of fewer than two dimensions (gains and biases) are not decayed. Frozen parameters are
    left alone. `rules` names the parameters that follow another update rule.
    Build the optimizer after moving or sharding the model.
    """

    fused = True  # whether the fused kernel computes `rule`
    rule = staticmethod(adamw_stages)

    def __init__(
        self,
        named_parameters: Iterable[tuple[str, Tensor]],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.1,
        no_decay: Collection[str] | None = None,
        *,
        decay: Collection[str] | None = None,
        factors: Mapping[str, Factors] | None = None,
        rules: Mapping[str, UpdateRule] | None = None,
    ) -> None:
        # Check the arguments.
        given = checks.by_name(named_parameters)
        undecayed = checks.undecayed(given, decay, no_decay)
        factors = factors or {}
        checks.known(factors.keys(), given, "factors")
        self._rules = dict(rules or {})
        checks.known(self._rules.keys(), given, "rules")
        self.parameters = {name: p for name, p in given.items() if p.requires_grad}
        if not self.parameters:
            raise OptimizerError("there is no trainable parameter")
        self._dtypes = {name: p.dtype for name, p in self.parameters.items()}
        # The dtypes in which steps are computed.
        self._arithmetic = {torch.promote_types(dtype, torch.float32) for dtype in self._dtypes.values()}
        checks.check_hyper(Hyper(lr, *betas, eps, weight_decay), self._arithmetic)

        # Parameters that are treated alike form one of PyTorch's groups.
        members = defaultdict(list)
        for name, parameter in self.parameters.items():
            factor = factors.get(name, Factors())
            if name in undecayed:
                factor = factor._replace(weight_decay=0.0)
            members[factor, self._rules.get(name), self._has_second_moment(name)].append((name, parameter))
        groups = [
            {
                "params": pairs,
                "lr": lr * factor.lr,
                "lr_factor": factor.lr,
                "weight_decay": weight_decay * factor.weight_decay,
                "eps": eps * factor.eps,
            }
            for (factor, *_), pairs in members.items()
        ]
        super().__init__(groups, {"lr": lr, "betas": tuple(betas), "eps": eps, "weight_decay": weight_decay})
        self._hypers(None)  # to check each group's own values
        self.state: dict[str, dict[str, Tensor]] = {  # type: ignore[assignment]
            name: _fresh_state(parameter, self._has_second_moment(name)) for name, parameter in self.parameters.items()
        }
        self.steps = 0
        self.report: Report | None = None
        self._spread = Spread(self.parameters.values())
        # The version at which each parameter's moments were last known to be tame. Zeros are.
        self._known_tame = {name: self._state_version(name) for name in self.parameters}

    @torch.no_grad()
    def survey(self, extra: Tensor | None = None) -> GradientStatistics:
        """Return the gradients' statistics, to judge them before `step`. All ranks must call it together.

        `extra` is a vector of the caller's own, which is summed over ranks in the same reduction.
        """
        self._require_same_parameters()
        flags = [
            layout_flag(parameter, self.state[name]["exp_avg"], self._dtypes[name])
            for name, parameter in self.parameters.items()
        ]
        # Moments that only a tame step has written need not be read again.
        unverified = [
            name
            for name in self.parameters
            if self._rule_of(name).fused and self._known_tame.get(name) != self._state_version(name)
        ]
        return gather_statistics(self._slots(), flags, unverified, self._spread, extra)

    def _require_same_parameters(self) -> None:
        """Raise if `param_groups` or `state` no longer holds just the parameters that the optimizer was built with."""
        built_with = {name: id(parameter) for name, parameter in self.parameters.items()}
        in_groups = {
            name: id(parameter)
            for group in self.param_groups
            for name, parameter in zip(group.get("param_names", ()), group["params"], strict=False)
        }
        count = sum(len(group["params"]) for group in self.param_groups)  # an added parameter may have no name
        if in_groups != built_with or count != len(built_with) or self.state.keys() != built_with.keys():
            changed = {name for name, _ in in_groups.items() ^ built_with.items()}
            changed |= self.state.keys() ^ built_with.keys()
            raise NameSetError(f"the parameters changed after the optimizer was built: {sorted(changed)}")

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        lr: float | None = None,
        clip: float | None = None,
        scale: float = 1.0,
        trace: bool = False,
        survey: GradientStatistics | None = None,
        keep_gradients: bool = True,
    ) -> Any:
        """Take one step, or raise an OptimizerError and change nothing. Returns the closure's value.

        `lr` is a scheduled rate for this step only. The gradients are multiplied by `scale` and then
        clipped to the global norm `clip`, without changing the stored ones. `trace` keeps every stage in
        `self.report.trace`. `survey` takes the statistics of these same gradients, if the caller has them.
        With `keep_gradients=False` a step that commits may overwrite the stored gradients, which is faster.
        """
        hypers = self._hypers(lr)
        checks.check_transform(scale, clip)
        with torch.enable_grad():
            result = closure() if closure else None

        with torch.no_grad():
            statistics = survey or self.survey()
            statistics.require_finite()
            slots = self._slots()

            # Decide how the gradients are scaled and clipped.
            narrowest = min(self._arithmetic, key=lambda dtype: dtype.itemsize)
            transform = choose_transform(
                statistics, scale, clip, narrowest, measure_peak=lambda: max(gradient_peaks(slots, self._spread))
            )

            # Update. The proof is for AdamW's own rule, so every other parameter's step is tried first.
            proven: set[str] = set()
            if self._provably_finite(statistics, transform, hypers):
                proven = {name for name in slots if self._rule_of(name).fused}
            traces = self._update(slots, transform, hypers, proven, trace, keep_gradients)

        self._mark_as_written(slots)
        self.steps += 1
        self._known_tame = {name: self._state_version(name) for name in proven}
        rates = {name: hyper.lr for name, hyper in hypers.items()}
        self.report = Report(rates, statistics.grad_norm * scale, transform.clipped, traces if trace else None)
        return result

    def _mark_as_written(self, slots: dict[str, Slot]) -> None:
        """Advance the tensors' versions, so a stale graph refuses to run backward. The fused kernel does not."""
        written = [slot.value for slot in slots.values()]
        for name, parameter in self.parameters.items():
            written += [parameter, *self.state[name].values()]
        torch.autograd.graph.increment_version(written)

    @staticmethod
    def delta(slot: Slot, hyper: Hyper, step: int) -> Tensor:
        """Return the last step's adaptive delta, from the moments that it left."""
        denominator = (slot.second / (1 - hyper.beta2**step)).sqrt_().add_(hyper.eps)
        return slot.first.div(denominator).mul_(hyper.lr / (1 - hyper.beta1**step))

    @torch.no_grad()
    def update_norms(self) -> dict[str, float]:
        """Return the norm of the last step's adaptive delta, by parameter. All ranks must call it together."""
        if self.report is None:
            raise OptimizerError("there has been no step")
        hypers = {name: hyper._replace(lr=self.report.rates[name]) for name, hyper in self._hypers(None).items()}
        squares = [self._squared_delta(name, slot, hypers[name]) for name, slot in self._slots().items()]
        sums = self._spread.sum(torch.cat(squares) * self._spread.shares)
        return {name: total**0.5 for name, total in zip(self.parameters, sums, strict=True)}

    def _squared_delta(self, name: str, slot: Slot, hyper: Hyper) -> Tensor:
        """Return the squared norm [1] of this rank's part of that parameter's last delta."""
        delta = self._rule_of(name).delta(slot, hyper, self.steps)
        return squared_norms([delta], self._spread.device)

    def _has_second_moment(self, name: str) -> bool:
        return True

    def _rule_of(self, name: str) -> UpdateRule:
        return self._rules.get(name, self)

    def _hypers(self, lr: float | None) -> dict[str, Hyper]:
        """Return each parameter's checked hyperparameters. `lr`, if given, replaces the base learning rate."""
        hypers = {}
        for group in self.param_groups:
            rate = float(group["lr"] if lr is None else lr * group.get("lr_factor", 1.0))
            beta1, beta2 = group["betas"]
            hyper = Hyper(rate, beta1, beta2, group["eps"], group["weight_decay"])
            checks.check_hyper(hyper, self._arithmetic)
            hypers.update(dict.fromkeys(group.get("param_names", ()), hyper))
        return hypers

    def _slots(self) -> dict[str, Slot]:
        """Return this rank's part of each parameter, of its gradient and of its state."""
        slots = {}
        for name, parameter in self.parameters.items():
            state = self.state[name]
            # The parameter stands in for a missing gradient, which the statistics report on all ranks at once.
            grad = parameter if parameter.grad is None else parameter.grad
            first = local(state["exp_avg"])
            second = local(state["exp_avg_sq"]) if self._has_second_moment(name) else first.new_empty(0)
            master = local(state["master"]) if "master" in state else None
            slots[name] = Slot(local(parameter), local(grad), first, second, master)
        return slots

    def _state_version(self, name: str) -> list[tuple[int, int, int]]:
        """Return a value that changes whenever a tensor of that parameter's state is replaced or written to."""
        return [(id(tensor), tensor._version, local(tensor)._version) for tensor in self.state[name].values()]

    def _provably_finite(self, statistics: GradientStatistics, transform: Transform, hypers: dict[str, Hyper]) -> bool:
        """Whether the norms alone rule out a non-finite value. This holds for nearly every real step."""
        return (
            statistics.tame_moments
            and transform.divisor == 1
            and statistics.grad_norm * transform.scale <= TAME
            and sum(statistics.weight_norms.values()) <= TAME
            and all(dtype.itemsize >= 4 for dtype in self._dtypes.values())
            and all(hyper.cannot_overflow(self.steps + 1) for hyper in set(hypers.values()))
        )

    def _stages(self, name: str, slot: Slot, transform: Transform, hyper: Hyper) -> Trace:
        """Compute one parameter's next step stage by stage, and write nothing."""
        gradient = transform.apply(slot.grad.to(slot.first.dtype))
        return self._rule_of(name).rule(slot.before(), gradient, slot, hyper, self.steps + 1)

    def _update(
        self,
        slots: dict[str, Slot],
        transform: Transform,
        hypers: dict[str, Hyper],
        proven: Collection[str],
        trace: bool,
        keep_gradients: bool,
    ) -> dict[str, Trace]:
        """Try the steps that are not `proven` finite, and then write all. Return their stages, if `trace` asks."""
        unproven = {name: slot for name, slot in slots.items() if name not in proven}
        if unproven:
            self._dry_run(unproven, transform, hypers)
        fused = set() if trace else proven  # the fused kernel shows no stages
        return self._commit(slots, transform, hypers, fused, trace, keep_gradients)

    def _dry_run(self, slots: dict[str, Slot], transform: Transform, hypers: dict[str, Hyper]) -> None:
        """Raise on all ranks if a stage of the step would not be finite. Only one parameter's stages are held."""
        faults = [
            self._stages(name, slot, transform, hypers[name]).faults(slot.value.dtype).to(self._spread.device)
            for name, slot in slots.items()
        ]
        faulty_ranks = self._spread.sum(torch.cat(faults).double())
        for (name, stage), count in zip(itertools.product(slots, STAGES), faulty_ranks, strict=True):
            if count:
                raise NonFiniteError(name, stage)

    def _commit(
        self,
        slots: dict[str, Slot],
        transform: Transform,
        hypers: dict[str, Hyper],
        fused: Collection[str],
        trace: bool,
        keep_gradients: bool,
    ) -> dict[str, Trace]:
        """Write the step: by the fused kernel for those in `fused` that it can take, and else stage by stage."""
        traces = {}
        batches = defaultdict(list)  # the slots that can share one call of the kernel
        for name, slot in slots.items():
            if not (name in fused and slot.fusable):
                stages = self._stages(name, slot, transform, hypers[name])
                slot.write(stages)
                if trace:
                    traces[name] = stages
            elif slot.value.numel():
                batches[hypers[name], slot.value.device, slot.value.dtype].append(slot)
        for (hyper, _, _), batch in batches.items():
            fused_update(batch, transform.scale, hyper, self.steps + 1, keep_gradients)
        return traces

    @torch.no_grad()
    def forget(self) -> None:
        """Zero the moments and the counter, as before the first step."""
        for tensors in self.state.values():
            for key in tensors.keys() - {"master"}:
                local(tensors[key]).zero_()
        self.steps = 0

    def state_dict(self) -> dict[str, Any]:
        """Return the state and the groups, with parameters by name. The tensors are the live ones, not copies."""
        groups = [{**group, "params": list(group["param_names"])} for group in self.param_groups]
        state = {name: dict(tensors) for name, tensors in self.state.items()}
        return {"version": STATE_VERSION, "steps": self.steps, "state": state, "param_groups": groups}

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy in a saved state. One that does not fit raises an OptimizerError, and changes nothing."""
        if state_dict.get("version") != STATE_VERSION:
            raise OptimizerError(f"not a state of this optimizer, version {STATE_VERSION}")
        saved = state_dict["state"]
        steps = int(state_dict["steps"])

        # Check everything first.
        if differing := sorted(saved.keys() ^ self.state.keys()):
            raise NameSetError(f"the saved state and the optimizer differ in {differing}")
        saved_groups = {tuple(group["params"]): group for group in state_dict["param_groups"]}
        if saved_groups.keys() != {tuple(group["param_names"]) for group in self.param_groups}:
            raise NameSetError("the saved state has other decay groups or factors than the optimizer")
        for name, tensors in self.state.items():
            if ("exp_avg_sq" in saved[name]) != ("exp_avg_sq" in tensors):  # one of the two is Muon's
                raise LayoutError(name, "exp_avg_sq")
            for key, tensor in tensors.items():
                if key not in saved[name] or local(saved[name][key]).shape != local(tensor).shape:
                    raise LayoutError(name, key)

        # Then copy.
        for name, tensors in self.state.items():
            for key, tensor in tensors.items():
                local(tensor).copy_(local(saved[name][key]))
        for group in self.param_groups:
            group.update(saved_groups[tuple(group["param_names"])], params=group["params"])
        self.steps = steps

    def __getstate__(self) -> dict[str, Any]:
        """Keep this class's own fields in a `copy.deepcopy`."""
        keys = ("parameters", "steps", "report", "_dtypes", "_arithmetic", "_spread", "_rules")
        state = super().__getstate__() | {key: getattr(self, key) for key in keys}
        state["_known_tame"] = {}  # the copy has other tensors, so it must read its moments again
        return state


def _fresh_state(parameter: Tensor, second_moment: bool) -> dict[str, Tensor]:
    """Return zero moments in at least fp32 and, for a 16-bit parameter, a master copy in fp32."""
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    keys = ("exp_avg", "exp_avg_sq") if second_moment else ("exp_avg",)
    state = {key: torch.zeros_like(parameter, dtype=dtype) for key in keys}
    if dtype != parameter.dtype:
        state["master"] = parameter.detach().to(dtype)
    return state
