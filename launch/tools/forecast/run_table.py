"""Reads a table of finished runs: one row each, with its parameters, tokens and final loss."""

import math
from pathlib import Path

import numpy as np

from ....trainer.errors import UserError
from ..records import Record, column_names, read_records
from .law import Runs

_COLUMNS = Runs._fields
_MOST_BYTES = 2**22
_MOST_ROWS = 5000
_LEAST_COUNT = 1000  # under this, a column must be in millions or billions


def read_runs(path: Path, encoding: str = "utf-8-sig") -> tuple[Runs, list[str]]:
    """The table's runs, and notes on the rows that were left out."""
    if path.stat().st_size > _MOST_BYTES:
        raise UserError(f"{path} is over {_MOST_BYTES // 2**20} MB; a table has one row for each finished run")
    records = [record for record in read_records(path, encoding) if any(map(record.cell, record.row))]
    if not 0 < len(records) <= _MOST_ROWS:
        raise UserError(f"{path} has {len(records):,} rows; it needs one for each finished run, up to {_MOST_ROWS:,}")
    columns = _as_spelled(column_names(records), path)

    rows = []
    unfinished = []
    for record in records:
        where = f"{path}, {record.place}"
        parameters, tokens, loss = (_number(record, column, where) for column in columns)
        if not math.isfinite(loss):
            unfinished.append(record.place)
        elif not (_LEAST_COUNT <= parameters < 1e20 and _LEAST_COUNT <= tokens < 1e20):
            raise UserError(f"{where}: give the whole counts of parameters and tokens, as 124000000 or 1.24e8")
        elif not 1e-6 < loss < 1e6:
            raise UserError(f"{where}: a loss of {loss:g} is not a cross-entropy")
        else:
            rows.append((parameters, tokens, loss))
    if not rows:
        raise UserError(f"{path} has no row with a loss")
    notes = [f"Rows with no finite loss were left out: {len(unfinished)}, first {unfinished[0]}."] if unfinished else []
    return Runs(*np.array(sorted(rows)).T), notes


def _as_spelled(header: list[str], path: Path) -> list[str]:
    """The header's names for the parameters, the tokens and the loss, whose case and spaces do not matter."""
    spelled = []
    for column in _COLUMNS:
        names = [name for name in header if name.strip().lower() == column]
        if len(names) != 1:
            raise UserError(f"{path} needs one column each called {', '.join(_COLUMNS)}; it has {header[:30]}")
        spelled.append(names[0])
    return spelled


def _number(record: Record, column: str, where: str) -> float:
    cell = record.cell(column)
    try:
        return math.nan if cell is None else float(cell)
    except ValueError:
        raise UserError(f"{where}: {column.strip()} is {str(cell)[:40]!r}; write numbers as 1234.5 or 1.2e9") from None
