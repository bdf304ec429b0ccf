"""What a piece of work asks of the stand-in GPU."""

import ctypes
import re
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_COLLECTIVES = {
    "all_gather": "all_?gather",
    "reduce_scatter": "reduce_scatter",
    "all_reduce": "all_?reduce",
    "all_to_all": "all_?to_?all",
}
_PRODUCTS = re.compile(r"\.(addmm_?|mm|bmm|_scaled_mm(_v2)?)\.|^aten.*attention|^triton_tem")
_NO_TRAFFIC = re.compile(r"empty|c10d|profiler|reinterpret|_unsafe_view|record_stream|\.set_\.")
_FEW_ENTRIES = re.compile(r"aten\.(gather|scatter_)\.")  # one a row, of tensors that are far larger


def _tensors(values):
    return {id(value): value for value in tree_leaves(values) if isinstance(value, torch.Tensor)}.values()


def _bytes(values):
    return sum(tensor.nbytes for tensor in _tensors(values))


def totals():
    """Since the process began."""
    library = ctypes.CDLL("libcuda.so.1")
    found = {name: ctypes.c_long.in_dll(library, f"stand_in_{name}").value for name in ("launches", "syncs")}
    return Counter(found, graphs=torch._dynamo.utils.counters["stats"]["unique_graphs"])


@contextmanager
def collectives():
    """Yields bytes by kind of collective. Each call counts its largest tensor, which is the whole one."""
    found = Counter(all_gather=0, reduce_scatter=0, all_reduce=0)

    def counting(kind, method):
        def call(group, *arguments, **options):
            found[kind] += max(tensor.nbytes for tensor in _tensors((arguments, options)))
            return method(group, *arguments, **options)

        return call

    with ExitStack() as patches:
        for kind, pattern in _COLLECTIVES.items():
            for name in filter(re.compile(pattern).search, dir(dist.ProcessGroup)):
                method = counting(kind, getattr(dist.ProcessGroup, name))
                patches.enter_context(patch.object(dist.ProcessGroup, name, method))
        yield found


class Operations(TorchDispatchMode):
    """Sees PyTorch's operators and Inductor's kernels. An operation moves the bytes of its inputs and outputs."""

    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.calls, self.moved = Counter(), Counter()
        self.batched_flops = 0  # only Muon multiplies stacks of matrices
        self.fp8_products = self.fast_products = 0  # the second counts those with fast accumulation

    @classmethod
    def ignore_compile_internals(cls):
        return True  # or else compiled code would run eagerly

    def _note(self, name, size):
        self.calls[name] += 1
        if not (_PRODUCTS.search(name) or _FEW_ENTRIES.search(name)):
            self.moved[name] += size

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **(options or {}))
        if not (getattr(operator, "is_view", False) or _NO_TRAFFIC.search(str(operator))):
            self._note(str(operator), _bytes((arguments, options)) + _bytes(result))
        if operator in (torch.ops.aten.bmm.default, torch.ops.aten.baddbmm.default):
            self.batched_flops += 2 * result.numel() * arguments[-1].shape[1]
        if "_scaled_mm" in str(operator):
            names = [argument.name for argument in operator._schema.arguments]
            given = dict(zip(names, arguments, strict=False)) | (options or {})
            self.fp8_products += 1
            self.fast_products += given.get("use_fast_accum", False)
        return result

    @contextmanager
    def watching(self):
        run = CachingAutotuner.run

        def counted(kernel, *arguments, **options):
            self._note(kernel.fn.__name__, _bytes(arguments))
            return run(kernel, *arguments, **options)

        with self, patch.object(CachingAutotuner, "run", counted):
            yield self

    def attention_kernels(self):
        names = " ".join(self.calls)
        flex = ["flex"] if re.search(r"triton_tem\w*flex_attention", names) else []
        return sorted({*re.findall(r"aten\._scaled_dot_product_([a-z]+)_attention", names), *flex})
