"""Reads a loss curve from a CSV, JSON or JSON Lines file, whoever wrote it."""

import csv
import json
import math
import re
from collections.abc import Iterator
from itertools import pairwise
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
_TENSORBOARD = ("Wall time", "Step", "Value")
_NEARLY_EMPTY = 0.1
_ROUNDS_TO_ZERO = 0.01  # a loss under this may truly be logged as 0.0 next
_ABSENT = ("", "na", "n/a", "#n/a", "null", "none")


class Sample(NamedTuple):
    step: int
    loss: float
    grad_norm: float | None


class _Curve(NamedTuple):
    samples: list[Sample]
    columns: dict[str, str | None]  # the file's name for the step, the loss and the gradient norm
    notes: list[str]


_Records = list[tuple[str, dict[str, Any]]]  # each row, with its place in the file


def read_records(path: Path, encoding: str) -> _Records:
    try:
        text = path.read_text(encoding=encoding)
    except (UnicodeError, LookupError) as error:
        raise UserError(f"{path} is not {encoding} text ({error}); name its encoding with --encoding") from None
    if re.match(r'\s*(\[\s*[\[\]{]|\{[ \t]*\n|\{.*"log_history")', text):
        return _json_records(path, text)
    return [(f"line {number}", row) for number, row in _line_records(path, text.split("\n"))]


def _json_records(path: Path, text: str) -> _Records:
    """An array of rows, TensorBoard's array of triples, or the trainer_state.json of transformers."""
    try:
        content = json.loads(text)
    except ValueError as error:
        raise UserError(f"{path} is not complete JSON: {error}") from None
    rows = content.get("log_history") if isinstance(content, dict) else content
    if not isinstance(rows, list):
        raise UserError(f"{path} is a JSON object with no log_history list; a curve has one object for each step")
    records = []
    for number, row in enumerate(rows, 1):
        if isinstance(row, list) and len(row) == len(_TENSORBOARD):
            row = dict(zip(_TENSORBOARD, row, strict=True))
        if not isinstance(row, dict):
            raise UserError(f"{path}, entry {number} is not a JSON object")
        records.append((f"entry {number}", row))
    return records


def _line_records(path: Path, lines: list[str]) -> Iterator[tuple[int, dict[str, Any]]]:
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


def _letters(name: str) -> str:
    return re.sub(r"[^a-z]", "", name.lower())


def cell_of(row: dict[str, Any], name: str | None) -> str | None:
    cell = str(row.get(name or "\0")).strip()
    return None if cell.lower() in _ABSENT else cell


def _candidates(role: str, columns: list[str]) -> list[list[str]]:
    """The columns that may have that role, in groups of equally good names, best first."""
    if role == "loss" and sorted(map(_letters, columns)) == sorted(map(_letters, _TENSORBOARD)):
        return [[name for name in columns if _letters(name) == "value"]]
    # A W&B chart export calls a column "run name - metric".
    metric = {name: name.rpartition(" - ")[2].strip().lower() for name in columns}
    # W&B's own `_step` counts calls to log, so any other step column is better.
    usable = {n: "wandb step" if text == "_step" else text for n, text in metric.items() if not _OTHER.search(text)}
    exact = [[name for name, text in usable.items() if _letters(text) == known] for known in _NAMES[role]]
    return [*exact, [name for name, text in usable.items() if re.search(_HINTS[role], text)]]


def _column(role: str, asked: str | None, columns: list[str], records: _Records, path: Path) -> tuple[str | None, str]:
    """The column, and a note or an empty string. One that is nearly empty gives way to a full one."""
    groups = [[n for n in columns if n.strip() == asked.strip()]] if asked is not None else _candidates(role, columns)
    filled = {name: sum(cell_of(row, name) is not None for _, row in records) for group in groups for name in group}
    if not filled and asked is None and role != "loss":
        return None, ""
    most = max(filled.values(), default=0)
    enough = max(min(2, most), _NEARLY_EMPTY * most)  # one value is a run's summary, however short the file
    found = next(filter(None, ([name for name in group if filled[name] >= enough] for group in groups)), [])
    if len(found) != 1:
        raise UserError(f"{path}: name the column with --{role}; it has {columns[:30]}")
    name, first = found[0], next(iter(filled))
    if filled[name] < _NEARLY_EMPTY * len(records):
        return name, f"Column {name!r} is nearly empty: {filled[name]:,} of {len(records):,} rows. See --{role}."
    if name != first:
        return name, f"Column {first!r} was passed over, since it has a value in only {filled[first]:,} of the rows."
    return name, ""


def _zeros_as_nan(samples: list[Sample]) -> tuple[list[Sample], str]:
    """Some trainers log a loss that is not finite as 0.0. A real loss gets there only by way of tiny ones."""
    last, steps, read = math.inf, [], []
    for sample in samples:
        if sample.loss == 0 and not abs(last) < _ROUNDS_TO_ZERO:
            steps.append(sample.step)
            read.append(sample._replace(loss=math.nan))
        else:
            last = sample.loss
            read.append(sample)
    if not steps:
        return read, ""
    where = f"in {len(steps):,} of the rows, first at step {steps[0]:,}"
    return read, f"The loss is exactly 0.0 {where}. That is how some trainers log NaN, so it is read as NaN."


def read_curve_with_notes(
    path: Path, step: str | None, loss: str | None, grad_norm: str | None, encoding: str
) -> _Curve:
    records = read_records(path, encoding)
    columns = list(dict.fromkeys(name for _, row in records for name in row))
    if not columns:
        raise UserError(f"{path} has no rows")
    loss, loss_note = _column("loss", loss, columns, records, path)
    filled = [index for index, (_, row) in enumerate(records) if cell_of(row, loss) is not None]
    if not filled:
        raise UserError(f"{path}: column {loss} has no values")
    tail, records = len(records) - 1 - filled[-1], [records[index] for index in filled]
    if tail > 2 + 3 * filled[-1] / len(filled):
        loss_note += f" The last {tail:,} rows have no loss. If that stands for NaN, the run diverged there."
    step, step_note = _column("step", step, columns, records, path)
    grad_norm, norm_note = _column("grad-norm", grad_norm, columns, records, path)

    def number(place: str, row: dict[str, Any], name: str | None) -> float | None:
        try:
            return None if (cell := cell_of(row, name)) is None else float(cell)
        except ValueError:
            raise UserError(f"{path}, {place}: {name} is {str(cell)[:40]!r}; write numbers as 1234.5") from None

    samples: list[Sample] = []
    for place, row in records:
        at, value, norm = (number(place, row, name) for name in (step, loss, grad_norm))
        if step and (at is None or not math.isfinite(at) or at % 1):
            raise UserError(f"{path}, {place}: a loss without a whole number in {step}")
        samples.append(Sample(len(samples) + 1 if at is None else int(at), value or 0.0, norm))
    newest_first = samples[0].step > samples[-1].step and all(a.step >= b.step for a, b in pairwise(samples))
    samples, zero_note = _zeros_as_nan(samples[::-1] if newest_first else samples)
    notes = [note.strip() for note in (step_note, loss_note, norm_note, zero_note) if note]
    return _Curve(samples, {"step": step, "loss": loss, "grad_norm": grad_norm}, notes)


def read_curve(path: Path, step: str | None, loss: str | None, grad_norm: str | None, encoding: str) -> list[Sample]:
    """The rows that have a loss, in the file's order. With no step column, they count from 1."""
    return read_curve_with_notes(path, step, loss, grad_norm, encoding).samples
