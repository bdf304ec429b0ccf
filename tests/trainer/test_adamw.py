import copy
import math
import random

import pytest
import torch
from torch import nn

from widthwise._src.trainer import optim
from widthwise._src.trainer.optim import AdamW
from widthwise._src.trainer.optim.ancestors import AdamL2, Momentum

RECIPE = {"lr": 0.1, "betas": (0.5, 0.5), "eps": 0.1, "weight_decay": 0.1}


def weight(values, grad=None, dtype=torch.float64):
    made = nn.Parameter(torch.tensor(values, dtype=dtype))
    made.grad = None if grad is None else torch.tensor(grad, dtype=dtype)
    return made


def near(tensor, values, tolerance=1e-6):
    return tensor.tolist() == pytest.approx(values, abs=tolerance)


def snapshot(optimizer):
    tensors = [*optimizer.parameters.values(), *(t for s in optimizer.state.values() for t in s.values())]
    return optimizer.steps, [t.detach().flatten().view(torch.uint8).tolist() for t in tensors]


@pytest.mark.parametrize("trace", [False, True])
def test_worked_example(trace):
    theta = weight([1, -2], [0.2, -0.4])
    optimizer = AdamW([("theta", theta)], no_decay=[], **RECIPE)
    optimizer.step(trace=trace)
    assert near(theta, [0.923333, -1.9])
    assert near(optimizer.state["theta"]["exp_avg"], [0.1, -0.2])
    assert near(optimizer.state["theta"]["exp_avg_sq"], [0.02, 0.08])
    if not trace:
        assert optimizer.report.trace is None
        return
    seen = optimizer.report.trace["theta"]
    optimizer.step()  # a later step must not reach into the trace
    assert near(seen.before, [1, -2]) and near(seen.gradient, [0.2, -0.4])
    assert near(seen.first_moment, [0.1, -0.2]) and near(seen.second_moment, [0.02, 0.08])
    assert near(seen.corrected_first_moment, [0.2, -0.4]) and near(seen.corrected_second_moment, [0.04, 0.16])
    assert near(seen.adaptive_delta, [0.066667, -0.08]) and near(seen.decay_delta, [0.01, -0.02])
    assert torch.equal(seen.after, seen.before - seen.adaptive_delta - seen.decay_delta)


def test_scale_leaves_the_stored_gradient_and_the_decay():
    theta = weight([1, -2], [0.8, -0.4])
    optimizer = AdamW([("theta", theta)], no_decay=[], **RECIPE)
    optimizer.step(scale=0.25, trace=True)
    assert near(optimizer.report.trace["theta"].gradient, [0.2, -0.1])
    assert near(optimizer.report.trace["theta"].decay_delta, [0.01, -0.02])
    optimizer.step(scale=0.25)
    optimizer.step(clip=0.1)
    assert theta.grad.tolist() == [0.8, -0.4]


def test_decay_groups():
    a, b = weight([3], [0]), weight([0.5], [0])
    AdamW([("a", a), ("b", b)], no_decay={"b"}, **RECIPE).step()
    assert near(a, [2.97], 1e-12) and b.item() == 0.5


def test_by_default_gains_and_biases_are_not_decayed_and_frozen_weights_are_left():
    model = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2), nn.Linear(2, 2).requires_grad_(False))
    before = copy.deepcopy(model.state_dict())
    optimizer = AdamW(model.named_parameters(), **RECIPE)
    (model(torch.ones(2)).sum() * 0).backward()
    optimizer.step()
    assert [name for name, value in model.state_dict().items() if not value.equal(before[name])] == ["0.weight"]


def descend(make, steps):
    point = weight([1, 1])
    optimizer, path = make([("point", point)]), []
    for _ in range(steps):
        optimizer.zero_grad()
        ((point[0] ** 2 + 4 * point[1] ** 2) / 2).backward()
        optimizer.step()
        path.append(point.tolist())
    return torch.tensor(path, dtype=torch.float64)


def test_quadratic_bowl():
    path = descend(lambda named: AdamW(named, no_decay=[], **RECIPE), 200)
    expected = [0.899091, 0.892439, 0.799889, 0.786278, 0.702629, 0.681677, 0.607580, 0.578823]
    assert near(path[:4].flatten(), expected)
    assert (path[-1, 0] ** 2 + 4 * path[-1, 1] ** 2) / 2 < 1e-12
    assert torch.equal(path, descend(lambda named: AdamW(named, no_decay=[], **RECIPE), 200))


def test_quadratic_bowl_with_sgd():
    path = descend(lambda named: Momentum(named, lr=0.1, betas=(0, 0)), 4)
    assert near(path.flatten(), [0.9, 0.6, 0.81, 0.36, 0.729, 0.216, 0.6561, 0.1296])


@pytest.mark.parametrize("seed", range(6))
def test_agrees_with_pytorch_in_float64_in_any_order(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    settings = {"betas": (rng.random(), rng.random()), "eps": 10 ** rng.uniform(-10, -2), "weight_decay": 0.2}
    shapes = {"big": (600, 500), "conv": (4, 3, 2, 2), "gain": (7,), "scalar": (), "empty": (0, 3)}
    start = {name: torch.randn(shape, dtype=torch.float64) for name, shape in shapes.items()}
    start["conv"] = start["conv"].to(memory_format=torch.channels_last)
    ours, shuffled, theirs = ({n: nn.Parameter(v.clone()) for n, v in start.items()} for _ in range(3))
    optimizers = [AdamW(pairs, **settings) for pairs in (ours.items(), rng.sample(list(shuffled.items()), 5))]
    groups = [{"params": [p], "weight_decay": 0.2 * (p.ndim > 1)} for p in theirs.values()]
    reference = torch.optim.AdamW(groups, **settings)
    for step in range(8):
        lr, clip = 10 ** rng.uniform(-4, -1), rng.choice([1.0, 1e6])
        grads = {name: torch.randn_like(value) for name, value in start.items()}
        norm = math.sqrt(sum(grad.square().sum() for grad in grads.values()))
        for name, grad in grads.items():
            ours[name].grad, shuffled[name].grad, theirs[name].grad = grad, grad, grad * min(1, clip / norm)
        for optimizer in optimizers:
            optimizer.step(lr=lr, clip=clip, trace=step == 3)
        for group in reference.param_groups:
            group["lr"] = lr
        reference.step()
    for name in start:
        torch.testing.assert_close(ours[name], theirs[name], rtol=1e-11, atol=1e-11)
        assert torch.equal(ours[name], shuffled[name])
    assert {group["lr"] for group in optimizers[0].param_groups} == {1e-3}


@pytest.mark.parametrize(
    ("names", "groups", "error"),
    [
        (["a", ""], {}, optim.EmptyNameError),
        (["a", "b"], {"no_decay": [""]}, optim.EmptyNameError),
        (["a", "a"], {}, optim.DuplicateNameError),
        (["a", "b"], {"no_decay": ["a", "a"]}, optim.DuplicateNameError),
        (["a", "b"], {"decay": ["a", "b"], "no_decay": ["b"]}, optim.OverlapError),
        (["a", "b"], {"decay": ["a"], "no_decay": []}, optim.MissingNameError),
        (["a", "b"], {"no_decay": ["c"]}, optim.ExtraNameError),
        (["a", "b"], {"no_decay": "ab"}, optim.PartitionError),
    ],
)
def test_groups_must_partition_the_names(names, groups, error):
    with pytest.raises(error):
        AdamW([(name, weight([1])) for name in names], **groups)


@pytest.mark.parametrize(
    "bad",
    [
        *({"lr": lr} for lr in (0, -1, math.inf, math.nan)),
        *({"betas": betas} for betas in ((1, 0.5), (0.5, 1), (-0.1, 0.5), (0.5, math.nan))),
        *({"eps": eps} for eps in (0, math.inf)),
        {"weight_decay": -0.1},
        {"lr": 10, "weight_decay": 0.1},
        {"lr": 1e-200, "weight_decay": 1e-200},
    ],
)
def test_bad_hyperparameters(bad):
    with pytest.raises(optim.HyperparameterError):
        AdamW([("a", weight([[1]]))], **bad)


@pytest.mark.parametrize("bad", [{"lr": 0}, {"lr": 10.0}, {"lr": math.nan}, {"scale": 1.5}, {"clip": 0}])
def test_a_scheduled_rate_is_checked_before_state_is_read(bad):
    optimizer = AdamW([("a", weight([[1]], [[1]]))])
    optimizer.state = None
    with pytest.raises(optim.HyperparameterError):
        optimizer.step(**bad)


@pytest.mark.parametrize(("size", "clip"), [(1e30, 1.0), (1e37, 1e-3), (1e18, 1e-25), (1e-30, 1e-32)])
def test_clipping_at_the_ends_of_the_range(size, clip):
    theta = weight([0, 0], [3 * size, -4 * size], torch.float32)
    optimizer = AdamW([("theta", theta)])
    optimizer.step(clip=clip, trace=True)
    assert optimizer.report.grad_norm == pytest.approx(5 * size, rel=1e-6, abs=0)
    assert near(optimizer.report.trace["theta"].gradient.double() / clip, [0.6, -0.8])


def test_a_clip_that_rounds_to_zero_is_refused():
    optimizer = AdamW([("theta", weight([0, 0], [3e30, 4e30], torch.float32))])
    with pytest.raises(optim.ClipUnderflowError):
        optimizer.step(clip=1e-50)


def put(tensor, value):
    tensor.detach()[1] = value


def resize(optimizer, z):
    z.data, z.grad = torch.ones(3), None


FAULTS = [
    (lambda o, z: put(z.grad, math.nan), {}, optim.NonFiniteError, "gradient"),
    (lambda o, z: put(z.grad, -math.inf), {"clip": 1}, optim.NonFiniteError, "gradient"),
    (lambda o, z: put(z.grad, 1e30), {}, optim.NonFiniteError, "squared_gradient"),
    (lambda o, z: put(o.state["z"]["exp_avg"], math.inf), {}, optim.NonFiniteError, "first_moment"),
    (lambda o, z: put(o.state["z"]["exp_avg_sq"], 3e38), {}, optim.NonFiniteError, "corrected_second_moment"),
    (lambda o, z: put(o.state["z"]["exp_avg_sq"], -9.0), {}, optim.NonFiniteError, "adaptive_delta"),
    (lambda o, z: put(z, -3e38), {"lr": 1e38}, optim.NonFiniteError, "after"),
    (lambda o, z: put(z.data, math.nan), {}, optim.NonFiniteError, "before"),
    (lambda o, z: setattr(z, "grad", None), {}, optim.MissingGradientError, "gradient"),
    (lambda o, z: setattr(z, "grad", z.grad.to_sparse()), {}, optim.LayoutError, "gradient"),
    (resize, {}, optim.LayoutError, "parameter"),
]


@pytest.mark.parametrize(("harm", "options", "error", "stage"), FAULTS)
def test_a_faulty_step_changes_nothing(harm, options, error, stage):
    a, z = (weight([1, 2], [0.5, 0.5], torch.float32) for _ in range(2))
    optimizer = AdamW([("a", a), ("z", z)], weight_decay=0)
    optimizer.step()
    harm(optimizer, z)
    before = snapshot(optimizer)
    with pytest.raises(error, match=f"z: .*{stage}") as raised:
        optimizer.step(**options)
    assert (raised.value.name, raised.value.stage) == ("z", stage)
    assert snapshot(optimizer) == before


def test_a_changed_name_set_is_refused():
    optimizer = AdamW([("a", weight([1], [1]))])
    with pytest.raises(optim.NameSetError, match="b"):
        optimizer.load_state_dict(AdamW([("b", weight([1]))]).state_dict())
    with pytest.raises(optim.LayoutError):
        optimizer.load_state_dict(AdamW([("a", weight([1, 2]))]).state_dict())
    optimizer.add_param_group({"params": [("late", weight([1], [1]))]})
    with pytest.raises(optim.NameSetError, match="late"):
        optimizer.step()
    assert optimizer.steps == 0


@pytest.mark.parametrize("trace", [False, True])
def test_a_commit_is_in_place_and_invalidates_old_graphs(trace):
    theta = weight([1, 2], [1, 1])
    address, stale = theta.data_ptr(), (theta**2).sum()
    AdamW([("theta", theta)]).step(trace=trace)
    assert theta.data_ptr() == address
    with pytest.raises(RuntimeError, match="inplace"):
        stale.backward()


def test_state_dict_deepcopy_and_pytorch_schedulers():
    first = AdamW([("a", weight([1], [1])), ("b", weight([[2]], [[3]]))], lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(first, 0.5)
    first.step()
    scheduler.step()
    second = AdamW([(n, weight(p.tolist(), p.grad.tolist())) for n, p in reversed(first.parameters.items())])
    second.load_state_dict(first.state_dict())
    for optimizer in (first, second):
        optimizer.step()
    assert snapshot(first) == snapshot(second) == snapshot(copy.deepcopy(first))
    assert second.report.rates == {"a": 0.05, "b": 0.05}


def test_small_updates_add_up_in_a_bf16_parameter():
    theta = weight([1], [1], torch.bfloat16)
    optimizer = AdamW([("theta", theta)], lr=1e-5)
    for _ in range(100):
        optimizer.step()
    assert near(optimizer.state["theta"]["master"], [0.999], 1e-5)
    for _ in range(300):
        optimizer.step()
    assert theta.item() == 0.99609375


def test_the_ancestors_match_pytorch():
    momentum = descend(lambda named: Momentum(named, lr=0.05, betas=(0.9, 0)), 20)
    torch.testing.assert_close(momentum, descend(lambda named: torch.optim.SGD(named, 0.05, 0.9), 20))
    coupled = descend(lambda named: AdamL2(named, no_decay=[], **RECIPE), 20)
    torch.testing.assert_close(coupled, descend(lambda named: torch.optim.Adam(named, **RECIPE), 20))


def test_update_norms_are_those_of_the_trace():
    optimizer = AdamW([("a", weight([[1, 2]], [[3, -1]]))])
    for lr in (0.1, 0.02):
        optimizer.step(lr=lr, clip=1, trace=True)
    assert optimizer.update_norms()["a"] == pytest.approx(optimizer.report.trace["a"].adaptive_delta.norm().item())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_giving_up_the_gradients_takes_the_same_clipped_step(dtype):
    torch.manual_seed(0)
    ours = torch.randn(300, 70, dtype=dtype, requires_grad=True)
    theirs = ours.detach().clone().requires_grad_()
    optimizer, reference = AdamW([("w", ours)]), torch.optim.AdamW([theirs], betas=(0.9, 0.95), weight_decay=0.1)
    for size in (1e3, 1e6, 1e-2):  # the last is under the clip
        ours.grad = size * torch.randn_like(ours)
        theirs.grad = ours.grad / 1024 / max(1, ours.grad.norm() / 1024)
        optimizer.step(clip=1.0, scale=1 / 1024, keep_gradients=False)
        reference.step()
    tolerance = 100 * torch.finfo(dtype).eps
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)
    torch.testing.assert_close(
        optimizer.state["w"]["exp_avg"], reference.state[theirs]["exp_avg"], atol=1e-9, rtol=1e-4
    )


def test_each_group_follows_its_own_rule_and_a_fault_in_one_changes_none():
    torch.manual_seed(0)
    ours = {name: torch.randn(5, 3, requires_grad=True) for name in "ab"}
    a, b = (weight.detach().clone().requires_grad_() for weight in ours.values())
    optimizer = AdamW(ours.items(), 0.1, weight_decay=0, rules={"b": Momentum})
    references = (torch.optim.AdamW([a], 0.1, (0.9, 0.95), weight_decay=0), torch.optim.SGD([b], 0.1, momentum=0.9))
    assert len(optimizer.param_groups) == 2
    for _ in range(3):
        ours["a"].grad = ours["b"].grad = a.grad = b.grad = torch.randn(5, 3)
        for one in (optimizer, *references):
            one.step()
    torch.testing.assert_close(list(ours.values()), [a, b])
    optimizer.state["b"]["exp_avg"][0, 0] = math.inf
    before = snapshot(optimizer)
    with pytest.raises(optim.NonFiniteError):
        optimizer.step()
    assert snapshot(optimizer) == before
