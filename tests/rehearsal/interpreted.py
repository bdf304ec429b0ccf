"""`interpreted.py [OVERRIDES]`: the GPU path's loss and gradients beside the CPU's, in fp32.

It needs STAND_IN_MEMORY=1 and TRITON_INTERPRET=1. Inductor's kernels, FlexAttention among them, then run in Triton's
interpreter, and every other operator runs its CPU kernel on the same memory.
"""

import re
import sys

import torch
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from triton.language.extra import libdevice

from fake_cluster import report
from widthwise._src.launch.config.request import Request
from widthwise._src.launch.config.resolve import requested
from widthwise._src.model.loss import IGNORE, output_loss
from widthwise._src.model.transpose import transposed
from widthwise._src.trainer import build
from widthwise._src.trainer.parallel.world import World

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
END = 256
_ONLY_METADATA = re.compile(r"empty|set_|_unsafe_view|reinterpret|resize")
_NO_CPU_KERNEL = (torch.ops.aten._fused_rms_norm.default, torch.ops.aten._fused_rms_norm_backward.default)
kernels = []


def prepare_interpreter():
    for library in {libdevice, triton_helpers.libdevice}:  # it has no libdevice
        for name in ("exp", "exp2", "log", "log2", "rsqrt", "sqrt"):
            setattr(library, name, lambda x, name=name: getattr(tl, name)(x))
    # The rest only saves time: it pays for each program, and for each element of a custom reduction.
    triton_helpers.max2 = lambda x, dim: tl.max(x, dim)
    run = CachingAutotuner.run

    def in_large_blocks(kernel, *arguments, **options):
        blocks = kernel.configs[0].kwargs
        if "XBLOCK" in blocks and not blocks.keys() & {"RSPLIT_SIZE", "YBLOCK"}:
            blocks["XBLOCK"] = 1024
        kernels.append(kernel.fn.__name__)
        run(kernel, *arguments, **options)

    CachingAutotuner.run = in_large_blocks


def on_host(value):
    """A CUDA tensor's own memory, as a CPU tensor."""
    if isinstance(value, torch.device):
        return CPU
    if not getattr(value, "is_cuda", False):
        return value
    storage = value.untyped_storage()
    same = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    return torch.empty(0, dtype=value.dtype).set_(same, value.storage_offset(), value.shape, value.stride())


def _is_cuda(value):
    return value.type == "cuda" if isinstance(value, torch.device) else getattr(value, "is_cuda", False)


def _widening_addmm(total, a, b, dtype, beta, out):
    """cuBLAS's product of 16-bit matrices into an fp32 one, which a CPU lacks."""
    return torch.addmm(total, a.to(dtype), b.to(dtype), beta=beta, out=out)


class CpuKernels(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls):
        return True  # or else compiled code would run eagerly

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        computes = not (operator.is_view or _ONLY_METADATA.search(str(operator)))
        if not (computes and any(map(_is_cuda, tree_leaves((arguments, options))))):
            return operator(*arguments, **options)
        if operator in _NO_CPU_KERNEL:
            with self:
                return torch._decomp.decomposition_table[operator](*arguments, **options)
        if operator is torch.ops.aten.addmm.dtype_out:
            operator, options = _widening_addmm, {"beta": 1} | options
        originals = {}

        def down(value):
            host = on_host(value)
            originals[id(host)] = (value, host)  # with `host`, so that its id is not reused
            return host

        def up(result):
            if id(result) in originals:  # written in place
                return originals[id(result)][0]
            if not isinstance(result, torch.Tensor) or options.get("device") == CPU:
                return result
            copy = torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device=CUDA)
            on_host(copy).copy_(result)
            return copy

        return tree_map(up, operator(*tree_map(down, arguments), **tree_map(down, options)))


def error(found, expected):
    found, expected = on_host(found.detach()).double(), expected.detach().double()
    return ((found - expected).norm() / expected.norm()).item()


def decoder_errors(overrides):
    config = requested(Request(("precision=fp32", "launch.nproc=1", *overrides)))
    expected = build.empty_model(config, World())
    build.initialise(expected, config.seed)
    expected.document_end = END
    tokens, targets = torch.randint(END, (2, 2, config.model.seq_len))
    # Documents that end at either side of a block's edge, that are empty, and that fill whole blocks.
    tokens[0, 290] = tokens[1, [5, 127, 130, 131]] = END
    targets[1, -9:] = IGNORE
    wanted = expected(tokens, targets).objective
    (wanted / 3).backward()
    with CpuKernels():
        model = build.empty_model(config, World(device=CUDA))
        model.load_state_dict(expected.state_dict())
        model.document_end = END
        model.compile_parts()
        found = model(tokens.to(CUDA), targets.to(CUDA)).objective
        (found / 3).backward()
    gradients = {name: error(w.grad, expected.get_parameter(name).grad) for name, w in model.named_parameters()}
    return {"loss": error(found, wanted), **gradients}


def bf16_head_error():
    """The head's gradient, added up in fp32 over three chunks, against autograd's."""
    hidden, head = torch.randn(1, 24, 32).bfloat16(), torch.randn(64, 32).bfloat16().float().requires_grad_()
    targets = torch.randint(64, (1, 24))
    torch.nn.functional.cross_entropy(hidden[0].float() @ head.T, targets[0], reduction="sum").backward()
    sys.modules[output_loss.__module__].chunk_rows = lambda *_: 8
    with CpuKernels():
        on_gpu = head.detach().to(CUDA).requires_grad_()
        output_loss(hidden.to(CUDA), on_gpu, targets.to(CUDA), 64, 0.0).objective.backward()
    return error(on_gpu.grad, head.grad)


def transposes_exactly():
    matrix = torch.randint(256, (144, 304), dtype=torch.uint8)  # not whole tiles
    with CpuKernels():
        found = transposed(matrix.to(CUDA))
    return found.is_contiguous() and torch.equal(on_host(found), matrix.T)


if __name__ == "__main__":
    torch.manual_seed(0)
    prepare_interpreter()
    errors = decoder_errors(sys.argv[1:])
    report({"errors": errors, "kernels": kernels, "bf16_head": bf16_head_error(), "transposes": transposes_exactly()})
