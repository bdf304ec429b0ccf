"""The tensors that a checkpoint holds, by name."""

from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from ...model.decoder import Decoder
from ..errors import RunError
from ..optim import AdamW
from ..optim.shards import local
from ..parallel import fsdp


def weights_of(model: Decoder) -> dict[str, Tensor]:
    return {f"model/{name}": weight for name, weight in model.named_parameters()}


def tensors_of(model: Decoder, optimizer: AdamW) -> dict[str, Tensor]:
    """The live tensors, under their names in a checkpoint."""
    tensors = {f"model/{name}": weight for name, weight in optimizer.parameters.items()}
    tensors |= {f"buffer/{name}": buffer for name, buffer in model.named_buffers()}
    for name, state in optimizer.state.items():
        tensors |= {f"{kind}/{name}": tensor for kind, tensor in state.items()}
    return tensors


@torch.no_grad()
def fill_from_shards(tensors: dict[str, Tensor], shards: list[Path], checkpoint: Path) -> None:
    filled = dict.fromkeys(tensors, 0)
    for shard in shards:
        with safe_open(shard, "pt") as file:
            for name, first_row in file.metadata().items():
                if name not in tensors:
                    continue
                stored, first, held = file.get_slice(name), int(first_row), fsdp.held_rows(tensors[name])
                start, stop = max(first, held.start), min(first + stored.get_shape()[0], held.stop)
                if start < stop:
                    local(tensors[name])[start - held.start : stop - held.start] = stored[start - first : stop - first]
                    filled[name] += stop - start
    if short := [name for name, rows in filled.items() if rows != len(fsdp.held_rows(tensors[name]))]:
        raise RunError(f"{checkpoint} does not hold all of {short[0]}: it was saved from a different model")
