"""All that is read through Hugging Face `datasets`: Parquet, Arrow, hub data sets, and the lines of other tables.

Its own JSON and CSV loaders infer types, which turns 007 into 7, NA into null and a date into a timestamp, and
they name no line in an error. So it gives the lines of those files, and records.py parses them.
"""

import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..config import Source
from ..errors import UserError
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
        packed = path.suffix.lower().replace(".zstd", ".zst") if path.suffix.lower() in text.COMPRESSIONS else ""
        link = Path(scratch) / (f"data.txt{packed}" if loader == "text" else f"data.{loader}")
        if packed and loader != "text":  # these formats are read out of order
            with text.unpacked(path) as file, link.open("wb") as copy:
                shutil.copyfileobj(file, copy)
        else:
            link.symlink_to(path.absolute())
        yield _datasets().load_dataset(
            loader, data_files=str(link), split="train", streaming=True, cache_dir=scratch, **options
        )


def lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Each with its line end, which is always a newline."""
    with text.opened(path, encoding) as file:  # a file with no line ends is refused before it is held whole
        first = text.require_text(file.readline(text.LONGEST_DOCUMENT + 1), path, encoding)
        if len(first) > text.LONGEST_DOCUMENT:
            raise text.too_long(f"{path}, line 1")
    options = {"encoding": text.codec(encoding), "keep_linebreaks": True, "chunksize": 2**21}
    with text.decoding(path, encoding), _streamed(path, "text", **options) as rows:
        for batch in rows.iter(_ROWS) if first else ():
            yield from batch["text"]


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


def read_table(path: Path, column: str | None) -> Iterator[str]:
    """The text of each row; a null one is empty."""
    from .documents import documents

    return map("".join, documents(path, Source(str(path), text_column=column, encoding="utf-8")))
