"""The weights of a Llama-family model, from its safetensors files into this rank's rows."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from ...model.decoder import Decoder
from ...model.llama import layout
from ...model.shape import Shape
from ..errors import UserError
from ..optim.shards import local
from ..parallel import fsdp

_INDEX = "model.safetensors.index.json"
WEIGHT_FILES = ("model*.safetensors", _INDEX)


def whole_sizes(shape: Shape) -> dict[str, torch.Size]:
    """Return the size of each of our parameters, before any sharding."""
    with torch.device("meta"):
        return {name: weight.shape for name, weight in Decoder(shape).named_parameters()}


def _read_headers(folder: Path) -> tuple[dict[str, Path], dict[str, list[int]]]:
    """Return the file and the size of each stored tensor."""
    index = folder / _INDEX
    file_names = {"model.safetensors"}
    if index.exists():
        file_names = set(json.loads(index.read_bytes())["weight_map"].values())
    paths = {}
    sizes = {}
    for file_name in sorted(file_names):
        with safe_open(folder / file_name, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                paths[name] = folder / file_name
                sizes[name] = file.get_slice(name).get_shape()
    return paths, sizes


def located(folder: Path, shape: Shape) -> dict[str, Path]:
    """Return the file that holds each tensor. A tensor that is missing, spare or of another size is refused."""
    try:
        paths, sizes = _read_headers(folder)
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise UserError(
            f"model.init_from: {folder} has no complete safetensors weights ({error}); a pickled .bin is never loaded"
        ) from None

    our_sizes = whole_sizes(shape)
    wanted = {}
    for name, part in layout(shape, shape.vocab_size).items():
        wanted[name] = [len(part.rows), *our_sizes[part.ours][1:]]
    for name in sorted(wanted.keys() | sizes.keys()):
        # Some files also store RoPE's frequencies, or a tied head. Neither is needed.
        is_derived = name.endswith("inv_freq") or (name == "lm_head.weight" and shape.tie_embeddings)
        if sizes.get(name) != wanted.get(name) and not is_derived:
            raise UserError(
                f"model.init_from: {name} has size {sizes.get(name)}, and its config.json implies {wanted.get(name)}"
            )
    return paths


@torch.no_grad()
def load(folder: Path, model: Decoder) -> None:
    """Fill this rank's rows of the model from a transformers folder, reading no other rows."""
    paths = located(folder, model.shape)
    weights = dict(model.named_parameters())
    for tensor in (*weights.values(), *model.buffers()):
        local(tensor).zero_()  # for the vocabulary's padding, which no file has

    for name, (our_name, rows, factor) in layout(model.shape, model.shape.vocab_size).items():
        weight = weights[our_name]
        # The rows of our parameter that are both in their tensor and on this rank.
        held = fsdp.held_rows(weight)
        start = max(rows.start, held.start)
        stop = min(rows.stop, held.stop)
        if start < stop:
            with safe_open(paths[name], "pt") as file:
                values = file.get_slice(name)[start - rows.start : stop - rows.start]
            local(weight)[start - held.start : stop - held.start] = values.float() / factor
