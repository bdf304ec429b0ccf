"""The checks that an export is the model that was trained. It is not kept unless they pass."""

import gc
import importlib.util
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from ....model.adopted import of_transformers
from ....model.llama import Rows
from ....model.shape import Shape
from ....trainer.build import meta_model
from ....trainer.checkpoint import Checkpoint
from ....trainer.checkpoint.weights import load_trained
from ....trainer.data.tokens.chats.marking import ChatTokenizer
from ....trainer.errors import RunError, UserError
from ....trainer.run.folder import RunFolder
from ....trainer.tokenizer import LibraryTokenizer, start_ids
from ...terminal.output import format_bytes
from .other_families import logits_of_module

_PROBE = (
    "In 2001, Zoë's 12,345 herons weren't here.  THEY'RE at https://example.org/a_b?\n\n"
    "def f(x):\n\treturn x**2  # 3.14159\n    日本語, русский; 🙂 "
)
_DECOMPOSED = "Zoe\u0308"  # which a tokenizer that normalizes text reads as another
_CHAT = [{"role": "user", "content": "What is 2 + 2?"}]
_MOST_POSITIONS = 256
# The root mean square of the logits' differences, over that of the logits themselves. All are compared in fp32.
_TOLERANCES = {"fp32": 2e-4, "fp16": 0.02, "bf16": 0.1}
_BYTES_PER_PARAMETER = 6  # one model at a time in fp32, and room to load it


def probe_text(tokenizer: LibraryTokenizer, is_from_scratch: bool) -> str:
    """Text that has many kinds of character, and every word of the vocabulary.

    An open model's tokenizer may be normalized by its class in transformers, and was so before the run too.
    """
    ids = sorted(tokenizer.inner.get_vocab(with_added_tokens=False).values())
    words = tokenizer.inner.decode_batch([[token_id] for token_id in ids], skip_special_tokens=True)
    text = unicodedata.normalize("NFC", _PROBE + " ".join(words).replace("\ufffd", "").replace("\0", ""))
    for spelling in tokenizer.special_tokens:
        text = text.replace(spelling, "")
    return text + _DECOMPOSED if is_from_scratch else text


def require_every_weight(checkpoint: Checkpoint, parts: dict[str, Rows], shape: Shape) -> None:
    """Refuse unless each row of each stored weight goes into the export, but for the rows that no token has."""
    exported: dict[str, int] = defaultdict(int)
    for part in parts.values():
        exported[part.ours] += len(part.rows)
    stored = {
        name.removeprefix("model/"): size[0] for name, size in checkpoint.shapes().items() if name.startswith("model/")
    }
    lost = [
        name
        for name, rows in stored.items()
        if exported[name] != rows and not _is_vocabulary(name, rows, exported, shape)
    ]
    if lost:
        raise UserError(
            f"this model cannot be exported: transformers' has no place for {len(lost)} of its weights, such as "
            f"{lost[0]}. The layout is in model/llama.py"
        )


def _is_vocabulary(name: str, rows: int, exported: dict[str, int], shape: Shape) -> bool:
    return name in ("embedding", "head") and rows == shape.padded_vocab and exported[name] > 0


def why_not_comparable(shape: Shape) -> str | None:
    if importlib.util.find_spec("transformers") is None:
        return "transformers is not installed"
    needed = _BYTES_PER_PARAMETER * shape.parameters
    if needed > psutil.virtual_memory().available:
        return f"that needs {format_bytes(needed)} of free memory"
    return None


@contextmanager
def _transformers() -> Iterator[Any]:
    """The library, with no progress bars or notes of its own. Whatever it raises fails the check."""
    with of_transformers.library() as transformers:
        try:
            yield transformers
        except (RunError, UserError):
            raise
        except Exception as error:
            raise _failure(f"transformers cannot load it ({type(error).__name__}: {error})") from None


def _failure(cause: str) -> RunError:
    return RunError(f"the export is not the model that was trained, so nothing was written: {cause}")


def _require_same_ids(theirs: list[int], ours: list[int], tokenizer: LibraryTokenizer, what: str) -> None:
    if theirs == ours:
        return
    first = next((at for at, pair in enumerate(zip(theirs, ours, strict=False)) if pair[0] != pair[1]), len(ours))
    near = slice(max(0, first - 2), first + 4)
    raise _failure(
        f"in {what}, near {tokenizer.inner.decode(ours[near], skip_special_tokens=False)!r}, transformers makes the "
        f"ids {theirs[near]}, and training made {ours[near]}"
    )


def _compare_tokens(out: Path, run: RunFolder, template: str | None, text: str) -> list[int]:
    """Return the ids of the text."""
    tokenizer = run.tokenizer().standard()
    start_token = run.config().data.start_token
    ours = tokenizer.encode(text).tolist()
    with _transformers() as transformers:
        theirs = transformers.AutoTokenizer.from_pretrained(out, trust_remote_code=False)
        _require_same_ids(theirs(text, add_special_tokens=False).input_ids, ours, tokenizer, "a probe text")
        if start_token:
            expected = [tokenizer.control(start_token), *tokenizer.encode("a").tolist()]
            _require_same_ids(theirs("a").input_ids[: len(expected)], expected, tokenizer, "the start of a text")
        is_comparable = template and "add_generation_prompt" in template and "strftime_now" not in template
        if is_comparable and run.corpus().has_rendered_chats:
            with suppress(UserError):  # the template may want another kind of conversation
                prompt = ChatTokenizer(tokenizer, template, start_token).prompt(_CHAT)
                rendered = theirs.apply_chat_template(_CHAT, add_generation_prompt=True, return_dict=False)
                _require_same_ids(rendered, prompt, tokenizer, "a conversation")
    return [*start_ids(tokenizer, start_token), *ours]


def _their_logits(out: Path, tokens: torch.Tensor) -> torch.Tensor:
    with _transformers() as transformers:
        model, loading = transformers.AutoModelForCausalLM.from_pretrained(
            out, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
        for kind in ("missing_keys", "unexpected_keys"):
            if loading[kind]:
                raise _failure(f"transformers has {kind.replace('_', ' ')}, such as {min(loading[kind])}")
        return torch.as_tensor(model(tokens).logits)


def _our_logits(checkpoint: Checkpoint, shape: Shape, tokens: torch.Tensor) -> torch.Tensor:
    model = meta_model(shape).allocated(torch.device("cpu"))
    load_trained(checkpoint, model)
    return torch.as_tensor(model(tokens))


@torch.no_grad()
def compare_with_transformers(
    out: Path, run: RunFolder, checkpoint: Checkpoint, template: str | None, text: str, dtype: str
) -> dict[str, Any]:
    """Load the export as its users will, and raise a RunError unless it has our token ids and logits on `text`."""
    shape = run.config().model
    ids = _compare_tokens(out, run, template, text)
    tokens = torch.tensor([ids[: min(_MOST_POSITIONS, shape.max_context)]])
    theirs = logits_of_module(out, tokens) if shape.module else _their_logits(out, tokens)  # [1, T, V]
    gc.collect()
    ours = _our_logits(checkpoint, shape, tokens)[..., : theirs.shape[-1]]

    difference = ours - theirs
    error = float(difference.square().mean().sqrt() / ours.std(dim=-1).mean())
    if not error <= _TOLERANCES[dtype]:  # which a NaN is not
        cause = f"its logits in transformers differ from ours by {error:.2g} of their spread"
        if not ours.isfinite().all():
            cause = "the checkpoint's own logits are not finite; name an earlier one with --step"
        elif shape.module and dtype == "fp32":
            cause = f"the class, built anew with these weights, differs by {error:.2g} of the logits' spread. "
            cause += "Does it draw a buffer at random that has persistent=False?"
        elif dtype != "fp32":
            cause += "; try --dtype fp32"
        raise _failure(cause)
    return {"tokens": len(ids), "positions": tokens.shape[1], "largest_difference": float(difference.abs().max())}
