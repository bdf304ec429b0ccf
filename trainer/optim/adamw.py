"""AdamW whose step is all or nothing, on plain tensors and on FSDP2's sharded ones."""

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
        """Every stage of one parameter's step. It writes nothing."""

    def delta(self, slot: Slot, hyper: Hyper, step: int) -> Tensor:
        """The last step's change without its decay, from the state that it left."""


@dataclass(frozen=True)
class Report:
    """What the last committed step did."""

    rates: dict[str, float]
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
        self._arithmetic = {torch.promote_types(dtype, torch.float32) for dtype in self._dtypes.values()}
        checks.check_hyper(Hyper(lr, *betas, eps, weight_decay), self._arithmetic)

        members = defaultdict(list)
        for name, parameter in self.parameters.items():
            own = factors.get(name, Factors())
            own = own._replace(weight_decay=0.0) if name in undecayed else own
            members[own, self._rules.get(name), self._has_second_moment(name)].append((name, parameter))
        groups = [
            {
                "params": pairs,
                "lr": lr * own.lr,
                "lr_factor": own.lr,
                "weight_decay": weight_decay * own.weight_decay,
                "eps": eps * own.eps,
            }
            for (own, *_), pairs in members.items()
        ]
        super().__init__(groups, {"lr": lr, "betas": tuple(betas), "eps": eps, "weight_decay": weight_decay})
        self._hypers(None)

        self.state: dict[str, dict[str, Tensor]] = {  # type: ignore[assignment]
            name: _fresh_state(parameter, self._has_second_moment(name)) for name, parameter in self.parameters.items()
        }
        self.steps = 0
        self.report: Report | None = None
        self._spread = Spread(self.parameters.values())
        self._known_tame = {name: self._stamp(name) for name in self.parameters}

    @torch.no_grad()
    def survey(self, extra: Tensor | None = None) -> GradientStatistics:
        """Measure the gradients, to judge them before `step`. `extra` is summed over ranks in passing."""
        held = {
            name: id(parameter)
            for group in self.param_groups
            for name, parameter in zip(group.get("param_names", ()), group["params"], strict=False)
        }
        own = {name: id(parameter) for name, parameter in self.parameters.items()}
        counted = sum(len(group["params"]) for group in self.param_groups)
        if held != own or counted != len(own) or self.state.keys() != own.keys():
            changed = {name for name, _ in held.items() ^ own.items()} | (self.state.keys() ^ own.keys())
            raise NameSetError(f"the parameters changed after the optimizer was built: {sorted(changed)}")
        flags = [
            layout_flag(parameter, self.state[name]["exp_avg"], self._dtypes[name])
            for name, parameter in self.parameters.items()
        ]
        # Moments that only a tame step has written need not be read again.
        unverified = [
            name for name in own if self._rule_of(name).fused and self._known_tame.get(name) != self._stamp(name)
        ]
        return gather_statistics(self._slots(), flags, unverified, self._spread, extra)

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
        `self.report.trace`. `survey` is that of these same gradients, if the caller has taken it. With
        `keep_gradients=False` a step that commits may overwrite the stored gradients, which is faster.
        """
        hypers = self._hypers(lr)
        checks.check_transform(scale, clip)
        with torch.enable_grad():
            result = closure() if closure else None
        with torch.no_grad():
            survey = survey or self.survey()
            survey.require_finite()
            slots = self._slots()
            narrowest = min(self._arithmetic, key=lambda dtype: dtype.itemsize)
            transform = choose_transform(
                survey, scale, clip, narrowest, lambda: max(gradient_peaks(slots, self._spread))
            )
            # The proof is for AdamW's own rule. Every other parameter's step is tried first.
            bounded = self._provably_finite(survey, transform, hypers)
            proven = {name for name in slots if bounded and self._rule_of(name).fused}
            traces = self._update(slots, transform, hypers, proven, trace, keep_gradients)
        # The fused kernel does not do this itself, and a stale graph must refuse to run backward.
        written = [t for name, p in self.parameters.items() for t in (p, *self.state[name].values())]
        torch.autograd.graph.increment_version(written + [slot.value for slot in slots.values()])
        self.steps += 1
        self._known_tame = {name: self._stamp(name) for name in proven}
        rates = {name: hyper.lr for name, hyper in hypers.items()}
        self.report = Report(rates, survey.grad_norm * scale, transform.clipped, traces if trace else None)
        return result

    @staticmethod
    def delta(slot: Slot, hyper: Hyper, step: int) -> Tensor:
        """The last step's adaptive delta, from the moments that it left."""
        spread = (slot.second / (1 - hyper.beta2**step)).sqrt_().add_(hyper.eps)
        return slot.first.div(spread).mul_(hyper.lr / (1 - hyper.beta1**step))

    @torch.no_grad()
    def update_norms(self) -> dict[str, float]:
        """The size of the last step's adaptive delta, by parameter. All ranks must call it together."""
        if self.report is None:
            raise OptimizerError("there has been no step")
        hypers = {name: hyper._replace(lr=self.report.rates[name]) for name, hyper in self._hypers(None).items()}
        squares = [self._squared_delta(name, slot, hypers[name]) for name, slot in self._slots().items()]
        sums = self._spread.sum(torch.cat(squares) * self._spread.shares)
        return {name: total**0.5 for name, total in zip(self.parameters, sums, strict=True)}

    def _squared_delta(self, name: str, slot: Slot, hyper: Hyper) -> Tensor:
        return squared_norms([self._rule_of(name).delta(slot, hyper, self.steps)], self._spread.device)

    def _has_second_moment(self, name: str) -> bool:
        return True

    def _rule_of(self, name: str) -> UpdateRule:
        return self._rules.get(name, self)

    def _hypers(self, lr: float | None) -> dict[str, Hyper]:
        hypers = {}
        for group in self.param_groups:
            rate = float(group["lr"] if lr is None else lr * group.get("lr_factor", 1.0))
            beta1, beta2 = group["betas"]
            hyper = Hyper(rate, beta1, beta2, group["eps"], group["weight_decay"])
            checks.check_hyper(hyper, self._arithmetic)
            hypers.update(dict.fromkeys(group.get("param_names", ()), hyper))
        return hypers

    def _slots(self) -> dict[str, Slot]:
        slots = {}
        for name, p in self.parameters.items():
            state = self.state[name]
            # A missing gradient is reported by the survey, on all ranks at once.
            value, grad, first = map(local, (p, p if p.grad is None else p.grad, state["exp_avg"]))
            second = local(state["exp_avg_sq"]) if self._has_second_moment(name) else first.new_empty(0)
            slots[name] = Slot(value, grad, first, second, local(state["master"]) if "master" in state else None)
        return slots

    def _stamp(self, name: str) -> list[tuple[int, int, int]]:
        return [(id(t), t._version, local(t)._version) for t in self.state[name].values()]

    def _provably_finite(self, survey: GradientStatistics, transform: Transform, hypers: dict[str, Hyper]) -> bool:
        """Whether the norms alone rule out a non-finite value. This holds for nearly every real step."""
        return (
            survey.tame_moments
            and transform.divisor == 1
            and survey.grad_norm * transform.scale <= TAME
            and sum(survey.weight_norms.values()) <= TAME
            and all(dtype.itemsize >= 4 for dtype in self._dtypes.values())
            and all(hyper.cannot_overflow(self.steps + 1) for hyper in set(hypers.values()))
        )

    def _stages(self, name: str, slot: Slot, transform: Transform, hyper: Hyper) -> Trace:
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
        if unproven := {name: slot for name, slot in slots.items() if name not in proven}:
            self._rehearse(unproven, transform, hypers)
        return self._commit(slots, transform, hypers, set() if trace else proven, trace, keep_gradients)

    def _rehearse(self, slots: dict[str, Slot], transform: Transform, hypers: dict[str, Hyper]) -> None:
        """Compute the step one parameter at a time, keeping only whether each stage was finite."""
        faults = [
            self._stages(name, slot, transform, hypers[name]).faults(slot.value.dtype).to(self._spread.device)
            for name, slot in slots.items()
        ]
        for index, fault in enumerate(self._spread.sum(torch.cat(faults).double())):
            if fault:
                parameter, stage = divmod(index, len(STAGES))
                raise NonFiniteError(list(slots)[parameter], STAGES[stage])

    def _commit(
        self,
        slots: dict[str, Slot],
        transform: Transform,
        hypers: dict[str, Hyper],
        fused: Collection[str],
        trace: bool,
        keep_gradients: bool,
    ) -> dict[str, Trace]:
        traces = {}
        batches = defaultdict(list)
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
        groups = [{**group, "params": list(group["param_names"])} for group in self.param_groups]
        state = {name: dict(tensors) for name, tensors in self.state.items()}
        return {"version": STATE_VERSION, "steps": self.steps, "state": state, "param_groups": groups}

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get("version") != STATE_VERSION:
            raise OptimizerError(f"not a state of this optimizer, version {STATE_VERSION}")
        saved, steps = state_dict["state"], int(state_dict["steps"])
        if differing := sorted(saved.keys() ^ self.state.keys()):
            raise NameSetError(f"the saved state and the optimizer differ in {differing}")
        settings = {tuple(group["params"]): group for group in state_dict["param_groups"]}
        if settings.keys() != {tuple(group["param_names"]) for group in self.param_groups}:
            raise NameSetError("the saved state has other decay groups or factors than the optimizer")
        for name, tensors in self.state.items():
            if ("exp_avg_sq" in saved[name]) != ("exp_avg_sq" in tensors):  # one of the two is Muon's
                raise LayoutError(name, "exp_avg_sq")
            for key, tensor in tensors.items():
                if key not in saved[name] or local(saved[name][key]).shape != local(tensor).shape:
                    raise LayoutError(name, key)
        for name, tensors in self.state.items():
            for key, tensor in tensors.items():
                local(tensor).copy_(local(saved[name][key]))
        for group in self.param_groups:
            group.update(settings[tuple(group["param_names"])], params=group["params"])
        self.steps = steps

    def __getstate__(self) -> dict[str, Any]:
        """Keep this class's own fields in a `copy.deepcopy`."""
        own = ("parameters", "steps", "report", "_dtypes", "_arithmetic", "_spread", "_rules")
        return {**super().__getstate__(), **{key: getattr(self, key) for key in own}, "_known_tame": {}}


def _fresh_state(parameter: Tensor, second_moment: bool) -> dict[str, Tensor]:
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    keys = ("exp_avg", "exp_avg_sq") if second_moment else ("exp_avg",)
    state = {key: torch.zeros_like(parameter, dtype=dtype) for key in keys}
    if dtype != parameter.dtype:
        state["master"] = parameter.detach().to(dtype)
    return state
