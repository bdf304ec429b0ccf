"""Builds the stand-in H100 of stand_in.c, and runs scripts against it.

`python tests/rehearsal/stand_in.py SCRIPT ...` runs one of this folder's scripts by hand.
"""

import hashlib
import json
import os
import re
import subprocess
import sys
import sysconfig
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).parent
PACKAGES = Path(sysconfig.get_path("purelib"))
# The library and the compile caches, which must stay apart from those of real runs.
HOME = Path(sys.prefix) / "stand-in"
NVML = "libnvidia-ml.so.1"


def _imported_calls():
    """The CUDA and cuBLAS functions that torch and Triton call."""
    libraries = [
        PACKAGES / f"torch/lib/lib{name}.so" for name in ("torch_cuda", "c10_cuda", "torch_python", "caffe2_nvrtc")
    ]
    listing = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *libraries], text=True)
    listing += (PACKAGES / "triton/backends/nvidia/driver.c").read_text() + " cuInit cuLinkCreate_v2"
    names = set(re.findall(r"\bcu(?:da[A-Z]|blas[A-Z]|[A-Z])\w+", listing))
    return sorted(name for name in names if not re.search(r"^cuFile|^cudaGetError|_t$", name))


def _succeeding(names):
    return "".join(f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n" for name in names)


def _build_nvml(path):
    """NVIDIA's management library, as far as the allocator asks it about the card. Every answer is empty."""
    allocator = (PACKAGES / "torch/lib/libc10_cuda.so").read_bytes()
    names = {name.decode() for name in re.findall(rb"(?<=\0)nvml[A-Z]\w+(?=\0)", allocator)}
    command = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-xc", "-", "-o", path]
    subprocess.run(command, input=_succeeding(sorted(names)), text=True, check=True)


def _library():
    source = HERE / "stand_in.c"
    key = hashlib.sha256(source.read_bytes() + version("torch").encode()).hexdigest()[:12]
    library = HOME / key / "libcuda.so.1"
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.parent / "lock"):
        if not library.exists():
            rest = library.with_name("rest.c")
            rest.write_text(_succeeding(_imported_calls()))
            _build_nvml(library.with_name(NVML))
            folders = [*PACKAGES.glob("nvidia/cu1*/include"), PACKAGES / "triton/backends/nvidia/include"]
            options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *(f"-I{folder}" for folder in folders)]
            subprocess.run(["gcc", *options, source, rest, "-o", library, "-ldl"], check=True)
    return library


def environment():
    library = _library()
    return os.environ | {
        "LD_PRELOAD": f"{library} {library.with_name(NVML)}",
        "TRITON_LIBCUDA_PATH": str(library.parent),
        "TRITON_HOME": str(HOME),
        "TORCHINDUCTOR_CACHE_DIR": str(HOME / "inductor"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "0",
        "STAND_IN": "1",
    }


def for_real_jobs(folder, *injected):
    """The environment in which the product's own commands run on the stand-in, with those faults in their ranks."""
    import faults

    variables = faults.environment(folder, "without_cudnn", *injected)
    return environment() | variables | {"PYTHONPATH": f"{variables['PYTHONPATH']}{os.pathsep}{HERE}"}


def run(script, *arguments, **variables):
    """The JSON document that the script prints."""
    command = [sys.executable, HERE / script, *map(str, arguments)]
    done = subprocess.run(command, env=environment() | variables, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-6000:]
    return json.loads(done.stdout)


if __name__ == "__main__":
    os.execve(sys.executable, [sys.executable, HERE / sys.argv[1], *sys.argv[2:]], environment())
