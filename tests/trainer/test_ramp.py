import random
from dataclasses import replace

import pytest

from support import column, config_of, events, identical, new_run, stored, train_here
from widthwise._src.trainer.config.batch_sizes import Sizes
from widthwise._src.trainer.errors import UserError
from widthwise._src.trainer.loop import Trainer
from widthwise._src.trainer.parallel.world import World
from widthwise._src.trainer.run.recovery import Recovery


class Watched(Trainer):
    def backward(self):
        losses = super().backward()
        self.__dict__.setdefault("seen", []).extend(self.loader.ids(self.progress.cursor, self.batch_size).tolist())
        return losses


def test_a_ramp_keeps_the_data_and_the_schedule_over_tokens_and_scales_the_rate(tmp_path, text):
    fixed = train_here(tmp_path / "fixed", text, "train.steps=41", kind=Watched)
    ramped = train_here(tmp_path / "ramp", text, "train.steps=41", "ramp.schedule=[[0.25,16],[5376,32]]", kind=Watched)
    assert ramped.seen == fixed.seen
    rows, rates = ramped.folder.metrics.rows(), column(fixed.folder, "train/lr")
    assert [row["noise/batch_tokens"] // 32 for row in rows] == [8] * 11 + [16] * 5 + [32] * 5
    for row in rows:
        assert row["train/lr"] == pytest.approx(rates[row["tokens"] // 256] * (row["noise/batch_tokens"] / 256) ** 0.5)
    assert [event["step"] for event in events(ramped.folder, "batch_size")] == [11, 16]
    assert (ramped.folder.summary()["status"], ramped.folder.summary()["steps"]) == ("finished", 21)


@pytest.mark.long
@pytest.mark.parametrize("ramp", [("ramp.schedule=[[0.2,6],[0.5,11]]",), ("ramp.follow=true", "ramp.multiple=4")])
def test_a_ramp_resumes_bit_for_bit(tmp_path, text, ramp):
    options = (*ramp, "train.steps=120", "train.batch_size=4", "model.depth=1", "noise.window=10", "noise.every=1")
    whole = train_here(tmp_path / "whole", text, *options).folder
    changes = [event["step"] for event in events(whole, "batch_size")]
    assert len(changes) >= 2 and whole.summary()["tokens"] == 120 * 4 * 32
    broken = new_run(tmp_path / "broken", text, *options)
    config = broken.config()
    for stop in (changes[0], changes[1] - 1, None):
        Trainer(replace(config, train=replace(config.train, stop_after=stop)), broken, World()).run()
    assert column(broken, "train/loss") == column(whole, "train/loss") and identical(stored(broken), stored(whole))


def test_sizes_and_skipped_ranges_agree_with_counting():
    rng = random.Random(0)
    for _ in range(100):
        firsts = [1, *sorted(rng.sample(range(2, 20), 3))]
        sizes = Sizes(tuple((first, rng.randint(1, 9)) for first in firsts), rng.randint(0, 50))
        recovery, cursor, taken = Recovery().skipping(5, 9, sizes), sizes.first_sample, 0
        for step in range(1, 30):
            cursor = recovery.next_sample(cursor)
            assert (recovery.first_sample(step, sizes), sizes.before(step)) == (cursor, taken)
            assert sizes.reaching(taken + 1) == sizes.reaching(taken + sizes.at(step)) == step
            cursor, taken = cursor + sizes.at(step), taken + sizes.at(step)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("ramp.schedule=[[0.5,16],[0.2,32]]",), "later than the last"),
        (("ramp.schedule=[[1e9,16]]",), "tokens under its 5,120"),
        (("ramp.schedule=[[0.5,16]]", "ramp.follow=true"), "give one"),
        (("ramp.follow=true", "noise.enabled=false"), "needs the noise scale"),
    ],
)
def test_an_impossible_ramp_is_refused(options, cause):
    with pytest.raises(UserError, match=cause):
        config_of(*options)
