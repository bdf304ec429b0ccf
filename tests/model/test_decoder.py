import math

import pytest
import torch
import torch.nn.functional as F

from support import config_of, model_of
from widthwise._src.launch.config.request import Request
from widthwise._src.launch.config.resolve import requested
from widthwise._src.launch.tools.bench.contenders import llama
from widthwise._src.model.attend import attend
from widthwise._src.model.decoder import Decoder, rope_tables
from widthwise._src.model.init import initial_rows
from widthwise._src.model.loss import IGNORE, output_loss


def as_llama(model):
    shape, own = model.shape, dict(model.named_parameters())
    head = own.get("head", own["embedding"])
    weights = {
        "model.embed_tokens.weight": own["embedding"][: shape.vocab_size],
        "lm_head.weight": head[: shape.vocab_size],
        "model.norm.weight": own["norm.weight"],
    }
    for index, block in enumerate(model.blocks):
        attention, mlp = block.attention, block.mlp
        q, k, v = attention.qkv.weight.split([count * shape.head_dim for count in attention.head_counts])
        gate, up = mlp.gate_up.weight.chunk(2)
        parts = {"self_attn.q_proj": q, "self_attn.k_proj": k, "self_attn.v_proj": v}
        parts |= {"self_attn.o_proj": attention.out.weight, "mlp.down_proj": mlp.down.weight}
        parts |= {"mlp.gate_proj": gate, "mlp.up_proj": up}
        parts |= {"input_layernorm": block.attention_norm.weight, "post_attention_layernorm": block.mlp_norm.weight}
        if shape.qk_norm:
            parts |= {"self_attn.q_norm": attention.q_norm.weight, "self_attn.k_norm": attention.k_norm.weight}
        weights |= {f"model.layers.{index}.{name}.weight": value for name, value in parts.items()}
    theirs = llama(shape)
    theirs.load_state_dict(weights)
    return theirs


@pytest.mark.parametrize("extra", [(), ("model.qk_norm=true", "model.tie_embeddings=true")])
def test_logits_and_gradients_match_transformers(extra):
    torch.manual_seed(0)
    model = model_of(config_of("model.kv_group=2", "model.rope_base=777", "model.init_std=0.2", *extra))
    for gain in (p for p in model.parameters() if p.ndim == 1):
        gain.data.uniform_(0.5, 1.5)
    theirs, tokens, targets = as_llama(model), *torch.randint(257, (2, 3, 32))
    logits = theirs(tokens).logits
    torch.testing.assert_close(model(tokens), logits, atol=1e-4, rtol=0)
    F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum").backward()
    model(tokens, targets).objective.backward()
    torch.testing.assert_close(model.embedding.grad[:257], theirs.model.embed_tokens.weight.grad, atol=2e-4, rtol=1e-4)
    assert not model.embedding.grad[257:].any()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_chunked_loss_matches_cross_entropy_with_z_loss(dtype, tolerance):
    torch.manual_seed(0)
    hidden = torch.randn(2, 550, 16).to(dtype).requires_grad_()  # three chunks, the last one short
    head = (torch.randn(4160, 16) / 2).requires_grad_()
    targets = torch.randint(4100, (2, 550)).masked_fill(torch.rand(2, 550) < 0.3, IGNORE)
    scores = output_loss(hidden, head, targets, 4100, 0.01)
    logits = hidden.double() @ head[:4100].double().T
    losses = F.cross_entropy(logits.transpose(1, 2), targets, reduction="none")
    expected = losses.sum() + 0.01 * logits.logsumexp(-1)[targets != IGNORE].square().sum()
    ours = (scores.token_loss, scores.objective, *torch.autograd.grad(scores.objective / 7, (hidden, head)))
    theirs = (losses, expected, *torch.autograd.grad(expected / 7, (hidden, head)))
    for a, b in zip(ours, theirs, strict=True):
        assert (a.double() - b).norm() < tolerance * b.double().norm()


def test_short_bf16_attention_matches_pytorch():
    torch.manual_seed(0)
    q, k, v = torch.randn(2, 6, 20, 8), torch.randn(2, 2, 20, 8), torch.randn(2, 2, 20, 8)
    expected = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3, enable_gqa=True)
    found = attend(q.bfloat16(), k.bfloat16(), v.bfloat16(), 0.3)
    torch.testing.assert_close(found.float(), expected, atol=0.03, rtol=0)


def test_rope_tells_256_from_257_in_bf16():
    cos, sin = rope_tables(config_of().model, 300, torch.device("cpu"), torch.bfloat16)
    for position in (256, 257):
        assert cos[position, 0, 0].item() == pytest.approx(math.cos(position), abs=0.004)
        assert sin[position, 0, 0].item() == pytest.approx(math.sin(position), abs=0.004)


@pytest.mark.parametrize(("setting", "std"), [("0.02", 0.02), ("null", 256**-0.5)])
def test_init_follows_the_recipe(setting, std):
    shape = config_of(
        "model.width=256", "model.depth=24", "model.parametrization=standard", f"model.init_std={setting}"
    ).model
    size = torch.Size((256, 256))
    for name, factor in (("attention.qkv", 1), ("attention.out", 0.144), ("mlp.gate_up", 1), ("mlp.down", 0.144)):
        whole = initial_rows(f"blocks.3.{name}.weight", size, range(256), shape, 5)
        assert whole.std().item() == pytest.approx(std * factor, rel=0.02)
        assert torch.equal(whole[70:131], initial_rows(f"blocks.3.{name}.weight", size, range(70, 131), shape, 5))
        assert not torch.equal(whole, initial_rows(f"blocks.4.{name}.weight", size, range(256), shape, 5))


@pytest.mark.parametrize(
    ("preset", "size"),
    [("tiny", 0.15e6), ("30m", 31e6), ("124m", 124e6), ("350m", 354e6), ("1b", 1e9), ("3b", 3.1e9), ("7b", 7e9)],
)
def test_presets_have_their_named_size(preset, size):
    shape = requested(Request((f"model={preset}",))).model
    with torch.device("meta"):
        counted = sum(p.numel() for p in Decoder(shape).parameters())
    assert counted == shape.parameters == pytest.approx(size, rel=0.03)
