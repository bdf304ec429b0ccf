"""Runs that are plainly wrong, as far as arithmetic shows before anything is tokenized or submitted.

Each estimate errs on the run's side, so what is refused here could not have finished.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ...trainer.config import Config, LaunchConfig
from ...trainer.cost import hardware, memory
from ...trainer.data.sources.find import files_of, is_on_hub, list_sources
from ...trainer.errors import UserError
from ..terminal.output import format_bytes, say

MANY_EPOCHS = 4
_CORE_FLOPS = 2e11  # more than a CPU core trains at
_GPU_FLOPS = 5e14  # an H100 at 50% MFU
_DAY = 86400
_MOST_CPU_DAYS = 30
_MANY_GPU_DAYS = 180
_MOST_GPUS_A_NODE = 16
_PACKED = (".gz", ".zst", ".zstd", ".bz2", ".xz", ".lz4", ".zip", ".parquet", ".arrow")  # their size says little


def _flops(config: Config) -> float:
    """Those of this launch, at most."""
    steps = min(config.train.steps, config.train.stop_after or config.train.steps)
    return steps * config.batch_tokens * config.model.flops_per_token


def _in_words(days: float) -> str:
    return f"{days / 365:,.0f} years" if days > 730 else f"{days:,.0f} days"


def too_slow_on_cpus(config: Config, cores: int, why: str) -> str | None:
    """That the run cannot finish on that many cores, if so. `why` says why it has no GPU."""
    days = _flops(config) / (cores * _CORE_FLOPS) / _DAY
    if days < _MOST_CPU_DAYS:
        return None
    return f"{why}, and on {cores} CPU core{'s' if cores > 1 else ''} this run would take over {_in_words(days)}"


def require_time_on_cpus(config: Config, cores: int, why: str, remedy: str) -> None:
    """For a run that gets CPUs without having asked for them."""
    if problem := too_slow_on_cpus(config, cores, why):
        for warning in data_warnings(config):
            say(f"warning: {warning}")
        raise UserError(f"{problem}. {remedy}, or add launch.device=cpu if you mean it")


def require_room_on_gpus(config: Config) -> None:
    """Refuse a run whose training state alone is too large for its GPUs, whatever their kind."""
    largest = max(card.memory_gib for card in hardware.CARDS) * 2**30
    state = memory.rank_memory(config).state
    if state > 2 * largest:  # which leaves room for kinds that are not in the table
        raise UserError(
            f"on {config.launch.ranks} GPU{'s' if config.launch.ranks > 1 else ''}, each would hold "
            f"{format_bytes(state)} of training state, and none has that; `widthwise plan` says how many it needs"
        )


def node_warnings(launch: LaunchConfig) -> Iterator[str]:
    if launch.device == "cuda" and (launch.nproc or 0) > _MOST_GPUS_A_NODE:
        yield f"this has {launch.nproc} GPUs in each node. launch.gpus is for one node; see launch.nodes."


def gpu_warnings(config: Config) -> Iterator[str]:
    """For a run on GPUs of a kind that is not yet known."""
    launch = config.launch
    yield from node_warnings(launch)
    days = _flops(config) / (launch.ranks * _GPU_FLOPS) / _DAY
    if launch.device == "cuda" and launch.nproc and days > _MANY_GPU_DAYS:
        yield f"on {launch.ranks} x H100 this run would take over {_in_words(days)}; see `widthwise plan`."


def _plain_bytes(config: Config) -> int | None:
    """The size of all training data, if it is in plain files on this machine. It has at most as many tokens."""
    sources = list_sources(config.data, "train")
    if any("://" in source.path or is_on_hub(source.path) for source in sources):
        return None
    paths = [Path(str(file)) for source in sources for file in files_of("data.train", source)[0]]
    if any(path.suffix.lower() in _PACKED for path in paths):
        return None
    return sum(path.stat().st_size for path in paths)


def data_warnings(config: Config) -> Iterator[str]:
    """Of too little data, by the size of its files alone. Once it is tokenized, the banner knows better."""
    size = None
    if config.data.train:
        with suppress(UserError, OSError):  # which whatever reads it will name
            size = _plain_bytes(config)
    epochs = config.train.steps * config.batch_tokens / size if size else 0
    if size and epochs > MANY_EPOCHS:
        yield (
            f"data.train has only {format_bytes(size)}, so it will be repeated at least {epochs:,.0f} times, and the "
            "model may learn it by heart. Add text, or shorten the run."
        )
