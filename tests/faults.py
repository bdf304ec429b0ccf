"""Faults to inject into a rank. Each function takes `patch`, which is `setattr` or a monkeypatch's.

`environment` makes the ranks of real jobs call them as they start.
"""

import itertools
import math
import os
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

VARIABLE = "INJECTED_FAULTS"


def environment(folder, *faults):
    """Each fault is NAME, or NAME@RANK, or NAME@HOST."""
    (Path(folder) / "sitecustomize.py").write_text("import faults\nfaults.inject()\n")
    paths = os.pathsep.join([str(folder), str(Path(__file__).parent)])
    return {"PYTHONPATH": paths, VARIABLE: " ".join(faults)}


def inject():
    words = " ".join(sys.orig_argv)
    if "jobs.agent" in words or not ("trainer.rank" in words or "checks.rank" in words):
        return
    for fault in os.environ[VARIABLE].split():
        name, _, where = fault.partition("@")
        if where in ("", os.environ.get("RANK", "0"), _host()):
            globals()[name](setattr)


def _host():
    return os.environ.get("WIDTHWISE_HOST") or os.environ.get("SLURMD_NODENAME")


def _around_attention(patch, wrapper):
    """Every fast route of attention, and not the plain one. `wrapper(kernel, q, k, v, *more, **options)`."""
    import torch.nn.functional as F

    from widthwise._src.model import attend

    for owner, name in ((F, "scaled_dot_product_attention"), (attend, "_attend_by_matmuls")):
        kernel = getattr(owner, name)
        patch(owner, name, lambda *words, kernel=kernel, **options: wrapper(kernel, *words, **options))


def _step_in_hand(patch):
    """A list whose one entry is the step that is being computed."""
    from widthwise._src.trainer.loop import Trainer

    step, backward = [0], Trainer.backward

    def noting(trainer):
        step[0] = trainer.progress.step + 1
        return backward(trainer)

    patch(Trainer, "backward", noting)
    return step


def _with_nan_gradient(x):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient * math.nan)
    return x


def raises(patch):
    def wrapper(*_, **__):
        raise RuntimeError("no execution plan supports the graph")

    _around_attention(patch, wrapper)


def hangs(patch):
    _around_attention(patch, lambda *_, **__: time.sleep(9999))


def crashes(patch):
    _around_attention(patch, lambda *_, **__: signal.raise_signal(signal.SIGTRAP))


def nan_late(patch, first_step=61):
    step = _step_in_hand(patch)

    def wrapper(kernel, *words, **options):
        output = kernel(*words, **options)
        return _with_nan_gradient(output.clone()) if step[0] >= first_step else output

    _around_attention(patch, wrapper)


def nan_on_large_logits(patch):
    def wrapper(kernel, q, *words, **options):
        output = kernel(q, *words, **options)
        return _with_nan_gradient(output.clone()) if q.abs().max() > 15 else output

    _around_attention(patch, wrapper)


def off(patch):
    _around_attention(patch, lambda kernel, *words, **options: 1.05 * kernel(*words, **options))


def ignores_mask(patch):
    import torch.nn.functional as F

    kernel = F.scaled_dot_product_attention
    patch(
        F,
        "scaled_dot_product_attention",
        lambda q, k, v, mask=None, is_causal=True, **rest: kernel(q, k, v, is_causal=True, **rest),
    )


def flipped_bit(patch):
    """The lowest bit of one entry, in every 23rd matrix product."""
    import torch

    multiply, calls = torch.mm, itertools.count(1)

    def flipping(*words, **options):
        product = multiply(*words, **options)
        if next(calls) % 23 == 0 and not options:
            product.view(torch.int32 if product.element_size() == 4 else torch.int16)[3, 5] ^= 1
        return product

    patch(torch, "mm", flipping)


def flipped_bit_on_arrival(patch):
    import torch
    import torch.distributed as dist

    reduce = dist.all_reduce

    def flipping(tensor, *words, **options):
        reduce(tensor, *words, **options)
        if tensor.numel() > 10**5:
            tensor.view(torch.int32).view(-1)[77] ^= 1

    patch(dist, "all_reduce", flipping)


def _around_mlp(patch, wrapper):
    from widthwise._src.model.decoder import MLP

    forward = MLP.forward
    patch(MLP, "forward", lambda mlp, x: wrapper(lambda: forward(mlp, x), x))


def glitches(patch, steps=(12, 18)):
    """A NaN in the backward pass of each of those steps, only the first time that it is computed."""
    step, left = _step_in_hand(patch), set(steps)

    def wrapper(forward, _):
        if step[0] not in left:
            return forward()
        left.remove(step[0])
        return _with_nan_gradient(forward().clone())

    _around_mlp(patch, wrapper)


def on_order(patch):
    """Faults that files in WIDTHWISE_ORDERS switch on: `glitch-HOST` for one NaN there, `kernel` for lasting ones."""
    orders = Path(os.environ["WIDTHWISE_ORDERS"])
    glitch = orders / f"glitch-{_host()}"

    def mlp(forward, x):
        if not (x.requires_grad and glitch.exists()):
            return forward()
        glitch.unlink()
        return _with_nan_gradient(forward().clone())

    def attention(kernel, *words, **options):
        output = kernel(*words, **options)
        return _with_nan_gradient(output.clone()) if (orders / "kernel").exists() else output

    _around_mlp(patch, mlp)
    _around_attention(patch, attention)


def broken_late(patch, first_step=12):
    """A NaN in every backward pass from that step on, whatever the kernels."""
    step = _step_in_hand(patch)
    _around_mlp(patch, lambda forward, _: _with_nan_gradient(forward().clone()) if step[0] >= first_step else forward())


def _taking_longer(function, factor):
    def slowly(*words, **options):
        began = time.perf_counter()
        result = function(*words, **options)
        until = began + factor * (time.perf_counter() - began)
        while time.perf_counter() < until:
            pass
        return result

    return slowly


def slow(patch, factor=2.5):
    import torch

    from widthwise._src.model.decoder import Block

    patch(torch, "mm", _taking_longer(torch.mm, factor))
    patch(Block, "forward", _taking_longer(Block.forward, factor))


def a_tenth_slow(patch):
    slow(patch, 1.1)


def slow_link(patch):
    from widthwise._src.trainer.parallel import world

    gather = world.all_gather_flat
    patch(world, "all_gather_flat", lambda *words, **options: (gather(*words, **options), time.sleep(0.3)))
    import torch.distributed as dist

    scatter = dist.reduce_scatter_single if hasattr(dist, "reduce_scatter_single") else dist.reduce_scatter_tensor
    patch(world, "reduce_scatter_flat", lambda *words, **options: (scatter(*words, **options), time.sleep(0.3)))


def little_memory(patch):
    """It holds two sequences, as long as the blocks keep their activations."""
    import torch

    from widthwise._src.model.decoder import Block

    forward = Block.forward

    def within_memory(block, x, *words):
        if len(x) > 2 and torch.is_grad_enabled():
            torch.empty(2**60, dtype=torch.uint8)
        return forward(block, x, *words)

    patch(Block, "forward", within_memory)


# For the rehearsal's stand-in GPU.


def without_cudnn(_):
    import no_cudnn

    no_cudnn.replace_cudnn()


def cudnn_raises(patch):
    import no_cudnn

    def refuse(_):
        raise RuntimeError("cuDNN Frontend error: No valid execution plans built.")

    patch(no_cudnn, "cudnn_shapes", SimpleNamespace(add=refuse))


def most_memory_taken(patch):
    """All but 2 GB, once the rank has its GPU."""
    import torch

    from widthwise._src.trainer.parallel.world import World

    claim, taken = World.claim_device, []

    def claiming(world):
        claim(world)
        size = torch.cuda.get_device_properties(0).total_memory - 2 * 10**9
        if not taken:
            taken.append(torch.empty(size, dtype=torch.uint8, device=world.device))

    patch(World, "claim_device", claiming)
