"""A key-value cache, with which each new token of a sample costs one position's work."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from .attend import attend
from .decoder import Attention, Decoder
from .documents import Mask


class _Remembering:
    """One layer's attention. It takes a prompt at position 0, and then one token at a time."""

    def __init__(self, model: Decoder, room: int) -> None:
        self._model, self._room = model, room

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float, _: Mask | None) -> Tensor:  # as `attend`
        start = self._model.first_position
        stop = start + k.shape[2]
        if start == 0:
            self._keys, self._values = (k.new_empty(*k.shape[:2], self._room, k.shape[3]) for _ in range(2))
        self._keys[:, :, start:stop], self._values[:, :, start:stop] = k, v
        if start == 0:
            return attend(q, k, v, scale)
        # Plain products, since a fused kernel would plan anew for each length.
        queries = q.reshape(*k.shape[:2], -1, q.shape[3])  # those of one key head, stacked
        weights = ((queries * scale) @ self._keys[:, :, :stop].mT).softmax(dim=-1, dtype=torch.float32)
        return (weights.to(v.dtype) @ self._values[:, :, :stop]).view(q.shape)


@contextmanager
def remembering(model: Decoder, room: int) -> Iterator[None]:
    """For that many positions, with no document mask. The caller sets the model's `_first_position`."""
    layers = {layer: layer.attend for layer in model.modules() if isinstance(layer, Attention)}
    before = model.first_position, model.document_end
    model.document_end = None
    for layer in layers:
        layer.attend = _Remembering(model, room)
    try:
        yield
    finally:
        model.first_position, model.document_end = before
        for layer, own in layers.items():
            layer.attend = own
