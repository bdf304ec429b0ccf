"""All that is read through Hugging Face `datasets`: Parquet, Arrow and hub data sets."""

import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...config import Source
from ...errors import UserError
from . import text
from .columns import SAMPLE, cell_text, text_column

TABLE_FORMATS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".parquet": "parquet", ".arrow": "arrow"}
_ROWS = 256


def _datasets() -> Any:
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # or it reports even a local read to the hub
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    return datasets


@contextmanager
def _streamed(path: Path, loader: str, **options: Any) -> Iterator[Any]:
    with tempfile.TemporaryDirectory() as scratch:
        # Under a plain name, since datasets reads a path as a pattern and an address.
        link = Path(scratch) / f"data.{loader}"
        if path.suffix.lower() in text.COMPRESSIONS:  # these formats are read out of order
            with text.unpacked(path) as file, link.open("wb") as copy:
                shutil.copyfileobj(file, copy)
        else:
            link.symlink_to(path.absolute())
        yield _datasets().load_dataset(
            loader, data_files=str(link), split="train", streaming=True, cache_dir=scratch, **options
        )


def _texts(rows: Any, wanted: str | None, place: str) -> Iterator[str]:
    rows = rows.with_format("arrow")  # which decodes no image, and converts only the column that is asked for
    batches, column, number = rows.iter(_ROWS), None, itertools.count(1)
    for batch in batches:
        column = column or text_column(batch.slice(0, SAMPLE).to_pylist(), wanted, place)
        for cell in batch[column].to_pylist():
            yield cell_text(cell, column, place, "row", next(number))


@contextmanager
def _blaming(message: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # datasets passes on whatever pyarrow, the hub or a codec raised
        raise UserError(message.replace("CAUSE", str(error.__cause__ or error).strip())) from None


def columnar(path: Path, kind: str, wanted: str | None) -> Iterator[str]:
    options = {"batch_size": _ROWS} if kind == "parquet" else {}
    with _blaming(f"{path} cannot be read as {kind}: CAUSE"), _streamed(path, kind, **options) as rows:
        yield from _texts(rows, wanted, str(path))


def on_hub(name: str, source: Source) -> Iterator[str]:
    """`name` may end in @REVISION."""
    name, _, revision = name.partition("@")
    fix = "See data.config, data.split and data.val_split."
    with _blaming(f"there is no folder {name}, and the hub's data set of that name cannot be read: CAUSE\n{fix}"):
        rows = _datasets().load_dataset(
            name, source.config, split=source.split, revision=revision or None, streaming=True
        )
        yield from _texts(rows, source.text_column, name)
