"""What the cards can do, and what this machine has. Imports torch only to look at a GPU."""

import os
import platform
import resource
import socket
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

HOST_VARIABLE = "WIDTHWISE_HOST"


@dataclass(frozen=True)
class Card:
    """A kind of GPU."""

    name: str
    marks: tuple[str, ...]  # words in the name that the driver reports
    memory_gib: float  # as the driver reports it
    tflops: float  # dense 16-bit datasheet rate
    capability: tuple[int, int]
    link: float = 20e9  # bytes a second that collectives are assumed to reach within a node; by default over PCIe
    network: float = 25e9  # and between nodes, for each GPU
    matmul_flops: float | None = None  # what a large product reaches, once that has been measured
    is_settled: bool = False  # its rates are the user's last word, which no measurement replaces

    @property
    def has_bf16(self) -> bool:
        return self.capability >= (8, 0)

    @property
    def has_fp8(self) -> bool:
        return self.capability >= (8, 9) and "MI300" not in self.name.upper()  # which has other 8-bit formats


# The first match wins, so a variant stands before its plain name.
CARDS = (
    Card("gb200", ("GB200",), 184.0, 2500, (10, 0), 600e9),
    Card("b200", ("B200",), 178.4, 2250, (10, 0), 600e9),
    Card("gh200-144gb", ("GH200", "144G"), 142.5, 989, (9, 0)),
    Card("gh200", ("GH200",), 94.5, 989, (9, 0)),
    Card("h200-nvl", ("H200", "NVL"), 139.8, 835, (9, 0)),
    Card("h200", ("H200",), 139.8, 989, (9, 0), 300e9),
    Card("h100-nvl", ("H100", "NVL"), 93.1, 835, (9, 0)),
    Card("h100-pcie", ("H100", "PCIE"), 79.1, 756, (9, 0)),
    Card("h100", ("H100",), 79.1, 989, (9, 0), 300e9),
    Card("h800-pcie", ("H800", "PCIE"), 79.1, 756, (9, 0)),
    Card("h800", ("H800",), 79.1, 989, (9, 0), 150e9),
    Card("h20-141gb", ("H20", "3E"), 139.8, 148, (9, 0), 300e9),
    Card("h20", ("H20",), 95.0, 148, (9, 0), 300e9),
    Card("mi300x", ("MI300X",), 191.9, 1307, (9, 4), 250e9),
    Card("a100-pcie-40gb", ("A100", "PCIE", "40GB"), 39.4, 312, (8, 0)),
    Card("a100-pcie", ("A100", "PCIE"), 79.1, 312, (8, 0)),
    Card("a100-40gb", ("A100", "40GB"), 39.4, 312, (8, 0), 200e9),
    Card("a100", ("A100",), 79.1, 312, (8, 0), 200e9),
    Card("l40s", ("L40S",), 44.4, 362, (8, 9)),
    Card("l4", ("L4",), 22.0, 121, (8, 9)),
    Card("rtx5090", ("RTX", "5090"), 31.3, 209, (12, 0)),
    Card("rtx4090", ("RTX", "4090"), 23.5, 165, (8, 9)),
    Card("rtx3090", ("RTX", "3090"), 23.5, 71, (8, 6)),
    Card("v100-pcie", ("V100", "PCIE", "32GB"), 31.7, 112, (7, 0)),
    Card("v100", ("V100", "32GB"), 31.7, 125, (7, 0), 100e9),
    Card("t4", ("T4",), 14.6, 65, (7, 5)),
)


def card_named(device_name: str) -> Card | None:
    """Return the table's card for a name that a driver reports, or None if there is none."""
    words = set(device_name.upper().replace("-", " ").split())
    if words & {"MIG", "LAPTOP"}:  # a slice has an unknown share of its card, and a laptop's is another chip
        return None
    return next((card for card in CARDS if words.issuperset(card.marks)), None)


def mfu(tokens_per_s: float, flops_per_token: int, device_name: str, devices: int) -> float | None:
    """Return the model FLOPs utilisation, or None for a device whose peak rate is not in the table."""
    card = card_named(device_name)
    if card is None:
        return None
    peak_flops = card.tflops * 1e12 * devices
    return tokens_per_s * flops_per_token / peak_flops


def cores() -> int:
    """Return the number of CPU cores that this process may use."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def gpu_count() -> int:
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def device_name(device_type: str) -> str:
    if device_type != "cuda":
        return "cpu"
    import torch

    return torch.cuda.get_device_name()


def host_name() -> str:
    """Return this node's name. That is the one in launch.hosts, or Slurm's, by which the node can be excluded."""
    return os.environ.get(HOST_VARIABLE) or os.environ.get("SLURMD_NODENAME") or socket.gethostname()


class Place(NamedTuple):
    """Where a rank runs, in the words by which a person finds it."""

    rank: int
    host: str
    device: str

    def __str__(self) -> str:
        return f"rank {self.rank} ({self.device} on {self.host})"


def place_of(rank: int, device_type: str, index: int) -> Place:
    """Return the place of this process, which is that rank and uses the device of that index."""
    if device_type != "cuda":
        return Place(rank, host_name(), "CPU")
    visible = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
    return Place(rank, host_name(), f"GPU {visible[index] if index < len(visible) else index}")


def installed_card(index: int = 0) -> Card:
    """Return one of this machine's GPUs, as its driver describes it. Its rate is 0 if it is not in the table."""
    import torch

    gpu = torch.cuda.get_device_properties(index)
    card = Card(gpu.name, marks=(), memory_gib=gpu.total_memory / 2**30, tflops=0, capability=(gpu.major, gpu.minor))
    known = card_named(gpu.name)
    return replace(card, tflops=known.tflops, link=known.link) if known else card


def processor(threads: int) -> str:
    """Describe this machine's CPU, for a report."""
    import torch

    return f"{platform.machine()} CPU with {torch.backends.cpu.get_cpu_capability()}, {threads} threads"


def has_bf16(device_type: str) -> bool:
    """Whether bf16 runs on units made for it. Emulated, it is several times slower than fp32."""
    if device_type == "cuda":
        return installed_card().has_bf16
    return sys.platform == "linux" and "avx512_bf16" in Path("/proc/cpuinfo").read_text()


def peak_memory(device_type: str) -> int:
    """Return the most bytes that this process has held: of tensors on a GPU, or of resident memory on a CPU."""
    import torch

    if device_type == "cuda":
        # `max_memory_allocated` would first flatten and sort all of the allocator's statistics, on every step.
        statistics = torch.cuda.memory_stats_as_nested_dict()
        return statistics["allocated_bytes"]["all"]["peak"] if statistics else 0
    unit = 1 if sys.platform == "darwin" else 1024  # macOS counts bytes, and Linux KiB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
