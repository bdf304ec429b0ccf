"""What to say of a config key that does not exist: the key that was meant, or what to use for a thing that we lack."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher

# Names that other trainers use, and our key that is nearest in meaning.
_ELSEWHERE_CALLED = {
    "learning_rate": "lr",
    "hidden_size": "width",
    "d_model": "width",
    "n_embd": "width",
    "layers": "depth",
    "layer": "depth",
    "num_hidden_layers": "depth",
    "context": "seq_len",
    "block_size": "seq_len",
    "max_seq_length": "seq_len",
    "heads": "head_dim",
    "num_attention_heads": "head_dim",
    "kv_heads": "kv_group",
    "num_key_value_heads": "kv_group",
    "rope_theta": "rope_base",
    "wd": "weight_decay",
    "max_steps": "steps",
    "max_grad_norm": "clip",
    "per_device_train_batch_size": "micro_batch_size",
    "gradient_checkpointing": "activation_checkpointing",
}
# What Widthwise does not do or has no key for, by the words that a key for it would have, with what to use.
_NOT_OFFERED = {
    r"q?lora|dora|peft|adapters?|freeze|frozen": "Widthwise trains every weight, and has no LoRA or other adapters. "
    "Fine-tune the whole model with model.init_from=, or `widthwise export` it and use the library peft",
    r"dpo|ppo|grpo|kto|orpo|rlhf|reward|preferences?": "Widthwise has no preference tuning or reinforcement learning. "
    "Fine-tune on the chosen answers as conversations, or `widthwise export` the model and use the library trl",
    r"tp|pp|ep|pipeline|(tensor|expert|model) parallel\w*|parallel (tensor|expert)": "Widthwise has no tensor, "
    "pipeline or expert parallelism. It shards by parallel.sharding, and splits long sequences by parallel.context",
    r"deepspeed|zero ?(stage|[123])|offload\w*|fsdp": "Widthwise always shards with FSDP2, and does not offload. "
    "parallel.sharding chooses how, and `widthwise plan` says what fits",
    r"quanti[sz]\w+|bnb|bitsandbytes|int[48]|[48] ?bit|gptq|awq": "Widthwise does not quantize. It trains in fp8 with "
    "precision=fp8; to serve a small model, quantize what `widthwise export` writes",
    r"(\w+ )?dropout|moe|experts|sliding window|activation function": "Our own decoder has no such part. Take an "
    "architecture that has it with model.config=, and set its field with +model.options.NAME=VALUE",
    r"accum\w*": "Gradient accumulation follows from train.batch_size, the sequences in a step over all ranks, and "
    "train.micro_batch_size, the most that one rank takes at once",
    r"ema": "Widthwise keeps no moving average of the weights. `widthwise average` takes the mean of checkpoints",
    r"tensorboard|mlflow": "Widthwise logs to its own dashboard, to W&B and to the run's metrics.jsonl",
}
_LEAST_LIKENESS = 0.75  # of two words, for one to be a slip for the other


def _words(name: str) -> list[str]:
    """Those of a key, without the n or num that some trainers put before a count."""
    return [word for word in re.split(r"[\W_]+", name.lower()) if word not in ("n", "num", "")]


def _likeness(a: str, b: str) -> float:
    is_reordered = sorted(a) == sorted(b)
    return max(SequenceMatcher(None, a, b).ratio(), _LEAST_LIKENESS * is_reordered)


def _may_mean(typed: str, known: str) -> bool:
    """Whether the typed name is the known one with a slip, or cut short, or with a unit after it.

    Letters that two names merely share do not count: every word of the shorter must be like one of the longer's.
    """
    typed_words, known_words = _words(typed), _words(known)
    if _likeness("".join(typed_words), "".join(known_words)) > 0.85:
        return True
    if len(typed_words) > len(known_words):
        typed_words = typed_words[: len(known_words)]
    return bool(typed_words) and all(
        any(_likeness(word, other) >= _LEAST_LIKENESS for other in known_words) for word in typed_words
    )


def _nearest(key: str, known: list[str]) -> list[str]:
    section, _, leaf = key.rpartition(".")
    leaf = _ELSEWHERE_CALLED.get(leaf) or _ELSEWHERE_CALLED.get("_".join(_words(leaf)), leaf)
    if same_leaf := [other for other in known if other.rpartition(".")[2] == leaf]:
        in_a_like_section = [other for other in same_leaf if _may_mean(section, other.rpartition(".")[0])]
        return in_a_like_section or same_leaf
    alike = [other for other in known if _may_mean(leaf, other.rpartition(".")[2])]
    in_its_section = [other for other in alike if other.rpartition(".")[0] == section]
    return sorted(in_its_section or alike, key=lambda other: -_likeness(key, other))[:1]


def unknown_key(key: str, known: Iterable[str]) -> str:
    """Return the message for a key that does not exist."""
    spoken = " ".join(_words(key))
    for pattern, advice in _NOT_OFFERED.items():
        if re.search(rf"\b({pattern})\b", spoken):
            return f"there is no config key {key}. {advice}"
    nearest = _nearest(key, list(known))
    hint = f"did you mean {' or '.join(nearest)}?" if nearest else "`widthwise train --cfg job` lists the keys"
    return f"there is no config key {key}; {hint}"
