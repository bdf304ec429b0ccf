"""Arrow tables: Parquet and Arrow files, and the hub's data sets, which `datasets` streams."""

import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import IO, Any

from ....config import Source
from ....errors import UserError
from ..storage import File
from . import text
from .columns import SAMPLE, USUAL_NAMES
from .conversations import BESIDE, without_nulls
from .rows import MASK, SPLIT, Cell, Choice, Reading, Rows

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
def _seekable(path: File) -> Iterator[IO[bytes]]:
    """These formats are read out of order."""
    with text.unpacked(path) as file:
        if text.last_extension(path) not in text.COMPRESSIONS:
            yield file
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            yield copy


def _batches(file: IO[bytes], kind: str) -> Iterator[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    if kind == "parquet":
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        yield from table.iter_batches(_ROWS, use_threads=False)
        return
    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    reader = pyarrow.ipc.open_stream(file) if is_stream else pyarrow.ipc.open_file(file)
    for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
        yield from (batch.slice(start, _ROWS) for start in range(0, len(batch), _ROWS))


def _values(column: Any) -> list[Any]:
    """An undecodable byte becomes a lone surrogate, which is refused or replaced like any other."""
    try:
        return list(column.to_pylist())
    except UnicodeError:
        cells = column.cast("large_binary").to_pylist()
        return [None if cell is None else cell.decode(errors="surrogateescape") for cell in cells]


def _choice(batch: Any, reading: Reading, place: str) -> Choice:
    columns = {name: _values(batch[name][:SAMPLE]) for name in batch.column_names}
    sample = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    return Choice.of(sample, reading.source.text_column, reading.end, place)


def _cells(batch: Any, choice: Choice, reading: Reading, place: str, rows_before: int) -> Iterator[Cell]:
    rows, column = Rows(choice, reading, place, "row"), choice.column
    if choice.chat:
        columns = {
            name: without_nulls(_values(batch[name])) for name in (*choice.chat, *BESIDE) if name in batch.column_names
        }
    elif choice.of_ids:
        names = [name for name in (column, MASK) if name in batch.column_names]
        columns = {name: batch[name].to_numpy(zero_copy_only=False) for name in names}
    else:
        # Tables that were joined have a column for each one's text, which is null in the others' rows.
        others = [name for name in batch.column_names if name.lower() in USUAL_NAMES and name != column]
        columns = {name: _values(batch[name]) for name in (column, *([] if reading.source.text_column else others))}
    if SPLIT in batch.column_names:
        columns.setdefault(SPLIT, _values(batch[SPLIT]))
    for number, cells in enumerate(zip(*columns.values(), strict=True), rows_before + 1):
        row = dict(zip(columns, cells, strict=True))
        if not choice.of_ids and not row[column]:
            rows.require_same_shape(row, number, {column})
        yield rows.cell(row, number)


@contextmanager
def _blaming(place: str, message: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # whatever pyarrow, the hub or a codec raised
        raise text.unreadable_error(
            place, error, message.replace("CAUSE", str(error.__cause__ or error).strip())
        ) from None


def columnar(path: File, kind: str, wanted: str | None, reading: Reading | None = None) -> Iterator[Any]:
    """Each row's text, or its array of token ids."""
    place, choice, count = str(path), None, 0
    reading = reading or Reading(Source(place, text_column=wanted))
    with _blaming(place, f"{path} cannot be read as {kind}: CAUSE"), _seekable(path) as file:
        for batch in filter(len, _batches(file, kind)):
            choice = choice or _choice(batch, reading, place)
            yield from _cells(batch, choice, reading, place, count)
            count += len(batch)


def on_hub(name: str, source: Source, reading: Reading | None = None) -> Iterator[Any]:
    """`name` may end in @REVISION. It goes on from the reading's mark, and moves that as it reads."""
    name, _, revision = name.partition("@")
    reading, datasets = reading or Reading(source), _datasets()
    mark, fix = reading.mark, "See data.config, data.split and data.val_split."
    with _blaming(name, f"there is no folder {name}, and the hub's data set of that name cannot be read: CAUSE\n{fix}"):
        rows = datasets.load_dataset(name, source.config, split=source.split, revision=revision or None, streaming=True)
        rows = rows.with_format("arrow")  # which decodes no image
    choice, count, skip = (Choice(**mark["choice"]), mark["rows"], mark["rows"]) if mark else (None, 0, 0)
    state = mark["state"] if mark and mark["datasets"] == datasets.__version__ else None  # its form is private
    with _blaming(name, f"the stream of {name} broke off: CAUSE\nThe same command goes on from there."):
        if state:
            rows.load_state_dict(state)
        for batch in itertools.islice(rows.iter(_ROWS), 0 if state else skip // _ROWS, None):
            choice = choice or _choice(batch, reading, name)
            reading.mark = {"rows": count, "choice": asdict(choice), "state": state, "datasets": datasets.__version__}
            state = rows.state_dict()
            yield from _cells(batch, choice, reading, name, count)
            count += len(batch)
