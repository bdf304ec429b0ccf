"""A row of messages, or of a prompt and its completion, to a conversation. What is wrong is named with its place."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ....errors import UserError
from .columns import count_characters, named
from .text import LONGEST_DOCUMENT, too_long

Message = dict[str, Any]
_LISTS = ("messages", "conversations", "conversation")
_ROLES = {role: role for role in ("system", "user", "assistant", "tool", "ipython")}
_ROLES |= {"human": "user", "gpt": "assistant", "developer": "system"}  # ShareGPT's, and OpenAI's
_MOST_MESSAGES = 1000  # each answer is found by rendering the conversation again
BESIDE = ("system", "system_prompt", "tools", "label")  # columns that may go with the messages


class Conversation(NamedTuple):
    messages: list[Message]
    scored: list[int]  # which of them
    tools: list[Any] | None = None
    place: str = "the prompt"


def _unquoted(cell: Any) -> Any:
    """CSV, and some Parquet files, hold a list as JSON text."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell


def without_nulls(value: Any) -> Any:
    """Arrow gives each object every key that any has, even in a tool call's arguments."""
    if isinstance(value, dict):
        return {key: without_nulls(one) for key, one in value.items() if one is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def is_messages(cell: Any) -> bool:
    first = cell[0] if isinstance(cell := _unquoted(cell), list) and cell else None
    return isinstance(first, dict) and not first.keys().isdisjoint(("role", "from"))


def chat_columns(sample: Sequence[Mapping[str, Any]], wanted: str | None, place: str) -> list[str]:
    """That of the messages, or those of the prompt and the completion. None if the table holds no conversations."""
    names = list(dict.fromkeys(name for row in sample for name in row))
    for name in (name for usual in ([wanted] if wanted else _LISTS) for name in named(names, usual)):
        if any(is_messages(row.get(name)) for row in sample):
            return [name]
        if any(str(row.get(name)).startswith(("[{'role'", "[{'content'", "[{'from'")) for row in sample):
            raise UserError(f"{place}: column {name!r} holds messages as Python prints them; save it as JSON Lines")
    pair = [*named(names, "prompt")[:1], *named(names, "completion")[:1]]
    return pair if len(pair) == 2 and not wanted else []


def _content(content: Any) -> str:
    is_parts = isinstance(content, list) and all(isinstance(part, dict) for part in content)
    if is_parts and all(part.get("type") == "text" and isinstance(part.get("text"), str) for part in content):
        return "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError("has no content" if content is None else "has content that is not text")
    return content


def _message(given: Any) -> Message:
    if not isinstance(given, dict):
        raise ValueError("is not an object with a role and content")
    message = {key: value for key, value in given.items() if value is not None and value != []}
    role = message.pop("role", None) or message.pop("from", None)
    if not isinstance(role, str) or role.strip().lower() not in _ROLES:
        raise ValueError(f"has the role {str(role)[:40]!r}, and not system, user, assistant or tool")
    if message.get("weight", 1) not in (0, 1):
        raise ValueError("has a weight other than 0 or 1")
    content = message.pop("content", message.pop("value", "" if "tool_calls" in message else None))
    return {"role": _ROLES[role.strip().lower()], "content": _content(content), **message}


def _messages(cell: Any, column: str, role: str | None, place: str) -> list[Message]:
    """`role` is that of a cell of plain text, where one is allowed."""
    if role and isinstance(cell, str) and not is_messages(cell):
        cell = [{"role": role, "content": cell}] if cell.strip() else None
    if not (cell := _unquoted(cell)) or not isinstance(cell, list):
        raise UserError(f"{place}: {column!r} holds no {'text' if role else 'list of messages'}; repair or delete it")
    found = []
    for number, given in enumerate(cell, 1):
        try:
            found.append(_message(given))
        except ValueError as error:
            raise UserError(f"{place}: message {number} of {column!r} {error}; repair or delete the row") from None
    return found


def conversation(row: Mapping[str, Any], columns: Sequence[str], place: str) -> Conversation:
    roles = ("user", "assistant") if len(columns) > 1 else (None,)
    *given, last = (_messages(row.get(name), name, role, place) for name, role in zip(columns, roles, strict=True))
    messages = [*(given[0] if given else ()), *last]
    if row.get("label") is False:
        raise UserError(f"{place} is labelled false, as a bad answer is in preference data; leave such rows out")
    if (
        isinstance(system := row.get("system") or row.get("system_prompt"), str)
        and system
        and messages[0]["role"] != "system"
    ):
        messages.insert(0, {"role": "system", "content": system})
    if len(messages) > _MOST_MESSAGES:
        raise UserError(f"{place} has {len(messages):,} messages, and the limit is {_MOST_MESSAGES:,}; split it")
    if count_characters(messages) > LONGEST_DOCUMENT:
        raise too_long(place)
    answers = [at for at in range(len(messages) - len(last), len(messages)) if messages[at]["role"] == "assistant"]
    if not (scored := [at for at in answers if messages[at].get("weight", 1)]):
        raise UserError(f"{place} has no message of the assistant to learn from; repair or delete it")
    if not isinstance(tools := _unquoted(row.get("tools")) or None, list | None):
        raise UserError(f"{place}: 'tools' is not a list; repair it")
    return Conversation(messages, scored, tools, place)
