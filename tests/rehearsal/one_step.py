"""`one_step.py RANKS [OVERRIDES]`: the counts of one training step on one rank, after warm-up."""

import gc
import sys
import tempfile
from pathlib import Path

import torch

import counters
from fake_cluster import report, trainer_among
from widthwise._src.trainer.kernels import attention_kernels


def main(ranks, overrides, path):
    trainer = trainer_among(ranks, overrides, path)
    trainer.restore()
    gc.disable()  # as in the loop

    def step():
        trainer.update(trainer.backward())

    with attention_kernels(trainer.config):
        step()
        torch.cuda.reset_peak_memory_stats()
        warm = counters.totals()
        with counters.collectives() as collectives:
            step()
        counts = counters.totals() - warm
        peak = torch.cuda.max_memory_allocated()
        with counters.Operations().watching() as operations:
            step()
    return {
        "launches": counts["launches"],
        "syncs": counts["syncs"],
        "new_graphs": (counters.totals() - warm)["graphs"],
        "updates": trainer.progress.updates,
        "collectives": collectives,
        "peak_bytes": peak,
        "reserved_bytes": torch.cuda.max_memory_reserved(),
        "expandable": all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot()),
        "fast_products": operations.fast_products,
        "fp8_products": operations.fp8_products,
        "card_bytes": torch.cuda.get_device_properties(0).total_memory,
        "attention": operations.attention_kernels(),
        "norm_calls": operations.calls["aten.linalg_vector_norm.default"],
        "batched_flops": operations.batched_flops,
        "bytes_outside_products": operations.moved.total(),
        "most_bytes": dict(operations.moved.most_common(40)),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        found = main(int(sys.argv[1]), sys.argv[2:], Path(scratch))
    report(found)
