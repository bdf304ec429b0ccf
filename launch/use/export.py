"""`widthwise export`: a folder that stock transformers loads."""

import json
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from ...model.llama import Rows, layout, their_config
from ...trainer.build import DTYPES
from ...trainer.checkpoint import Checkpoint
from ...trainer.checkpoint.pretrained import WEIGHT_FILES, whole_sizes
from ...trainer.errors import UserError
from ...trainer.tracking.folder import RunFolder
from ..stored import find_run, whole_checkpoint
from .loading import step_of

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
    return _exported(folder, whole_checkpoint(folder, step, "--step"), out, dtype)


def _exported(folder: RunFolder, source: Path, out: Path, dtype: str = "fp32") -> dict[str, Any]:
    shape, tokenizer = folder.config().model, folder.tokenizer()
    config = their_config(shape, tokenizer.vocab_size)
    config |= {"bos_token_id": tokenizer.end, "eos_token_id": tokenizer.end}
    config |= dict.fromkeys(("dtype", "torch_dtype"), str(DTYPES[dtype]).removeprefix("torch."))
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}-") as scratch:
        # A pretrained model has seen its start token and its chat template; ours have not.
        tokenizer.standard().save(draft := Path(scratch) / "model", as_trained=shape.init_from is None)
        (draft / "config.json").write_text(json.dumps(config, indent=2))
        count = _write_weights(source, layout(shape, tokenizer.vocab_size), whole_sizes(shape), DTYPES[dtype], draft)
        draft.rename(out)
    return {"dir": str(out), "step": step_of(source), "architecture": config["architectures"][0], "parameters": count}
