"""Mixtures that change, schedules that reach zero, and milestones."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from support import TROUBLED, Troubled, column, config_of, events, identical, new_run, stored, train_here
from widthwise import load_run
from widthwise._src.launch.config.request import Request
from widthwise._src.launch.config.resolve import requested
from widthwise._src.launch.dashboard.listing import runs
from widthwise._src.launch.jobs.banner import banner
from widthwise._src.trainer.config.schedule import rate_share
from widthwise._src.trainer.data.loading.mixture import Order
from widthwise._src.trainer.data.loading.phases import continued, planned
from widthwise._src.trainer.data.order import Mix
from widthwise._src.trainer.errors import UserError
from widthwise._src.trainer.loop import Trainer
from widthwise._src.trainer.parallel.world import World
from widthwise._src.trainer.run.corpus import Corpus, MixturePhase, Split


def corpus_of(counts, shares, *phases):
    splits = [
        Split("", f"d{i}", 0, n + 1, f"s{i}", share) for i, (n, share) in enumerate(zip(counts, shares, strict=True))
    ]
    return Corpus(splits[0], splits[0], tuple(splits[1:]), phases=phases)


def in_batches(order, start, stop, rng):
    ids = []
    while start < stop:
        size = min(int(rng.integers(1, 90)), stop - start)
        ids += order.ids(start, size).tolist()
        start += size
    return ids


@pytest.mark.parametrize("seed", range(8))
def test_no_source_repeats_before_it_is_used_up_through_phases_and_branches(seed):
    rng, counts = np.random.default_rng(seed), [700, 90, 311]
    shares = [tuple(one / one.sum()) for one in rng.random((3, 3)) * [[1, 1, 0], [1, 1, 1], [0, 1, 1]]]
    firsts = [0, *sorted(rng.integers(100, 900, 2).tolist())]
    corpus = corpus_of(
        counts, shares[0], *(MixturePhase(*phase, n) for n, phase in enumerate(zip(firsts, shares, strict=True)))
    )
    order = Order(corpus, 1, seed)
    ids = in_batches(order, 0, 1000, rng)
    assert (
        ids == order.ids(0, 1000).tolist() and max(ids[: firsts[1]]) < 790 <= max(ids) and min(ids[firsts[2] :]) >= 700
    )
    assert order.read_before(firsts[1]) == pytest.approx(np.array(shares[0]) * firsts[1], abs=16)
    for cursor in (1000, 1500):  # a branch with a seed of its own, and a branch of that
        config = config_of(f"seed={seed + cursor}")
        branch = continued(corpus_of(counts, shares[1]), config, cursor, corpus, order, cursor, reshuffle=True)
        corpus, order = branch, Order(branch, 1, config.seed)
        ids += in_batches(order, cursor, cursor + 500, rng)
    for first, count in zip((0, 700, 790), counts, strict=True):
        own = [index for index in ids if first <= index < first + count]
        assert all(len(set(own[at : at + count])) == len(own[at : at + count]) for at in range(0, len(own), count))


def test_a_weight_of_a_millionth_is_honoured_and_ordinary_weights_keep_their_order():
    config = config_of()
    tiny = planned(corpus_of([10, 10], [1 - 1e-6, 1e-6]), config)
    order = Order(tiny, 1, 0)
    assert order.read_before(10**12)[1] == 10**6 and (order.ids(0, 2_000_000) >= 10).sum() == 2
    plain = planned(corpus_of([700, 90], [0.75, 0.25]), config)
    released = Mix([0.75, 0.25], 3).sequence_ids(np.arange(65_000, 67_000), [700, 90])
    assert not plain.phases and Order(plain, 1, 3).ids(65_000, 2000).tolist() == released.tolist()


@pytest.fixture(scope="module")
def sources(tmp_path_factory, text):
    (other := tmp_path_factory.mktemp("other") / "loud.txt").write_text(text.read_text().upper()[::-1])
    return f"[{text},{other}]"


class Watched(Troubled):
    def update(self, losses):
        self.read = getattr(self, "read", {}) | {
            self.progress.step + 1: self.loader.ids(self.progress.cursor, 8).tolist()
        }
        return super().update(losses)


@pytest.mark.long
def test_a_phase_begins_at_its_step_after_a_rewind_and_a_resume_and_alarms_nobody(tmp_path, sources):
    options = (
        *TROUBLED,
        "data.weights=[1,0]",
        "data.phases=[[0.8,{loud:1}]]",
        "eval.every=10",
        "health.skip_batches=5",
    )
    trainer = train_here(tmp_path / "whole", sources, *options, kind=Watched)
    folder, first = trainer.folder, trainer.loader.sequences.counts[0]
    assert [step for step, ids in sorted(trainer.read.items()) if max(ids) >= first] == list(range(121, 151))
    assert max(Counter(index for ids in trainer.read.values() for index in ids).values()) == 1
    later = [event["kind"] for event in folder.events.rows() if event["step"] > 112]
    assert events(folder, "rewind") and later == ["mixture", "finished"]
    # Thirty steps at the end of the schedule do not learn the new source, and the verdict says so.
    assert folder.summary()["val_loss"] > events(folder, "mixture")[0]["unigram_loss"]
    assert runs(str(folder.path))["runs"][0]["health"] == "worse"
    assert column(folder, "val/loss")[120] == column(folder, "val/loss/toy")[120]
    assert column(folder, "val/loss")[150] == column(folder, "val/loss/loud")[150]

    broken = train_here(tmp_path / "broken", sources, *options, "train.stop_after=125", kind=Troubled).folder
    Troubled(replace(broken.config(), train=folder.config().train), broken, World()).run()
    assert identical(stored(broken), stored(folder))


def test_the_start_of_a_run_gives_each_sources_tokens_and_epochs(tmp_path, sources):
    folder = new_run(tmp_path / "run", sources, "train.steps=400", "data.weights=[1,0]", "data.phases=[[51200,[1,3]]]")
    said, count = banner(folder.config(), folder), folder.corpus().trains[1].sequences(32)
    assert (
        f"{1200 / count:.2f} epochs; the run reads 38,400 tokens" in said
        and "from 51,200 tokens: toy 25%, loud 75%" in said
    )


@pytest.mark.parametrize(
    ("phases", "message"),
    [
        ("[[0.5,[1]]]", "a weight for each of the sources toy, loud"),
        ("[[0.5,[0,0]]]", "not all zero"),
        ("[[0.5,{quiet:1}]]", "no source quiet"),
        ("[[0.5,[1,1]],[0.2,[1,2]]]", "later than the last"),
        ("[[1e9,[1,1]]]", "tokens under its 5,120"),
        ("[0.5,[1,1]]", "a list of pairs"),
    ],
)
def test_bad_phases_are_refused(tmp_path, sources, phases, message):
    with pytest.raises(UserError, match=message):
        new_run(tmp_path / "run", sources, f"data.phases={phases}")


@pytest.mark.parametrize(("decay", "shape"), [("linear", lambda x: 1 - x), ("sqrt", lambda x: 1 - math.sqrt(x))])
def test_a_cooldown_reaches_zero_just_after_the_last_step(tmp_path, text, decay, shape):
    options = ("schedule=wsd", "schedule.floor=0", f"schedule.decay={decay}", "schedule.decay_fraction=0.5")
    folder = train_here(tmp_path / "run", text, *options).folder
    assert list(column(folder, "train/lr").values())[9:] == pytest.approx([0.003 * shape(n / 11) for n in range(11)])
    assert (
        not folder.summary()["skipped_steps"]
        and 0 < rate_share(config_of("schedule.floor=0").schedule, 10**6, 10**6) < 1e-10
    )


@pytest.mark.long
@pytest.mark.parametrize("kept", ["full", "weights"])
def test_milestones_outlive_retention_and_not_a_rewind(tmp_path, text, kept):
    class Checked(Troubled):
        def restore(self):
            resumed = super().restore()
            assert not list(self.folder.path.glob("*/step-00000105"))
            return resumed

    options = (
        *TROUBLED,
        "checkpoint.keep=1",
        "checkpoint.keep_every=35",
        "eval.every=35",
        f"checkpoint.keep_as={kept}",
    )
    folder = train_here(tmp_path / "run", text, *options, kind=Checked).folder
    place = "checkpoints" if kept == "full" else "milestones"
    assert {35, 70, 105, 140} <= set(folder.saved_in(place)) and (kept == "full") == (35 in folder.checkpoint_steps())
    trainer = Trainer(folder.config(), folder, World())
    trainer.model.load_state_dict(load_run(folder.path).model(105).state_dict())
    assert trainer.validate() == column(folder, "val/loss")[105]


def test_unset_values_follow_the_runs_size():
    small = config_of("eval.tokens=auto")
    assert (small.eval.tokens, small.checkpoint.every) == (131072, 200)
    cluster = ("launch=slurm", "launch.nodes=8", "launch.gpus=8", "train.tokens=1e11")
    large = requested(Request(("model=7b", "train.batch_size=1024", *cluster)))
    assert large.eval.tokens // large.model.seq_len >= 1000
    medium = requested(Request(("model=1b", "train.batch_size=512", *cluster)))
    seconds = medium.checkpoint.every * medium.batch_tokens * medium.model.flops_per_token / (64 * 0.4 * 989e12)
    assert 900 < seconds < 1800 and requested(Request(("model=1b", "checkpoint.every=7"))).checkpoint.every == 7
