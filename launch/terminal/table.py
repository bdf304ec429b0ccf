"""Aligned columns for the terminal."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence

_LINE_WIDTH = 110
_LABEL_WIDTH = 15


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The first column is flush left and the others flush right."""
    lines = [header, *rows]
    first_width, *other_widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join(
        "  ".join([first.ljust(first_width), *map(str.rjust, others, other_widths)]).rstrip()
        for first, *others in lines
    )


def labelled(values: Mapping[str, str]) -> str:
    """A line for each label and its value, with the values aligned."""
    width = max(map(len, values), default=0)
    return "\n".join(f"{label:{width}}  {value}" for label, value in values.items())


def with_reasons(rows: Iterable[Sequence[str]]) -> str:
    """Lay out rows of a label, a value and a reason. The reason stands under the value, and both are wrapped."""
    value_indent = " " * _LABEL_WIDTH
    reason_indent = value_indent + "  "
    lines = []
    for label, value, reason in rows:
        lines += textwrap.wrap(f"{label:<{_LABEL_WIDTH}}{value}", _LINE_WIDTH, subsequent_indent=value_indent)
        lines += textwrap.wrap(reason, _LINE_WIDTH, initial_indent=reason_indent, subsequent_indent=reason_indent)
    return "\n".join(lines)
