"""The values of `auto` that follow a run's size. A small run gets the least of each."""

import math
import re

from ...trainer.config import Config
from ...trainer.cost.optimizer_cost import stored_bytes

KEYS = ("eval.tokens", "checkpoint.every")
_LEAST_EVAL_TOKENS, _MOST_EVAL_TOKENS, _LEAST_EVAL_SEQUENCES = 2**17, 2**23, 256
_EVAL_SHARE = 0.005  # of the tokens trained on between two validations
_LEAST_STEPS = 200
_USUAL_GPUS = 8  # of a node
_BYTES_PER_SECOND, _LONGEST_SECONDS = 10e6, 1800  # of checkpoints, averaged over the run
_GPU_FLOPS, _QUICKEST_STEP = 400e12, 0.05  # an H100 at 40% MFU


def eval_tokens(config: Config) -> int:
    """A power of two that keeps validation a small share of the training between two validations."""
    between = (config.eval.every or _LEAST_STEPS) * config.batch_tokens
    least = max(_LEAST_EVAL_TOKENS, _LEAST_EVAL_SEQUENCES * config.model.seq_len)
    return min(_MOST_EVAL_TOKENS, max(least, 2 ** int(math.log2(_EVAL_SHARE * between + 1))))


def checkpoint_steps(config: Config) -> int:
    """Steps between checkpoints, so that saving stays a light load on the storage.

    On a slower device than this assumes, checkpoint.minutes comes first.
    """
    launch = config.launch
    count = re.search(r"\d+$", launch.gpus or "")
    asked_of_slurm = int(count[0]) if count else 0
    gpus = launch.nodes * (launch.nproc or asked_of_slurm or _USUAL_GPUS)
    step_seconds = max(_QUICKEST_STEP, config.batch_tokens * config.model.flops_per_token / (gpus * _GPU_FLOPS))
    seconds = min(_LONGEST_SECONDS, stored_bytes(config) / _BYTES_PER_SECOND)
    steps = min(seconds / step_seconds, config.train.steps / 4)
    return max(_LEAST_STEPS, int(steps / 100) * 100)
