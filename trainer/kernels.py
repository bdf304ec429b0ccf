"""The attention kernels that can take a run's shapes, in PyTorch's order, and putting the first of them in force."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..model import kernel
from ..model.kernel import PLAIN
from .config import Config

_BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
_FUSED = ("cudnn", "flash", "efficient")
_SMALLEST_FLEX_HEAD = 16


def _pytorchs_choice(config: Config, names: list[str]) -> str:
    """Return the kernel that PyTorch would take for the run's shapes on this GPU: one of those, or else math."""
    shape = config.model
    dtype = {"fp32": torch.float32, "fp16": torch.float16}.get(config.precision, torch.bfloat16)

    def choice(kv_group: int, allowed: list[str]) -> str:
        q = torch.empty(1, kv_group, shape.seq_len, shape.head_dim, dtype=dtype, device="cuda", requires_grad=True)
        k = q[:, :1]
        with sdpa_kernel([_BACKENDS[name] for name in (*allowed, "math")]):
            number = torch._fused_sdp_choice(q, k, k, is_causal=True, enable_gqa=kv_group > 1)
        return next(name for name, backend in _BACKENDS.items() if backend.value == number)

    first = choice(shape.kv_group, names)
    if first == "math" and "efficient" in names:  # it takes no grouped queries, so `attend` copies the keys for it
        return choice(1, ["efficient"])
    return first


def causal_kernels(config: Config) -> list[str]:
    """Return the kernels for attention with no document mask. The first is used, and each gives way to the next."""
    avoid = config.train.avoid
    if config.launch.device != "cuda":
        return [PLAIN] if "cpu_attention" in avoid else ["cpu_attention", PLAIN]
    asked = config.train.attention
    if asked == "math":
        return ["math"]

    untried: list[str] = [name for name in _FUSED if name not in avoid]
    kernels: list[str] = []
    if asked in untried:
        untried.remove(asked)
        kernels.append(asked)
    if config.deterministic and "cudnn" in untried:
        untried.remove("cudnn")  # its backward pass is not repeatable
    while (name := _pytorchs_choice(config, untried)) != "math":
        untried.remove(name)
        kernels.append(name)
    return [*kernels, PLAIN]


def masked_kernels(config: Config) -> list[str]:
    """Return the kernels for attention under a document mask, likewise."""
    fast = ["flex", "efficient"] if config.launch.device == "cuda" else ["cpu_attention"]
    if config.launch.device == "cuda" and config.model.head_dim < _SMALLEST_FLEX_HEAD:
        fast.remove("flex")
    return [*(name for name in fast if name not in config.train.avoid), PLAIN]


def kernels_for(config: Config, masked: bool) -> list[str]:
    """Return the kernels for the attention that the run trains with."""
    return masked_kernels(config) if masked else causal_kernels(config)


@contextmanager
def attention_kernels(config: Config) -> Iterator[None]:
    """Within this context, attention uses the first of the run's kernels."""
    causal = causal_kernels(config)
    with ExitStack() as contexts:
        contexts.enter_context(kernel.using(causal[0], masked_kernels(config)[0]))
        if config.launch.device == "cuda":
            # The later ones take the odd shapes that the first refuses, such as a sample's prompt.
            names = ["math" if name == PLAIN else name for name in causal]
            contexts.enter_context(sdpa_kernel([_BACKENDS[name] for name in names], set_priority=True))
            # Compiling fixes the kernel, but torch's cache key leaves it out. A warm cache would bring back another.
            tag = " ".join([torch.compiler.config.cache_key_tag, *names])
            contexts.enter_context(torch.compiler.config.patch(cache_key_tag=tag))  # type: ignore[attr-defined]
        yield
