"""One shape's contenders, timed in turns in this process, on one device."""

import gc
import platform
import tempfile
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from ....trainer import build, process
from ....trainer.config import Config
from ....trainer.cost import hardware
from ....trainer.cost.layout import micro_batch
from ....trainer.data.loading.batches import Loader
from ....trainer.data.tokens.prepare import prepare, require_enough
from ....trainer.errors import UserError
from ....trainer.parallel.world import World
from ...config.compose import ComposedRequest, composed
from ...config.request import Request
from ...config.resolve import config_from, warn_of_no_effect
from ...config.sections import BenchConfig
from ...jobs.this_machine import on_this_machine, require_room
from ...terminal.output import say
from . import parts
from .contenders import Baseline, Ours
from .timing import alternate, observe, spread

_CPU_CASE = (
    "model.width=256",
    "model.depth=4",
    "model.head_dim=64",
    "model.seq_len=256",
    "model.vocab_size=8192",
    "train.batch_size=8",
)
_LEAST_STEPS = 1000  # so that the run does not end while it is timed
_GPU_CASES = (
    ("model=1b", "train.batch_size=16", "train.micro_batch_size=2"),
    ("model=124m", "train.batch_size=128", "train.micro_batch_size=32"),
)


def _on_one_device(request: Request) -> ComposedRequest:
    # Not tuned, which would fill the card that the baselines need too.
    return composed(request.beneath("launch.nproc=1", "compile=true", "parallel.tune=false"))


def _config_of(request: ComposedRequest) -> Config:
    config = config_from(request)
    if config.launch.dry_run:
        raise UserError("bench has no dry run; `widthwise plan` gives a run's memory and time without training")
    config = on_this_machine(config)
    if config.launch.ranks > 1:
        raise UserError("bench times one device; for several, read perf/tokens_per_s from a short run")
    return replace(config, train=replace(config.train, steps=max(config.train.steps, _LEAST_STEPS)))


def _configs_of_cases(request: Request, config: Config) -> list[Config]:
    """The model that the user chose, or else the standard cases for this device, under the user's overrides."""
    keys = request.keys()
    if request.config_name or keys & {"model", "experiment"}:
        return [config]
    sets_a_shape = any(key.startswith("model.") for key in keys)
    cases = _GPU_CASES if config.launch.device == "cuda" and not sets_a_shape else [_CPU_CASE]
    return [_config_of(_on_one_device(request.beneath(*case))) for case in cases]


def _tokens_per_s(config: Config, step_seconds: list[float]) -> dict[str, float]:
    return spread([config.batch_tokens / seconds for seconds in step_seconds])


def _case(config: Config, settings: BenchConfig, world: World, scratch: Path) -> dict[str, Any]:
    """Time one shape: our step and the baselines', and a large matrix product as the ceiling."""
    shape, device = config.model, world.device
    passes, rows = micro_batch(config)
    say(f"Timing {shape.parameters:,} parameters in {config.precision}; compiling takes a minute or two")
    corpus = prepare(config.data, seq_len=config.model.seq_len)
    require_enough(corpus, shape.seq_len, config.train.batch_size)
    ours = Ours(config, corpus, scratch, world)
    contenders: dict[str, Ours | Baseline] = {"widthwise": ours}
    baselines = ["eager", "compiled"] if settings.compiled_baseline else ["eager"]
    for name in baselines:
        loader = Loader(ours.trainer.loader.sequences, config.seed, rows, world)
        contenders[name] = Baseline(config, loader, device, compiled=name == "compiled")
    product, product_flops = parts.large_product(build.DTYPES[config.precision], device)
    works = {name: contender.step for name, contender in contenders.items()} | {"product": product}
    times = alternate(works, settings.warmup, settings.rounds, device)

    results: dict[str, dict[str, Any]] = {}
    for name, contender in contenders.items():
        speed = _tokens_per_s(config, times[name])
        step_bytes, kernel = observe(contender.step, device)
        results[name] = {
            "tokens_per_s": speed,
            "flops": speed["median"] * shape.flops_per_token,
            "mfu": hardware.mfu(speed["median"], shape.flops_per_token, ours.trainer.device_name, 1),
            "peak_memory_bytes": contender.state_bytes + step_bytes,
            "attention": kernel,
        }

    # The baselines make room for the copy of the weights that timing the bookkeeping needs.
    contenders.clear()
    del contender, works
    _free_memory()
    speeds = {name: result["tokens_per_s"]["median"] for name, result in results.items()}
    bookkeeping = parts.bookkeeping_seconds(ours, settings.rounds, device)
    return {
        "shape": {key: getattr(shape, key) for key in ("width", "depth", "seq_len", "vocab_size", "parameters")},
        "batch": {"sequences": config.train.batch_size, "passes": passes},
        "precision": config.precision,
        "compile": config.compile,
        "contenders": results,
        "tokens_per_s": speeds["widthwise"],
        "baseline_tokens_per_s": speeds["eager"],
        "compiled_baseline_tokens_per_s": speeds.get("compiled"),
        "mfu": results["widthwise"]["mfu"],
        "bookkeeping_share": bookkeeping * speeds["widthwise"] / config.batch_tokens,
        "matmul_flops": product_flops / min(times["product"]),
    }


def _fp8_case(config: Config, settings: BenchConfig, world: World, scratch: Path) -> dict[str, Any]:
    """fp8 beside our own bf16, from one seed: speed at the case's batch, then the loss at one pass a step."""
    say(f"Timing fp8 beside bf16, and training each for {settings.fp8_steps} steps")
    corpus = prepare(config.data, seq_len=config.model.seq_len)
    _, rows = micro_batch(config)
    train = replace(config.train, batch_size=rows, steps=settings.fp8_steps)
    short_run = replace(config, train=train, schedule=replace(config.schedule, warmup=None))

    def ours(precision: Any, purpose: str, base: Config) -> Ours:
        path = scratch / f"{purpose}-{precision}"
        return Ours(replace(base, precision=precision), corpus, path, world)

    works = {precision: ours(precision, "speed", config).step for precision in ("bf16", "fp8")}
    times = alternate(works, settings.warmup, settings.rounds, world.device)
    works.clear()
    speeds = {name: _tokens_per_s(config, values) for name, values in times.items()}
    losses = {}
    for precision in ("bf16", "fp8"):
        _free_memory()
        losses[precision] = ours(precision, "loss", short_run).final_loss()
    return {
        "scaling": config.fp8.scaling,
        "steps": settings.fp8_steps,
        "tokens_per_s": speeds,
        "ratio": speeds["fp8"]["median"] / speeds["bf16"]["median"],
        "val_loss": losses,
        "loss_gap": losses["fp8"] / losses["bf16"] - 1,
    }


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def bench(request: Request) -> dict[str, Any]:
    """Run the benchmark. The first case's figures stand at the top level, and every case's under `cases`."""
    asked = _on_one_device(request)
    settings = asked.section("bench", BenchConfig)
    config = _config_of(asked)
    warn_of_no_effect(asked, config)
    on_gpu = config.launch.device == "cuda"
    configs = _configs_of_cases(request, config)
    for case in configs:
        require_room(case, "the benchmark")
    process.configure_libraries(config)
    world = World(device=torch.device("cuda", 0) if on_gpu else torch.device("cpu"))
    if threads := configs[0].launch.threads:
        torch.set_num_threads(threads)

    cases = []
    fp8 = None
    compare_fp8 = configs[0].fp8.emulate or (on_gpu and hardware.installed_card().has_fp8)
    with tempfile.TemporaryDirectory() as scratch:
        for number, config in enumerate(configs):
            cases.append(_case(config, settings, world, Path(scratch) / str(number)))
            if number == 0 and settings.fp8_steps and compare_fp8:
                _free_memory()
                fp8 = _fp8_case(config, settings, world, Path(scratch))
            torch.compiler.reset()
            _free_memory()

    optimizer = None
    if settings.optimizer_parameters:
        optimizer = parts.optimizer_times(settings.optimizer_parameters, 4 * settings.rounds, world.device)
    return {
        **cases[0],
        "cases": cases,
        "fp8": fp8,
        "optimizer": optimizer,
        "hardware": hardware.device_name("cuda") if on_gpu else hardware.processor(torch.get_num_threads()),
        "versions": {
            "python": platform.python_version(),
            "torch": version("torch"),
            "transformers": version("transformers"),
        },
    }
