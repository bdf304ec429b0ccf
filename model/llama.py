"""Our decoder as transformers' Llama, Qwen2, Qwen3 or SmolLM3, and back. Imports no transformers."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from .parametrization import attention_scale, branch_scale, logit_scale
from .shape import USUAL_TURNS, Shape

_FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3", "smollm3": "SmolLM3"}
_TURNS_CALLED = {"llama3": ("low_freq_factor", "high_freq_factor"), "yarn": ("beta_slow", "beta_fast")}


class Rows(NamedTuple):
    """Their tensor is `factor` times these rows of ours."""

    ours: str
    rows: range
    factor: float = 1.0


def layout(shape: Shape, vocab: int) -> dict[str, Rows]:
    """By their names. Each muP multiplier goes into a weight, where a tied embedding can stay tied."""
    width, mlp, keys = range(shape.width), shape.mlp_width, shape.kv_heads * shape.head_dim
    queries = shape.query_width
    sharpness, branch = attention_scale(shape) * shape.head_dim**0.5, branch_scale(shape)
    logits = logit_scale(shape) / (shape.input_mult if shape.tie_embeddings else 1)
    found = {"model.embed_tokens.weight": Rows("embedding", range(vocab), shape.input_mult)}
    block = {
        "input_layernorm": Rows("attention_norm", width),
        "self_attn.q_proj": Rows("attention.qkv", range(queries), 1.0 if shape.qk_norm else sharpness),
        "self_attn.k_proj": Rows("attention.qkv", range(queries, queries + keys)),
        "self_attn.v_proj": Rows("attention.qkv", range(queries + keys, shape.qkv_width)),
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
            for kind in ("weight", "bias") if shape.qkv_bias and part.ours == "attention.qkv" else ("weight",):
                found[f"model.layers.{index}.{name}.{kind}"] = part._replace(ours=f"blocks.{index}.{part.ours}.{kind}")
    found["model.norm.weight"] = Rows("norm.weight", width, logits)
    return found if shape.tie_embeddings else found | {"lm_head.weight": Rows("head", range(vocab))}


def _their_scaling(shape: Shape) -> dict[str, Any] | None:
    if not (kind := shape.rope_scaling):
        return None
    scaling: dict[str, Any] = {"rope_type": kind, "factor": shape.rope_factor}
    if kind != "linear":
        scaling["original_max_position_embeddings"] = shape.rope_original_len
        scaling |= zip(_TURNS_CALLED[kind], shape.rope_turns or USUAL_TURNS[kind], strict=True)
    return scaling | ({"attention_factor": shape.rope_gain} if shape.rope_gain else {})


def their_config(shape: Shape, vocab: int) -> dict[str, Any]:
    """A config.json, with RoPE under both its older and its newer names."""
    kind = "qwen3" if shape.qk_norm else "qwen2" if shape.qkv_bias else "smollm3" if shape.no_rope_every else "llama"
    scaling, every = _their_scaling(shape), shape.no_rope_every
    return {
        "model_type": kind,
        "architectures": [f"{_FAMILIES[kind]}ForCausalLM"],
        "vocab_size": vocab,
        "hidden_size": shape.width,
        "intermediate_size": shape.mlp_width,
        "num_hidden_layers": shape.depth,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "hidden_act": "silu",
        "max_position_embeddings": shape.max_context,
        "rms_norm_eps": shape.norm_eps,
        "rope_theta": shape.rope_base,
        "rope_parameters": (scaling or {"rope_type": "default"}) | {"rope_theta": shape.rope_base},
        **({"rope_scaling": scaling} if scaling else {}),
        "tie_word_embeddings": shape.tie_embeddings,
        **({"no_rope_layer_interval": every, "no_rope_layers": _rope_layers(shape.depth, every)} if every else {}),
    }


def _rope_layers(depth: int, every: int) -> list[int]:
    """SmolLM3's no_rope_layers, in which a 1 marks a layer that does have RoPE."""
    return [int(number % every != 0) for number in range(1, depth + 1)]


def _require(field: str, value: Any, holds: bool, ours: str) -> None:
    if not holds:
        raise ValueError(f"its {field} is {value!r}, and Widthwise's decoder has {ours}")


def _our_rope(theirs: Mapping[str, Any]) -> dict[str, Any]:
    field = "rope_scaling" if theirs.get("rope_scaling") else "rope_parameters"
    own = theirs.get(field) or {}
    rope, kind = {**theirs, **(theirs.get("rope_parameters") or {}), **own}, own.get("rope_type", own.get("type"))
    known = kind in (None, "default", "linear", *USUAL_TURNS) and own.get("truncate", True)
    _require(field, own, known, "plain RoPE, or linear, llama3 or truncated yarn scaling")
    _require("partial_rotary_factor", part := rope.get("partial_rotary_factor", 1), part == 1, "RoPE on a whole head")
    usual_base = 2e6 if theirs["model_type"] == "smollm3" else 1e4
    keys = dict.fromkeys(("rope_scaling", "rope_factor", "rope_original_len", "rope_turns", "rope_gain"))
    keys |= {"rope_base": rope.get("rope_theta", usual_base), "max_len": theirs.get("max_position_embeddings")}
    if kind in (None, "default"):
        return keys
    original = rope.get("original_max_position_embeddings") or theirs["max_position_embeddings"]
    factor = own.get("factor") or theirs["max_position_embeddings"] / original
    keys |= {"rope_scaling": kind, "rope_factor": factor, "rope_original_len": original}
    if kind != "linear":
        named = zip(_TURNS_CALLED[kind], USUAL_TURNS[kind], strict=True)
        keys["rope_turns"] = tuple(own.get(name) or usual for name, usual in named)
    if kind == "yarn":
        scales = [1 + 0.1 * own[name] * math.log(factor) for name in ("mscale", "mscale_all_dim") if own.get(name)]
        keys["rope_gain"] = own.get("attention_factor") or (scales[0] / scales[1] if len(scales) == 2 else None)
    return keys


def _no_rope_every(theirs: Mapping[str, Any]) -> int | None:
    if theirs["model_type"] != "smollm3":
        return None
    if (layers := theirs.get("no_rope_layers")) is None:
        return int(theirs.get("no_rope_layer_interval", 4))
    every = layers.index(0) + 1 if 0 in layers else len(layers) + 1
    _require("no_rope_layers", layers, layers == _rope_layers(len(layers), every), "such layers at even distances")
    return int(every)


def our_keys(theirs: Mapping[str, Any], seq_len: int) -> dict[str, Any]:
    """The `model` keys for their config.json. Raises ValueError with the field that we cannot represent."""
    kind = theirs.get("model_type")
    _require("model_type", kind, kind in _FAMILIES, f"the form of {', '.join(_FAMILIES)}")
    for field in ("attention_bias", "mlp_bias", "quantization_config", "rope_interleaved", "use_sliding_window"):
        is_implied = (kind, field) == ("qwen2", "attention_bias")
        _require(field, theirs.get(field), is_implied or not theirs.get(field), "no such thing")
    layers = set(theirs.get("layer_types") or ())
    _require("layer_types", sorted(layers), layers <= {"full_attention"}, "full attention in every layer")
    _require("hidden_act", activation := theirs.get("hidden_act", "silu"), activation in ("silu", "swish"), "silu")
    window = theirs.get("sliding_window", 4096) if kind == "mistral" else None
    _require("sliding_window", window, (window or seq_len) >= seq_len, f"attention over all model.seq_len={seq_len}")
    width, heads, mlp = theirs["hidden_size"], theirs["num_attention_heads"], theirs["intermediate_size"]
    head_dim = theirs.get("head_dim") or (128 if kind == "qwen3" else width // heads)
    _require("intermediate_size", mlp, mlp % 16 == 0, "a multiple of 16")
    rope = _our_rope(theirs)
    if window:  # beyond which the two models differ
        rope["max_len"] = min(window, rope["max_len"] or window)
    return {
        **rope,
        "attention_ratio": heads * head_dim / width,
        "qkv_bias": kind == "qwen2",
        "no_rope_every": _no_rope_every(theirs),
        "width": width,
        "depth": theirs["num_hidden_layers"],
        "head_dim": head_dim,
        "kv_group": heads // (theirs.get("num_key_value_heads") or heads),
        "mlp_ratio": mlp / width,
        "vocab_size": theirs["vocab_size"],
        "norm_eps": theirs.get("rms_norm_eps", 1e-6),
        "qk_norm": kind == "qwen3",
        "tie_embeddings": theirs.get("tie_word_embeddings", kind == "smollm3"),
        "parametrization": "standard",
        "input_mult": 1.0,
        "output_mult": 1.0,
        "base_depth": None,
    }
