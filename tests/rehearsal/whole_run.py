"""`whole_run.py FOLDER RANKS BAD_STEP [OVERRIDES]`: a whole run on one rank. From BAD_STEP the loss is NaN, once."""

import math
import sys
from pathlib import Path

import counters
import fake_cluster
import no_cudnn


def main(path, ranks, bad_step, overrides):
    def loss():
        sick = trainer.progress.step + 1 >= bad_step > 0 and not trainer.history.recovery.rewinds
        return math.nan if sick else 5.0

    trainer = fake_cluster.trainer_among(ranks, overrides, path, loss)
    steps, began, backward, update = [], [], trainer.backward, trainer.update

    def counted_backward():
        began.append(counters.totals())  # a replay adds more
        return backward()

    def counted_update(losses):
        outcome = update(losses)
        added = counters.totals() - began[0]
        began.clear()
        facts = {"step": trainer.progress.step, "batch": trainer.batch_size, "verdict": outcome.verdict.kind}
        steps.append(facts | {name: added[name] for name in ("syncs", "graphs")})
        return outcome

    trainer.backward, trainer.update = counted_backward, counted_update
    trainer.run()
    return {"steps": steps, "cudnn_shapes": sorted(no_cudnn.cudnn_shapes)}


if __name__ == "__main__":
    fake_cluster.report(main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:]))
