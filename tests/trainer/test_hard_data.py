"""The guard tells hard data from a sick model."""

import math
import random
from dataclasses import replace

import pytest
import torch

from support import column, events, identical, stored, train_here
from widthwise._src.launch.tools.curves import Sample
from widthwise._src.launch.tools.spikes import judge, spikes
from widthwise._src.trainer.data.loading.batches import Batch
from widthwise._src.trainer.health.detector import Detector
from widthwise._src.trainer.loop import Trainer
from widthwise._src.trainer.parallel.world import World

SMALL = ("model.depth=1", "train.batch_size=4", "optim.lr=0.01", "checkpoint.every=20")


@pytest.fixture(scope="module")
def corpora(tmp_path_factory, text):
    root, rng = tmp_path_factory.mktemp("corpora"), random.Random(0)
    words = ["".join(chr(rng.randrange(0x4E00, 0x9FA5)) for _ in range(2)) for _ in range(20)]
    chinese, prose = " ".join(rng.choices(words, k=1000)), text.read_text()
    (root / "chinese.txt").write_text(chinese)
    (root / "hidden.txt").write_text(prose[:30_000] + chinese[:300] + prose[30_000:])
    (root / "logs.txt").write_text("ok\n" * 10_000)
    return root


def kinds(folder):
    return [
        event["kind"] for event in folder.events.rows() if event["kind"] not in ("start", "finished", "initial_loss")
    ]


def simulated(loss, steps, seed=0, grad_norm=lambda step: 1):
    rng = random.Random(seed)
    return [Sample(s, loss(s, rng), grad_norm(s) * rng.lognormvariate(0, 0.3)) for s in range(1, steps + 1)]


@pytest.mark.long
def test_a_rare_hard_source_is_learned_as_with_no_guard_and_named_once(tmp_path, text, corpora):
    sources, run = f"[{text},{corpora / 'chinese.txt'}]", (*SMALL, "data.weights=[99,1]", "train.steps=300")
    plain = train_here(tmp_path / "plain", sources, *run, "health.enabled=false").folder
    folder = train_here(tmp_path / "run", sources, *run, "train.stop_after=170").folder
    Trainer(replace(folder.config(), train=plain.config().train), folder, World()).run()
    assert [event["source"] for event in events(folder, "hard_data")] == ["chinese: chinese.txt"]
    assert not events(folder, "spike") and identical(stored(folder), stored(plain))
    found = spikes(str(folder.path), None, None, None, None, "utf-8")
    assert found["events"] and not found["skipped_steps"] and "keeps coming back" in found["notes"][0]


@pytest.mark.long
def test_hard_text_inside_one_file_is_skipped_once_and_then_learned(tmp_path, corpora):
    folder = train_here(tmp_path / "run", corpora / "hidden.txt", *SMALL, "train.steps=500").folder
    hard = [loss for step, loss in column(folder, "train/loss").items() if step > 100 and loss > 1.5]
    assert len(hard) > 5 and kinds(folder) == ["spike", "skip", "hard_data"]


@pytest.mark.long
def test_a_sick_model_is_rewound_though_its_data_has_a_hard_source(tmp_path, text, corpora):
    class Corrupted(Trainer):
        def backward(self):
            if self.progress.step == 220 and not self.history.recovery.rewinds:
                self.model.head.data.normal_(generator=torch.Generator().manual_seed(0))
            return super().backward()

    sources, run = f"[{text},{corpora / 'chinese.txt'}]", (*SMALL, "data.weights=[99,1]", "train.steps=300")
    folder = train_here(tmp_path / "run", sources, *run, "health.patience=12", kind=Corrupted).folder
    (rewind,) = events(folder, "rewind")
    assert events(folder, "hard_data")[0]["step"] < 220 and 100 < rewind["step"] < 220


@pytest.mark.long
@pytest.mark.parametrize("seed", range(3))
def test_continuing_on_a_mixture_with_easy_batches_is_left_alone(tmp_path, text, corpora, seed):
    sources, run = f"[{text},{corpora / 'logs.txt'}]", (*SMALL, "data.weights=[1,3]", "train.steps=200")
    parent = train_here(tmp_path / "parent", sources, *run).folder
    again = (*run, f"model.init_from={parent.path}", f"seed={seed}", "health.patience=12")
    folder = train_here(tmp_path / "run", sources, *again).folder
    assert not {"rewind", "skip", "rise"} & set(kinds(folder))


@pytest.mark.long
def test_a_continued_model_is_saved_from_a_learning_rate_that_wrecks_it(tmp_path, text):
    parent = train_here(tmp_path / "parent", text, *SMALL, "train.steps=200").folder
    again = (*SMALL[:2], f"model.init_from={parent.path}", "optim.lr=2", "train.steps=150", "health.patience=12")
    folder = train_here(tmp_path / "run", text, *again).folder
    assert events(folder, "rewind")[-1]["lr"] < 0.1 and folder.summary()["val_loss"] < 1


@pytest.mark.long
@pytest.mark.parametrize(
    "precision", [("precision=fp32",), ("precision=fp8", "fp8.emulate=true", "fp8.scaling=delayed")]
)
def test_data_that_gets_harder_for_good_is_trained_on(tmp_path, text, precision):
    class Harder(Trainer):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            read = self.loader.batch
            self.loader.batch = lambda at, size: read(at, size) if at < 400 else Batch(*(t ^ 1 for t in read(at, size)))

    run = (*SMALL, "train.steps=170", "health.patience=12", "schedule.floor=1", *precision)
    trainer = train_here(tmp_path / "run", text, *run, kind=Harder)
    losses = column(trainer.folder, "train/loss")
    assert kinds(trainer.folder) == ["spike", *["skip"] * 11, "shift"] and losses[170] < losses[112] / 2
    assert not trainer.model.fp8 or trainer.model.fp8.history.min() > 0


@pytest.mark.long
def test_a_model_that_slowly_gets_worse_raises_a_warning_and_then_diverges(tmp_path, text):
    class Decaying(Trainer):
        def backward(self):
            if self.progress.step == 150:
                self.then = {name: weight.clone() for name, weight in self.model.state_dict().items()}
            if self.progress.step > 150:
                self.then["norm.weight"] *= 0.998
                self.model.load_state_dict(self.then)
            return super().backward()

    run = ("model.depth=1", "optim.lr=0.01", "train.steps=500", "health.patience=12", "health.max_rewinds=0")
    folder = train_here(tmp_path / "run", text, *run, kind=Decaying).folder
    assert kinds(folder) == ["rise", "divergence", "diverged"]


def test_a_learning_rate_that_never_gets_past_guessing_is_lowered_at_once(tmp_path, text):
    class Stuck(Trainer):
        def backward(self):
            if not self.history.recovery.rewinds:
                self.model.head.data.zero_()
            return super().backward()

    run = ("model.depth=1", "train.steps=100", "optim.lr=0.2", "health.patience=20")
    folder = train_here(tmp_path / "run", text, *run, kind=Stuck).folder
    (rewind,) = events(folder, "rewind")
    assert (rewind["lr"], rewind["skipped"]) == (1 / 32, []) and "stuck" in events(folder, "divergence")[0]["message"]


@pytest.mark.long
def test_no_divergence_and_no_warning_in_a_thousand_noisy_flat_curves():
    for seed in range(1000):
        detector = Detector()
        curve = simulated(lambda s, rng: rng.gauss(2, 0.2), 300, seed)
        assert {detector.judge(*sample, 0, 50).kind for sample in curve} <= {"ok", "spike"}, seed


@pytest.mark.parametrize("noise", [0.003, 0.03, 0.1])
def test_a_shift_of_level_in_a_curve_is_no_divergence(noise):
    for seed in range(5):
        curve = simulated(lambda s, rng: (2 if s < 500 else 2.35) * rng.gauss(1, noise), 1200, seed)
        assert {event["kind"] for event in judge(curve, 20)} - {"spike"} == {"rise"}


def test_a_slow_rise_and_a_growing_gradient_raise_warnings():
    (rise,) = judge(simulated(lambda s, rng: (2 + 0.28 * s / 5000) * rng.gauss(1, 0.03), 5000), 100)
    (growth,) = judge(simulated(lambda s, rng: rng.gauss(2, 0.03), 5000, 0, lambda s: 1000 ** (s / 5000)), 100)
    assert (rise["kind"], growth["kind"]) == ("rise", "gradient_growth") and not rise["skipped"] + growth["skipped"]
    assert growth["step"] == pytest.approx(100 + 5000 * math.log(10) / math.log(1000), abs=200)
