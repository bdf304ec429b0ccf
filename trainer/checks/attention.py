"""The checks of the attention kernels, at the shapes that one rank gives them. decoder.py explains the letters."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...model import strips
from ...model.documents import attend_with_mask, mask_between
from ...model.kernel import PLAIN
from ...model.parametrization import attention_scale
from .. import fallback
from ..config import Config
from ..cost.layout import micro_batch
from ..fallback import IN_WORDS
from ..kernels import attention_kernels, causal_kernels, kernels_for
from .bench import Bench
from .compare import Case, Tensors, judged, precise, with_gradients
from .result import Result

_LARGE_LOGITS = 50  # their standard deviation; runs near a divergence reach that
_NEGATIVE_LOGITS = -300  # kernels that pad with a finite score go wrong below it
_DOCUMENTS = 5  # in a sequence


def _inputs(bench: Bench) -> dict[str, Tensors]:
    """Return q, k and v for each case, with positions before heads in memory, as the model has them."""
    config = bench.config
    shape = config.model
    _, rows = micro_batch(config)
    scale = attention_scale(shape)

    def draw(heads: int) -> Tensor:
        size = (rows, shape.seq_len, heads // config.context_ranks, shape.head_dim)
        return torch.randn(size, device=bench.device).to(bench.dtype).transpose(1, 2)

    q, k, v = draw(shape.heads), draw(shape.kv_heads), draw(shape.kv_heads)
    larger = (_LARGE_LOGITS / (scale * shape.head_dim**0.5)) ** 0.5
    # One channel lowers all logits alike. Were they spread out as well, one key could take all of a short sequence's
    # attention, and its gradients would be nothing but rounding.
    offset = (-_NEGATIVE_LOGITS / scale) ** 0.5
    low_q, high_k = q.clone(), k.clone()
    low_q[..., 0], high_k[..., 0] = -offset, offset
    return {
        "with usual logits": {"q": q, "k": k, "v": v},
        "with large logits": {"q": q * larger, "k": k * larger, "v": v},
        "with very negative logits": {"q": low_q, "k": high_k, "v": v},
    }


def _document_ends(rows: int, length: int, device: torch.device) -> Tensor:
    """Return [B, T], with a few ends at random, and one in the middle so that every row has two documents."""
    ends = torch.rand(rows, length, device=device) < (_DOCUMENTS - 2) / length
    ends[:, max(0, length // 2 - 1)] = True
    return ends


def _last_group(tensors: Tensors, kv_group: int) -> Tensors:
    """Return the last row's last group of heads. The references compute only that, to stay quick at any context."""
    heads = {name: 1 if name[-1] in "kv" else kv_group for name in tensors}
    return {name: x[-1:, -heads[name] :] for name, x in tensors.items()}


def _check(bench: Bench, config: Config, masked: bool) -> Result:
    name, *later = kernels_for(config, masked)
    what = IN_WORDS[name]
    shape = config.model
    scale = attention_scale(shape)
    torch.manual_seed(0)
    inputs_by_case = _inputs(bench)
    usual = inputs_by_case["with usual logits"]
    d_output = torch.randn_like(usual["q"])
    ends = _document_ends(len(d_output), shape.seq_len, bench.device) if masked else None
    document = None if ends is None else (ends.cumsum(dim=1) - ends.long())[-1:]

    def by_the_kernel(inputs: Tensors) -> Tensors:
        with bench.testing(what, name), attention_kernels(config):
            mask = None if ends is None else mask_between(ends, fused=bench.on_gpu)
            return with_gradients(partial(attend_with_mask, scale=scale, mask=mask), inputs, d_output, bench.dtype)

    def written_out(inputs: Tensors, dtype: torch.dtype) -> Tensors:
        function = partial(strips.attend_in_strips, scale=scale, document=document, kernel=strips.written_out)
        return with_gradients(function, _last_group(inputs, shape.kv_group), d_output[-1:, -shape.kv_group :], dtype)

    cases = []
    for words, inputs in inputs_by_case.items():
        found = by_the_kernel(inputs)
        # A NaN in any head spoils the whole, so that it shows in the group that is compared.
        found = {key: x + (x * 0).sum() for key, x in found.items()}
        reference, yardstick = written_out(inputs, precise(bench.dtype)), written_out(inputs, bench.dtype)
        cases.append(Case(words, _last_group(found, shape.kv_group), reference, yardstick))
    result = judged(bench, what, cases, name, peer=len(later) > 1)

    # This needs no threshold. Other values in one half of the sequence must leave what may not see them as it was.
    if result.status != "not_checked" and shape.seq_len > 1:
        middle = shape.seq_len // 2
        halves = [(slice(middle, None), slice(middle), "later tokens")]
        if masked:
            halves.append((slice(middle), slice(middle, None), "other documents"))
        before = cases[0].found["output"]
        for changed, blind, seen in halves:
            values = usual["v"].clone()
            values[:, :, changed] += 100
            after = _last_group(by_the_kernel({**usual, "v": values}), shape.kv_group)["output"]
            if (after - before)[:, :, blind].abs().max() > 1:
                return bench.result("failed", f"{what} ignores the mask: queries see {seen}", name)
    return result


def causal(bench: Bench) -> Result:
    return _check(bench, bench.config, masked=False)


def masked(bench: Bench) -> Result:
    return _check(bench, bench.config, masked=True)


def spare(bench: Bench) -> Result:
    """The kernel to which the run would give way. The run does not depend on it, so it only warns."""
    in_use, *later = causal_kernels(bench.config)
    if not later or later[0] == PLAIN:
        return bench.result("passed", "plain attention is next in line, and is what the others are held against")
    without = fallback.give_way(bench.config, in_use, None)
    assert without
    result = _check(bench, without.config, masked=False)
    return replace(result, suspect=None, status="warned" if result.status == "failed" else result.status)
