"""`host_time.py [RANKS OVERRIDES]`: the host's CPU time in a step of the real loop, and where a GPU would wait.

It is a benchmark, and asserts nothing. With no arguments it takes the 124M model on 8 GPUs.
"""

import ctypes
import os
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import no_cudnn
from fake_cluster import trainer_among
from widthwise._src.trainer.cost import hardware

CASE = ("8", "model=124m", "train.batch_size=512")
QUIET = ("health.max_rewinds=0", "eval.every=null", "checkpoint.every=null")  # so that nothing is saved or validated
WARM_STEPS, TIMED_STEPS = 5, 40
MFU = 0.45
GPU_LAG = 0.04  # seconds for which a GPU is still busy when the passes have been queued; they cost no CPU time


def moment(name):
    """The stand-in's note of the process's CPU time at some event, in nanoseconds."""
    return ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so.1"), f"stand_in_{name}_at")


class Enough(Exception):
    pass


def timed_steps(trainer):
    """Run the loop, and return each step's seconds: in all, and from the last sync to its first kernel and product."""
    synced, launch, product = moment("synced"), moment("first_launch"), moment("first_product")
    backward = trainer.backward
    rows = []

    def noting_backward():
        if len(rows) > WARM_STEPS + TIMED_STEPS:
            raise Enough
        clock = time.process_time() - no_cudnn.own_cost.total()
        last_sync = synced.value
        launch.value = product.value = 0
        losses = backward()
        time.sleep(GPU_LAG)
        rows.append((clock, (launch.value - last_sync) / 1e9, (product.value - last_sync) / 1e9))
        return losses

    trainer.backward = noting_backward
    try:
        trainer.run()
    except Enough:
        clocks, to_kernel, to_product = zip(*rows[WARM_STEPS:], strict=True)
    return [later - earlier for earlier, later in pairwise(clocks)], to_kernel, to_product


def main(ranks, *overrides):
    with tempfile.TemporaryDirectory() as scratch:
        trainer = trainer_among(int(ranks), (*QUIET, *overrides), Path(scratch))
        host, to_kernel, to_product = (statistics.median(seconds) for seconds in timed_steps(trainer))
    config = trainer.config
    peak_flops = 1e12 * hardware.installed_card().tflops
    on_gpu = config.batch_tokens * config.model.flops_per_token / (int(ranks) * MFU * peak_flops)
    print(f"{' '.join(overrides)} on {ranks} GPUs; medians of {TIMED_STEPS} steps, on {hardware.processor(1)}")
    print(f"A step costs the host {1e3 * host:.1f} ms of CPU, less the stand-in's own.")
    print(f"That is {host / on_gpu:.2f} of the {1e3 * on_gpu:.0f} ms that an H100 would need at {MFU:.0%} MFU.")
    print(f"After its sync come {1e3 * to_kernel:.1f} ms until the next step's first kernel,")
    print(f"and {1e3 * to_product:.1f} ms until its first matrix product.", flush=True)


if __name__ == "__main__":
    main(*(sys.argv[1:] or CASE))
    os._exit(0)  # without waiting for threads that expect other ranks
