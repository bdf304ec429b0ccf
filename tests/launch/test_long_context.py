"""Extending a model's context, and choosing how to split a sequence. The split itself is in trainer/rank_checks.py."""

import json
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

from support import column, identical, refusal, stored, tiny, train_from, train_here, widthwise
from widthwise._src.trainer.data.loading.batches import Sequences
from widthwise._src.trainer.data.loading.mixture import Order
from widthwise._src.trainer.loop import Trainer
from widthwise._src.trainer.parallel.world import World
from widthwise._src.trainer.run.folder import RunFolder

GOING = ("schedule=wsd", "train.steps=1000", "model.depth=1", "checkpoint.every=20")


pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    """Each 8 bytes are their own number, so that a sequence shows where it is from."""
    (path := tmp_path_factory.mktemp("numbered") / "numbered.txt").write_text("".join(f"<{n:06}>" for n in range(9000)))
    return path


def read_by(folder, first_step, last_step):
    """The numbers in each sequence that those steps trained on."""
    config, corpus = folder.config(), folder.corpus()
    cursor = json.loads((folder.checkpoint(last_step) / "state.json").read_text())["progress"]["cursor"]
    count = (last_step - first_step + 1) * config.train.batch_size
    ids = Order(corpus, config.model.seq_len, config.seed).ids(cursor - count, count)
    sequences = Sequences(corpus.trains[0], config.model.seq_len)
    texts = [bytes(sequences.read(index)[:-1].tolist()).decode() for index in ids.tolist()]
    return [[int(text[at + 1 : at + 7]) for at in range(0, len(text), 8)] for text in texts]


def branched(parent, *words):
    return RunFolder(parent.path.with_name(widthwise("branch", parent.path, *words)[0]["dir"].rpartition("/")[2]))


@pytest.mark.long
def test_two_extensions_keep_the_batch_repeat_nothing_and_export_their_rope(tmp_path, numbered):
    parent = train_here(tmp_path / "run", numbered, *GOING, "train.stop_after=40").folder
    first = branched(parent, "model.seq_len=128", "model.rope_scaling=yarn", "train.steps=100", "train.stop_after=60")
    second = branched(first, "model.seq_len=256", "model.rope_scaling=yarn", "train.steps=80")
    assert [one.config().train.batch_size for one in (parent, first, second)] == [8, 2, 1]
    assert column(second, "train/lr")[61] == pytest.approx(column(parent, "train/lr")[40] * 61 / 40)  # warming up
    assert second.summary()["tokens"] == 80 * 256
    sequences = [*read_by(parent, 1, 40), *read_by(first, 41, 60), *read_by(second, 61, 80)]
    assert len({number for one in sequences for number in one}) == 80 * 256 // 8
    assert all(a < b for one in sequences for a, b in pairwise(one))
    assert widthwise("eval", parent.path)[0]["step"] == 40  # its checkpoint, which was linked, is as it was

    widthwise("export", second.path, tmp_path / "out")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    rope = theirs.config.rope_parameters
    assert (theirs.config.max_position_embeddings, rope["factor"], rope["original_max_position_embeddings"]) == (
        256,
        8,
        32,
    )
    trainer = Trainer(second.config(), second, World())
    trainer.restore()
    tokens = torch.tensor(trainer.val.read(0))[None]
    torch.testing.assert_close(trainer.model(tokens[:, :-1]), theirs(tokens[:, :-1]).logits, atol=1e-4, rtol=0)

    found = widthwise("eval", second.path, "eval.tokens=256", "--plot", tmp_path / "plot.html")[0]
    expected = F.cross_entropy(theirs(tokens[:, :-1]).logits[0], tokens[0, 1:], reduction="none").view(16, 16).mean(1)
    assert [one["loss"] for one in found["by_position"]] == pytest.approx(expected.tolist(), abs=1e-4)
    assert "Loss by position" in (tmp_path / "plot.html").read_text()


def test_an_extension_whose_batch_does_not_divide_resumes_bit_for_bit(tmp_path, numbered):
    parent = train_here(tmp_path / "run", numbered, *GOING, "train.stop_after=21", "train.batch_size=3").folder
    words = ("model.seq_len=160", "model.rope_base=50000", "train.steps=30")
    whole, broken = branched(parent, *words), branched(parent, *words, "train.stop_after=25")
    widthwise("resume", broken.path)
    assert identical(stored(whole), stored(broken)) and whole.summary()["step"] == 30
    assert whole.summary()["tokens"] == 21 * 96 + 9 * 160
    assert set(np.concatenate(read_by(parent, 1, 21))).isdisjoint(np.concatenate(read_by(whole, 22, 30)))


@pytest.mark.long
def test_init_from_extends_too_and_says_when_text_must_be_repeated(tmp_path, numbered):
    parent = train_here(tmp_path / "run", numbered, *GOING, "train.stop_after=200").folder
    words = ("model.seq_len=64", "model.rope_base=50000", "train.steps=40")
    config = widthwise("train", "--cfg", "job", f"model.init_from={parent.path}", *words)[0]
    child = train_from(tmp_path / "child", parent.path, *words, "train.batch_size=4").folder
    assert config["train"]["batch_size"] == 4
    assert set(np.concatenate(read_by(parent, 1, 200))).isdisjoint(np.concatenate(read_by(child, 1, 40)))
    said = widthwise("branch", parent.path, "model.seq_len=64", "train.steps=300", "train.stop_after=201")[1]
    assert "too little of numbered is unread" in said
    assert "needs a longer model.seq_len" in refusal("branch", parent.path, "model.rope_scaling=yarn")
    assert "model.seq_len" in refusal("branch", parent.path, "model.seq_len=long")


def test_a_degree_that_does_not_fit_is_refused_with_those_that_do():
    for ranks, other, fitting in ((6, "seed=0", [1, 2]), (4, "model.kv_group=2", [1, 2]), (4, "model.seq_len=33", [1])):
        assert f"use one of {fitting}" in refusal("train", *tiny("parallel.context=4", f"launch.nproc={ranks}", other))


@pytest.mark.parametrize(
    ("words", "degree"),
    [
        ("model=7b train.batch_size=1024 plan.gpus=64", 1),
        ("model=7b model.seq_len=32768 train.batch_size=64 plan.gpus=8 parallel.context=1", 1),
        ("model=7b model.seq_len=131072 train.batch_size=1 plan.gpus=8", 8),
        ("model=7b model.seq_len=65536 train.batch_size=16 plan.gpus=64 parallel.sharding=full", 4),
        ("model=32b model.seq_len=65536 train.batch_size=8 plan.gpus=64", 8),
    ],
)
def test_plan_chooses_the_degree_and_counts_its_traffic(words, degree):
    found = widthwise("plan", *words.split())[0]
    assert (found["context"], found["fits"], found["padding"]) == (degree, True, 0)
    assert ("all_to_all" in found["traffic_bytes"]) == (degree > 1)


def test_a_budget_at_a_long_context_gets_fewer_sequences_than_gpus():
    found = widthwise("plan", "auto.gpu_hours=20000", "plan.gpus=64", "model.seq_len=65536")[0]
    assert found["context"] > 1 and found["fits"] and found["padding"] == 0


def test_padding_is_counted_in_gpus():
    (warning,) = widthwise("plan", "model=7b", "model.seq_len=131072", "train.batch_size=1", "plan.gpus=64")[0][
        "warnings"
    ][-1:]
    assert "on 64 ranks in groups of 8" in warning and "56 of them" in warning and "or 8 ranks" in warning
