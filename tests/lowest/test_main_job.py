"""The main job, with the lowest version that is allowed of each dependency. `make lowest` runs it."""

import json

import fsspec
import pyarrow
import pyarrow.parquet
import pytest

from support import tiny, widthwise
from wandb_server import stand_in
from widthwise._src.launch.jobs import notify

pytestmark = pytest.mark.process


def test_from_a_corpus_to_a_scored_and_exported_model(tmp_path, text):
    import transformers

    (tmp_path / "set").mkdir()
    pyarrow.parquet.write_table(pyarrow.table({"text": text.read_text().splitlines()}), tmp_path / "set/train.parquet")
    (tmp_path / "rows.jsonl").write_text(
        json.dumps({"text": "the miller watches", "choices": ["a heron", "x"], "label": 0})
    )
    task = {"task": "toy", "dataset_path": "json", "dataset_kwargs": {"data_files": str(tmp_path / "rows.jsonl")}}
    task |= {"test_split": "train", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    (tmp_path / "toy.yaml").write_text(
        json.dumps(task | {"doc_to_text": "text", "doc_to_target": "label", "doc_to_choice": "choices"})
    )
    data = (f"data.train=[{tmp_path}/set,hf:{tmp_path}/set,{text}]", "data.tokenizer=bpe", "data.vocab_size=300")
    options = tiny(*data, "launch.nproc=2", "wandb.mode=offline", "train.stop_after=10", "run.name=a")
    widthwise("train", *options, cwd=tmp_path)
    summary, said = widthwise("resume", "a", cwd=tmp_path)
    assert summary["status"] == "finished" and "W&B" not in said
    assert "toy" in json.dumps(widthwise("eval", "a", "--tasks", "toy", "--include-path", tmp_path, cwd=tmp_path)[0])
    widthwise("export", "a", "exported", cwd=tmp_path)
    model, tokenizer = (
        kind.from_pretrained(tmp_path / "exported")
        for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    assert model.generate(**tokenizer("the", return_tensors="pt"), min_new_tokens=3, max_new_tokens=3).shape[1] > 3
    widthwise("report", "a", cwd=tmp_path)
    with stand_in() as server:
        widthwise("upload", cwd=tmp_path, env=server.environment)
        widthwise("workspace", env=server.environment)
    assert server.steps() == list(range(1, 21))


def test_a_sweep(tmp_path, text):
    options = ("model.width=64", "sweep.width=32", "sweep.lrs=[0.001,0.01]", "sweep.widen=0", f"data.train={text}")
    assert widthwise("sweep", *tiny(*options), cwd=tmp_path)[0]["best_lr"] == 0.01


def test_what_is_imported_only_on_demand(monkeypatch):
    import optuna

    from widthwise._src.launch.dashboard import server

    monkeypatch.setenv("WIDTHWISE_NOTIFY", "json://127.0.0.1:9")
    assert len(notify._targets()) == 1 and optuna.create_study and server
    assert all(fsspec.get_filesystem_class(name) for name in ("s3", "gs", "hf"))
