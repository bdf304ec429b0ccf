"""`widthwise coord-check`: under a right parametrization, activations and their changes ignore the width."""

import math
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....model.decoder import MLP, Attention, Decoder
from ....trainer.config import Config
from ....trainer.data.tokens.prepare import prepare, require_enough
from ....trainer.errors import UserError
from ....trainer.loop import Trainer
from ....trainer.parallel.world import World
from ....trainer.run.corpus import Corpus
from ....trainer.run.folder import RunFolder
from ...config.compose import Request
from ...config.inherit import require_from_scratch
from ...config.resolve import requested_with
from ...config.sections import CheckConfig
from ...jobs.placement import on_this_machine
from ...runs.train import create, fresh_folder
from ...terminal.output import say
from ...terminal.table import table
from ..base import record

# Slopes of log size on log width. A missing rule shows as 0.5 or 1. Sizes may fall: under muP the first
# logits do, by design. A change may not, or a wide model would stop learning.
RISE, FALL = 0.25, -0.25
KINDS = ("initial", "size", "change")


@torch.no_grad()
def _activations(model: Decoder, tokens: Tensor) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    hooks = [model.blocks[0].register_forward_pre_hook(lambda _, inputs: found.update(embedding=inputs[0]))]
    for name, module in model.named_modules():
        if isinstance(module, Attention | MLP):
            hooks.append(module.register_forward_hook(lambda _, __, out, name=name: found.update({name: out})))
    found["logits"] = model(tokens)
    for hook in hooks:
        hook.remove()
    return found


@torch.no_grad()
def _logits_with_head(model: Decoder, tokens: Tensor, head: dict[str, Tensor]) -> Tensor:
    """The logits that today's last hidden state gives under another output matrix."""
    hidden: list[Tensor] = []

    def pin(_: object, __: object, out: Tensor) -> Tensor:
        hidden.append(out)
        return hidden[0]

    with model.norm.register_forward_hook(pin):
        model(tokens)
        return torch.func.functional_call(model, head, (tokens,))


def _sizes(config: Config, corpus: Corpus, steps: int) -> dict[str, list[float]]:
    """Each layer's root mean square, by KINDS, on a batch that is not trained on."""
    world = World(device=torch.device("cuda", 0) if config.launch.device == "cuda" else torch.device("cpu"))
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(Path(scratch))
        trainer = Trainer(create(folder, config, corpus), folder, world)
        trainer.restore()
        tokens = trainer.val.share(np.arange(min(4, trainer.val.count)), 4, world).to(world.device).tokens[0]
        before = _activations(trainer.model, tokens)
        name = "embedding" if config.model.tie_embeddings else "head"
        first_head = {name: trainer.model.get_parameter(name).detach().clone()}
        of_adamw = {
            name: weight.detach().clone()
            for name, weight in trainer.optimizer.parameters.items()
            if "exp_avg_sq" in trainer.optimizer.state[name] and config.optim.is_muon
        }
        for _ in range(steps):
            trainer.update(trainer.backward())
        after = _activations(trainer.model, tokens)
    parts = {name: (before[name], after[name], after[name] - before[name]) for name in before}
    # Most of the logits' early change is the random first head's, which fades with width by design.
    # What must keep its size is the part that the head has learned.
    learned = after["logits"] - _logits_with_head(trainer.model, tokens, first_head)
    parts["logits"] = (before["logits"], after["logits"], learned)
    if of_adamw:  # the embedding's change would hide a wrong rule for Muon, so the blocks show Muon's alone
        trainer.model.load_state_dict(of_adamw, strict=False)
        for name, by_muon in _activations(trainer.model, tokens).items():
            if name.startswith("blocks."):
                parts[name] = (before[name], after[name], by_muon - before[name])
    return {name: [t.square().mean().sqrt().item() for t in tensors] for name, tensors in parts.items()}


def _judged(kind: str, widths: list[int], rms: np.ndarray) -> dict[str, Any]:
    usable = np.isfinite(rms).all() and (rms > 0).all()
    slope = float(np.polyfit(np.log(widths), np.log(rms), 1)[0]) if usable else np.inf
    return {"rms": rms.tolist(), "slope": slope, "passed": slope <= RISE and (kind != "change" or slope >= FALL)}


def coordinate_check(request: Request) -> dict[str, Any]:
    # The check needs few tokens and few layers, whatever the model's own size.
    small = ("model.depth=2", "model.seq_len=64", "train.batch_size=4", "model.vocab_size=null", "optim.lr=1e-3")
    steady = ("schedule.warmup=0", "schedule.floor=1", "precision=fp32", "compile=false", "launch.nproc=1")
    return run_coordinate_check(*requested_with(request.beneath(*small, *steady), "coord_check", CheckConfig))


def run_coordinate_check(config: Config, settings: CheckConfig) -> dict[str, Any]:
    config = on_this_machine(require_from_scratch(config, "coord-check"))
    first = math.ceil(64 / config.model.width_step) * config.model.width_step
    widths = sorted(set(settings.widths or [first * 2**n for n in range(5 if first < 128 else 4)]))
    if len(widths) < 4 or any(width % config.model.width_step for width in widths):
        raise UserError(f"coord_check.widths must be four or more multiples of {config.model.width_step}")
    corpus = prepare(config.data, seq_len=config.model.seq_len)
    require_enough(corpus, config.model.seq_len, config.train.batch_size)
    path = Path(settings.dir).absolute() if settings.dir else fresh_folder(config.run.root, "coord-check-")
    if (path / "study.json").exists():
        raise UserError(f"{path} already holds a study; name a new coord_check.dir")
    path.mkdir(parents=True, exist_ok=True)

    if config.launch.detach:
        say("warning: the coordinate check is short and runs in this process, so it is not detached.")
    by_width, threads = [], torch.get_num_threads()
    torch.set_num_threads(config.launch.threads or threads)
    try:
        for width in widths:
            say(f"width {width}")
            sized = replace(config, model=replace(config.model, width=width))
            seeds = range(config.seed, config.seed + settings.seeds)
            by_width.append([_sizes(replace(sized, seed=seed), corpus, settings.steps) for seed in seeds])
    finally:
        torch.set_num_threads(threads)
    layers = {}
    for name in by_width[0][0]:
        means = np.array([[run[name] for run in runs] for runs in by_width]).mean(axis=1)  # [widths, kinds]
        layers[name] = {kind: _judged(kind, widths, means[:, i]) for i, kind in enumerate(KINDS)}
    result: dict[str, Any] = {
        "parametrization": config.model.parametrization + "".join(f" without {r}" for r in config.model.without),
        "widths": widths,
        "steps": settings.steps,
        "layers": layers,
        "passed": all(found["passed"] for layer in layers.values() for found in layer.values()),
    }
    result["next_step"] = _next_step(config, result["passed"])
    return record.conclude(path, "coord-check", result, "coord-check.html", config.wandb)


def _next_step(config: Config, passed: bool) -> str:
    if passed:
        return "`widthwise sweep` can tune the learning rate on a narrow proxy."
    if config.model.parametrization != "mup" or config.model.without:
        return "Use model.parametrization=mup with an empty model.without."
    return "Check again with a lower optim.lr or more coord_check.seeds. If it still fails, tune at the full width."


def describe_check(result: dict[str, Any]) -> str:
    def cell(found: dict[str, Any]) -> str:
        slope = math.inf if found["slope"] is None else found["slope"]
        return f"{slope:+.2f}{'  ' if found['passed'] else ' !'}"

    rows = [[name, *(cell(layer[kind]) for kind in KINDS)] for name, layer in result["layers"].items()]
    verdict = "passes" if result["passed"] else "FAILS at each !, so a learning rate will not transfer"
    return (
        f"{table(['Slope against width', 'at the start', 'after training', 'change'], rows)}\n\n"
        f"{result['parametrization']} {verdict}. Limits: {RISE:+} on all, and {FALL:+} on a change.\n"
        f"{result.get('next_step', '')}\n"
        f"Plot  {result['plot']}"
    )
