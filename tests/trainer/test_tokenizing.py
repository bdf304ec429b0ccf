import json
import random
import shutil
import subprocess
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from support import CLI, column, config_of, new_run, train_here
from widthwise._src.launch.jobs.banner import banner
from widthwise._src.launch.runs import resume
from widthwise._src.trainer.data.loading.batches import Loader, Sequences
from widthwise._src.trainer.data.order import Mix
from widthwise._src.trainer.data.tokens.cache.shards import Shards
from widthwise._src.trainer.data.tokens.encode import cutting, encoding, pipeline
from widthwise._src.trainer.data.tokens.prepare import prepare
from widthwise._src.trainer.errors import UserError
from widthwise._src.trainer.parallel.world import World
from widthwise._src.trainer.run.corpus import Split
from widthwise._src.trainer.tokenizer import FILES, load_tokenizer


def awkward_text(length):
    parts = [
        "the",
        "heron",
        " ",
        " ",
        "  ",
        "\n",
        "\n\n",
        "123456",
        "'s",
        "…",
        "日本語" * 30,
        "🙂",
        "<|endoftext|>",
        "</s>",
    ]
    return "".join(random.Random(0).choices(parts, k=length))


def ids_of(*overrides):
    shards = Shards(Path(prepare(config_of(*overrides).data).train.folder))
    return shards.read(0, len(shards)).tolist()


def test_gpt2_gives_the_librarys_ids_for_a_document_of_many_pieces(tmp_path, hub, monkeypatch):
    library = tokenizers.Tokenizer.from_file(str(hub("openai-community/gpt2", *FILES) / FILES[0]))
    library.encode_special_tokens = True
    (tmp_path / "a.txt").write_text(story := awkward_text(30_000))
    monkeypatch.setattr(cutting, "PIECE", 500)
    ids = ids_of(f"data.train={tmp_path / 'a.txt'}", "data.tokenizer=openai-community/gpt2")
    assert ids == [*library.encode(story).ids, 50256] and ids.count(50256) == 1
    assert load_tokenizer("openai-community/gpt2").bytes_in(np.array(ids)) == len(story.encode())


def test_a_tokenizer_that_marks_the_start_and_knows_its_end_token_as_a_piece(tmp_path, monkeypatch):
    story = awkward_text(8000)
    pieces = [("<unk>", 0), ("</s>", 0), ("▁the", -1), ("heron", -1), *((c, -5) for c in sorted({*story, "▁"}))]
    library = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 0))
    library.pre_tokenizer, library.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    library.save(str(tmp_path / "my tokenizer.json"))
    monkeypatch.setattr(cutting, "PIECE", 500)
    options = (f"data.train={tmp_path / 'a.txt'}", f"data.tokenizer={tmp_path / 'my tokenizer.json'}")
    (tmp_path / "a.txt").write_text(plain := story.replace("</s>", ""))
    assert ids_of(*options) == [*library.encode(plain).ids, 1]
    (tmp_path / "a.txt").write_text(story)
    assert ids_of(*options).count(1) == 1 and library.decode(ids_of(*options)[:-1]) == library.decode(
        library.encode(story).ids
    )


def test_a_trained_bpe_stays_with_its_run_and_its_shards_with_it(tmp_path, text, in_process):
    options = ("data.tokenizer=bpe", "data.vocab_size=300", f"data.cache={tmp_path / 'cache'}")
    whole = train_here(tmp_path / "whole", text, *options).folder
    folder = train_here(tmp_path / "run", text, *options, "train.stop_after=9").folder
    assert whole.config().model.vocab_size == whole.tokenizer().vocab_size == 300
    ids = ids_of(f"data.train={text}", *options)
    assert whole.tokenizer().decode(ids[:-1]) == text.read_text() and len(ids) < text.stat().st_size / 1.5
    assert ids_of(f"data.train={text}", f"data.tokenizer={whole.path}", options[2]) == ids
    assert ids_of(f"data.train={text}", options[2]) == [*text.read_bytes(), 256]
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(UserError, match="cannot become bytes"):
        resume.resume(str(folder.path), ("data.tokenizer=bytes",))
    resume.resume(str(folder.path))
    assert column(folder, "train/loss") == column(whole, "train/loss")


@pytest.mark.long
def test_a_killed_pass_goes_on_without_doing_its_work_again(tmp_path, monkeypatch):
    (root := tmp_path / "data").mkdir()
    stories = [awkward_text(150_000 + 7 * index) for index in range(4)]
    (root / "0.jsonl").write_text("\n".join(json.dumps(line) for line in stories[0].split("🙂")))
    for index in (1, 2, 3):
        (root / f"{index}.txt").write_text(stories[index])
    options = [f"data.train={root}"]
    expected = Shards(Path(prepare(config_of(*options).data).train.folder)).manifest
    options.append(f"data.cache={tmp_path / 'cache'}")
    monkeypatch.setattr(encoding, "_SAVE_EVERY_SECONDS", 0)
    monkeypatch.setattr(pipeline.os, "sched_getaffinity", lambda _: {0})
    take, kills = encoding.EncodingPass.take, 0

    def dying(self, part, piece, ids):
        self.size = getattr(self, "size", 0) + len(piece.text) + 32
        if self.size > 2**20 * 1.5:  # so no one pass can do it all
            self.writer.sync()  # tokens on the disk that the note does not know of
            raise KeyboardInterrupt
        take(self, part, piece, ids)

    monkeypatch.setattr(encoding.EncodingPass, "take", dying)
    for _ in range(10):
        try:
            assert Shards(Path(prepare(config_of(*options).data).train.folder)).manifest == expected
            break
        except KeyboardInterrupt:
            kills += 1
    assert 2 < kills < 9


@pytest.mark.process
def test_jobs_that_prepare_together_agree(tmp_path, text):
    command = [*CLI, "prepare", f"data.train={text}", "data.tokenizer=bpe", f"data.cache={tmp_path}", "--json"]
    jobs = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) for _ in range(3)]
    outputs, errors = zip(*(job.communicate() for job in jobs), strict=True)
    assert len(set(outputs)) == 1 and json.loads(outputs[0])["documents"] == 1
    assert "".join(errors).count("Training a BPE") == 1


def test_a_mix_keeps_its_shares_and_each_source_its_epochs():
    counts, shares = [1000, 50, 7], [0.6, 0.39, 0.01]
    ids = Mix(shares, seed=3).sequence_ids(np.arange(200_000), counts)
    sources = np.searchsorted(np.cumsum(counts), ids, "right")
    assert np.bincount(sources[:640]) / 640 == pytest.approx(shares, abs=0.003)
    assert np.bincount(sources[::2]) / 100_000 == pytest.approx(shares, abs=0.005)  # one of two ranks
    for source, count in enumerate(counts):
        own = ids[sources == source] - sum(counts[:source])
        assert (np.sort(own[: len(own) // count * count].reshape(-1, count)) == np.arange(count)).all()
    assert (Mix(shares, 3).sequence_ids(np.arange(70_000, 70_009), counts) == ids[70_000:70_009]).all()


def test_a_mixed_run_validates_each_source_and_warns_of_the_repeated_one(tmp_path, text):
    (small := tmp_path / "small set.txt").write_text("0123456789" * 50)
    trainer = train_here(tmp_path / "run", f"['{text}','{small}']", "data.weights=[3,1]", "train.steps=40")
    last, seen = trainer.folder.metrics.rows()[-1], trainer.loader.ids(0, 320)
    assert last["val/loss"] == pytest.approx(0.75 * last["val/loss/toy"] + 0.25 * last["val/loss/small_set"])
    assert sum(trainer.loader.sequences.read(i)[0] in b"0123456789" for i in seen) == 80
    said = banner(trainer.config, trainer.folder)
    assert "small_set will be repeated 5.7 times" in said and "toy will" not in said
    entries = f"[{{path:'{text}',weight:3}},{{path:'{small}',weight:1}}]"
    assert new_run(tmp_path / "entries", entries).corpus() == trainer.folder.corpus()
    with pytest.raises(UserError, match="a weight for each of the 2"):
        config_of(f"data.train=['{text}','{small}']", "data.weights=[1]")


def test_seven_unequal_files_on_three_ranks_give_nothing_twice_in_an_epoch(tmp_path, text):
    (root := tmp_path / "data").mkdir()
    for index in range(7):
        (root / f"{index}.txt").write_text(random.Random(index).randbytes(40 * index**2 + 9).hex())
    folder = new_run(tmp_path / "run", root, f"data.val={text}")
    sequences, stream = Sequences(folder.corpus().train, 32), ids_of(f"data.train={root}")
    batches = [Loader(sequences, 0, 4, World(rank, 3)).batch(0, sequences.count) for rank in range(3)]
    rows = [row for batch in batches for row in batch.targets.flatten(0, 1).tolist() if row[0] >= 0]
    assert sorted(rows) == sorted(stream[at : at + 32] for at in range(1, len(stream) - 31, 32))
    assert f"({(len(stream) - 1) % 32} left over" in banner(folder.config(), folder)


def test_a_trillion_tokens_open_without_an_index(tmp_path):
    listed = [{"file": f"{index:05}.bin", "tokens": 2**28} for index in range(4000)]
    for shard in listed:
        with (tmp_path / shard["file"]).open("wb") as file:
            file.truncate(2**29)  # sparse
    (tmp_path / "manifest.json").write_text(json.dumps({"version": 1, "dtype": "<u2", "shards": listed}))
    tracemalloc.start()
    sequences = Sequences(Split(str(tmp_path), "", 0, 4000 * 2**28), 1024)
    batch = Loader(sequences, 0, 8, World()).batch(10**9, 8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert batch.tokens.shape == (1, 8, 1024) and peak < 10e6
