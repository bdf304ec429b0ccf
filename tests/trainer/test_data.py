import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from support import config_of
from widthwise._src.trainer.data.loading.batches import Sequences
from widthwise._src.trainer.data.order import sequence_ids
from widthwise._src.trainer.data.sources.find import standard_library
from widthwise._src.trainer.data.tokens.cache.shards import Shards, ShardWriter
from widthwise._src.trainer.data.tokens.prepare import prepare
from widthwise._src.trainer.errors import UserError
from widthwise._src.trainer.parallel.world import World

STORY = "Zoë wrote:\n\n  two lines, <|endoftext|> and all.\n" * 20


def tokens(path, *overrides):
    corpus = prepare(config_of(f"data.train={path}", *overrides).data)
    return Shards(Path(corpus.train.folder)).read(0, corpus.val.stop).tolist()


@pytest.mark.parametrize("count", [1, 2, 3, 17, 64, 1000])
def test_each_epoch_visits_every_sequence_once(count):
    epochs = sequence_ids(np.arange(3 * count), count, seed=4).reshape(3, count)
    assert (np.sort(epochs) == np.arange(count)).all()
    assert epochs[1, -1] == sequence_ids(np.array([2 * count - 1]), count, seed=4)[0]
    if count > 16:
        assert (epochs[0] != epochs[1]).any() and (epochs[0] != sequence_ids(np.arange(count), count, 5)).any()


def test_a_huge_corpus_is_shuffled_evenly_without_an_index():
    ids = sequence_ids(np.arange(4000), 10**12, seed=0)
    assert np.histogram(ids, 4, (0, 10**12))[0] == pytest.approx([1000] * 4, abs=110)


@pytest.mark.parametrize("top", [65_535, 65_536, 128_255])
def test_ids_round_trip_across_shards(tmp_path, top):
    ids = np.array([top, 0, 65_535, 7] * 6)
    writer = ShardWriter(tmp_path, top + 1, shard_tokens=5)
    writer.add(ids[:3])
    writer.add(ids[3:])
    writer.finish()
    assert Shards(tmp_path).read(2, 23).tolist() == ids[2:23].tolist()


def test_text_as_people_save_it_gives_the_same_tokens(tmp_path):
    for name, content, extra in (
        ("clean.txt", STORY.encode(), ()),
        ("my notes [2] (final).TXT", STORY.replace("\n", "\r\n").encode("utf-8-sig"), ()),
        ("wide.txt", STORY.encode("utf-16"), ("data.encoding=utf-16",)),
    ):
        (tmp_path / name).write_bytes(content)
        assert tokens(tmp_path / name, *extra) == [*STORY.encode(), 256]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_another_encoding_is_named_with_its_option(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes(STORY.encode(encoding))
    with pytest.raises(UserError, match=r"a\.txt.*data\.encoding"):
        tokens(tmp_path / "a.txt")


def test_tables_give_one_document_a_row(tmp_path):
    import pyarrow
    import pyarrow.parquet

    rows = [{"id": "a", "Text": text} for text in ("007", None, "NA\n", "")]
    lines = "\r\n\r\n".join(map(json.dumps, rows))
    (tmp_path / "rows [1].JSONL").write_text(lines, encoding="utf-8-sig")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    for name in ("rows [1].JSONL", "rows.parquet"):
        assert tokens(tmp_path / name) == [*b"007", 256, *b"NA\n", 256]
    (tmp_path / "two.jsonl").write_text('{"q": "x", "a": "y"}\n')
    with pytest.raises(UserError, match=r"data\.text_column.*'q', 'a'"):
        tokens(tmp_path / "two.jsonl")
    assert tokens(tmp_path / "two.jsonl", "data.text_column=a") == [*b"y", 256]
    (tmp_path / "bad.jsonl").write_text('{"text": "x"}\n{"text": oops\n{"text": "y"}\n')
    with pytest.raises(UserError, match=r"bad\.jsonl"):
        tokens(tmp_path / "bad.jsonl")


def test_the_cache_is_not_reused_after_an_edit_or_damage(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("a" * 99)
    data = config_of(f"data.train={path}").data
    first = prepare(data)
    assert (first.train.stop, first.val.start, first.val.stop) == (90, 90, 100)
    (Path(first.train.folder) / "00000.bin").write_bytes(b"cut")
    assert tokens(path) == [97] * 99 + [256]
    path.write_text("b" * 99)
    assert tokens(path) == [98] * 99 + [256]
    assert prepare(replace(data, val=str(path))).train.stop == 100


def test_the_default_corpus_holds_out_whole_files():
    train, val = standard_library()
    assert len(train) > 10 * len(val) > 100 and not set(train) & set(val)


def test_batches_are_shared_among_data_ranks(text):
    class InPairs(World):
        data_rank, data_size = property(lambda world: world.rank // 2), property(lambda world: world.size // 2)

    sequences, ids = Sequences(prepare(config_of(f"data.train={text}").data).train, 32), np.arange(6)
    for rank in range(4):
        assert sequences.share(ids, 3, InPairs(rank, 4)).tokens.equal(
            sequences.share(ids, 3, World(rank // 2, 2)).tokens
        )
