"""A run's whole life: branches, extensions, means of checkpoints, task scores and cleaning up."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from support import TROUBLED, Troubled, column, events, identical, stored, tiny, train_here, wandb_history, widthwise
from widthwise import load_run
from widthwise._src.launch.dashboard.library import Library
from widthwise._src.trainer.loop import Trainer
from widthwise._src.trainer.parallel.world import World
from widthwise._src.trainer.run.folder import RunFolder

KEPT = ("train.steps=40", "checkpoint.every=10", "checkpoint.keep=9", "model.depth=1")


class Reading(Trainer):
    """Leaves the ids of each step's sequences in the run's folder."""

    def update(self, losses):
        with (self.folder.path / "read.txt").open("a") as file:
            for index in self.loader.ids(self.progress.cursor, self.batch_size).tolist():
                print(
                    self.progress.step + 1,
                    *self.loader.sequences._place(index)[1:],
                    self.loader.sequences.source(index).split()[-1],
                    file=file,
                )
        return super().update(losses)


def read(folder, until=10**9):
    rows = [line.split() for line in (folder.path / "read.txt").read_text().splitlines()]
    return [(name, start) for step, start, name in rows if int(step) <= until]


@pytest.fixture
def here(in_process):
    in_process.trainer = Reading
    return in_process


def made(*words):
    return RunFolder(Path(widthwise(*words)[0]["dir"]))


def refusal(*words):
    return widthwise(*words, expect=2)[0]["error"]


@pytest.fixture(scope="module")
def loud(tmp_path_factory, text):
    (path := tmp_path_factory.mktemp("other") / "loud.txt").write_text(text.read_text().upper())
    return path


@pytest.mark.long
@pytest.mark.parametrize(
    "options",
    [
        (),
        ("ramp.schedule=[[0.1,12],[0.8,16]]", "data.phases=[[0.3,[1,5]],[0.85,[1,0]]]", "schedule=wsd"),
        ("precision=fp16",),
    ],
)
def test_a_branch_and_its_branch_repeat_the_parent(tmp_path, text, loud, here, options):
    parent = train_here(tmp_path / "parent", f"[{text},{loud}]", *KEPT, *options).folder
    child = made("branch", parent.path, "--step", 10)
    grandchild = made("branch", child.path, "--step", 20)
    assert (child.path.name, child.summary()["tokens"]) == ("parent-from-10", parent.summary()["tokens"])
    assert identical(stored(child), stored(parent)) and identical(stored(grandchild), stored(parent))
    assert (
        column(child, "train/loss").items() <= column(parent, "train/loss").items() and min(column(child, "step")) == 11
    )


@pytest.mark.long
def test_a_branch_repeats_a_parent_that_was_rewound_and_rewinds_no_further_than_its_origin(tmp_path, text, here):
    parent = train_here(tmp_path / "parent", text, *TROUBLED, "checkpoint.keep=20", kind=Troubled).folder
    assert identical(stored(made("branch", parent.path, "--step", 70)), stored(parent))
    here.trainer = Troubled
    child = made("branch", parent.path, "--step", 90, "checkpoint.every=null")
    assert [event["step"] for event in events(child, "rewind")] == [90] and child.summary()["val_loss"] < 0.6
    assert max(start for start, _ in child.recovery().skipped) >= parent.recovery().first_sample(90, 8)


@pytest.mark.long
def test_a_branch_keeps_the_learning_rate_that_its_parent_had_there(tmp_path, text, here):
    parent = train_here(tmp_path / "parent", text, *KEPT, "train.stop_after=20").folder
    widthwise("resume", parent.path, "optim.lr=0.001")
    assert [made("branch", parent.path, "--step", step).config().optim.lr for step in (10, 20)] == [0.003, 0.001]


@pytest.mark.long
def test_a_cooldown_off_a_constant_run_is_the_wsd_run_of_that_length(tmp_path, text, here):
    shared = (*KEPT[1:], "schedule=wsd", "schedule.warmup=4")
    parent = train_here(tmp_path / "parent", text, *shared, "schedule.floor=1", "train.steps=60").folder
    whole = train_here(tmp_path / "whole", text, *shared, "schedule.floor=0", "train.steps=50").folder
    assert identical(stored(made("branch", parent.path, "--step", 40, "--cooldown", "run.name=cool")), stored(whole))
    cosine = train_here(tmp_path / "cosine", text, *KEPT).folder
    rates = column(made("branch", cosine.path, "--step", 20, "--cooldown", 4), "train/lr")
    assert rates == pytest.approx({20 + n: column(cosine, "train/lr")[20] * (5 - n) / 5 for n in range(1, 5)})


@pytest.mark.long
def test_a_new_batch_keeps_the_data_and_the_schedule_over_tokens(tmp_path, text, here):
    parent = train_here(tmp_path / "parent", text, *KEPT, kind=Reading).folder
    child = made("branch", parent.path, "--step", 20, "train.batch_size=4")
    assert read(parent, 20) + read(child) == read(parent) and child.summary()["step"] == 60
    assert column(child, "train/lr")[40] == pytest.approx(column(parent, "train/lr")[30])
    odd = made("branch", child.path, "--step", 30, "train.batch_size=7", "train.steps=45", "schedule=wsd")
    assert odd.summary()["step"] == 45 and read(odd)[:100] == read(child)[40:140]
    assert widthwise("resume", odd.path, "train.steps=70")[0]["step"] == 70


@pytest.mark.long
def test_a_longer_cosine_warns_of_the_jump_and_can_warm_up(tmp_path, text, here):
    parent = train_here(tmp_path / "parent", text, *KEPT).folder
    assert "jumps from 0.0003" in widthwise("branch", parent.path, "train.steps=90")[1]
    rates = list(column(made("branch", parent.path, "train.steps=90", "schedule.warmup=10"), "train/lr").values())
    assert 0.0003 < rates[0] < 0.0006 and rates[:8] == sorted(rates[:8]) and rates[-1] == pytest.approx(0.0003)


@pytest.mark.long
@pytest.mark.parametrize("how", ["branch", "branch_from"])
def test_a_new_mixture_repeats_nothing_and_inherits_the_settings(tmp_path, text, loud, here, how):
    options = (*KEPT, "data.weights=[3,1]", "optim.lr=0.01", "model.base_width=16")
    parent = train_here(tmp_path / "parent", f"[{text},{loud}]", *options, kind=Reading).folder
    (third := tmp_path / "third.txt").write_text(text.read_text()[::-1])
    for changes in (("data.weights=[1,3]",), (f"data.train=[{third},{loud},{text}]",), ("seed=5",)):
        if how == "branch":
            child = made("branch", parent.path, "--step", 30, "train.steps=70", *changes)
        else:
            plain = ("train.steps=40", "launch.nproc=1", "launch.device=cpu", "eval.sample_tokens=0", "eval.tokens=512")
            child = made(
                "train", f"train.branch_from={parent.checkpoint(30)}", f"run.root={tmp_path}", *plain, *changes
            )
        both = read(parent, 30) + read(child)
        assert len(set(both)) == len(both) == 560 and read(child)[:80] != read(parent)[240:]
        assert (child.config().optim.lr, child.config().model.base_width) == (0.01, 16) and not events(child, "spike")
    assert sum(name == "loud.txt" for name, _ in read(child)) == pytest.approx(80, abs=2)


@pytest.mark.long
def test_what_cannot_change_is_refused_before_any_folder_is_made(tmp_path, text):
    parent = train_here(tmp_path / "parent", text, *KEPT, "model.vocab_size=400").folder
    bare = shutil.copytree(parent.checkpoint(10), tmp_path / "elsewhere" / "deep" / "checkpoint")
    for change in ("model.width=64", "model.depth=3", "model.vocab_size=300", "model.tie_embeddings=true"):
        assert "cannot become" in refusal("branch", parent.path, "--step", 10, change)
        assert "cannot become" in refusal(
            "train", f"train.branch_from={parent.checkpoint(10)}", change, f"run.root={tmp_path}"
        )
        words = tiny(f"train.branch_from={bare}", f"data.train={text}", f"run.root={tmp_path}", change)
        assert "another model" in refusal("train", *words, *({"model.vocab_size=400"} if "vocab" not in change else ()))
    for words, message in (
        (("--step", 10, "model=7b"), "cannot become"),
        (("--step", 10, "data.tokenizer=bpe"), "cannot become"),
        (("--step", 10, "precision=fp16"), "cannot become"),
        (("--step", 10, "optim.lrr=1"), "did you mean"),
        (("--step", 10, "train.batch_size=0"), "greater than 0"),
        (("--step", 11), "--step can be [0, 10, 20, 30, 40]"),
        ((), "give a later train.steps"),
        (("--cooldown", "train.steps=99"), "--cooldown STEPS"),
    ):
        assert message in refusal("branch", parent.path, *words)
    assert {path.name for path in tmp_path.iterdir()} == {"parent", "elsewhere"}


def test_a_queued_run_outlives_its_parent_and_the_page_shows_the_line(tmp_path, text, here):
    parent = train_here(tmp_path / "parent", text, *KEPT).folder
    here.trainer, final = None, stored(parent)
    plain = (
        "train.steps=2",
        "launch.nproc=1",
        f"data.train={text}",
        "eval.tokens=64",
        "eval.sample_tokens=0",
        f"run.root={tmp_path}",
    )
    queued = [made("branch", parent.path, "--step", 20)]
    queued += [
        made("train", f"{key}={parent.checkpoint(20)}", *plain) for key in ("model.init_from", "train.branch_from")
    ]
    assert Library(tmp_path).run("parent")["family"]["branches"] == [{"name": "parent-from-20", "step": 20}]
    assert Library(tmp_path).run("parent-from-20")["family"]["parent"] == "parent"
    losses = list(column(parent, "train/loss").values())
    shutil.rmtree(parent.path)
    for folder in queued:
        Trainer(folder.config(), folder, World()).run()
    assert identical(stored(queued[0]), final) and all(column(one, "train/loss")[1] < losses[10] for one in queued[1:])
    drawn = Library(tmp_path).run("parent-from-20")["charts"][0]["figure"]["data"]
    assert drawn[0]["y"] == pytest.approx(losses[:20], rel=1e-5) and drawn[-1]["name"] == "branched"


@pytest.mark.process
def test_a_branch_on_other_ranks_has_the_same_losses_and_wandb_has_its_parents_curve(tmp_path, text, loud):
    parent = train_here(tmp_path / "parent", f"[{text},{loud}]", *KEPT, "data.phases=[[0.7,[1,9]]]").folder
    options = ("launch.nproc=3", "wandb.mode=offline", "checkpoint.keep_every=15", "checkpoint.keep_as=weights")
    child = made("branch", parent.path, "--step", 20, *options)
    sent = [row["train/loss"] for row in wandb_history(child, "train/loss")]
    assert sent == pytest.approx(list(column(parent, "train/loss").values()), abs=1e-4)
    head = load_run(child.path).model(30).head
    assert child.saved_in("milestones").keys() == {30} and torch.allclose(
        head, stored(parent, 30)["model/head"], atol=1e-3
    )


@pytest.mark.long
def test_an_extended_run_is_the_longer_run_and_keeps_its_first_model(tmp_path, text, loud, here):
    shared = ("schedule=wsd", "checkpoint.every=2", "schedule.warmup=8", "model.depth=1", "data.phases=[[0.8,[0,1]]]")
    folder = train_here(tmp_path / "run", f"[{text},{loud}]", *shared, "train.steps=40").folder
    longer = train_here(tmp_path / "longer", f"[{text},{loud}]", *shared, "train.steps=80").folder
    widthwise("export", folder.path, tmp_path / "before")
    widthwise("resume", folder.path, "train.steps=80")
    widthwise("export", folder.path, tmp_path / "after", "--step", 40)
    assert identical(stored(folder), stored(longer)) and column(folder, "train/loss") == column(longer, "train/loss")
    assert identical(*(load_file(tmp_path / name / "model.safetensors") for name in ("before", "after")))
    widthwise("clean", tmp_path, "--remove", "--cache", tmp_path)
    assert 40 in load_run(folder.path).checkpoints() and not list(folder.path.glob("*/*.abandoned"))


@pytest.mark.long
def test_a_mean_of_checkpoints_is_a_model_like_any_other(tmp_path, text, here):
    parent = train_here(tmp_path / "parent", text, *KEPT).folder
    child = made("branch", parent.path, "--step", 20, "seed=1")
    for words, terms in (
        ((parent.path,), [stored(parent, step) for step in (20, 30, 40)]),
        ((parent.path, child.path, parent.checkpoint(10)), [stored(parent), stored(child), stored(parent, 10)]),
    ):
        mean = made("average", *words, "--out", f"mean-{len(words)}")
        for name, weight in load_run(mean.path).model().named_parameters():
            assert torch.allclose(weight, torch.stack([term[f"model/{name}"] for term in terms]).mean(0), atol=1e-6)
    loss = widthwise("eval", mean.path)[0]["loss"]
    plain = (
        "train.steps=1",
        "launch.nproc=1",
        f"data.train={text}",
        "eval.tokens=2048",
        f"run.root={tmp_path}",
        "precision=fp32",
    )
    assert made("train", f"model.init_from={mean.path}", *plain).summary()["initial_val_loss"] == pytest.approx(loss)
    assert (
        widthwise("sample", mean.path, "--tokens", 3)[0]["step"]
        == widthwise("export", mean.path, tmp_path / "out")[0]["step"]
        == 40
    )
    assert "no optimizer state" in refusal("resume", mean.path) and "no optimizer state" in refusal("branch", mean.path)
    wider = train_here(tmp_path / "wider", text, *KEPT, "model.base_width=16").folder
    assert "model.base_width differs" in refusal("average", parent.path, wider.path)
    assert (
        "unrelated"
        in widthwise("average", parent.path, train_here(tmp_path / "other", text, *KEPT, "seed=1").folder.path)[1]
    )


@pytest.mark.process
def test_milestones_are_scored_into_the_metrics_the_page_and_wandb(tmp_path, text):
    pytest.importorskip("lm_eval")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"start": "the old", "ends": [" qzxjv", " clock"], "right": 1}))
    task = {"task": "toy", "dataset_path": "json", "test_split": "test", "output_type": "multiple_choice"}
    task |= {"dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path)}}
    task |= {"doc_to_text": "start", "doc_to_choice": "ends", "doc_to_target": "right", "target_delimiter": ""}
    (tasks := tmp_path / "tasks").mkdir()
    (tasks / "toy.yaml").write_text(json.dumps(task | {"metric_list": [{"metric": "acc"}]}))
    options = ("eval.tasks=[toy]", f"eval.task_path={tasks}", "checkpoint.keep_every=25", "checkpoint.keep_as=weights")
    words = tiny(*options, f"data.train={text}", f"run.dir={tmp_path / 'run'}", "train.steps=60", "wandb.mode=offline")
    folder = made("train", *words)
    scores = {row["step"]: row["tasks/toy/acc"] for row in load_run(folder.path).metrics() if "tasks/toy/acc" in row}
    assert scores == {25: 1, 50: 1, 60: 1} and len(wandb_history(folder, "tasks/toy/acc")) == 3
    view = Library(tmp_path).run("run")
    assert view["charts"][1]["figure"]["data"][0]["x"] == [25, 50, 60] and view["run"]["health"] == "healthy"
    assert folder.summary()["tasks"] == {"toy/acc": 1} and not widthwise("spikes", folder.path)[0]["events"]


def test_clean_lists_and_removes_only_what_nothing_needs(tmp_path, text, loud, here):
    root, cache = tmp_path / "runs", f"data.cache={tmp_path / 'cache'}"
    folder = train_here(root / "a", text, *KEPT, cache).folder
    widthwise("resume", folder.path, "--from-step", 30)
    next(folder.checkpoint(10).glob("*.safetensors")).write_bytes(b"")
    elsewhere = train_here(tmp_path / "another project", loud, "train.steps=1", cache).folder
    (gone := tmp_path / "gone.txt").write_text(text.read_text()[::-1])
    shutil.rmtree(train_here(root / "deleted", gone, "train.steps=1", cache).folder.path)
    before, words = widthwise("runs", root)[0]["runs"][0]["bytes"], ("clean", root, "--cache", tmp_path / "cache")
    listed = widthwise(*words)[0]["items"]
    assert [(item["kind"], item["name"][:10]) for item in listed] == [
        ("abandoned checkpoint", "a, step 40"),
        ("corrupt checkpoint", "a, step 10"),
        ("unused tokens", "gone.txt, "),
    ]
    assert all(Path(item["path"]).exists() for item in listed) and widthwise(*words, "--remove")[0]["items"] == listed
    assert before - widthwise("runs", root)[0]["runs"][0]["bytes"] == listed[0]["bytes"] + listed[1]["bytes"]
    assert not widthwise(*words)[0]["items"] and all(
        Path(one.corpus().train.folder).exists() for one in (folder, elsewhere)
    )


@pytest.fixture
def phased(tmp_path, text):
    (other := tmp_path / "other.txt").write_text(text.read_text().upper())
    words = ("data.weights=[1,1]", "data.phases=[[0.25,[1,3]],[0.8,[0,1]]]", "schedule=wsd")
    return train_here(tmp_path / "parent", f"[{text},{other}]", *KEPT, *words).folder


@pytest.mark.long
def test_a_cooldown_stays_on_the_mixture_in_force(phased, tmp_path, here):
    here.trainer = Reading
    for step, sources in ((20, 2), (32, 1)):  # the last phase begins after step 32
        widthwise("branch", phased.path, "--step", step, "--cooldown", f"run.dir={tmp_path / str(step)}")
        assert len({name for name, _ in read(RunFolder(tmp_path / str(step)))}) == sources


@pytest.mark.long
def test_the_charts_of_an_extended_run_mark_only_the_mixtures_that_stand(phased, tmp_path, here):
    widthwise("resume", phased.path, "train.steps=50")
    assert [event["step"] for event in events(phased, "mixture")] == [11, 33, 41]
    traces = Library(tmp_path).run("parent")["charts"][0]["figure"]["data"]
    assert [list(trace["x"]) for trace in traces if trace.get("name") == "new mixture"] == [[11, 41]]


def test_a_percentage_as_a_phase_and_a_warm_up_past_the_end_are_named(phased, text, here):
    words = tiny(f"data.train={text}", "data.phases=[[80,[1]]]")
    assert "write 80% as 0.8" in widthwise("train", *words, expect=2)[0]["error"]
    here.trainer = None
    assert "schedule.warmup=2 smooths" in widthwise("branch", phased.path, "train.steps=60")[1]
    assert "longer than the branch" in widthwise("branch", phased.path, "train.steps=60", "schedule.warmup=100")[1]
