"""The parts of experiment=fast: branches that start at zero, and Muon's even neurons."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F

from support import column, config_of, events, model_of, train_here, widthwise
from widthwise.trainer.optim import Muon


def test_with_zero_init_every_block_starts_as_the_identity():
    model = model_of(config_of("model.zero_init=true"))
    tokens = torch.arange(32)[None]
    without_blocks = F.rms_norm(model.embedding[tokens], (32,), eps=1e-5) @ model.head[:257].T
    torch.testing.assert_close(model(tokens), without_blocks)
    assert model.blocks[0].mlp.gate_up.weight.std() > 0.1


@pytest.mark.parametrize("size", [(48, 16), (16, 48), (16, 16)])
@pytest.mark.parametrize("trace", [False, True])
def test_normalized_muon_gives_each_neuron_one_size_in_muons_direction(size, trace):
    torch.manual_seed(0)
    axis = 1 if size[0] >= size[1] else 0
    gradient = torch.randn(size) * torch.logspace(-1, 1, max(size)).unsqueeze(axis)
    updates = []
    for normalize in (False, True):
        weight = torch.zeros(size, requires_grad=True)
        optimizer = copy.deepcopy(Muon([("w", weight)], ["w"], lr=1.0, normalize=normalize))
        optimizer.parameters["w"].grad = gradient
        optimizer.step(trace=trace)
        updates.append(optimizer.parameters["w"].detach())
    plain, even = updates
    torch.testing.assert_close(even, F.normalize(plain, dim=axis) * plain.norm() / math.sqrt(max(size)))


@pytest.mark.parametrize(
    "words", [(), ("model.tie_embeddings=true",), ("precision=fp8", "fp8.emulate=true", "fp8.scaling=delayed")]
)
def test_the_first_steps_zero_gradients_disturb_nothing(tmp_path, text, words):
    trainer = train_here(tmp_path / "run", text, "experiment=fast_small", "log.layers_every=1", *words)
    losses = column(trainer.folder, "train/loss")
    assert losses[20] < 0.7 * losses[1] and trainer.progress.updates == 20 and not events(trainer.folder, "spike")
    assert trainer.model.blocks[0].attention.out.weight.abs().min() > 0


@pytest.mark.long
def test_the_recipe_passes_the_coordinate_check(tmp_path, text):
    words = (f"data.train={text}", f"run.root={tmp_path}", "coord_check.widths=[64,128,192,256]", "wandb.mode=disabled")
    assert widthwise("coord-check", "experiment=fast", *words)[0]["passed"]


@pytest.mark.parametrize("experiment", ["fast", "fast_small"])
def test_adamw_takes_the_place_of_the_recipes_optimizer(experiment):
    assert config_of(f"experiment={experiment}", "optim=adamw").optim == config_of().optim


def test_a_cooldown_of_a_run_that_has_cooled_says_so(tmp_path, text, in_process):
    run = train_here(tmp_path / "run", text, "experiment=fast", "checkpoint.every=5").folder.path
    assert "already fallen" in widthwise("branch", run, "--cooldown")[1]
    assert "already fallen" not in widthwise("branch", run, "--cooldown", "--step", 15)[1]
