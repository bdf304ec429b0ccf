"""Muon against the SVD, against torch.optim.Muon, and against AdamW's contract. test_ranks.py has the sharded step."""

import copy
import math

import pytest
import torch

from support import TROUBLED, Troubled, column, config_of, events, identical, model_of, stored, train_here
from widthwise._src.trainer import build, optim
from widthwise._src.trainer.cost import muon_owners
from widthwise._src.trainer.optim.newton_schulz import orthogonalize

SHAPES = {"square": (16, 16), "tall": (48, 16), "wide": (16, 40), "fused": (32, 16), "table": (10, 16), "gain": (16,)}
MATRICES = ("square", "tall", "wide", "fused")
SPLITS = {"fused": (16, 8, 8)}


def weights(dtype=torch.float32):
    random = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=random).to(dtype).requires_grad_() for name, shape in SHAPES.items()}


def set_gradients(named, step):
    random = torch.Generator().manual_seed(step + 1)
    for weight in named.values():
        weight.grad = torch.randn(weight.shape, generator=random).to(weight.dtype)


def everything(optimizer):
    moments = [tensor for state in optimizer.state.values() for tensor in state.values()]
    return [tensor.detach().clone() for tensor in (*optimizer.parameters.values(), *moments)]


@pytest.mark.parametrize("shape", [(64, 64), (64, 192), (192, 64)])
def test_singular_values_go_to_about_one_and_the_vectors_stay(shape):
    u, _, v = torch.linalg.svd(torch.randn(shape, generator=torch.Generator().manual_seed(0)), full_matrices=False)
    values = torch.logspace(0, -2.5, 64)
    assert values.min() / values.norm() > 0.00102
    for size in (1e-8, 1.0, 1e8):
        inner = u.T @ orthogonalize((size * u * values @ v)[None])[0] @ v.T
        assert inner.diag().min() > 0.84 and inner.diag().max() < 1.16
        assert (inner - inner.diag().diag()).abs().max() < 1e-3


@pytest.mark.parametrize("rank", [0, 1, 2, 7, 96])
def test_bf16_rounding_does_not_make_the_iteration_diverge(rank):
    random = torch.Generator().manual_seed(rank)
    stack = torch.randn(40, 96, rank, generator=random) @ torch.randn(40, rank, 128, generator=random)
    stack[:20] = torch.linspace(0.1, 7, 20)[:, None, None] * bool(rank)  # equal entries all round the same way
    largest = torch.linalg.matrix_norm(orthogonalize(stack.bfloat16()).float(), 2)
    assert largest.max() < 1.25 and (largest.min() > 0.75 if rank else largest.max() == 0)


@pytest.mark.parametrize("nesterov", [True, False])
def test_it_is_torchs_muon_at_torchs_settings_and_torchs_adamw_on_the_rest(nesterov):
    ours, theirs, start = weights(), weights(), weights()
    classic = [(3.4445, -4.7750, 2.0315)] * 5
    muon = optim.Muon(
        ours.items(), MATRICES, 0.02, 0.95, 0.1, nesterov=nesterov, coefficients=classic, dtype=torch.bfloat16
    )
    references = [
        torch.optim.Muon([theirs[name] for name in MATRICES], lr=0.02, weight_decay=0.1, nesterov=nesterov),
        torch.optim.AdamW([theirs["table"]], 0.01, (0.9, 0.95), weight_decay=0.1),
        torch.optim.AdamW([theirs["gain"]], 0.01, (0.9, 0.95), weight_decay=0),
    ]
    for step in range(8):
        for named in (ours, theirs):
            set_gradients(named, step)
        for optimizer in (muon, *references):
            optimizer.step()
    for name in SHAPES:  # both round to bf16, in different places
        moved = (theirs[name] - start[name]).norm()
        assert (ours[name] - theirs[name]).norm() < (0.04 if name in MATRICES else 1e-4) * moved


@pytest.mark.parametrize("trace", [False, True])
def test_a_clipped_step_is_the_formula_with_each_part_of_a_fused_matrix_apart(trace):
    named = weights(torch.float64)
    muon = optim.Muon(named.items(), MATRICES, 0.05, 0.9, 0.2, splits=SPLITS, momentum_warmup=2)
    expected = {name: named[name].detach().clone() for name in MATRICES}
    momenta = dict.fromkeys(MATRICES, 0)
    for step, beta in enumerate((0.85, 0.875, 0.9, 0.9)):
        set_gradients(named, step)
        norm = math.hypot(*(weight.grad.norm() for weight in named.values()))
        muon.step(clip=1.0 + step, scale=0.5, trace=trace)
        for name in MATRICES:
            gradient = named[name].grad * (1.0 + step) / norm
            momenta[name] = beta * momenta[name] + (1 - beta) * gradient
            parts = []
            for part in ((1 - beta) * gradient + beta * momenta[name]).split(SPLITS.get(name, len(gradient))):
                u, s, v = torch.linalg.svd(part / (1.02 * part.norm()), full_matrices=False)
                for a, b, c in optim.muon.POLAR_EXPRESS:
                    s = a * s + b * s**3 + c * s**5
                parts.append(u * s @ v * max(1, len(part) / part.shape[1]) ** 0.5)
            expected[name] = (1 - 0.05 * 0.2) * expected[name] - 0.05 * torch.cat(parts)
            torch.testing.assert_close(named[name], expected[name])
            torch.testing.assert_close(muon.state[name], {"exp_avg": momenta[name]})
            assert muon.update_norms()[name] == pytest.approx(0.05 * torch.cat(parts).norm().item())


@pytest.mark.parametrize(
    ("name", "value", "stage"),
    [("tall", math.nan, "gradient"), ("tall", 1e30, "adaptive_delta"), ("table", 1e30, "squared_gradient")],
)
def test_a_refused_step_changes_nothing_in_either_part(name, value, stage):
    named = weights()
    muon = optim.Muon(named.items(), MATRICES)
    set_gradients(named, 0)
    muon.step()
    before, norms = everything(muon), muon.update_norms()
    named[name].grad[0, 0] = value
    with pytest.raises(optim.NonFiniteError) as raised:
        muon.step()
    assert (raised.value.name, raised.value.stage, muon.steps) == (name, stage, 1)
    assert all(map(torch.equal, before, everything(muon))) and muon.update_norms() == norms


def test_a_momentum_that_was_spoiled_from_outside_is_refused():
    named = weights()
    muon = optim.Muon(named.items(), MATRICES)
    set_gradients(named, 0)
    muon.step()
    muon.state["wide"]["exp_avg"][0, 0] = math.inf
    with pytest.raises(optim.NonFiniteError, match="wide"):
        muon.step()


def test_16_bit_weights_follow_fp32_ones():
    narrow = weights(torch.bfloat16)
    wide = {name: weight.detach().float().requires_grad_() for name, weight in narrow.items()}
    optimizers = [optim.Muon(named.items(), MATRICES, lr=1e-4) for named in (narrow, wide)]  # too small a step for bf16
    for step in range(3):
        set_gradients(narrow, step)
        for name, weight in wide.items():
            weight.grad = narrow[name].grad.float()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close({name: optimizers[0].state[name]["master"] for name in wide}, wide, atol=1e-6, rtol=0)


def test_a_saved_state_and_a_copy_go_on_bit_for_bit_and_adamws_state_is_refused():
    named = weights()
    first = optim.Muon(named.items(), MATRICES, splits=SPLITS)
    set_gradients(named, 0)
    first.step()
    again = {name: weight.detach().clone().requires_grad_() for name, weight in reversed(named.items())}
    loaded, copied = optim.Muon(again.items(), MATRICES, splits=SPLITS), copy.deepcopy(first)
    loaded.load_state_dict(first.state_dict())
    for optimizer in (first, loaded, copied):
        set_gradients(optimizer.parameters, 1)
        optimizer.step()
        assert all(map(torch.equal, everything(first), everything(optimizer)))
    only = [("square", named["square"])]
    adamw, muon = optim.AdamW(only), optim.Muon(only, ["square"])
    for one, other in ((adamw, muon), (muon, adamw)):
        with pytest.raises(optim.LayoutError, match="exp_avg_sq"):
            one.load_state_dict(other.state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"matrices": ["gain"]}, "trains matrices"),
        ({"matrices": ["absent"]}, "names no parameter"),
        ({"matrices": "tall"}, "collection of names"),
        ({"splits": {"fused": (16, 8)}}, "add up to its 32 rows"),
        ({"splits": {"table": (5, 5)}}, "splits names no"),
        ({"splits": {"fused": 3}}, "add up to its 32 rows"),
        ({"matrices": []}, "is empty"),
        ({"coefficients": (3.4, -4.8, 2.0)}, "a triple for each step"),
        ({"momentum": 1.0}, "momentum must"),
        ({"adamw_lr_mult": 0.0}, "lr must"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(optim.OptimizerError, match=message):
        optim.Muon(weights().items(), **({"matrices": MATRICES} | options))


@pytest.mark.parametrize(("replicas", "shards"), [(1, 1), (1, 3), (8, 8), (5, 1), (1, 512)])
def test_each_matrix_has_one_owner_and_the_work_is_even(replicas, shards):
    sizes = {"qkv": ((4096, 1024, 1024), 4096), "gate_up": ((11008, 11008), 4096), "down": ((4096,), 11008)}
    pieces = [
        piece for n in range(32) for name in sizes for piece in muon_owners.pieces_of(f"{n}.{name}", *sizes[name])
    ]
    by_round = [[own for replica in owned for own in replica] for owned in muon_owners.rounds(pieces, replicas, shards)]
    assert sorted(piece for owners in by_round for own in owners for piece in own) == sorted(pieces)
    assert all(muon_owners.elements_on(own, 0, 1) <= muon_owners.ROUND for owners in by_round for own in owners)
    work = [sum(piece.flops for own in rank for piece in own) for rank in zip(*by_round, strict=True)]
    assert max(work) - min(work) <= max(piece.flops for piece in pieces)
    assert all(sum(len(piece.rows_on(s, shards)) for s in range(shards)) == piece.rows for piece in pieces)


def test_the_rules_for_width_and_depth():
    def groups(*overrides):
        config = config_of("optim=muon", "model.width=128", "model.kv_group=2", *overrides)
        optimizer = build.build_optimizer(model_of(config), config)
        assert {name for name, state in optimizer.state.items() if "exp_avg_sq" not in state} == {
            name for name, weight in optimizer.parameters.items() if name.startswith("blocks.") and weight.ndim == 2
        }
        return {name: (g["lr"], g["weight_decay"]) for g in optimizer.param_groups for name in g["param_names"]}

    hidden, wide = "blocks.1.mlp.down.weight", groups()
    assert wide[hidden] == pytest.approx((0.02, 0.02)) and wide["head"] == pytest.approx((0.01, 0.02))
    assert wide["embedding"] == pytest.approx((0.06, 0.02 / 6))
    assert groups("model.tie_embeddings=true")["embedding"] == wide["head"]
    assert groups("model.depth=8", "model.base_depth=2")[hidden] == wide[hidden]
    assert groups("model.without=[hidden_lr]")[hidden][0] == 0.02 / 4
    assert groups("model.parametrization=standard")[hidden] == (0.02, 0.02)


def test_it_learns_faster_than_adamw_and_logs_update_ratios_and_the_noise_scale(tmp_path, text):
    options = ("train.steps=60", "log.layers_every=20")
    muon, adamw = (train_here(tmp_path / name, text, f"optim={name}", *options).folder for name in ("muon", "adamw"))
    assert muon.summary()["val_loss"] < adamw.summary()["val_loss"] - 0.1
    assert muon.metrics.rows()[-1].keys() == adamw.metrics.rows()[-1].keys()
    ratios = [value for key, value in muon.metrics.rows()[-1].items() if "update_ratio" in key]
    assert ratios and all(0 < ratio < 0.1 for ratio in ratios)


@pytest.mark.parametrize(
    "options",
    [("precision=bf16",), ("precision=fp16",), ("precision=fp8", "fp8.emulate=true"), ("ramp.schedule=[[0.5,9]]",)],
)
def test_other_precisions_and_a_ramp_follow_fp32(tmp_path, text, options):
    shared = ("optim=muon", "model.head_dim=16", "model.depth=1", "train.steps=12")
    plain, other = train_here(tmp_path / "a", text, *shared).folder, train_here(tmp_path / "b", text, *shared, *options)
    assert other.folder.summary()["val_loss"] == pytest.approx(plain.summary()["val_loss"], rel=0.03)
    assert not identical(stored(other.folder), stored(plain))


@pytest.mark.long
def test_a_spike_is_skipped_and_a_divergence_rewound(tmp_path, text):
    folder = train_here(tmp_path / "run", text, *TROUBLED, "optim=muon", kind=Troubled).folder
    assert 60 in [event["step"] for event in events(folder, "skip")] and len(events(folder, "rewind")) == 1
    assert folder.summary()["status"] == "finished" and column(folder, "train/loss")[150] < 1
