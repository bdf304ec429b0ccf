"""Our decoder as transformers' Llama, or with QK-norm its Qwen3, and back. Imports no transformers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from .parametrization import attention_scale, branch_scale, logit_scale
from .shape import Shape


class Rows(NamedTuple):
    """Their tensor is `factor` times these rows of ours."""

    ours: str
    rows: range
    factor: float = 1.0


def layout(shape: Shape, vocab: int) -> dict[str, Rows]:
    """By their names. Each muP multiplier goes into a weight, where a tied embedding can stay tied."""
    width, mlp, keys = range(shape.width), shape.mlp_width, shape.kv_heads * shape.head_dim
    sharpness, branch = attention_scale(shape) * shape.head_dim**0.5, branch_scale(shape)
    logits = logit_scale(shape) / (shape.input_mult if shape.tie_embeddings else 1)
    found = {"model.embed_tokens.weight": Rows("embedding", range(vocab), shape.input_mult)}
    block = {
        "input_layernorm": Rows("attention_norm", width),
        "self_attn.q_proj": Rows("attention.qkv", width, 1.0 if shape.qk_norm else sharpness),
        "self_attn.k_proj": Rows("attention.qkv", range(shape.width, shape.width + keys)),
        "self_attn.v_proj": Rows("attention.qkv", range(shape.width + keys, shape.qkv_width)),
        "self_attn.o_proj": Rows("attention.out", width, branch),
        "post_attention_layernorm": Rows("mlp_norm", width),
        "mlp.gate_proj": Rows("mlp.gate_up", range(mlp)),
        "mlp.up_proj": Rows("mlp.gate_up", range(mlp, 2 * mlp)),
        "mlp.down_proj": Rows("mlp.down", width, branch),
    }
    if shape.qk_norm:
        block["self_attn.q_norm"] = Rows("attention.q_norm", range(shape.head_dim), sharpness)
        block["self_attn.k_norm"] = Rows("attention.k_norm", range(shape.head_dim))
    for index in range(shape.depth):
        for name, part in block.items():
            found[f"model.layers.{index}.{name}.weight"] = part._replace(ours=f"blocks.{index}.{part.ours}.weight")
    found["model.norm.weight"] = Rows("norm.weight", width, logits)
    return found if shape.tie_embeddings else found | {"lm_head.weight": Rows("head", range(vocab))}


def their_config(shape: Shape, vocab: int) -> dict[str, Any]:
    """A config.json, with RoPE's base under both its older and its newer name."""
    return {
        "model_type": "qwen3" if shape.qk_norm else "llama",
        "architectures": ["Qwen3ForCausalLM" if shape.qk_norm else "LlamaForCausalLM"],
        "vocab_size": vocab,
        "hidden_size": shape.width,
        "intermediate_size": shape.mlp_width,
        "num_hidden_layers": shape.depth,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "hidden_act": "silu",
        "max_position_embeddings": shape.seq_len,
        "rms_norm_eps": shape.norm_eps,
        "rope_theta": shape.rope_base,
        "rope_parameters": {"rope_type": "default", "rope_theta": shape.rope_base},
        "tie_word_embeddings": shape.tie_embeddings,
    }


def our_keys(theirs: Mapping[str, Any], seq_len: int) -> dict[str, Any]:
    """The `model` keys for their config.json. Raises ValueError with the field that we cannot represent."""

    def require(field: str, value: Any, holds: bool, ours: str) -> None:
        if not holds:
            raise ValueError(f"its {field} is {value!r}, and Widthwise's decoder has {ours}")

    kind = theirs.get("model_type")
    require("model_type", kind, kind in ("llama", "mistral", "qwen3"), "the form of llama, mistral or qwen3")
    for field in ("attention_bias", "mlp_bias", "quantization_config", "rope_interleaved", "use_sliding_window"):
        require(field, theirs.get(field), not theirs.get(field), "no such thing")
    require("hidden_act", activation := theirs.get("hidden_act", "silu"), activation in ("silu", "swish"), "silu")
    for field in ("rope_scaling", "rope_parameters"):
        rope = theirs.get(field) or {}
        require(field, rope, rope.get("rope_type", rope.get("type", "default")) == "default", "plain RoPE")
    rope = {**theirs, **(theirs.get("rope_parameters") or {})}
    require("partial_rotary_factor", part := rope.get("partial_rotary_factor", 1), part == 1, "RoPE on a whole head")
    window = theirs.get("sliding_window", 4096) if kind == "mistral" else None
    require("sliding_window", window, (window or seq_len) >= seq_len, f"attention over all model.seq_len={seq_len}")
    width, heads, mlp = theirs["hidden_size"], theirs["num_attention_heads"], theirs["intermediate_size"]
    head_dim = theirs.get("head_dim") or (128 if kind == "qwen3" else width // heads)
    require("head_dim", head_dim, head_dim * heads == width, "hidden_size / num_attention_heads")
    require("intermediate_size", mlp, mlp % 16 == 0, "a multiple of 16")
    return {
        "width": width,
        "depth": theirs["num_hidden_layers"],
        "head_dim": head_dim,
        "kv_group": heads // (theirs.get("num_key_value_heads") or heads),
        "mlp_ratio": mlp / width,
        "vocab_size": theirs["vocab_size"],
        "rope_base": rope.get("rope_theta", 10000.0),
        "norm_eps": theirs.get("rms_norm_eps", 1e-6),
        "qk_norm": kind == "qwen3",
        "tie_embeddings": theirs.get("tie_word_embeddings", False),
        "parametrization": "standard",
        "input_mult": 1.0,
        "output_mult": 1.0,
        "base_depth": None,
    }
