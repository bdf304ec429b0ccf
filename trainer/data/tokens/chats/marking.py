"""A conversation to token ids, each marked with whether it is scored.

Control tokens must come from the template alone. So their spellings in a message are hidden while it is rendered. What
is left is the template's own, and gets a second spelling that no text may hold. Only that is read as the token.
"""

import copy
import hashlib
import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers

from ....errors import UserError
from ....tokenizer import LibraryTokenizer, Tokenizer
from ...sources.readers.conversations import Conversation, Message
from . import templates

# A stored id has two marks above it: that the token is scored, and that it begins a conversation.
SCORED, FIRST = 1 << 31, 1 << 30
ID = FIRST - 1

# Unicode keeps these noncharacters for a program's own use.
_HIDDEN, _CONTROL, _CLOSE, _PROBE = "\ufdd0", "\ufdd1", "\ufdd2", "\ufdd3"
_BAD_CHARACTER = re.compile(f"[\ud800-\udfff{_HIDDEN}-{_PROBE}]")
_A_HIDDEN = re.compile(f"{_HIDDEN}(\\d+){_CLOSE}")
_TURN_END = re.compile(f"\\s*{_CONTROL}(\\d+){_CLOSE}")
_OR_ELSE = "remove that from the data, or give another data.chat_template"


def _with_parsed_arguments(message: Message) -> Message:
    """OpenAI's form has a tool call's arguments as JSON text, which a template would quote a second time."""
    message = copy.deepcopy(message) if "tool_calls" in message else message
    for call in message["tool_calls"] if isinstance(message.get("tool_calls"), list) else ():
        with suppress(AttributeError, KeyError, TypeError, ValueError):
            function = call.get("function", call)
            function["arguments"] = json.loads(function["arguments"])
    return message


class HoldsChatsError(Exception):
    """A source that was being read as text has turned out to hold conversations."""


class ChatTokenizer:
    """It stands in for the tokenizer while a source of conversations is stored."""

    vocab_size = 2**32  # with the marks
    unknown = None

    def __init__(self, tokenizer: Tokenizer, template: str | None = None, start_token: str | None = None) -> None:
        self.name, self.end, self._tokenizer, self._start_token = tokenizer.name, tokenizer.end, tokenizer, start_token
        self.template = templates.chosen(template, tokenizer, start_token)
        self.fingerprint = hashlib.sha256(f"chat {tokenizer.fingerprint}{self.template}".encode()).hexdigest()

    @cached_property
    def _library(self) -> LibraryTokenizer:
        return self._tokenizer.standard()

    @cached_property
    def _controls(self) -> dict[int, Any]:
        """The special tokens, and any other added token that the template spells, such as <think>."""

        def is_markup(spelling: str) -> bool:
            return spelling in self.template and bool(re.search(r"[^\w\s]", spelling))

        added = self._library.inner.get_added_tokens_decoder()
        return {number: token for number, token in added.items() if token.special or is_markup(token.content)}

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {token.content: number for number, token in self._controls.items()}

    @cached_property
    def _spellings(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))))

    @cached_property
    def _respelled(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """A copy that knows control tokens only by their second spellings, and what its ids for those stand for."""
        described = json.loads(self._library.inner.to_str()) | {"post_processor": None}
        for token in described["added_tokens"]:
            token["special"] = token["id"] in self._controls
        inner = tokenizers.Tokenizer.from_str(json.dumps(described))
        inner.encode_special_tokens = True
        seconds = {
            number: tokenizers.AddedToken(
                f"{_CONTROL}{number}{_CLOSE}", lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
            )
            for number, token in self._controls.items()
        }
        inner.add_tokens(list(seconds.values()))
        return inner, {inner.token_to_id(token.content) or 0: number for number, token in seconds.items()}

    def _hide(self, value: Any, of_assistant: bool, lenient: bool) -> Any:
        """The assistant may write markup that is not special, as around its reasoning."""

        def hidden(found: re.Match[str]) -> str:
            number = self._ids[found[0]]
            return found[0] if of_assistant and not self._controls[number].special else f"{_HIDDEN}{number}{_CLOSE}"

        if isinstance(value, list):
            return [self._hide(one, of_assistant, lenient) for one in value]
        if isinstance(value, dict):
            return dict(self._hide([list(pair) for pair in value.items()], of_assistant, lenient))
        if not isinstance(value, str):
            return value
        if not lenient and (bad := _BAD_CHARACTER.search(value)):
            raise ValueError(f"U+{ord(bad[0]):04X} is no character; repair it, or use data.bad_characters=replace")
        return self._spellings.sub(hidden, _BAD_CHARACTER.sub("\ufffd", value))

    def _rendered(self, messages: list[Message], tools: Any, asking: bool = False) -> str:
        names = {key: value for key, value in self._library.settings.items() if key.endswith("_token")}
        names |= {"bos_token": self._start_token} if self._start_token else {}
        template = templates.compiled(self.template)
        try:
            text = template.render(messages=messages, tools=tools, add_generation_prompt=asking, **names)
        except Exception as error:  # whatever the template's own code raises
            raise ValueError(f"the chat template refuses it: {error}") from None
        text = self._spellings.sub(lambda found: f"{_CONTROL}{self._ids[found[0]]}{_CLOSE}", text)
        return _A_HIDDEN.sub(lambda found: self._controls[int(found[1])].content, text)

    def _around(self, messages: list[Message], tools: Any, index: int) -> tuple[str, int, str]:
        """The text before that answer, the token that ends it, and the text after that."""
        probe = {"role": "assistant", "content": _PROBE}
        before, _, after = self._rendered([*messages[:index], probe, *messages[index + 1 :]], tools).partition(_PROBE)
        if not (end := _TURN_END.match(after)):
            raise ValueError(
                "the chat template does not end the answer with a special token of the tokenizer, so the model would "
                "not learn to stop; give a data.chat_template that does, as with {{ eos_token }}"
            )
        return before, int(end[1]), after[end.end() :]

    def _span(self, messages: list[Message], tools: Any, index: int, whole: str) -> tuple[int, int]:
        """The characters of that answer: all that the model would write when asked, up to its end token."""
        before, _, after = self._around(messages, tools, index)
        if not whole.endswith(after):
            raise ValueError(f"the chat template leaves it unclear where message {index + 1} ends")
        can_ask = index and "add_generation_prompt" in self.template
        if not (can_ask and whole.startswith(asked := self._rendered(messages[:index], tools, asking=True))):
            asked = os.path.commonprefix([whole, before])  # noqa: RUF071
        return len(asked), len(whole) - len(after)

    def _tokens(self, text: str, spans: Sequence[tuple[int, int]] = ()) -> np.ndarray:
        inner, controls = self._respelled
        encoded, scored = inner.encode(text, add_special_tokens=False), np.zeros(len(text) + 1, bool)
        for start, stop in spans:
            scored[start + 1 : stop + 1] = True
        tokens = []
        for token, (_, stop) in zip(encoded.ids, encoded.offsets, strict=True):
            if token in controls:  # which may have swallowed the spaces around it
                stop = len(text[:stop].rstrip()) if self._controls[controls[token]].rstrip else stop
            own = [controls[token]] if token in controls else self._library.as_text(token)
            tokens += [one | SCORED for one in own] if scored[stop] else own
        return np.array(tokens, np.uint32)

    def _hidden(self, chat: Conversation, lenient: bool) -> tuple[list[Message], Any]:
        messages = list(map(_with_parsed_arguments, chat.messages)) if "tojson" in self.template else chat.messages
        messages = [self._hide(one, one["role"] == "assistant", lenient) for one in messages]
        return messages, self._hide(chat.tools, False, lenient)

    def _require_all_shown(self, messages: list[Message], tools: Any) -> None:
        """An answer must not be learned without what it answers."""
        used = {key for message in messages for key in message} | ({"tools"} if tools else set())
        for key in ("tools", "tool_calls", "reasoning_content"):
            if key in used and key not in self.template:
                raise ValueError(f"the chat template leaves out its {key}; {_OR_ELSE}")
        probes = {at: f"{_PROBE}{at}{_CLOSE}" for at, one in enumerate(messages) if one["content"].strip()}
        probed = [one | {"content": probes.get(at, "")} for at, one in enumerate(messages)]
        shown = self._rendered(probed, tools)
        for at in (at for at, probe in probes.items() if probe not in shown):
            raise ValueError(
                f"the chat template leaves out message {at + 1}, of the {messages[at]['role']}; {_OR_ELSE}"
            )

    def marked(self, chat: Conversation, lenient: bool = False) -> np.ndarray:
        try:
            messages, tools = self._hidden(chat, lenient)
            self._require_all_shown(messages, tools)
            whole = self._rendered(messages, tools)
            ids = self._tokens(whole, [self._span(messages, tools, index, whole) for index in chat.scored])
        except (ValueError, RecursionError) as error:
            raise UserError(f"{chat.place}: {error}") from None
        ids[0] = ids[0] & ID | FIRST
        return ids

    def prompt(self, messages: list[Message]) -> list[int]:
        """Up to where the assistant's answer begins."""
        try:
            hidden, _ = self._hidden(Conversation(messages, []), lenient=True)
            if "add_generation_prompt" not in self.template:
                return self._tokens(self._around(hidden, None, len(hidden))[0]).tolist()
            return self._tokens(self._rendered(hidden, None, asking=True)).tolist()
        except ValueError as error:
            raise UserError(f"the prompt: {error}") from None

    @property
    def turn_end(self) -> int:
        try:
            return self._around([{"role": "user", "content": "?"}], None, 1)[1]
        except ValueError:
            return self.end

    def encode_each(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Conversations reach the pass as ids, with no text beside them."""
        return [np.empty(0, np.uint32) for _ in texts]
