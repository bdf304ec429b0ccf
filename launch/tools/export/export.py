"""`widthwise export`: a folder that stock transformers loads."""

import json
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers
import torch
from safetensors.torch import save_file

from ....model.llama import Rows, layout, their_config
from ....trainer.build import DTYPES
from ....trainer.checkpoint import Checkpoint
from ....trainer.checkpoint.pretrained import WEIGHT_FILES, whole_sizes
from ....trainer.data.tokens.chats.marking import ChatTokenizer
from ....trainer.errors import UserError
from ....trainer.run.folder import RunFolder
from ....trainer.tokenizer import FILES, Tokenizer
from ...config.inherit import learned_template, open_model_of
from ...stored.checkpoints import whole_checkpoint
from ...stored.find import find_run
from ..loading import step_of
from .card import card

FILE_BYTES = 4 * 2**30  # of weights, which is also about the most that is in memory


def _groups(sizes: dict[str, int]) -> Iterator[list[str]]:
    group: list[str] = []
    for name, size in sizes.items():
        if group and sum(sizes[other] for other in group) + size > FILE_BYTES:
            yield group
            group = []
        group.append(name)
    yield group


def _write_weights(
    source: Path, parts: dict[str, Rows], ours: dict[str, torch.Size], dtype: torch.dtype, out: Path
) -> int:
    counts = {name: len(part.rows) * math.prod(ours[part.ours][1:]) for name, part in parts.items()}
    groups = list(_groups({name: 4 * count for name, count in counts.items()}))
    files: dict[str, str] = {}
    for number, group in enumerate(groups, 1):
        whole = {f"model/{parts[name].ours}": torch.empty(ours[parts[name].ours]) for name in group}
        Checkpoint(source).load(whole)
        tensors = {}
        for name in group:
            own, rows, factor = parts[name]
            tensors[name] = (whole[f"model/{own}"][rows.start : rows.stop] * factor).to(dtype)
        file = f"model-{number:05}-of-{len(groups):05}.safetensors" if len(groups) > 1 else "model.safetensors"
        save_file(tensors, out / file, metadata={"format": "pt"})
        (out / file).chmod((out / "config.json").stat().st_mode)  # safetensors leaves it to its owner alone
        files |= dict.fromkeys(group, file)
    if len(groups) > 1:
        index = {"metadata": {"total_size": sum(counts.values()) * dtype.itemsize}, "weight_map": files}
        (out / WEIGHT_FILES[1]).write_text(json.dumps(index, indent=2))
    return sum(counts.values())


def export(name: str, destination: str, step: int | None = None, dtype: str = "fp32") -> dict[str, Any]:
    folder, out = find_run(name), Path(destination).expanduser().resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} is not empty; name a new folder")
    return write_export(folder, whole_checkpoint(folder, step, "--step"), out, dtype)


def stop_token_ids(source: dict[str, Any], tokenizer: Tokenizer) -> list[int]:
    """Those of the open model that it came from, and the end of a document."""
    named = source.get("generation", {}).get("eos_token_id", source.get("ids", {}).get("eos_token_id"))
    own = named if isinstance(named, list) else [named]
    return list(dict.fromkeys(token for token in (*own, tokenizer.end) if isinstance(token, int)))


def _write_tokenizer(folder: RunFolder, source: dict[str, Any], template: str | None, out: Path) -> None:
    """It reads text as the model has seen it. One that came with an open model keeps all that it did."""
    config, tokenizer = folder.config(), folder.tokenizer().standard()
    tokenizer.save(out, as_trained=not source)
    settings = json.loads((out / FILES[1]).read_text()) | source.get("tokenizer", {})
    # Without the names, transformers 4 adds token_type_ids, which `generate` refuses.
    settings |= {"model_input_names": ["input_ids", "attention_mask"], "model_max_length": config.model.max_context}
    if template:  # whose control tokens transformers reads from the rendered text
        settings |= {"chat_template": template, "split_special_tokens": False}
    if start := config.data.start_token or (tokenizer.own_start() if source else None):
        settings |= {"bos_token": start, "add_bos_token": True}
    if start and not (source and start == tokenizer.added_start()):
        inner = tokenizers.Tokenizer.from_file(str(out / FILES[0]))
        special = [{"id": "start", "ids": [tokenizer.control(start)], "tokens": [start]}]
        inner.post_processor = tokenizers.processors.TemplateProcessing("start $A", "start $A start $B", special)
        inner.save(str(out / FILES[0]))
    (out / FILES[1]).write_text(json.dumps(settings, indent=2))


def _token_ids(folder: RunFolder, source: dict[str, Any], template: str | None) -> tuple[dict[str, Any], ...]:
    """For config.json, and all of generation_config.json."""
    tokenizer, start = folder.tokenizer(), folder.config().data.start_token
    stops = stop_token_ids(source, tokenizer)
    if template and (turn_end := ChatTokenizer(tokenizer, template, start).turn_end) not in stops:
        stops.append(turn_end)
    ids = source.get("ids") or {"bos_token_id": tokenizer.end, "eos_token_id": tokenizer.end, "pad_token_id": None}
    generation = source.get("generation") or ids | {"pad_token_id": ids["pad_token_id"] or tokenizer.end}
    started = {"bos_token_id": tokenizer.standard().control(start)} if start else {}
    return ids | started, generation | started | {"eos_token_id": stops if len(stops) > 1 else stops[0]}


def write_export(folder: RunFolder, checkpoint: Path, out: Path, dtype: str = "fp32") -> dict[str, Any]:
    shape, template = folder.config().model, learned_template(folder)
    source = json.loads(open_model_of(shape) or "{}")
    vocab = shape.vocab_size if source else folder.tokenizer().vocab_size
    ids, generation = _token_ids(folder, source, template)
    config = their_config(shape, vocab) | ids
    config |= dict.fromkeys(("dtype", "torch_dtype"), str(DTYPES[dtype]).removeprefix("torch."))
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}-") as scratch:
        _write_tokenizer(folder, source, template, draft := Path(scratch) / "model")
        (draft / "config.json").write_text(json.dumps(config, indent=2))
        (draft / "generation_config.json").write_text(json.dumps(generation, indent=2))
        count = _write_weights(checkpoint, layout(shape, vocab), whole_sizes(shape), DTYPES[dtype], draft)
        about: dict[str, Any] = {
            "dir": str(out),
            "step": step_of(checkpoint),
            "architecture": config["architectures"][0],
        }
        text = card(folder, Checkpoint(checkpoint), source.get("name"), about["architecture"], count)
        (draft / "README.md").write_text(text, encoding="utf-8")
        draft.rename(out)
    return about | {"parameters": count}
