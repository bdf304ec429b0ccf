"""Rows of JSON Lines, JSON, Parquet and Arrow files, through Hugging Face `datasets`."""

import glob
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import UserError

TABLE_FORMATS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".parquet": "parquet", ".arrow": "arrow"}


def read_table(path: Path, column: str | None) -> Iterator[str]:
    """The text of each row; a null one is empty."""
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # or it reports even a local read to the hub
    import datasets

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    kind = TABLE_FORMATS[path.suffix.lower()]
    try:
        with tempfile.TemporaryDirectory() as scratch:
            rows = datasets.load_dataset(
                kind, data_files=glob.escape(str(path)), split="train", streaming=True, cache_dir=scratch
            )
            chosen = None
            for number, row in enumerate(rows, 1):
                chosen = chosen or _text_column(row, column, path)
                if chosen not in row or not isinstance(row[chosen], str | None):
                    raise UserError(f"{path}, row {number}: column {chosen!r} does not hold text")
                yield row[chosen] or ""
    except UserError:
        raise
    except Exception as error:  # datasets passes on whatever pyarrow, pandas or a codec raised
        raise UserError(f"{path} cannot be read as UTF-8 {kind}: {error.__cause__ or error}") from None


def _text_column(row: dict[str, Any], wanted: str | None, path: Path) -> str:
    if wanted in row:
        return str(wanted)
    matches = [name for name in row if name.strip().lower() == (wanted or "text").lower()]
    if not matches and wanted is None:
        matches = [name for name, value in row.items() if isinstance(value, str | None)]
    if len(matches) != 1:
        raise UserError(f"{path}: name the column of text with data.text_column=, one of {list(row)}")
    return matches[0]
