"""Reads a loss curve from a CSV or JSON Lines file, whoever wrote it."""

import csv
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...trainer.errors import UserError

# What a column may be called, best first, once its case and punctuation are gone.
_NAMES = {
    "step": (
        "step",
        "globalstep",
        "trainglobalstep",
        "trainerglobalstep",
        "trainstep",
        "steps",
        "iter",
        "iteration",
        "wandbstep",
    ),
    "loss": ("trainloss", "trainingloss", "losstrain", "loss", "lmloss", "trainceloss", "celoss"),
    "grad-norm": ("traingradnorm", "gradnorm", "gradientnorm", "gnorm", "norm"),
}
_HINTS = {"step": "step", "loss": "loss", "grad-norm": "grad.*norm"}
_OTHER = re.compile(r"(?<![a-z])(val|valid|validation|eval|test|scale|z)(?![a-z])|__m(in|ax)$")
_ABSENT = ("", "na", "n/a", "#n/a", "null", "none")


class Sample(NamedTuple):
    step: int
    loss: float
    grad_norm: float | None


def _records(path: Path, encoding: str) -> Iterator[tuple[int, dict[str, Any]]]:
    try:
        lines = path.read_text(encoding=encoding).split("\n")
    except (UnicodeError, LookupError) as error:
        raise UserError(f"{path} is not {encoding} text ({error}); name its encoding with --encoding") from None
    first = next((line for line in lines if line.strip(" \t,;")), "")
    if not first.lstrip().startswith("{"):
        skipped = lines.index(first) if first else 0
        reader = csv.DictReader(lines[skipped:], delimiter=max(",;\t|", key=first.count), skipinitialspace=True)
        try:
            for row in reader:
                if any(row.pop(None, ())):
                    raise UserError(
                        f"{path}, line {skipped + reader.line_num}: more cells than the header {first[:40]!r} has; "
                        "the first line must name the columns, or be a JSON object"
                    )
                if len(set(reader.fieldnames or ())) < len(reader.fieldnames or ()) - (reader.fieldnames or []).count(
                    ""
                ):
                    raise UserError(f"{path}: the header names a column twice")
                yield skipped + reader.line_num, row
        except csv.Error as error:
            raise UserError(f"{path}, line {skipped + reader.line_num}: {error}") from None
        return
    for number, line in enumerate(lines, 1):
        try:
            record = json.loads(line) if line.strip() else {}
        except ValueError:
            if number == len(lines):  # torn by a kill
                return
            record = None
        if not isinstance(record, dict):
            raise UserError(f"{path}, line {number} is not a JSON object")
        yield number, record


def _column(role: str, asked: str | None, columns: list[str], path: Path) -> str | None:
    if asked is not None:
        found = [name for name in columns if name.strip() == asked.strip()]
    else:
        # A W&B chart export calls a column "run name - metric".
        metric = {name: name.rpartition(" - ")[2].strip().lower() for name in columns}
        usable = {name: text for name, text in metric.items() if not _OTHER.search(text)}
        # W&B's own `_step` counts calls to log, so any other step column is better.
        usable = {name: "wandb step" if text == "_step" else text for name, text in usable.items()}
        exact = ([n for n, text in usable.items() if re.sub(r"[^a-z]", "", text) == known] for known in _NAMES[role])
        found = next(filter(None, exact), [n for n, text in usable.items() if re.search(_HINTS[role], text)])
        if not found and role != "loss":
            return None
    if len(found) != 1:
        raise UserError(f"{path}: name the column with --{role}; its first line has {columns[:30]}")
    return found[0]


def read_curve(path: Path, step: str | None, loss: str | None, grad_norm: str | None, encoding: str) -> list[Sample]:
    """The rows that have a loss, in the file's order. With no step column, they count from 1."""
    records = list(_records(path, encoding))
    columns = list(dict.fromkeys(name for _, row in records for name in row))
    if not columns:
        raise UserError(f"{path} has no rows")
    roles = (("step", step), ("loss", loss), ("grad-norm", grad_norm))
    names = [_column(role, asked, columns, path) for role, asked in roles]
    samples: list[Sample] = []
    for number, row in records:
        values: list[float | None] = []
        for name in names:
            cell = str(row.get(name or "\0")).strip()
            try:
                values.append(None if cell.lower() in _ABSENT else float(cell))
            except ValueError:
                raise UserError(f"{path}, line {number}: {name} is {cell[:40]!r}; write numbers as 1234.5") from None
        at, value, norm = values
        if value is None:
            continue
        if names[0] and (at is None or not math.isfinite(at) or at % 1):
            raise UserError(f"{path}, line {number}: a loss without a whole number in {names[0]}")
        samples.append(Sample(len(samples) + 1 if at is None else int(at), value, norm))
    if not samples:
        raise UserError(f"{path}: column {names[1]} has no values")
    return samples[::-1] if samples == sorted(samples, reverse=True) else samples
