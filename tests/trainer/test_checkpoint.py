import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from support import events, identical, stored, train_here
from widthwise._src.trainer.checkpoint import staging
from widthwise._src.trainer.checkpoint.folder import fingerprint
from widthwise._src.trainer.errors import RunError, UserError
from widthwise._src.trainer.loop import Trainer
from widthwise._src.trainer.parallel.world import World
from widthwise._src.trainer.run.folder import RunFolder

SHARD = "shard-00000.safetensors"


@pytest.fixture(scope="module")
def finished(tmp_path_factory, text):
    return train_here(tmp_path_factory.mktemp("saved") / "run", text, "checkpoint.every=10").folder


@pytest.fixture
def folder(finished, tmp_path):
    return RunFolder(shutil.copytree(finished.path, tmp_path / "run"))


def go_on(folder):
    Trainer(folder.config(), folder, World()).run()


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "harm", "said"),
    [
        (SHARD, flip, "does not match its hash"),
        (SHARD, lambda path: path.write_bytes(path.read_bytes()[:-9]), "bytes, not"),
        (SHARD, lambda path: path.unlink(), "is missing"),
        ("state.json", flip, "does not match its hash"),
        ("manifest.json", lambda path: path.write_text("{"), "is missing or unreadable"),
    ],
)
def test_damage_is_named_and_the_last_whole_checkpoint_is_used(finished, folder, name, harm, said):
    harm(folder.checkpoint(20) / name)
    go_on(folder)
    (event,) = events(folder, "damaged_checkpoint")
    assert name in event["message"] and said in event["message"]
    assert events(folder, "resume")[0]["step"] == 10
    assert identical(stored(folder), stored(finished))
    assert folder.checkpoint(20).with_suffix(".damaged").is_dir()


def test_with_every_checkpoint_damaged_the_run_does_not_start_over_by_itself(folder):
    steps = folder.checkpoint_steps()
    for step in steps:
        flip(folder.checkpoint(step) / SHARD)
    with pytest.raises(RunError, match="corrupt"):
        go_on(folder)
    assert folder.checkpoint_steps() == steps


def test_a_newer_format_is_refused_and_not_taken_for_damage(folder):
    (folder.checkpoint(20) / "manifest.json").write_text(json.dumps({"version": 99}))
    with pytest.raises(UserError, match="upgrade"):
        go_on(folder)


def test_a_torn_last_line_breaks_no_reader_and_no_later_row(folder):
    folder.delete_checkpoint(20)
    for lines in (folder.metrics, folder.events):
        before = lines.rows()
        with lines.path.open("a") as file:
            file.write('{"step": 21, "att')
        assert lines.rows() == before
    go_on(folder)
    steps = [json.loads(line)["step"] for line in folder.metrics.path.read_text().splitlines()]
    assert steps == [*range(1, 21), *range(11, 21)]


def test_tensors_that_straddle_blocks_of_host_memory_are_read_back_by_safetensors(tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "_BLOCK_BYTES", 64)
    tensors = {"a": torch.randn(7, 3).bfloat16(), "b": torch.randn(40, 5), "c": torch.empty(0, 4), "d": torch.arange(9)}
    receipt = staging.write(tmp_path / SHARD, staging.Staging(torch.device("cpu")).copy(tensors))
    assert identical(load_file(tmp_path / SHARD), tensors) and receipt == fingerprint(tmp_path / SHARD)
