"""Files as people save them give the clean file's tokens, or a message with the file, the cause and the fix."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
from pathlib import Path

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest
from fsspec.compression import compr

from support import config_of
from widthwise._src.launch.runs.prepare import report
from widthwise._src.trainer.config import Source
from widthwise._src.trainer.data.sources.readers import columns, json_files, text
from widthwise._src.trainer.data.tokens.cache.shards import Shards
from widthwise._src.trainer.data.tokens.prepare import prepare
from widthwise._src.trainer.errors import UserError

TEXTS = ["007", "NA", "", "2020-01-01", 'Zoë said, "yes";\nand\tleft \u2028 ', "null", " 1e5 ", "<|endoftext|>"]
ROWS = [{"id": index, "Text": one} for index, one in enumerate(TEXTS)]
TOKENS = [token for one in TEXTS if one for token in (*one.encode(), 256)]


def read(source, *overrides):
    config = config_of(f"data.train={source}", *overrides)
    corpus = prepare(config.data)
    shards = Shards(Path(corpus.train.folder))
    return shards.read(0, len(shards)).tolist(), report(config, corpus)


def as_csv(separator=",", ending="\n"):
    writer = csv.DictWriter(out := io.StringIO(), ["id", "Text"], delimiter=separator, lineterminator="\n")
    writer.writeheader()
    writer.writerows(ROWS)
    return out.getvalue().replace("\n", ending)


def as_table(write):
    write(pyarrow.Table.from_pylist(ROWS), out := io.BytesIO())
    return out.getvalue()


def arrow_stream(table, out):
    with pyarrow.ipc.new_stream(out, table.schema) as writer:
        writer.write_table(table)


def zstd(content):
    with compr["zstd"](out := io.BytesIO(), mode="wb") as file:
        file.write(content)
    return out.getvalue()


JSONL = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)
SAVED = {
    "a.jsonl": (JSONL.encode(),),
    "my [1] (a)::b.JSONL": (("\n" + JSONL.replace("\n", "\r\n\r\n")).encode("utf-8-sig"),),
    "a.jsonl.gz": (gzip.compress(JSONL.encode()),),
    "a.jsonl.ZST": (zstd(JSONL[:40].encode()) + zstd(JSONL[40:].encode()),),
    "lines.json.bz2": (bz2.compress(JSONL.encode()),),
    "array.json": (json.dumps(ROWS, indent=2).encode("utf-8-sig"),),
    "strings.json.zst": (zstd(json.dumps(TEXTS).encode()),),
    "trailing-comma.json": ((json.dumps(ROWS)[:-1] + ",]").encode(),),
    "wrapped.json": (json.dumps({"version": "1", "data": ROWS}).encode(),),
    "named.json": (json.dumps({"name": "mine", "texts": TEXTS}).encode(), "data.text_column=texts"),
    "a.csv": (as_csv().encode(),),
    "excel.CSV": ((as_csv(ending="\r\n") + "\r\n").encode("utf-8-sig"),),
    "a.csv.xz": (lzma.compress(as_csv().encode()),),
    "a.tsv": (as_csv("\t").encode(),),
    "wide.tsv": (as_csv("\t").encode("utf-16"), "data.encoding=utf-16"),
    "german.csv": (("Titel\n\n" + as_csv(";")).encode(), "data.separator=;", "data.skip_lines=2"),
    "a.dat": (as_csv().encode(), "data.format=csv"),
    "a.parquet": (as_table(pyarrow.parquet.write_table),),
    "a.parquet.gz": (gzip.compress(as_table(pyarrow.parquet.write_table)),),
    "a.arrow": (as_table(arrow_stream),),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_to_save_a_table_gives_the_same_tokens(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name][0])
    ids, found = read(tmp_path / name, *SAVED[name][1:])
    assert ids == TOKENS and (found["documents"], found["empty_documents"]) == (7, 1)


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.csv", "id;text\n1;a, b\n", "data.separator=semicolon"),
        ("a.csv", '"id"\t"text"\n1\ta\n', "data.separator=tab"),
        ("a.csv", "Export of 2024,\n\nid,text\n1,a\n", "line 3; use data.skip_lines=2"),
        ("a.csv", "Our chats,\n,\nprompt,completion\nHello,Hi\n", "line 3; use data.skip_lines=2"),
        ("a.csv", "Our stories,\nid,story\n1,Once\n", "line 2; use data.skip_lines=1"),
        ("a.csv", "sep=;\nid;text\n1;a\n", "data.skip_lines=1"),
        ("a.csv", "id,text\n1,a\n2,b, c\n", "line 3 has 3 cells"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "line 2: a quote is not closed"),
        ("a.tsv", 'id\ttext\n1\t"Yes" he said\n', "data.quoted=false"),
        ("a.csv", "1,first story\n2,second story\n", "not a header"),
        ("a.csv", "title,story\nx,y\n", r"data.text_column=, one of \['title', 'story'\]"),
        ("a.csv", "id,text\n1,Zoë\n".encode("cp1252"), "data.encoding"),
        ("a.csv", "id,text\n1,a\n".encode("utf-16-le"), "data.encoding"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": oops}\n', "line 3 is not JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": 7}\n', "line 2: column 'text' does not hold text"),
        ("a.jsonl", '{"text": "a"}\n{"content": "b"}\n', "line 2 has 'content'"),
        ("a.jsonl", '{"text": "\\ud83d"}\n', "line 1: half of a surrogate"),
        ("a.json", '[\n{"text": "a"},\n{"text": oops}]', "line 3 is not JSON"),
        ("a.json", '[{"text": "a"},', "is not JSON"),
        ("a.json", '[{"id": "a1", "turns": [{"value": "Hello"}]}, {"id": "a2"}]', "data.text_column="),
        ("a.json", '{"name": "mine", "texts": ["one", "two"]}', "data.text_column="),
        ("a.json", '{"version": "1.0", "train": ["a story"], "test": ["another"]}', "data.text_column="),
        ("a.jsonl.gz", gzip.compress(f"{JSONL}\n".encode() * 99)[:-20], "corrupt"),
        ("a.txt.zst", zstd(random.Random(0).randbytes(400_000).hex().encode())[:-999], "corrupt"),
        ("a.jsonl.zst", zstd(JSONL.encode() + b"\n" * 400_000)[:-3], "corrupt"),
        ("a.parquet", b"PAR1 and no more", "cannot be read as parquet"),
        ("a.zip", b"PK", "unpack it"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_a_broken_or_ambiguous_file_is_named(tmp_path, name, content, said):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(UserError, match=f"{name}.*{said}"):
        read(tmp_path / name)


def test_the_column_is_found_when_only_one_can_be_text(tmp_path):
    (tmp_path / "a.csv").write_text("id,stars,review\nx1,4,fine\nx2,1,007\n")
    (tmp_path / "a.jsonl").write_text('{"url": "u", "review": "fine"}\n{"url": "v", "review": "007"}\n{"url": "w"}')
    (tmp_path / "b.jsonl").write_text('{"source": "fine", "tags": ["a"]}\n{"source": "007", "ids": [1, 2, 3]}')
    for name in ("a.csv", "a.jsonl", "b.jsonl"):
        assert read(tmp_path / name)[0] == [*b"fine", 256, *b"007", 256]


def test_json_is_read_right_wherever_its_pieces_end(tmp_path, monkeypatch):
    (path := tmp_path / "a.json").write_text(json.dumps(ROWS * 3, indent=1))
    for size in range(1, 40, 3):
        monkeypatch.setattr(text, "PIECE", size)
        assert list(json_files.json_file(path, Source(str(path)))) == TEXTS * 3


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_a_document_past_the_limit_is_refused(tmp_path, monkeypatch, name):
    for module in (text, columns):
        monkeypatch.setattr(module, "LONGEST_DOCUMENT", 1000)
    (tmp_path / name).write_text(f"text\n{'a' * 1001}\n" if "csv" in name else f'"a"\n"{"a" * 1001}"')
    with pytest.raises(UserError, match="line 2 is over the limit of 1,000"):
        read(tmp_path / name)


def test_a_folder_or_a_glob_is_its_files_in_order(tmp_path, capsys):
    root = tmp_path / "my [data]"
    for name in ("b/2.txt", "b/.hidden", "a.txt", "__MACOSX/x.txt", "README.md"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(Path(name).stem)
    assert bytes(i for i in read(root)[0] if i < 256) == b"READMEa2"
    assert read(root / "[ab]*.txt")[0] == [*b"a", 256]
    (root / "c.jsonl").write_text('"c"')
    assert read(root)[0] == [*b"a", 256, *b"2", 256, *b"c", 256] and "README.md" in capsys.readouterr().err
    with pytest.raises(UserError, match="no file matches"):
        read(root / "*.csv")


def test_a_data_set_is_streamed_by_config_and_split_up_to_its_budget(tmp_path):
    """A folder laid out as a hub repository, which `datasets` loads as it does one on the hub."""
    card = "---\nconfigs:\n"
    for name in ("en", "de"):
        card += f"- config_name: {name}\n  data_files:\n"
        for split in ("train", "test"):
            card += f"  - split: {split}\n    path: {name}-{split}.parquet\n"
            rows = pyarrow.table({"text": [f"{name} {split}"] * 1000})
            pyarrow.parquet.write_table(rows, tmp_path / f"{name}-{split}.parquet")
    (tmp_path / "README.md").write_text(card + "---\n")
    ids, _ = read(f"hf:{tmp_path}", "data.config=de", "data.split=test", "data.max_tokens=20")
    assert ids == [*b"de test", 256, *b"de test", 256, *b"de ", 256]
    with pytest.raises(UserError, match=r"(?s)\['en', 'de'\].*data.config"):
        read(f"hf:{tmp_path}")
    data = config_of("data.train=some-lab/some.corpus", "train.steps=100000").data
    assert data.train == "hf:some-lab/some.corpus" and data.max_tokens > 100_000 * 256 / 0.9
