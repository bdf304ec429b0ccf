"""Where the ids lie in other trainers' token files. Only headers are read. docs/tokens.md has the layouts."""

import io
import struct
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy

from ....errors import UserError
from ..storage import File, file_at, read_at, size_of
from . import text

_HEAD = 2**13  # bytes: any header, and some ids
_MEGATRON_TYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_LLM_C_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLM_C_HEADER = 1024


class Layout(NamedTuple):
    writer: str
    dtype: str
    offset: int  # in bytes
    tokens: int
    documents: int | None = None
    tokenizer: str | None = None


def _whole(file: File, layout: Layout) -> Layout:
    if (size := size_of(file)) != (expected := layout.offset + layout.tokens * np.dtype(layout.dtype).itemsize):
        raise UserError(
            f"{file} has {size:,} bytes, but as {layout.writer} of {layout.tokens:,} tokens it should have "
            f"{expected:,}; copy it again"
        )
    return layout


def _megatron(index: File) -> Layout:
    try:
        magic, version, code, sequences, bounds = _MEGATRON_HEADER.unpack(read_at(index, 0, _MEGATRON_HEADER.size))
        if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_TYPES:
            raise ValueError
        dtype, lengths, tokens = _MEGATRON_TYPES[code], _MEGATRON_HEADER.size, 0
        if sequences:
            (length,) = struct.unpack("<i", read_at(index, lengths + 4 * (sequences - 1), 4))
            (offset,) = struct.unpack("<q", read_at(index, lengths + 4 * sequences + 8 * (sequences - 1), 8))
            tokens = offset // np.dtype(dtype).itemsize + length
    except (struct.error, ValueError, OverflowError):
        raise UserError(f"{index} is not a complete Megatron index of integer tokens; copy it again") from None
    return Layout("Megatron", dtype, 0, tokens, max(0, bounds - 1))


def _numpy(file: File, head: bytes) -> Layout:
    """The header is parsed as a literal, and an array of objects is never opened."""
    header = io.BytesIO(head)
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(header) == (1, 0) else npy.read_array_header_2_0
        shape, by_columns, dtype = read(header)
    except Exception as error:  # the parser of literals has several kinds
        raise UserError(f"{file} has a broken NumPy header ({error}); copy it again") from None
    if dtype.kind not in "iu":
        raise UserError(f"{file} is not an array of token ids, but of {dtype}; save it as integers")
    if by_columns and len(shape) > 1:
        raise UserError(f"{file} is stored column by column; save numpy.ascontiguousarray of it")
    return Layout("NumPy", dtype.str, header.tell(), int(np.prod(shape)))


def _datatrove(file: File, dtype: str) -> Layout:
    tokenizer, tokens, documents = None, None, None
    if about := file_at(f"{file}.metadata"):
        name, bar, width = read_at(about, 0, _HEAD).decode(errors="replace").partition("\n")[0].strip().rpartition("|")
        if bar and width not in ("2", "4"):
            raise UserError(f"{about} should begin with a tokenizer's name and |2 or |4; repair it")
        tokenizer, dtype = (name, f"<u{width}") if bar else (width, dtype)
    if (index := file_at(f"{file}.index")) and (documents := size_of(index) // 8):
        tokens = int.from_bytes(read_at(index, 8 * (documents - 1), 8), "little")
    tokens = size_of(file) // np.dtype(dtype).itemsize if tokens is None else tokens
    return Layout("datatrove", dtype, 0, tokens, documents, None if tokenizer == "Unknown Tokenizer" else tokenizer)


def _require_right_width(file: File, head: bytes, dtype: str) -> None:
    """With no header, only the ids can tell: wide ones read as narrow have a zero in every other place."""
    width = np.dtype(dtype).itemsize
    ids = np.frombuffer(head[: len(head) // (2 * width) * 2 * width], dtype)
    if len(ids) >= 16 and ids[::2].any() and not (ids[1::2] > (3 if width == 2 else 0)).any():
        wider = "int64" if width == 4 or not ids[2::4].any() else "uint32"
        raise UserError(f"{file} does not seem to hold {np.dtype(dtype).name} ids; use data.token_type={wider}")
    if size_of(file) % width:
        raise UserError(f"{file} does not hold a whole number of {np.dtype(dtype).name} ids; see data.token_type")


def layout_of(file: File, token_type: str | None, vocab_size: int) -> Layout:
    if text.last_extension(file) in text.COMPRESSIONS:
        raise UserError(f"{file} is compressed, and tokens are read in place; unpack it")
    head, extension = read_at(file, 0, _HEAD), text.extension_of(file)
    usual = "<u2" if vocab_size <= 2**16 else "<u4"
    dtype = np.dtype(token_type).newbyteorder("<").str if token_type else usual
    if extension == ".bin" and (index := file_at(f"{str(file)[:-4]}.idx")):
        return _whole(file, _megatron(index))
    if head.startswith(npy.MAGIC_PREFIX):
        return _whole(file, _numpy(file, head))
    if len(head) >= 12 and (numbers := struct.unpack("<iii", head[:12]))[:2] in _LLM_C_TYPES:
        return _whole(file, Layout("llm.c", _LLM_C_TYPES[numbers[:2]], _LLM_C_HEADER, numbers[2]))
    if head.startswith((b"PK\3\4", b"\x80\2\x8a\nl")):
        raise UserError(f"{file} was written by torch.save or numpy.savez, and is not read; use numpy.save")
    layout = Layout("bare ids", dtype, 0, size_of(file) // np.dtype(dtype).itemsize)
    layout = _datatrove(file, dtype) if extension == ".ds" else layout
    if not token_type and not layout.tokenizer:
        _require_right_width(file, head, layout.dtype)
    return _whole(file, layout)
