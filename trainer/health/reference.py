"""Asks the model whether it got worse: it scores batches again whose losses are known. All ranks call this together.

The batches are the same, so their difficulty cancels. The model has since trained on them, so a healthy one does
better. It costs nothing until the loss looks wrong.
"""

import math
from statistics import median

from ...model.decoder import Decoder
from .. import evaluate
from ..config.batch_sizes import Sizes
from ..data.loading.batches import Loader
from ..parallel.world import World
from ..run.recovery import Recovery

_SEQUENCES = 16
_FEWEST_BATCHES = 3  # so that the median passes over one with rare text, which the model learns and forgets


def worsening(
    model: Decoder, loader: Loader, scored: list[list[float]], sizes: Sizes, recovery: Recovery, world: World
) -> float:
    """In nats, over the latest of those [step, loss] pairs."""
    count = max(_FEWEST_BATCHES, math.ceil(_SEQUENCES / sizes.at(int(scored[-1][0]))))
    changes = []
    for step, then in scored[-count:]:
        batch = loader.batch(recovery.first_sample(int(step), sizes), sizes.at(int(step)))
        now = evaluate.batch_loss(model, batch, world)
        changes.append(now - then if math.isfinite(now) else math.inf)
    return median(changes)
