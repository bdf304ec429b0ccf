"""The checks of a node's setup. None of them computes anything."""

import getpass
import os
import platform
import resource
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from collections import Counter
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

import psutil
import torch

from ..cost import hardware
from ..fallback import COMPILE
from ..run.failure import HARDWARE
from .bench import Bench
from .result import Result, Status

_MUST_BE_EQUAL = ("widthwise", "torch", "python")
_NETWORK_FILE_SYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "weka", "cifs", "smb", "fuse.", "panfs", "virtiofs")
_LEAST_FREE_BYTES = 2**30  # for the compiler's cache
_LEAST_SHARED_BYTES = 2**29  # of /dev/shm, through which NCCL links a node's ranks
_LEAST_LOCKED_BYTES = 2**30
_INFINIBAND = Path("/sys/class/infiniband")
_NO_GPU = "the run uses no GPU"


def _nvidia_smi(bench: Bench, *words: str) -> str | None:
    """Return what it says of this rank's GPU, or None if it is missing or refuses."""
    if not shutil.which("nvidia-smi"):
        return None
    gpu = f"GPU-{torch.cuda.get_device_properties(bench.local_rank).uuid}"
    done = subprocess.run(["nvidia-smi", *words, "-i", gpu], capture_output=True, text=True)
    return done.stdout.strip() if done.returncode == 0 else None


def _query(bench: Bench, *fields: str) -> list[str] | None:
    answer = _nvidia_smi(bench, f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits")
    return [value.strip() for value in answer.split(",")] if answer else None


def gpus(bench: Bench) -> Result:
    if not bench.on_gpu:
        return bench.result("not_checked", _NO_GPU)
    wanted = bench.config.launch.nproc or 1
    found = torch.cuda.device_count()
    if bench.local_rank >= found:
        message = f"PyTorch sees {found} of {wanted} GPUs. See `nvidia-smi` there, and CUDA_VISIBLE_DEVICES"
        return bench.result("failed", message, HARDWARE)
    with bench.testing("opening the GPU"):
        torch.ones(1, device=bench.device)
    card = hardware.installed_card(bench.local_rank)
    message = f"{wanted} x {card.name} on each node, with {card.memory_gib:.0f} GiB"
    return bench.result("passed", message, card=asdict(card))


def versions(bench: Bench) -> Result:
    own = {"widthwise": metadata.version("widthwise"), "torch": torch.__version__, "python": platform.python_version()}
    own["accelerate"] = metadata.version("accelerate")
    if bench.on_gpu:
        own["GPU"] = torch.cuda.get_device_name(bench.local_rank)
        own["driver"] = (_query(bench, "driver_version") or ["unknown"])[0]
    everyone = bench.peers.gather(own)

    # Where there is no majority, rank 0's counts as the usual one.
    usual = {key: Counter(one[key] for one in everyone).most_common(1)[0][0] for key in own}
    odd = [key for key in own if own[key] != usual[key]]
    if not odd:
        return bench.result("passed", ", ".join(f"{key} {value}" for key, value in own.items()), versions=own)
    listing = ", and ".join(f"{key} is {own[key]} where other nodes have {usual[key]}" for key in odd)
    status: Status = "failed" if set(odd) & set(_MUST_BE_EQUAL) else "warned"
    return bench.result(status, f"{listing}. Make them the same on every node", versions=own)


def ecc(bench: Bench) -> Result:
    if not bench.on_gpu:
        return bench.result("not_checked", _NO_GPU)
    counts = _query(bench, "ecc.errors.uncorrected.volatile.total")
    if not counts or not counts[0].isdecimal():
        return bench.result("not_checked", "nvidia-smi gives no count of memory errors for this GPU")
    if int(counts[0]):
        message = (
            f"{counts[0]} uncorrected memory errors since the driver started. Have the GPU reset, or avoid the node"
        )
        return bench.result("warned", message)
    return bench.result("passed", "no uncorrected memory error")


def links(bench: Bench) -> Result:
    if not bench.on_gpu:
        return bench.result("not_checked", _NO_GPU)
    lanes = _query(bench, "pcie.link.width.current")
    nvlinks = (_nvidia_smi(bench, "nvlink", "--status") or "").count("GB/s")
    own = {"PCIe lanes": int(lanes[0]), "active NVLinks": nvlinks} if lanes and lanes[0].isdecimal() else None
    everyone = [one for one in bench.peers.gather(own) if one]
    if own is None:
        return bench.result("not_checked", "nvidia-smi does not report this GPU's links")

    for kind, count in own.items():
        most = max(one[kind] for one in everyone)
        if count < most:
            return bench.result("warned", f"{count} {kind}, where other GPUs have {most}. Have it reseated or reset")
    should_have_nvlink = hardware.installed_card(bench.local_rank).link > hardware.Card.link
    if should_have_nvlink and (bench.config.launch.nproc or 1) > 1 and not nvlinks:
        return bench.result("warned", "no NVLink is active, so collectives use PCIe. See `nvidia-smi nvlink --status`")
    return bench.result("passed", " and ".join(f"{count} {kind}" for kind, count in own.items()) + " on each GPU")


def _why_no_compiler(on_gpu: bool) -> str | None:
    """Build a module for this Python, with the compiler that Triton would take or, on a CPU, Inductor."""
    if on_gpu:
        kind, command = "C", os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang") or "gcc"
    else:
        kind, command = "C++", os.environ.get("CXX") or "g++"
    words = shlex.split(command)
    if not shutil.which(words[0]):
        return f"there is no {kind} compiler ({words[0]})"
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch) / "probe.c"
        source.write_text("#include <Python.h>\n")
        options = ["-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", "-o", f"{scratch}/probe.so"]
        done = subprocess.run([*words, source, *options], capture_output=True, text=True, errors="replace")
    if done.returncode == 0:
        return None
    if "Python.h" in done.stderr:
        return f"the {kind} compiler finds no Python.h"
    return f"the {kind} compiler ({words[0]}) does not work: {' '.join(done.stderr.split())[:200]}"


def compiler(bench: Bench) -> Result:
    config = bench.config
    problem = _why_no_compiler(bench.on_gpu)
    if problem is None:
        return bench.result("passed", "it builds a module for this Python")
    fix = "Install build-essential and python3-dev there, or load a compiler in launch.setup"
    if config.compile is True:
        return bench.result("failed", f"{problem}, which torch.compile needs. {fix}", COMPILE)
    if bench.on_gpu and bench.masked and "flex" not in config.train.avoid:
        return bench.result("failed", f"{problem}, which FlexAttention needs. {fix}", "flex")
    return bench.result("warned", f"{problem}. This run needs none, but compile=true does")


def locked_memory(bench: Bench) -> Result:
    if not (bench.on_gpu and bench.config.launch.nodes > 1 and any(_INFINIBAND.glob("*"))):
        return bench.result("passed", "only InfiniBand between GPUs needs it, and the run uses none")
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY or limit >= _LEAST_LOCKED_BYTES:
        return bench.result("passed", "there is enough for InfiniBand")
    return bench.result(
        "warned",
        f"only {limit / 2**20:,.0f} MB may be locked, too little for InfiniBand. Put `ulimit -l unlimited` in "
        "launch.setup, or add --propagate=NONE to launch.options if the limit is the login node's",
    )


def _file_system(folder: Path) -> str:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    return max(mounts, key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""


def caches(bench: Bench) -> Result:
    default = Path(tempfile.gettempdir()) / f"torchinductor_{getpass.getuser()}"
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        cache = Path(os.environ.get(variable) or default).resolve()
        existing = next(folder for folder in (cache, *cache.parents) if folder.exists())
        fix = f"Set {variable} to a folder on the node's own disk"
        if _file_system(existing).startswith(_NETWORK_FILE_SYSTEMS):
            return bench.result("warned", f"the compiler's cache {cache} is on a shared disk, where ranks race. {fix}")
        if not os.access(existing, os.W_OK) or shutil.disk_usage(existing).free < _LEAST_FREE_BYTES:
            return bench.result("warned", f"the compiler's cache {cache} is full, or cannot be written. {fix}")
    if bench.on_gpu and bench.config.launch.ranks > 1:
        shared = shutil.disk_usage("/dev/shm").free
        if shared < _LEAST_SHARED_BYTES:
            message = f"/dev/shm has only {shared / 2**20:.0f} MB free for NCCL. In a container, raise --shm-size"
            return bench.result("warned", message)
    return bench.result("passed", "the compiler's cache is on the node's own disk")
