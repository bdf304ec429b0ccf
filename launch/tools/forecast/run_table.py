"""Reads a table of finished runs: one row each, with its parameters, tokens and final loss."""

import math
from pathlib import Path

import numpy as np

from ....trainer.errors import UserError
from ..curves import cell_of, read_records
from .law import Runs

_COLUMNS = Runs._fields
_MOST_BYTES, _MOST_ROWS = 2**22, 5000
_LEAST_COUNT = 1000  # under this, a column must be in millions or billions


def read_runs(path: Path, encoding: str = "utf-8-sig") -> tuple[Runs, list[str]]:
    """And notes on the rows that were left out."""
    if path.stat().st_size > _MOST_BYTES:
        raise UserError(f"{path} is over {_MOST_BYTES // 2**20} MB; a table has one row for each finished run")
    records = [(place, row) for place, row in read_records(path, encoding) if any(cell_of(row, name) for name in row)]
    if not 0 < len(records) <= _MOST_ROWS:
        raise UserError(f"{path} has {len(records):,} rows; it needs one for each finished run, up to {_MOST_ROWS:,}")
    header = list(dict.fromkeys(name for _, row in records for name in row))
    named = {column: [name for name in header if name.strip().lower() == column] for column in _COLUMNS}
    if any(len(names) != 1 for names in named.values()):
        raise UserError(f"{path} needs one column each called {', '.join(_COLUMNS)}; it has {header[:30]}")
    rows, unfinished = [], []
    for place, row in records:
        n, d, loss = (_number(cell_of(row, name), name, f"{path}, {place}") for (name,) in named.values())
        if not math.isfinite(loss):
            unfinished.append(place)
        elif not (_LEAST_COUNT <= n < 1e20 and _LEAST_COUNT <= d < 1e20):
            raise UserError(f"{path}, {place}: give the whole counts of parameters and tokens, as 124000000 or 1.24e8")
        elif not 1e-6 < loss < 1e6:
            raise UserError(f"{path}, {place}: a loss of {loss:g} is not a cross-entropy")
        else:
            rows.append((n, d, loss))
    if not rows:
        raise UserError(f"{path} has no row with a loss")
    notes = [f"Rows with no finite loss were left out: {len(unfinished)}, first {unfinished[0]}."] if unfinished else []
    return Runs(*np.array(sorted(rows)).T), notes


def _number(cell: str | None, column: str, where: str) -> float:
    try:
        return math.nan if cell is None else float(cell)
    except ValueError:
        raise UserError(f"{where}: {column.strip()} is {str(cell)[:40]!r}; write numbers as 1234.5 or 1.2e9") from None
