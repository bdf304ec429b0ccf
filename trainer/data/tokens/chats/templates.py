"""Chat templates, rendered in Jinja's sandbox with the names and filters that `transformers` gives them."""

import json
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from ....errors import UserError
from ....tokenizer import Tokenizer

_DEFAULT = (
    "{% for message in messages %}{{ message.role }}:\n{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
_TODAY = datetime(2025, 1, 1)  # some templates print the date, and a run's tokens must not change overnight
_LONGEST = 2**18  # bytes


class _Generation(jinja2.ext.Extension):
    """Passes over the tag with which some templates mark the assistant's text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _as_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(maxsize=4)
def compiled(text: str) -> jinja2.Template:
    extensions = [_Generation, jinja2.ext.loopcontrols]
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    sandbox.filters["tojson"] = _as_json
    try:
        return sandbox.from_string(text, {"raise_exception": _refuse, "strftime_now": _TODAY.strftime})
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"the chat template is not Jinja: line {error.lineno}: {error.message}") from None


def template_text(given: str | None) -> str | None:
    """The text of the file that data.chat_template names. A run keeps that, so the file may go."""
    if given is None or "{%" in given or "{{" in given:
        return given
    if not (path := Path(given).expanduser()).is_file() or path.stat().st_size > _LONGEST:
        raise UserError(f"data.chat_template: {given} is not a Jinja file of up to {_LONGEST // 1024} kB")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeError:
        raise UserError(f"data.chat_template: {given} is not UTF-8 text") from None
    if path.suffix == ".json" or "messages" not in text or "{%" not in text:
        raise UserError(f"data.chat_template: {given} is not a Jinja template that loops over `messages`")
    compiled(text)
    return text


def own(tokenizer: Tokenizer) -> str | None:
    """A tokenizer may have several, by name."""
    found = getattr(tokenizer, "settings", {}).get("chat_template")
    if isinstance(found, list):
        found = next((one["template"] for one in found if one["name"] == "default"), None)
    return found


def chosen(given: str | None, tokenizer: Tokenizer, start_token: str | None) -> str:
    return given or own(tokenizer) or ("{{ bos_token }}" if start_token else "") + _DEFAULT
