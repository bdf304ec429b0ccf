"""The rates that `widthwise check` has measured, kept for `plan` and tuning. Imports no torch.

There is one file for each kind of device, in the user's cache, where a cluster's login node finds it too.
"""

import hashlib
import os
import re
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from .. import files
from ..config import Config
from ..errors import UserError
from .hardware import Card, card_named

_VERSION = 1


def folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "widthwise" / "checks"


@dataclass(frozen=True)
class Rates:
    """Of one kind of device. A rate is None until it has been measured."""

    device: str  # as the driver names it, or "cpu"
    memory_gib: float = 0.0
    capability: tuple[int, int] = (0, 0)
    matmul_flops: float | None = None  # of a large 16-bit product, on all GPUs at once
    link: float | None = None  # bytes a second that collectives reach within a node
    network: float | None = None  # and between nodes
    write: float | None = None  # bytes a second, from all ranks together
    mfu: dict[str, float] = field(default_factory=dict)  # of a step with no padding, by `step_key`
    time: float = 0.0


def step_key(config: Config) -> str:
    """Return a name for all that decides a step's MFU on given GPUs."""
    shape = config.model
    sizes = (shape.width, shape.depth, shape.qkv_width, shape.mlp_width, shape.padded_vocab, shape.seq_len)
    how = (config.precision, config.compile, config.optim.is_muon, config.data.mask_documents, config.train.attention)
    sharding = "full" if config.parallel.sharding == "auto" else config.parallel.sharding
    layout = (config.launch.ranks, sharding, config.train.batch_size)
    of_another_model = (shape.anatomy,) if shape.anatomy else ()
    return hashlib.sha256(repr((sizes, how, layout, *of_another_model)).encode()).hexdigest()[:16]


def stored() -> list[Rates]:
    """Return all that has been measured, from the newest. It is only a cache, so a damaged file is passed over."""
    found = []
    for path in folder().glob("rates-*.json"):
        with suppress(OSError, ValueError, TypeError, KeyError, UserError):
            values = files.read_json(path, _VERSION)
            values["capability"] = tuple(values["capability"])
            found.append(Rates(**values))
    return sorted(found, key=lambda rates: -rates.time)


def store(rates: Rates) -> None:
    """Keep these rates, and any earlier ones of the same device that were not measured this time."""
    earlier = next((one for one in stored() if one.device == rates.device), rates)
    new = {key: value for key, value in asdict(rates).items() if value is not None}
    new |= {"mfu": earlier.mfu | rates.mfu, "time": time.time()}
    folder().mkdir(parents=True, exist_ok=True)
    files.write_json(
        folder() / f"rates-{re.sub(r'[^A-Za-z0-9]+', '-', rates.device)}.json", _VERSION, asdict(earlier) | new
    )


def rates_of(card: Card) -> Rates | None:
    """Return the newest rates of that kind of GPU, whether it is named by its driver or by the table."""
    for rates in stored():
        known = card_named(rates.device)
        if card.name in (rates.device, known and known.name):
            return rates
    return None


def last_checked_card() -> Card | None:
    """Return the GPU that was checked last, as its driver described it."""
    rates = next((one for one in stored() if one.device != "cpu"), None)
    if rates is None:
        return None
    return card_named(rates.device) or Card(rates.device, (), rates.memory_gib, 0, rates.capability)


def as_measured(card: Card) -> Card:
    """Return the card with the rates that were measured in place of the assumed ones.

    One that is not in the table has no datasheet here, so its measured products stand in for its peak.
    """
    rates = rates_of(card)
    if rates is None or card.is_settled:
        return card
    return replace(
        card,
        tflops=card.tflops or (rates.matmul_flops or 0) / 1e12,
        link=rates.link or card.link,
        network=rates.network or card.network,
        matmul_flops=rates.matmul_flops,
    )
