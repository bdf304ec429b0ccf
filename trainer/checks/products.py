"""Large matrix products on all devices at once: is each one right, and as fast as the others?"""

import os
import statistics
import time
from collections import Counter

import torch
from torch import Tensor

from ..cost import hardware
from ..run.failure import HARDWARE
from .bench import Bench
from .result import Result

_GPU_SIZE, _CPU_SIZE = 8192, 512
_ROUNDS = 3  # a rank counts as slow only if it is in all of them
_GPU_SECONDS, _SHORT_GPU_SECONDS, _CPU_SECONDS = 10.0, 1.0, 0.4  # of a round; a GPU throttles only once it is hot
_PRODUCTS_IN_A_ROW = 8  # between two looks at the result
_SLOW_GPU, _SLOW_CPU = 1.07, 1.5  # times the median's time
_LEAST_SHARE_OF_PEAK = 0.4


def _checksum(x: Tensor) -> int:
    """Return the sum of the entries' bits, which any one flipped bit changes."""
    as_integers = x.view(torch.int16 if x.element_size() == 2 else torch.int32)
    return int(as_integers.sum(dtype=torch.int64))


class _ExactProduct:
    """A product of sparse matrices of -1, 0 and 1. Every partial sum is exact even in bf16, so it has one answer."""

    def __init__(self, size: int, dtype: torch.dtype, device: torch.device) -> None:
        draws = torch.randint(8, (2, size, size), device=device)
        self._a, self._b = (draws == 0).to(dtype) - (draws == 1).to(dtype)
        # Freivalds' test, u (A B) v = (u A) (B v), with no matrix product.
        self._u, self._v = torch.randint(1, 100, (2, size), device=device).double()
        self.expected = float(((self._u[:, None] * self._a).sum(dim=0) * (self._b * self._v).sum(dim=1)).sum())

    def is_right(self) -> bool:
        product = torch.mm(self._a, self._b)
        weighted = float(((product * self._v).sum(dim=1) * self._u).sum())
        return weighted == self.expected and torch.equal(product, product.round())


def _shares_its_cores(bench: Bench, hosts: list[str]) -> bool:
    threads = int(os.environ.get("OMP_NUM_THREADS", 1))
    return not bench.on_gpu and hosts.count(bench.place.host) * threads > hardware.cores()


def products(bench: Bench) -> Result:
    size = _GPU_SIZE if bench.on_gpu else _CPU_SIZE
    dtype = bench.dtype if bench.on_gpu else torch.float32
    if bench.on_gpu and dtype == torch.float32:  # the rate that is kept for `plan` is a 16-bit one
        dtype = torch.float16
    seconds = _CPU_SECONDS
    if bench.on_gpu:
        seconds = _SHORT_GPU_SECONDS if bench.short else _GPU_SECONDS
    torch.manual_seed(0)
    a, b = torch.randn(2, size, size).to(bench.device, dtype)  # drawn on the host, so that all ranks have the same
    exact = _ExactProduct(size, dtype, bench.device)

    # Each round is timed on all ranks at once, so that they compete for power and cooling as in a run.
    rates: list[float] = []
    checksums: set[int] = set()
    wrong = 0
    for _ in range(_ROUNDS):
        bench.peers.gather(None)
        count, busy = 0, 0.0
        with bench.testing("a matrix product"):
            while busy < seconds and count < 10_000:
                began = time.perf_counter()
                results = [torch.mm(a, b) for _ in range(_PRODUCTS_IN_A_ROW)]
                bench.synchronize()
                busy += time.perf_counter() - began
                count += len(results)
                checksums.update(map(_checksum, results))
                wrong += not exact.is_right()
        rates.append(count * 2 * size**3 / busy)

    device = hardware.device_name("cuda") if bench.on_gpu else hardware.processor(torch.get_num_threads())
    own_rate = max(rates)
    own = {"rate": own_rate, "checksums": sorted(checksums), "device": device, "host": bench.place.host}
    everyone = bench.peers.gather(own)
    facts = {"matmul_flops": statistics.median(one["rate"] for one in everyone)}

    # Right?
    fix = "Leave this device out, and have it replaced"
    if checksums == {0} or not exact.expected:
        return bench.result("not_checked", "the device gives only zeros, even for the check's own sums")
    if wrong:
        return bench.result(
            "failed", f"{wrong} matrix products with a known answer were wrong. {fix}", HARDWARE, **facts
        )
    alike = Counter(one["checksums"][0] for one in everyone if one["device"] == device and len(one["checksums"]) == 1)
    if len(checksums) > 1 or alike[min(checksums)] <= alike.total() / 2:
        than = "each time" if len(checksums) > 1 else "than other devices of its kind"
        # Other processors may round otherwise, and the exact product has not convicted this one.
        status = bench.past_a_threshold if len(checksums) > 1 else "warned"
        message = f"the same matrix product gives other bits {than}, which may be silent corruption. {fix}"
        return bench.result(status, message, HARDWARE if status == "failed" else None, **facts)

    # Fast?
    rate = f"{own_rate / 1e12:.3g} TFLOP/s"
    others = [one["rate"] for rank, one in enumerate(everyone) if rank != bench.peers.rank]
    if _shares_its_cores(bench, [one["host"] for one in everyone]):
        return bench.result("passed", "right on every rank; ranks share cores, so speeds were not compared", **facts)
    slowness = statistics.median(others) / own_rate if others else 1.0
    if slowness > (_SLOW_GPU if bench.on_gpu else _SLOW_CPU):
        message = f"slow: products take {slowness:.2f} times as long as on the other ranks, at {rate}"
        return bench.result("warned", f"{message}. See its clocks, its temperature and what else runs there", **facts)
    peak = hardware.installed_card(bench.local_rank).tflops * 1e12 if bench.on_gpu else 0
    if own_rate < _LEAST_SHARE_OF_PEAK * peak:
        message = f"slow: {rate} is {own_rate / peak:.0%} of the datasheet's rate. See its power limit and its clocks"
        return bench.result("warned", message, **facts)
    return bench.result(
        "passed", f"right and equal on every rank, at {facts['matmul_flops'] / 1e12:.3g} TFLOP/s", **facts
    )
