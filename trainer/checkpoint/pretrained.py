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

WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json")


def whole_sizes(shape: Shape) -> dict[str, torch.Size]:
    with torch.device("meta"):
        return {name: weight.shape for name, weight in Decoder(shape).named_parameters()}


def located(folder: Path, shape: Shape) -> dict[str, Path]:
    """The file of each tensor, from the headers. One that is missing, spare or of another size is refused."""
    index, sizes, found = folder / WEIGHT_FILES[1], {}, {}
    try:
        names = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else {"model.safetensors"}
        for path in (folder / name for name in sorted(names)):
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    sizes[name], found[name] = file.get_slice(name).get_shape(), path
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise UserError(
            f"model.init_from: {folder} has no complete safetensors weights ({error}); a pickled .bin is never loaded"
        ) from None
    ours = whole_sizes(shape)
    wanted = {name: [len(part.rows), *ours[part.ours][1:]] for name, part in layout(shape, shape.vocab_size).items()}
    for name in sorted(wanted.keys() | sizes.keys()):
        derived = name.endswith("inv_freq") or (name == "lm_head.weight" and shape.tie_embeddings)
        if sizes.get(name) != wanted.get(name) and not derived:
            raise UserError(
                f"model.init_from: {name} has size {sizes.get(name)}, and its config.json implies {wanted.get(name)}"
            )
    return found


@torch.no_grad()
def load(folder: Path, model: Decoder) -> None:
    paths, weights = located(folder, model.shape), dict(model.named_parameters())
    for tensor in (*weights.values(), *model.buffers()):
        local(tensor).zero_()
    for name, (ours, rows, factor) in layout(model.shape, model.shape.vocab_size).items():
        held = fsdp.held_rows(weights[ours])
        start, stop = max(rows.start, held.start), min(rows.stop, held.stop)
        if start < stop:
            with safe_open(paths[name], "pt") as file:
                part = file.get_slice(name)[start - rows.start : stop - rows.start]
            local(weights[ours])[start - held.start : stop - held.start] = part.float() / factor
