"""The size, length, batch size and layout with the lowest loss that a budget, a corpus and the GPUs allow."""

import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import NamedTuple

from ....model.shape import Shape
from ....trainer.config import Config
from ....trainer.config.batch_sizes import suited_batch
from ....trainer.cost.layout import tunable_degrees
from ....trainer.errors import UserError
from ...config.checking import to_config
from ..forecast.law import Law
from .brief import TOKENS_PER_PARAMETER, Brief
from .budget import Budget

# Without a ladder. Only its best length matters, which is Chinchilla's.
_PUBLISHED = Law(0, 1, TOKENS_PER_PARAMETER**0.3, 0.3)
RATIOS = (10, 80)  # tokens per parameter; a ladder's runs have 10 to 40, and a law is a guess far beyond them
_MOST_WIDTH, _MOST_DEPTH, _STRETCH = 16384, 128, 1.3
_VALIDATIONS = 30  # at least, so that the run is held to its forecast from early on
_FEWEST_STEPS = 20


class Design(NamedTuple):
    config: Config
    cost: float
    limit: str | None  # "corpus" or "memory", if that and not the budget set the size

    @property
    def tokens(self) -> int:
        return self.config.train.steps * self.config.batch_tokens


def least_ratio(law: Law | None) -> int:
    """Of tokens to parameters."""
    return RATIOS[0] if law else TOKENS_PER_PARAMETER


def _shapes(brief: Brief) -> Iterator[Shape]:
    """Those near the preset's ratio of width to depth. If one of the two is fixed, the other is free."""
    model, step = brief.recipe.model, brief.recipe.model.width_step
    widths = [model.width] if brief.fixes("model.width") else range(step, min(_MOST_WIDTH, 64 * step) + 1, step)
    for width in widths:
        usual = width / brief.aspect
        depths = range(max(2, math.ceil(usual / _STRETCH)), max(2, math.floor(usual * _STRETCH)) + 1)
        depths = range(1, _MOST_DEPTH + 1) if brief.fixes("model.width") else depths
        for depth in [model.depth] if brief.fixes("model.depth") else depths:
            if (shape := replace(model, width=width, depth=depth)).kv_heads % brief.recipe.context_ranks == 0:
                yield shape


def _sharing(recipe: Config, sequences: float) -> int:
    """How many ranks should split each sequence, if a good batch has only that many and the choice is open."""
    if recipe.parallel.context or not recipe.parallel.tune or recipe.launch.device != "cuda":
        return 1
    degrees = [degree for degree in tunable_degrees(recipe) if (recipe.launch.nproc or 1) % degree == 0]
    return next((degree for degree in degrees if recipe.launch.ranks <= degree * sequences), degrees[-1])


def _splits_enough(brief: Brief, shape: Shape, tokens: float) -> bool:
    """Whether its key-value heads allow a split that brings its batch within twice the best."""
    sequences, ranks = suited_batch(tokens) / shape.seq_len, brief.recipe.launch.ranks
    any_split = replace(shape, width=shape.width_step * ranks)
    return shape.kv_heads % _sharing(replace(brief.recipe, model=any_split), 2 * sequences) == 0


def _batch_size(brief: Brief, shape: Shape, tokens: float) -> int:
    """Each rank's part is 1, 2, 3, 4, 6, 8, 12, ... sequences, which micro-batches divide evenly.

    If one each is too many, ranks share sequences, and tuning then splits them.
    """
    recipe = replace(brief.recipe, model=shape)
    if brief.fixes("train.batch_size"):
        return recipe.train.batch_size
    sequences = (tokens / recipe.train.steps if brief.fixes("train.steps") else suited_batch(tokens)) / shape.seq_len
    parts = recipe.data_ranks // _sharing(recipe, sequences)
    if brief.fixes("train.steps"):
        return parts * max(1, int(sequences / parts))
    sizes = (first * 2**power for first in (1, 3) for power in range(20))
    return parts * min(sizes, key=lambda size: abs(math.log(size * parts / sequences)))


def _sized(brief: Brief, shape: Shape, tokens: float, batch: int, sharding: str) -> Config:
    values, recipe = asdict(replace(brief.recipe, model=shape)), brief.recipe
    steps = recipe.train.steps if brief.fixes("train.steps") else max(1, int(tokens / batch / shape.seq_len))
    for key, value in brief.unresolved.items():
        section, _, leaf = key.partition(".")
        values[section][leaf] = value
    values["train"] |= {"steps": steps, "batch_size": batch}
    values["parallel"]["sharding"] = sharding
    if not brief.fixes("eval.every") and recipe.eval.every:
        values["eval"]["every"] = max(10, min(recipe.eval.every, steps // _VALIDATIONS // 10 * 10))
    return to_config(values, shape.vocab_size)


def _laid_out(brief: Brief, budget: Budget, shape: Shape, tokens: float, flops: float) -> Design | None:
    """None if it fits in no layout. Its length is cut to what `flops` pays for there, unless that is fixed."""
    layouts = [brief.recipe.parallel.sharding]
    if budget.gpus and budget.launch.nodes > 1 and not brief.fixes("parallel.sharding"):
        layouts = ["hybrid", "full"]
    batch = _batch_size(brief, shape, tokens)
    for sharding in layouts:
        if cost := budget.cost(config := _sized(brief, shape, tokens, batch, sharding)):
            if cost > flops and not brief.fixes("train.tokens", "train.steps"):
                config = _sized(brief, shape, config.train.steps * config.batch_tokens * flops / cost, batch, sharding)
            return Design(config, budget.cost(config) or cost, None)
    return None


def _ranked(
    brief: Brief, budget: Budget, flops: float, law: Law | None, most_tokens: float
) -> list[tuple[Shape, float]]:
    """Each shape with its tokens, the best first."""
    recipe, shapes, tokens = brief.recipe, list(_shapes(brief)), brief.tokens
    if brief.fixes("train.steps") and brief.fixes("train.batch_size"):
        tokens = recipe.train.steps * recipe.batch_tokens
    if not brief.fixes("train.batch_size"):
        shapes = [one for one in shapes if _splits_enough(brief, one, tokens or flops / one.flops_per_token)] or shapes
    if size := budget.asked.parameters:
        shapes = [min(shapes, key=lambda shape: abs(math.log(shape.parameters / size)))]
    runs = [(shape, tokens or min(most_tokens, flops / shape.flops_per_token)) for shape in shapes]
    runs = [(shape, length) for shape, length in runs if length * shape.flops_per_token <= 1.001 * flops]

    def rank(run: tuple[Shape, float]) -> tuple[float, float]:
        ratio = run[1] / run[0].parameters
        outside = max(1, least_ratio(law) / ratio, ratio / RATIOS[1])
        return outside, float((law or _PUBLISHED).loss(run[0].parameters, run[1]))

    return sorted(runs, key=rank)


def design(brief: Brief, budget: Budget, flops: float, law: Law | None = None, most_tokens: float = math.inf) -> Design:
    """`flops` is the target's part of the budget, and `most_tokens` is what the corpus allows."""
    too_large = math.inf
    for shape, tokens in _ranked(brief, budget, flops, law, most_tokens):
        if shape.parameters >= too_large:
            continue
        if not (found := _laid_out(brief, budget, shape, tokens, flops)):
            too_large = 0.95 * shape.parameters
        elif found.config.train.steps < _FEWEST_STEPS:
            what = "the corpus" if tokens == most_tokens else "the budget"
            raise UserError(
                f"{what} allows only {found.config.train.steps} steps of {found.config.train.batch_size} sequences for "
                f"a model of {shape.parameters:,} parameters; raise it, or ask for a smaller model or fewer GPUs"
            )
        elif found.cost <= 1.001 * flops:
            return found._replace(
                limit="corpus" if tokens == most_tokens else "memory" if too_large < math.inf else None
            )
    if too_large < math.inf:
        raise UserError(
            "that model does not fit in the GPUs' memory; `widthwise plan` without a budget says what would"
        )
    raise UserError(
        f"the size and length that you fixed cost more than the {budget.in_words(flops)} that the budget leaves for "
        "the run; raise the budget, or leave one of them open"
    )
