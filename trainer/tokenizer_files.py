"""The files beside a tokenizer.json, which change what `transformers` makes of it."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tokenizers

from .errors import UserError

OTHERS = ("special_tokens_map.json", "added_tokens.json")
OLDER = {"vocab.json": "GPT2", "merges.txt": "GPT2", "tokenizer.model": "Llama", "spiece.model": "T5"}
OLDER |= {"vocab.txt": "Bert"}
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_NAMED = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


@contextmanager
def blaming(what: str) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # tokenizers raises a bare Exception, and a panic is not even that
        raise UserError(f"data.tokenizer: {what}: {error}") from None


def unconverted(name: str, folder: Path) -> UserError:
    """Those files do not say how text is split into words, which only the tokenizer's class knows."""
    kind = next((kind for file, kind in OLDER.items() if (folder / file).exists()), None)
    is_described = (folder / "tokenizer_config.json").exists() or (folder / "config.json").exists()
    if not kind and not is_described:
        return UserError(f"data.tokenizer: {name} has no tokenizer.json")
    loader = "AutoTokenizer" if is_described else f"{kind}Tokenizer"
    code = f"import sys, transformers; transformers.{loader}.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])"
    command = shlex.join(["python", "-c", code, str(folder) if Path(name).exists() else name, "converted"])
    return UserError(
        f"data.tokenizer: {name} has no tokenizer.json. Convert it, and then use data.tokenizer=converted:\n"
        f"  pip install 'transformers>=5' sentencepiece protobuf\n  {command}"
        + ("" if is_described else f"\nThat takes it to be of {kind}'s kind; name another class if it is not.")
    )


def _object_in(path: Path) -> dict[str, Any]:
    with blaming(f"{path} is not a JSON object"):
        return dict(json.loads(path.read_bytes()).items()) if path.exists() else {}


def _add(inner: tokenizers.Tokenizer, token: Any, **flags: bool) -> None:
    """Only a token that is missing, so that a tokenizer whose files agree keeps its fingerprint."""
    given = token if isinstance(token, dict) else {"content": token}
    if not isinstance(given["content"], str):
        raise TypeError(f"{token!r} is not a token")
    if inner.token_to_id(given["content"]) is None:
        flags = {flag: bool(given[flag]) for flag in _FLAGS if flag in given} | flags
        inner.add_tokens([tokenizers.AddedToken(given["content"], **flags)])


def _apply(settings: dict[str, Any], added: dict[str, Any], inner: tokenizers.Tokenizer) -> None:
    listed = {int(number): token for number, token in (settings.get("added_tokens_decoder") or {}).items()}
    listed = listed or {int(number): token for token, number in added.items()}
    for number in sorted(listed):
        _add(inner, listed[number])
    more = settings.get("additional_special_tokens") or settings.get("extra_special_tokens") or []
    named = [settings[key] for key in _NAMED if settings.get(key)]
    for token in (*named, *(more.values() if isinstance(more, dict) else more)):
        _add(inner, token, special=True)
    if isinstance(inner.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel) and _has_class(settings):
        inner.pre_tokenizer.add_prefix_space = bool(
            settings.get("add_prefix_space", inner.pre_tokenizer.add_prefix_space)
        )
    if isinstance(inner.normalizer, tokenizers.normalizers.BertNormalizer) and _has_class(settings):
        inner.normalizer.lowercase = bool(settings.get("do_lower_case", inner.normalizer.lowercase))


def _has_class(settings: dict[str, Any]) -> bool:
    """The general class takes a tokenizer.json as it is. A model's own sets it up again from the settings."""
    return settings.get("tokenizer_class") not in ("PreTrainedTokenizerFast", "TokenizersBackend")


def settings_in(folder: Path, inner: tokenizers.Tokenizer) -> dict[str, Any]:
    """Its tokenizer_config.json, which is also applied to `inner`."""
    settings = _object_in(folder / "tokenizer_config.json")
    special, added = (_object_in(folder / name) for name in OTHERS)
    settings = special | settings if "added_tokens_decoder" in settings else settings | special
    with blaming(f"the settings beside {folder / 'tokenizer.json'} cannot be used"):
        _apply(settings, added, inner)
    return settings
