"""Corrupt, moved and shared token shards."""

import json
import os
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from support import CLI, byte_ids, column, config_of, events, new_run, prepared, refusal, tiny, train_here, widthwise
from widthwise._src.launch.stored.tokens import corpus_of
from widthwise._src.trainer.data.loading.batches import Sequences
from widthwise._src.trainer.data.sources import inputs
from widthwise._src.trainer.data.sources.readers import text as text_reader
from widthwise._src.trainer.data.tokens.cache.shards import Shards
from widthwise._src.trainer.data.tokens.encode import encoding
from widthwise._src.trainer.data.tokens.prepare import prepare
from widthwise._src.trainer.errors import UserError
from widthwise._src.trainer.run.folder import RunFolder


def overwrite(path, at, content):
    with Path(path).open("r+b") as file:
        file.seek(at)
        file.write(content)


def found_again(folder):
    return corpus_of(folder, folder.config(), folder.config())


@pytest.mark.process
def test_a_run_that_meets_zeroed_tokens_rebuilds_them_and_goes_on_as_if_it_had_not(tmp_path, text):
    whole = train_here(tmp_path / "whole", text).folder
    folder = train_here(tmp_path / "run", text, "train.stop_after=5", f"data.cache={tmp_path / 'cache'}").folder
    overwrite(shard := Path(folder.corpus().train.folder, "00000.bin"), 40_000, bytes(30_000))
    assert widthwise("resume", folder.path)[0]["status"] == "finished"
    assert f"corrupt: {shard}" in events(folder, "restart")[0]["message"]
    assert column(folder, "train/loss") == pytest.approx(column(whole, "train/loss"), abs=1e-6)


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("damage", [b"\x21\x77", bytes(5000)], ids=["flipped", "zeroed"])
def test_damage_is_named_at_the_read_and_repaired_only_from_the_same_text(tmp_path, text, released, damage):
    source = shutil.copy(text, tmp_path)
    folder = new_run(tmp_path / "run", source, f"data.cache={tmp_path / 'cache'}")
    shards = Path(folder.corpus().train.folder)
    if released:
        manifest = json.loads((shards / "manifest.json").read_text())
        (shards / manifest.pop("checksums")).unlink()
        (shards / "manifest.json").write_text(json.dumps(manifest))
    overwrite(shards / "00000.bin", 4096, damage)
    with pytest.raises(UserError, match=r"corrupt: .*00000\.bin"):
        Sequences(folder.corpus().train, 32, vocab_size=257).read(64)
    os.remove(source)
    with pytest.raises(UserError, match=r"00000\.bin.*its source cannot be read"):
        found_again(folder)
    shutil.copy(text, tmp_path)
    assert bytes(Sequences(found_again(folder).train, 32).read(64).tolist()) == text.read_bytes()[2048:2081]


@pytest.mark.process
def test_a_moved_cache_needs_no_text(tmp_path, text):
    source = shutil.copy(text, tmp_path)
    folder = train_here(tmp_path / "run", source, "train.stop_after=18", f"data.cache={tmp_path / 'cache'}").folder
    os.remove(source)
    (tmp_path / "cache").rename(tmp_path / "moved")
    assert "data.cache=" in refusal("resume", folder.path)
    assert widthwise("resume", folder.path, f"data.cache={tmp_path / 'moved'}")[0]["status"] == "finished"
    assert Path(RunFolder(folder.path).corpus().train.folder).parent == tmp_path / "moved"


@pytest.fixture
def many(tmp_path, monkeypatch):
    """Sixty files in about fifteen parts, their texts, and a list of what is tokenized."""
    texts, taken, take = [f"file {index:02} " * (90 + index) for index in range(60)], [], encoding.EncodingPass.take
    (root := tmp_path / "corpus").mkdir()
    for index, content in enumerate(texts):
        (root / f"{index:02}.txt").write_text(content)
    monkeypatch.setattr(inputs, "_PART_BYTES", 20_000)
    monkeypatch.setattr(encoding.EncodingPass, "take", lambda *given: (taken.append(given[2].text), take(*given)))
    return root, texts, taken


def test_parts_join_into_the_shards_of_one_pass_and_a_corrupt_one_is_made_again_alone(many, tmp_path, monkeypatch):
    root, texts, taken = many
    ids, found, _ = prepared(root, f"data.cache={tmp_path / 'parts'}")
    shards = Shards(Path(found["sources"][0]["dir"]))
    assert ids == byte_ids(texts) and len(shards.paths) > 5 and len(list(tmp_path.glob("parts/*/"))) == 1
    assert shards.source_at(len(byte_ids(texts[:41])) + 3) == "41.txt"
    overwrite(shards.paths[3], 200, b"x")
    os.remove(shards.paths[-1])
    taken.clear()
    assert prepared(root, f"data.cache={tmp_path / 'parts'}", "data.verify=true")[0] == ids and 0 < len(taken) < 30
    monkeypatch.setattr(inputs, "_PART_BYTES", 2**24)
    assert prepared(root, f"data.cache={tmp_path / 'one'}")[1]["digest"] == found["digest"]


def test_a_touched_file_costs_nothing_and_an_edited_one_its_part(many, tmp_path, monkeypatch):
    (root, texts, taken), finish, changes = many, encoding.EncodingPass.finish, []
    monkeypatch.setattr(encoding.EncodingPass, "finish", lambda self: (changes and changes.pop()(), finish(self)))
    changes.append(lambda: os.utime(root / "50.txt"))
    assert prepared(root, f"data.cache={tmp_path / 'touched'}")[0] == byte_ids(texts) and len(taken) == 60
    changes.append(lambda: (root / "50.txt").write_text("edited"))
    assert "50.txt changed" in refusal("prepare", f"data.train={root}", f"data.cache={tmp_path / 'edited'}")
    taken.clear()
    assert prepared(root, f"data.cache={tmp_path / 'edited'}")[0] == byte_ids([*texts[:50], "edited", *texts[51:]])
    assert len(taken) < 25


@pytest.mark.process
def test_a_full_disk_and_a_lack_of_memory_are_called_what_they_are(tmp_path, text, monkeypatch):
    def limited():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    command = [*CLI, "prepare", *tiny(f"data.train={text}", f"data.cache={tmp_path}")]
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=limited)
    assert done.returncode == 2 and f"{tmp_path} has no room" in done.stderr
    monkeypatch.setattr(text_reader, "require_text", lambda *_: bytearray(2**62))
    with pytest.raises(UserError, match=r"not enough memory to read .*toy\.txt"):
        prepare(config_of(f"data.train={text}", f"data.cache={tmp_path}").data)
