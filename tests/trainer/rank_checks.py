"""Run on real ranks by test_ranks.py: `rank_checks.py RANKS DEVICE TEXT FOLDER RUNS DOCUMENTS CHATS`.

Each check compares the sharded result with one process's, which every rank computes for itself.
"""

import json
import math
import sys
import zlib
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from support import TROUBLED, Troubled, config_of, model_of, new_run, stored, train_here
from widthwise._src.launch.config.request import Request
from widthwise._src.launch.tools.export.export import export
from widthwise._src.model.loss import IGNORE
from widthwise._src.trainer import build, evaluate, optim
from widthwise._src.trainer.batch.gradient_norms import NormProbe
from widthwise._src.trainer.checkpoint import pretrained
from widthwise._src.trainer.cost import muon_owners
from widthwise._src.trainer.data.loading.batches import Batch, Sequences
from widthwise._src.trainer.data.tokens.prepare import prepare
from widthwise._src.trainer.health.diagnostics import worst_sequences
from widthwise._src.trainer.loop import Trainer
from widthwise._src.trainer.optim.shards import local
from widthwise._src.trainer.parallel import fsdp
from widthwise._src.trainer.parallel.world import World, join
from widthwise._src.trainer.run.folder import RunFolder
from widthwise._src.trainer.step import accumulate, measure

ranks, device, text, root = int(sys.argv[1]), sys.argv[2], sys.argv[3], Path(sys.argv[4])
HERE = (f"launch.nproc={ranks}", f"launch.device={device}", "compile=false")
EACH_PASS = ("parallel.reshard_after_backward=true", "parallel.reduce_each_micro_batch=true")
# By default, a model this small is gathered and reduced once a step.
LAYOUTS = [(), ("parallel.reshard_after_forward=true", *EACH_PASS), ("parallel.sharding=replicated",)]
if ranks == 4:
    HYBRID = ("parallel.sharding=hybrid", "parallel.shard_size=2")
    LAYOUTS[0] = (*HYBRID, "parallel.reshard_after_forward=true", "model.tie_embeddings=false")
    LAYOUTS.append((*HYBRID, "parallel.reduce_each_micro_batch=true", "parallel.activation_checkpointing=selective"))
world = join(config_of(*HERE).launch)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).cpu()


def uneven_batches_give_the_mean_over_scored_tokens(*layout):
    options = ("model.seq_len=64", "model.qk_norm=true", "parallel.activation_checkpointing=true")
    options += tuple(word for word in layout if word.startswith("model."))
    config = config_of(*HERE, *options, *layout)
    model, alone = model_of(config, world), model_of(config_of(*options))
    assert list(model.state_dict()) == list(alone.state_dict()) == list(dict(model.named_parameters()))
    for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
        assert torch.equal(whole(ours), theirs)
    optimizer = build.build_optimizer(model, config)
    random = torch.Generator().manual_seed(1)
    tokens, targets = torch.randint(257, (2, 4 * ranks, 64), generator=random)
    targets[torch.arange(64) >= torch.tensor([1, 7, 30, 64] + [0] * (4 * ranks - 4))[:, None]] = IGNORE
    expected = F.cross_entropy(alone(tokens).transpose(1, 2), targets, reduction="sum") / 102
    expected.backward()
    for passes in (1, 2, 4):
        mine = torch.randperm(4 * ranks, generator=random)[world.rank :: ranks]
        batch = Batch(tokens[mine].view(passes, -1, 64), targets[mine].view(passes, -1, 64))
        optimizer.zero_grad()
        found = measure(optimizer, accumulate(model, batch.to(world.device), world))
        assert found.loss == pytest.approx(expected.item(), abs=1e-5)
        for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
            torch.testing.assert_close(whole(ours.grad), theirs.grad, atol=1e-5, rtol=1e-5)


def the_norm_probe_sees_each_part_of_the_batch(*layout):
    options = ("model.tie_embeddings=true", "parallel.activation_checkpointing=true")
    options += tuple(word for word in layout if word.startswith("model."))
    config, plain = config_of(*HERE, *options, *layout), config_of(*options)
    tokens, targets = torch.randint(257, (2, 2 * ranks, 3, 32), generator=torch.Generator().manual_seed(1))
    targets[0, 1:] = IGNORE
    readings = []
    for settings, place, mine in ((config, world, slice(world.rank, None, ranks)), (plain, World(), slice(None))):
        model, batch = model_of(settings, place), Batch(tokens[mine], targets[mine]).to(place.device)
        optimizer = build.build_optimizer(model, settings)
        accumulate(model, batch, place)
        optimizer.step(lr=1e-9)  # for the second moments
        optimizer.zero_grad()
        probe = NormProbe(model, optimizer, place)
        with probe.watching((batch.targets != IGNORE).sum(dim=(1, 2)), preconditioned=True):
            losses = accumulate(model, batch, place)
        found = measure(optimizer, losses, extra=probe.sums())
        readings.append([term for sample in probe.samples(found.extra, found.grad_norm) for term in sample])
    assert readings[0] == pytest.approx(readings[1], rel=1e-3)


def small_blocks_share_their_collectives(*layout):
    layout = ("model.depth=7", *layout)
    model = model_of(config_of(*HERE, *layout), world)
    units = [id(fully_shard.state(block)) for block in model.blocks]
    assert [units.index(unit) for unit in units] == [0, 0, 2, 2, 4, 4, 6]
    uneven_batches_give_the_mean_over_scored_tokens(*layout)
    the_norm_probe_sees_each_part_of_the_batch(*layout)


def the_optimizer_is_one_optimizer(*layout):
    config = config_of(*HERE, *layout)
    table = model_of(config, world).embedding  # 10,240 entries, laid out as the trainer lays them
    optimizer = optim.AdamW([("table", table)])
    ones = (torch.arange(10_240, device=world.device) < 10_000).float().view(320, 32)
    table.grad = torch.distributed.tensor.distribute_tensor(ones, table.device_mesh, table.placements)
    reference = whole(table.detach()).clone().requires_grad_()
    reference.grad = ones.cpu() / 100
    optimizer.step(clip=1.0)
    torch.optim.AdamW([reference], betas=(0.9, 0.95), weight_decay=0.1).step()
    torch.testing.assert_close(whole(table), reference)
    assert optimizer.report.grad_norm == pytest.approx(100)
    assert whole(optimizer.state["table"]["exp_avg"]).norm().item() / 0.1 == pytest.approx(1, rel=1e-4)

    before = [local(t).clone() for t in (table, *optimizer.state["table"].values())]
    for value, stage in ((math.nan, "gradient"), (1e30, "squared_gradient"), (None, "gradient")):
        if world.rank == 1 and value is None:
            table.grad = None
        elif world.rank == 1:
            local(table.grad)[0, 0] = value
        with pytest.raises(optim.OptimizerError) as raised:
            optimizer.step()
        assert raised.value.stage == stage and optimizer.steps == 1
        assert all(map(torch.equal, before, map(local, (table, *optimizer.state["table"].values()))))


def muon_orthogonalizes_each_matrix_once_and_is_one_optimizer(*layout):
    options = ("optim=muon", "model.kv_group=2", "model.depth=1")
    configs = config_of(*HERE, *options, *layout), config_of(*options, *(w for w in layout if w.startswith("model.")))
    table = model_of(configs[0], world).embedding

    def laid_out(tensor):
        return torch.distributed.tensor.distribute_tensor(tensor.to(world.device), table.device_mesh, table.placements)

    with mock.patch.object(muon_owners, "ROUND", 2000):  # several rounds, in which some ranks own nothing
        sharded = build.build_optimizer(model_of(configs[0], world), configs[0])
    alone, random = build.build_optimizer(model_of(configs[1]), configs[1]), torch.Generator().manual_seed(1)
    # Here the last ranks hold no row at all.
    in_fp32 = partial(optim.Muon, dtype=torch.float32)  # a GPU's default is bf16, which is 6% off
    few = [in_fp32([("few", lay(torch.ones(2, 5)).requires_grad_())], ["few"]) for lay in (laid_out, torch.clone)]
    for ours, theirs, pieces in ((sharded, alone, 7), (*few, 1)):
        for trace in (False, True, False):
            for name, weight in theirs.parameters.items():
                weight.grad = torch.randn(weight.shape, generator=random)
                ours.parameters[name].grad = laid_out(weight.grad.clone())
            with mock.patch.object(optim.muon, "orthogonalize", wraps=optim.muon.orthogonalize) as called:
                ours.step(clip=1.0, trace=trace)
            theirs.step(clip=1.0)
            own = sum(len(call.args[0]) for call in called.call_args_list)
            assert sum(map(int, world.gather_bytes(str(own).encode()))) == pieces
            assert ours.update_norms() == pytest.approx(theirs.update_norms(), rel=1e-2 if device == "cuda" else 1e-4)
        for name, weight in theirs.parameters.items():
            torch.testing.assert_close(
                whole(ours.parameters[name]), weight, atol=1e-5 if device == "cpu" else 5e-3, rtol=0
            )
            assert local(ours.state[name]["exp_avg"]).shape == local(ours.parameters[name]).shape

    before = [local(weight).clone() for weight in sharded.parameters.values()]
    gradient = sharded.parameters["blocks.0.mlp.down.weight"].grad
    if 0 in fsdp.held_rows(gradient):
        local(gradient)[0, 0] = 1e30
    with pytest.raises(optim.NonFiniteError, match="down"):
        sharded.step()
    assert all(map(torch.equal, before, map(local, sharded.parameters.values())))


def split_sequences_give_one_ranks_gradients_noise_and_samples(degree, source, *layout):
    options = ("model.seq_len=256", "model.kv_group=2", "train.batch_size=5", "eval.tokens=700")
    # FlexAttention takes no head under 16.
    options += ("model.width=128", "model.head_dim=16") if device == "cuda" else ("model.width=64",)
    options += ("train.micro_batch_size=2", "eval.sample_tokens=8", "noise.preconditioned=true", "noise.every=1")
    options += tuple(word for word in layout if word.startswith(("model.", "data.")))
    name = f"split-{ranks}-{degree}-{zlib.crc32(repr(layout).encode())}"
    split, alone = RunFolder(root / name), new_run(root / f"{name}-{world.rank}", source, *options)
    if world.is_main:
        new_run(split.path, source, *Request(layout).beneath(*HERE, *options, f"parallel.context={degree}").overrides)
    world.gather_bytes(b"")
    found = []
    for folder, place in ((split, world), (alone, World())):
        trainer = Trainer(folder.config(), folder, place)
        trainer.restore()
        losses = trainer.backward()
        gradients = [whole(weight.grad).clone() for weight in trainer.model.parameters()]
        worst = worst_sequences(
            losses.rows, trainer.loader.ids(0, 5), trainer.loader.sequences, trainer.tokenizer, trainer.world
        )
        numbers = [trainer.validate(), *(one[key] for one in worst for key in ("loss", "sequence"))]
        sample = trainer.sample() if device == "cpu" else None
        trainer.update(losses)
        measured = measure(trainer.optimizer, trainer.backward(), extra=trainer.batching.norm_probe.sums())
        noise = [
            term for one in trainer.batching.norm_probe.samples(measured.extra, measured.grad_norm) for term in one
        ]
        found.append((gradients, numbers, sample, noise))
    torch.testing.assert_close(found[0][0], found[1][0], atol=1e-5, rtol=0)
    assert found[0][1] == pytest.approx(found[1][1], abs=1e-5) and found[0][2] == found[1][2]
    if degree == ranks:  # then the two divide a batch into the same parts
        assert found[0][3] == pytest.approx(found[1][3], rel=1e-2)


def validation_is_the_single_rank_answer():
    config = config_of(*HERE, f"data.train={text}")
    sequences = Sequences(prepare(config.data).val, 32)
    model, alone = model_of(config, world), model_of(config_of())
    for count in (22, 3):
        found = evaluate.validation_loss(model, sequences, 32 * count, 3, world)
        assert found == pytest.approx(evaluate.validation_loss(alone, sequences, 32 * count, 8, World()), abs=1e-5)


def a_sub_group_gives_up_at_the_launch_timeout():
    """Rank 1 does not come. By default its partner would wait for half an hour."""
    config = config_of(*HERE, *HYBRID, "launch.timeout=1")
    # Not through a weight's own mesh: DTensor's caches may give it an equal one from an earlier check.
    with mock.patch.object(fsdp, "fully_shard", wraps=fsdp.fully_shard) as sharded:
        build.empty_model(config, world)
    group = sharded.call_args.kwargs["mesh"].get_group("shard")
    if world.rank == 0:
        with pytest.raises(RuntimeError, match="1000ms"):
            torch.distributed.all_reduce(torch.ones(1), group=group)
    world.gather_bytes(b"")


def train(name, stop_after, *options):
    """Begin the run `name`, or go on with it on these ranks, and note what the optimizer and loader did."""
    folder = RunFolder(root / name)
    if world.is_main and not folder.holds_run:
        new_run(folder.path, text, *HERE, *options)
    world.gather_bytes(b"")
    config = folder.config()
    config = replace(config, launch=config_of(*HERE).launch, train=replace(config.train, stop_after=stop_after))
    degree = config_of(*HERE, *(word for word in options if word.startswith("parallel.context"))).parallel.context
    config, seen = replace(config, parallel=replace(config.parallel, context=degree)), {}

    class Watched(Trainer):
        def update(self, loss):
            batch = self.loader.batch(self.progress.cursor, config.train.batch_size)
            rows = batch.tokens.flatten(0, 1)[(batch.targets != IGNORE).any(-1).flatten()].tolist()
            result = super().update(loss)
            seen[self.progress.step] = {"rows": rows, "rate": self.optimizer.report.rates["embedding"]}
            return result

    trainer = Watched(config, folder, world)
    trainer.run()
    state = sum(local(t).numel() for tensors in trainer.optimizer.state.values() for t in tensors.values())
    note = folder.path / f"seen-{ranks}-{stop_after}-{world.rank}.json"
    note.write_text(json.dumps({"steps": seen, "state": state}))


def a_nan_on_one_rank_is_one_decision():
    class Poisoned(Trainer):
        def backward(self):
            losses = super().backward()
            if world.rank == 1 and self.progress.step == 4:
                local(self.model.embedding.grad)[0, 0] = math.nan
            return losses

    folder = RunFolder(root / "nan")
    if world.is_main:
        new_run(folder.path, text, *HERE, "train.steps=8")
    world.gather_bytes(b"")
    trainer = Poisoned(folder.config(), folder, world)
    trainer.run()
    assert (trainer.progress.skipped, trainer.optimizer.steps) == (1, 7)
    assert all(local(t).isfinite().all() for tensors in trainer.optimizer.state.values() for t in tensors.values())


def a_spike_and_a_divergence_are_handled_by_all_ranks():
    folder = RunFolder(root / "troubled")
    if world.is_main:
        new_run(folder.path, text, *HERE, *TROUBLED)
    world.gather_bytes(b"")
    Troubled(folder.config(), folder, world).run()


def a_pretrained_model_is_laid_over_the_ranks():
    if world.is_main and not (root / "export").exists():
        options = ("train.steps=1", "model.kv_group=2", "model.parametrization=standard")
        export(str(train_here(root / "source", text, *options).folder.path), str(root / "export"))
    world.gather_bytes(b"")
    model = model_of(config_of(*HERE, "model.kv_group=2", "model.parametrization=standard", "seed=5"), world)
    pretrained.load(root / "export", model)
    expected = stored(RunFolder(root / "source"))
    for name, weight in model.named_parameters():
        torch.testing.assert_close(whole(weight)[:257], expected[f"model/{name}"][:257])


a_pretrained_model_is_laid_over_the_ranks()
if ranks == 2:
    a_nan_on_one_rank_is_one_decision()
    a_spike_and_a_divergence_are_handled_by_all_ranks()
for layout in LAYOUTS:
    uneven_batches_give_the_mean_over_scored_tokens(*layout)
    the_optimizer_is_one_optimizer(*layout)
    the_norm_probe_sees_each_part_of_the_batch(*layout)
    muon_orthogonalizes_each_matrix_once_and_is_one_optimizer(*layout)
small_blocks_share_their_collectives(*(HYBRID if ranks == 4 else EACH_PASS if ranks == 3 else ()))
validation_is_the_single_rank_answer()
splitting = split_sequences_give_one_ranks_gradients_noise_and_samples
if ranks in (2, 4):
    documents, chats = sys.argv[6:8]
    splitting(ranks, text, "model.qk_norm=true", "parallel.activation_checkpointing=true")
    splitting(ranks, chats, "model.qkv_bias=true", "parallel.activation_checkpointing=selective")
    splitting(1, chats)
    if ranks == 4:
        splitting(2, f"[{documents},{chats}]", "data.mask_documents=true", "model.attention_ratio=2", *HYBRID)
        splitting(2, documents, "data.mask_documents=true", *EACH_PASS)
    else:
        splitting(2, documents, "data.mask_documents=true", "compile=true", "parallel.activation_checkpointing=true")
if ranks == 4 and device == "cpu":
    a_sub_group_gives_up_at_the_launch_timeout()
for name, stop_after, options in json.loads(sys.argv[5]):
    train(name, stop_after, *options)
world.gather_bytes(b"")
torch.distributed.destroy_process_group()
