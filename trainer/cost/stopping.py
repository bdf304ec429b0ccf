"""How long a run needs to stop, once a scheduler has warned it."""

import math

_GRACE_SHARE = 0.75  # of the grace time, for the last step and its save; the rest is for W&B


def grace_needed(step_seconds: float, save_seconds: float) -> int:
    """Return the launch.grace in which the step in hand and its save are sure to fit."""
    stop_seconds = step_seconds + 2 * save_seconds  # an earlier save may have just begun
    return math.ceil(stop_seconds / _GRACE_SHARE)
