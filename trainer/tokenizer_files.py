"""The files beside a tokenizer.json, which change what `transformers` makes of it."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tokenizers

from .errors import UserError

TOKENIZER_JSON = "tokenizer.json"
CONFIG_JSON = "tokenizer_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
_SPECIAL_TOKENS_JSON = "special_tokens_map.json"
_ADDED_TOKENS_JSON = "added_tokens.json"
TOKEN_LISTS = (_SPECIAL_TOKENS_JSON, _ADDED_TOKENS_JSON)
# The files of formats from before tokenizer.json, and the class of `transformers` that usually reads each.
LEGACY_FILES = {
    "vocab.json": "GPT2",
    "merges.txt": "GPT2",
    "tokenizer.model": "Llama",
    "spiece.model": "T5",
    "vocab.txt": "Bert",
}
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_GENERAL_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")


@contextmanager
def explaining_errors(problem: str) -> Iterator[None]:
    """Turns whatever the `tokenizers` library raises into a message about data.tokenizer."""
    try:
        yield
    except (UserError, MemoryError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # it raises a bare Exception, and a panic is not even that
        raise UserError(f"data.tokenizer: {problem}: {error}") from None


def no_tokenizer_json_error(name: str, folder: Path) -> UserError:
    """The error for a folder without a tokenizer.json, with a command that converts any legacy files in it.

    Those are not read here, since they do not say how text is split into words. Only the tokenizer's class knows that.
    """
    kind = next((kind for file, kind in LEGACY_FILES.items() if (folder / file).exists()), None)
    names_its_class = (folder / CONFIG_JSON).exists() or (folder / "config.json").exists()
    if not kind and not names_its_class:
        return UserError(f"data.tokenizer: {name} has no tokenizer.json")

    loader = "AutoTokenizer" if names_its_class else f"{kind}Tokenizer"
    code = f"import sys, transformers; transformers.{loader}.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])"
    source = str(folder) if Path(name).exists() else name
    command = shlex.join(["python", "-c", code, source, "converted"])
    message = (
        f"data.tokenizer: {name} has no tokenizer.json. Convert it, and then use data.tokenizer=converted:\n"
        f"  pip install 'transformers>=5' sentencepiece protobuf\n  {command}"
    )
    if not names_its_class:
        message += f"\nThat takes it to be of {kind}'s kind; name another class if it is not."
    return UserError(message)


def apply_settings(folder: Path, inner: tokenizers.Tokenizer) -> dict[str, Any]:
    """Change `inner` as `transformers` would for the files in its folder, and return the settings in them."""
    config = _read_object(folder / CONFIG_JSON)
    special_tokens = _read_object(folder / _SPECIAL_TOKENS_JSON)
    added_tokens = _read_object(folder / _ADDED_TOKENS_JSON)
    config_wins = "added_tokens_decoder" in config  # which only the newer form has
    settings = special_tokens | config if config_wins else config | special_tokens

    with explaining_errors(f"the settings beside {folder / TOKENIZER_JSON} cannot be used"):
        _add_listed_tokens(inner, settings, added_tokens)
        _add_special_tokens(inner, settings)
        # The general class takes a tokenizer.json as it is. A model's own class sets it up again from the settings.
        if settings.get("tokenizer_class") not in _GENERAL_CLASSES:
            _apply_class_options(inner, settings)
    return settings


def _read_object(path: Path) -> dict[str, Any]:
    """The JSON object in a file, or an empty one if there is no such file."""
    with explaining_errors(f"{path} is not a JSON object"):
        if not path.exists():
            return {}
        return dict(json.loads(path.read_bytes()).items())


def _add_listed_tokens(inner: tokenizers.Tokenizer, settings: dict[str, Any], added_tokens: dict[str, Any]) -> None:
    if listed := settings.get("added_tokens_decoder"):
        token_by_id = {int(token_id): token for token_id, token in listed.items()}
    else:
        token_by_id = {int(token_id): token for token, token_id in added_tokens.items()}
    for token_id in sorted(token_by_id):
        _add_if_missing(inner, token_by_id[token_id])


def _add_special_tokens(inner: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    named = [settings[key] for key in _NAMED_TOKENS if settings.get(key)]
    others = settings.get("additional_special_tokens") or settings.get("extra_special_tokens") or []
    if isinstance(others, dict):
        others = others.values()
    for token in (*named, *others):
        _add_if_missing(inner, token, special=True)


def _add_if_missing(inner: tokenizers.Tokenizer, token: Any, **forced_flags: bool) -> None:
    """Add a token, given as text or as an object. A known one is left as it is, which keeps the fingerprint."""
    entry = token if isinstance(token, dict) else {"content": token}
    if not isinstance(entry["content"], str):
        raise TypeError(f"{token!r} is not a token")
    if inner.token_to_id(entry["content"]) is None:
        flags = {flag: bool(entry[flag]) for flag in _TOKEN_FLAGS if flag in entry} | forced_flags
        inner.add_tokens([tokenizers.AddedToken(entry["content"], **flags)])


def _apply_class_options(inner: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    if isinstance(inner.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel) and "add_prefix_space" in settings:
        inner.pre_tokenizer.add_prefix_space = bool(settings["add_prefix_space"])
    if isinstance(inner.normalizer, tokenizers.normalizers.BertNormalizer) and "do_lower_case" in settings:
        inner.normalizer.lowercase = bool(settings["do_lower_case"])
