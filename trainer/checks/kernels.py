"""The checks of the fast paths besides attention: the compiled block, the loss, fp8, fused AdamW and Newton-Schulz."""

from dataclasses import replace
from functools import partial
from typing import Any, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...model import fp8 as fp8_layers
from ...model.decoder import Linear, rope_tables
from ...model.documents import mask_between
from ...model.interface import LanguageModel
from ...model.loss import IGNORE, output_loss, softmax_rows
from ...model.parametrization import hidden_matrices
from ...model.shape import chunk_rows
from .. import build
from ..config import Config, FastPath
from ..cost.layout import micro_batch, rank_positions
from ..cost.optimizer_cost import orthogonalizes_in_bf16
from ..fallback import COMPILE, IN_WORDS
from ..kernels import attention_kernels
from ..optim import AdamW
from ..optim.newton_schulz import POLAR_EXPRESS, orthogonalize
from ..parallel.world import World
from .bench import Bench
from .compare import Case, Tensors, judged, precise, with_gradients
from .result import Result

_MOST_BLOCK_TOKENS = 2**14  # so that the reference's activations fit beside the rest
_MOST_ADAMW_ELEMENTS = 2**24
_LARGER = 5  # times the queries and keys, or the head, for extreme logits


def _tokens_in_a_pass(config: Config) -> int:
    return micro_batch(config)[1] * rank_positions(config)


# The compiled block.


def _one_block_model(config: Config, device: torch.device) -> LanguageModel:
    """Return the run's model with one block and next to no vocabulary, with fp8 scaled dynamically."""
    shape = replace(config.model, depth=1, vocab_size=64, no_rope_every=None, zero_init=False)
    alone = replace(config.launch, nproc=1, nodes=1)
    config = replace(config, model=shape, launch=alone, fp8=replace(config.fp8, scaling="dynamic"))
    model = build.empty_model(config, World(device=device))
    build.initialise(model, seed=0)
    return model


def _through_the_block(config: Config, x: Tensor, d_output: Tensor, ends: Tensor | None, larger: float) -> Tensors:
    model = _one_block_model(config, x.device)
    block: Any = model.blocks[0]
    with torch.no_grad():
        block.attention.qkv.weight[: model.shape.query_width + model.shape.kv_width] *= larger
    cos, sin = rope_tables(model.shape, x.shape[1], x.device, model.dtype)
    with attention_kernels(config):
        mask = None if ends is None else mask_between(ends, fused=x.is_cuda)
        x = x.to(model.dtype).detach().requires_grad_()
        output = block(x, cos, sin, mask)
        output.backward(d_output.to(model.dtype))
    gradients = {f"gradient of {name}": weight.grad for name, weight in block.named_parameters() if weight.dim() > 1}
    return {"output": output.detach(), "gradient of the input": x.grad, **gradients}


def block(bench: Bench) -> Result:
    config = bench.config
    length = min(config.model.seq_len, _MOST_BLOCK_TOKENS)
    rows = min(micro_batch(config)[1], _MOST_BLOCK_TOKENS // length)
    torch.manual_seed(0)
    # A small input, or the residual stream would hide what the branches add to it.
    x = (0.01 * torch.randn(rows, length, config.model.width, device=bench.device)).to(bench.dtype)
    d_output = torch.randn_like(x) / 64  # small enough for fp16
    ends = torch.rand(rows, length, device=bench.device) < 4 / length if bench.masked else None

    plain = replace(config, compile=False, train=replace(config.train, attention="auto", avoid=get_args(FastPath)))
    cases = []
    for words, larger in (("with usual logits", 1), ("with large logits", _LARGER)):
        through = partial(_through_the_block, x=x, d_output=d_output, ends=ends, larger=larger)
        with bench.testing("the compiled block", COMPILE):
            found = through(config)
        cases.append(
            Case(words, found, through(replace(plain, precision="fp32")), through(replace(config, compile=False)))
        )
    fix = "If the loss looks wrong, use compile=false" if bench.on_gpu else ""
    return judged(bench, "the compiled block", cases, COMPILE, fix)


# The loss.


def loss(bench: Bench) -> Result:
    config = bench.config
    shape = config.model
    tokens = min(_tokens_in_a_pass(config), chunk_rows(shape.padded_vocab, bench.device.type) * 3 // 2)
    torch.manual_seed(0)
    hidden = torch.randn(1, tokens, shape.width, device=bench.device).to(bench.dtype)
    head = (torch.randn(shape.padded_vocab, shape.width, device=bench.device) / shape.width**0.5).to(bench.dtype)
    targets = torch.randint(shape.vocab_size, (1, tokens), device=bench.device)
    targets[:, 1::7] = IGNORE
    is_compiled = config.compile is True
    softmax = torch.compile(softmax_rows, fullgraph=True, dynamic=False) if is_compiled else softmax_rows
    suspect = COMPILE if is_compiled else None

    def in_chunks(hidden: Tensor, head: Tensor) -> Tensor:
        return output_loss(hidden, head, targets, shape.vocab_size, shape.z_loss, softmax).objective

    def whole(hidden: Tensor, head: Tensor) -> Tensor:
        logits = (hidden[0] @ head[: shape.vocab_size].T).to(precise(bench.dtype))
        log_z = logits.logsumexp(dim=1)[targets[0] != IGNORE]
        return F.cross_entropy(logits, targets[0], reduction="sum") + shape.z_loss * log_z.square().sum()

    one = torch.ones((), device=bench.device)
    cases = []
    for words, larger in (("with usual logits", 1), ("with large logits", _LARGER**2)):
        inputs = {"the hidden states": hidden, "the head": head * larger}
        with bench.testing("the chunked loss", suspect):
            found = with_gradients(in_chunks, inputs, one, bench.dtype)
        reference = with_gradients(whole, inputs, one, precise(bench.dtype))
        cases.append(Case(words, found, reference, with_gradients(whole, inputs, one, bench.dtype)))
    return judged(bench, "the chunked loss", cases, suspect, "" if is_compiled else "Try another version of torch")


# fp8.


def fp8(bench: Bench) -> Result:
    """The widest projection, on values that fp8 holds exactly, so that its rounding cannot hide a fault."""
    config = bench.config
    inputs, outputs = config.model.width, 2 * config.model.mlp_width
    tokens = min(_tokens_in_a_pass(config), _MOST_BLOCK_TOKENS)
    torch.manual_seed(0)

    def exact(*size: int, largest: float) -> Tensor:
        return torch.randint(-2, 3, size, device=bench.device) * (largest / 2)

    holder: Any = nn.ModuleDict({"blocks": nn.Sequential(Linear(inputs, outputs))}).to(bench.device)
    delayed = None
    if config.fp8.scaling == "delayed":
        delayed = fp8_layers.DelayedScaling(holder, config.fp8.history, config.fp8.emulate).to(bench.device)
    else:
        fp8_layers.use_dynamic_scaling(holder, config.fp8.emulate)
    layer = holder.blocks[0]
    forward = torch.compile(layer, fullgraph=True, dynamic=False) if config.compile is True else layer

    cases = []
    for words, largest in (
        ("with usual values", 1.0),
        ("with very large values", 2.0**20),
        ("with tiny ones", 2.0**-20),
    ):
        x, weight = exact(tokens, inputs, largest=largest), exact(outputs, inputs, largest=2**-5)
        d_output = exact(tokens, outputs, largest=largest)
        layer.weight.data = weight
        with bench.testing("the fp8 product"):
            for _ in range(config.fp8.history + 1 if delayed else 1):  # until its history holds only these maxima
                if delayed:
                    delayed.begin_step()
                layer.weight.grad = None
                leaf = x.to(bench.dtype).requires_grad_()
                output = forward(leaf)
                output.backward(d_output.to(bench.dtype))
                if delayed:
                    delayed.after_pass()
                    delayed.remember(delayed.seen)
        found = {"output": output.detach(), "gradient of x": leaf.grad, "gradient of the weight": layer.weight.grad}
        plain = partial(with_gradients, F.linear, {"x": x, "the weight": weight}, d_output)
        cases.append(Case(words, found, plain(torch.float32), plain(bench.dtype)))
    result = judged(bench, "the fp8 product", cases, None)
    if result.status in ("failed", "warned"):
        return replace(result, message=f"{result.message}. Use precision=bf16, which a run never does unasked")
    return result


# The optimizers.


def adamw(bench: Bench) -> Result:
    """Three clipped steps, against PyTorch's unfused AdamW."""
    config = bench.config
    is_fused = "fused_adamw" not in config.train.avoid
    what = IN_WORDS["fused_adamw"] if is_fused else "AdamW without its fused kernel"
    width = config.model.width
    size = (max(1, min(2 * config.model.mlp_width, _MOST_ADAMW_ELEMENTS // width)), width)
    torch.manual_seed(0)
    start = 0.02 * torch.randn(size, device=bench.device)
    ours, theirs = start.clone().requires_grad_(), start.double().requires_grad_()
    hyper: dict[str, Any] = {"lr": 0.01, "betas": (config.optim.beta1, config.optim.beta2), "weight_decay": 0.1}
    optimizer = AdamW([("weight", ours)], **hyper)
    optimizer.fused = is_fused
    reference = torch.optim.AdamW([theirs], foreach=False, fused=False, **hyper)

    for norm in (0.5, 1e6, 4.0):  # under the clip, far above it, and a little
        gradient = F.normalize(torch.randn_like(start), dim=(0, 1)) * norm  # type: ignore[arg-type]
        ours.grad, theirs.grad = gradient, gradient.double() / max(1.0, norm)
        with bench.testing(what, "fused_adamw"):
            optimizer.step(clip=1.0, keep_gradients=False)
        reference.step()

    def outcome(weight: Tensor, state: dict[str, Tensor]) -> Tensors:
        return {
            "update": weight.detach() - start,
            "first moment": state["exp_avg"],
            "second moment": state["exp_avg_sq"],
        }

    case = Case("after three steps", outcome(ours, optimizer.state["weight"]), outcome(theirs, reference.state[theirs]))
    return judged(bench, what, [case], "fused_adamw")


def _written_out_iteration(x: Tensor) -> Tensor:
    x = x.mT if x.shape[1] > x.shape[2] else x
    x = x / (1.02 * torch.linalg.matrix_norm(x.float(), keepdim=True)).to(x.dtype)
    for a, b, c in POLAR_EXPRESS:
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def newton_schulz(bench: Bench) -> Result:
    config = bench.config
    dtype = torch.bfloat16 if orthogonalizes_in_bf16(config) else torch.float32
    matrices = hidden_matrices(config.model).values()
    sizes = sorted({(rows, matrix.columns) for matrix in matrices for rows in matrix.splits})
    torch.manual_seed(0)
    cases = []
    for rows, columns in sizes:
        for magnitude in (1e-6, 1e6):
            x = (magnitude * torch.randn(1, rows, columns, device=bench.device)).to(dtype)
            with bench.testing("the Newton-Schulz iteration"):
                found = orthogonalize(x)
            found = found.mT if rows > columns else found
            reference, yardstick = _written_out_iteration(x.to(precise(dtype))), _written_out_iteration(x)
            words = f"at {rows} x {columns}"
            cases.append(Case(words, {"output": found}, {"output": reference}, {"output": yardstick}))
    return judged(bench, "the Newton-Schulz iteration", cases, None, "Use optim=adamw, or another version of torch")
