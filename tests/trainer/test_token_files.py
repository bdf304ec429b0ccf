"""Data that is tokenized already."""

import json
import os
import resource
import shutil
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from support import byte_ids, column, config_of, new_run, prepared, refusal, train_here
from widthwise._src.launch.stored.tokens import corpus_of
from widthwise._src.trainer.data.loading.batches import Loader, Sequences
from widthwise._src.trainer.data.tokens.encode import in_place
from widthwise._src.trainer.data.tokens.prepare import prepare
from widthwise._src.trainer.errors import UserError
from widthwise._src.trainer.parallel.world import World
from widthwise._src.trainer.tokenizer import ByteTokenizer

REAL = Path(__file__).with_name("token_files")
LINES = [f"Heron {number} waits by the river." for number in range(12)]
IDS = np.array(byte_ids(LINES))
BYTES = "data.tokenizer=bytes"


def llm_c(magic, version, dtype):
    return struct.pack("<256i", magic, version, len(IDS), *[0] * 253) + IDS.astype(dtype).tobytes()


WRITERS = {
    "nanogpt.bin": lambda path: IDS.astype("<u2").tofile(path),
    "llm_c.bin": lambda path: path.write_bytes(llm_c(20240520, 1, "<u2")),
    "llama.bin": lambda path: path.write_bytes(llm_c(20240801, 7, "<u4")),
    "olmo.npy": lambda path: IDS.astype("<u2").tofile(path),
    "numpy.npy": lambda path: np.save(path, IDS),
    "rows.npy": lambda path: np.save(path, IDS.astype(">i4").reshape(2, -1)),
}


@pytest.mark.parametrize("name", [*WRITERS, "megatron", "megatron.idx", "megatron_wide.bin", "datatrove.ds"])
def test_each_layout_gives_the_tokens_and_the_digest_of_its_text_with_no_copy(tmp_path, name):
    shutil.copytree(REAL, tmp_path, dirs_exist_ok=True)
    WRITERS.get(name, lambda _: None)(tmp_path / name)
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, LINES)))
    ids, found, _ = prepared(tmp_path / name, BYTES)
    assert ids == IDS.tolist() and found["digest"] == prepared(tmp_path / "a.jsonl")[1]["digest"]
    assert found["documents"] == 12 and found["sources"][0]["start"] == LINES[0]
    assert not list(Path(found["sources"][0]["dir"]).glob("*.bin"))


def test_megatrons_own_sample_order_is_not_taken_for_tokens(tmp_path):
    for extension in ("bin", "idx"):
        shutil.copy(REAL / f"megatron.{extension}", tmp_path)
    (cache := tmp_path / "megatron/cache/GPTDataset_indices").mkdir(parents=True)
    (cache / "ab12-GPTDataset-train-description.txt").write_text("{}")
    for newer, older in (("document", "doc"), ("sample", "sample"), ("shuffle", "shuffle")):
        np.save(cache / f"ab12-GPTDataset-train-{newer}_index.npy", np.arange(99))
        np.save(tmp_path / f"megatron_train_indexmap_99ns_32sl_1s_{older}_idx.npy", np.arange(99))
    for source in (tmp_path, tmp_path / "megatron"):
        assert prepared(source, BYTES)[0] == IDS.tolist()


def test_the_tokenizer_must_be_named_unless_it_is_recorded(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    for tokenizer in ((), ("data.tokenizer=bpe",)):
        assert "name the tokenizer" in refusal("prepare", f"data.train={REAL / 'megatron'}", *tokenizer)
    ByteTokenizer().standard().inner.save("bytes.json")
    assert config_of(f"data.train={REAL / 'datatrove.ds'}").data.tokenizer == str(tmp_path / "bytes.json")
    other = prepared(text, "data.tokenizer=bpe", "data.vocab_size=300")[1]["tokenizer"]
    assert "another tokenizer" in refusal("prepare", f"data.train={REAL / 'datatrove.ds'}", f"data.tokenizer={other}")


@pytest.mark.parametrize(
    ("name", "write", "said"),
    [
        ("a.bin", lambda path: np.array([*IDS[:70], 999], "<u2").tofile(path), "a.bin, position 70: the id 999"),
        ("a.npy", lambda path: np.save(path, np.array([5, -100])), "a.npy, position 1: the id -100"),
        ("a.bin", lambda path: IDS.astype("<u4").tofile(path), "data.token_type=uint32"),
        ("a.bin", lambda path: IDS.tofile(path), "data.token_type=int64"),
        ("a.bin", lambda path: path.write_bytes(llm_c(20240520, 1, "<u2")[:-2]), "copy it again"),
        ("a.bin", lambda path: path.write_bytes(b""), "no tokens"),
        ("a.npy", lambda path: np.save(path, np.array([{"a": 1}])), "not an array of token ids"),
        ("a.npy", lambda path: path.write_bytes(b"\x93NUMPY\1\0\5\0{oops"), "broken NumPy header"),
        ("megatron.bin", lambda path: os.truncate(path, 600), "copy it again"),
        ("megatron.idx", lambda path: os.truncate(path, 60), "not a complete Megatron index"),
        ("datatrove.ds", lambda path: os.truncate(path, 600), "copy it again"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, name, write, said):
    shutil.copytree(REAL, tmp_path, dirs_exist_ok=True)
    write(tmp_path / name)
    assert said in refusal("prepare", f"data.train={tmp_path / name}", BYTES)


def test_a_nanogpt_folder_gives_its_splits_and_a_mixed_one_stops(tmp_path):
    IDS.astype("<u4").tofile(tmp_path / "train.bin")
    IDS[:99].astype("<u4").tofile(tmp_path / "val.bin")
    for name in ("input.txt", "prepare.py", "meta.pkl", "readme.md"):
        (tmp_path / name).write_text("something else")
    ids, found, _ = prepared(tmp_path, BYTES, "data.token_type=uint32", f"data.val={tmp_path}")
    assert ids == IDS.tolist() and found["val_tokens"] == 99
    (tmp_path / "train.bin").rename(tmp_path / "tokens.bin")
    assert "data.format=tokens" in refusal("prepare", f"data.train={tmp_path}", BYTES)


@pytest.mark.parametrize(
    "rows",
    [
        [
            {"input_ids": list(line.encode()), "source": "a label that is long enough to pass for text"}
            for line in LINES
        ],
        [{"input_ids": [*line.encode(), 256]} for line in LINES],
        [{"input_ids": ids.tolist()} for ids in np.array_split(IDS, 40)],
        [{"input_ids": [*line.encode(), 256], "attention_mask": [1] * len(line) + [0]} for line in LINES],
        [{"input_ids": [*line.encode(), *[256] * (line == LINES[0])]} for line in LINES],
    ],
    ids=["labelled", "ended", "packed", "padded", "one ended"],
)
def test_a_table_of_ids_gets_one_end_token_a_document(tmp_path, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for path in (tmp_path / "a.parquet", tmp_path / "a.jsonl"):
        ids, found, _ = prepared(path, BYTES)
        assert ids == IDS.tolist() and found["sources"][0]["columns"] == ["input_ids"]
        assert "name the tokenizer" in refusal("prepare", f"data.train={path}")
    pyarrow.parquet.write_table(pyarrow.table({"input_ids": [[1], [2, 3, 300]]}), tmp_path / "a.parquet")
    assert "row 2, position 2: the id 300" in refusal("prepare", f"data.train={tmp_path / 'a.parquet'}", BYTES)


def test_masks_are_left_out_and_padding_is_warned_of(tmp_path):
    np.save(tmp_path / "input_ids.npy", padded := np.pad(IDS.reshape(2, -1), ((0, 0), (0, 300))))
    np.save(tmp_path / "attention_mask.npy", (padded > 0).astype(int))
    ids, _, said = prepared(tmp_path, BYTES)
    assert ids == padded.flatten().tolist() and "If that is padding" in said


def test_tokens_mix_with_text_and_train_as_their_text_does(tmp_path, text):
    np.array(byte_ids([text.read_text()]), "<u2").tofile(tokens := tmp_path / "toy.bin")
    (other := tmp_path / "sums.txt").write_text("1 + 2 = 3\n" * 500)
    of_tokens = train_here(tmp_path / "tokens", f"[{tokens},{other}]", BYTES, "train.steps=5").folder
    of_text = train_here(tmp_path / "text", f"[{text},{other}]", "train.steps=5").folder
    assert column(of_tokens, "train/loss") == column(of_text, "train/loss")
    assert column(of_tokens, "val/loss") == column(of_text, "val/loss")
    os.utime(tokens, (1, 1))
    assert (
        corpus_of(of_tokens, of_tokens.config(), of_tokens.config()).train.identity == of_text.corpus().train.identity
    )
    tokens.write_bytes(bytes(600) + tokens.read_bytes()[600:])
    with pytest.raises(UserError, match=r"toy\.bin has changed.*not what this run began with"):
        corpus_of(of_tokens, of_tokens.config(), of_tokens.config())


def test_in_a_large_source_a_bad_id_is_refused_when_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(in_place, "QUICK_TOKENS", 0)
    monkeypatch.setattr(in_place, "_SAMPLES", 1)
    ids = np.tile(IDS, 100).astype("<u2")
    ids[6200] = 5000
    ids.tofile(tmp_path / "a.bin")
    folder = new_run(tmp_path / "run", tmp_path / "a.bin", BYTES, "data.hold_out=end")
    with pytest.raises(UserError, match=r"a\.bin, position 6,200: the id 5,000"):
        Sequences(folder.corpus().train, 32).read(6200 // 32)
    assert "position 6,200" in refusal("prepare", f"data.train={tmp_path / 'a.bin'}", BYTES, "data.verify=true")


@pytest.mark.long
def test_a_trillion_tokens_in_more_files_than_may_be_open(tmp_path):
    for index in range(1242):
        with (tmp_path / f"{index}.npy").open("wb") as file:
            file.truncate(2 * 810_000_000)  # sparse
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 40, limits[1]))
    tracemalloc.start()
    try:
        corpus = prepare(config_of(f"data.train={tmp_path}", BYTES).data)
        batch = Loader(Sequences(corpus.train, 16), 0, 4000, World()).batch(10**9, 4000)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert corpus.train.tokens > 10**12 and batch.tokens.shape == (1, 4000, 16) and peak < 50e6
