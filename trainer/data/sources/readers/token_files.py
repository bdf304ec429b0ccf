"""Where the ids lie in other trainers' token files. Only headers are read. docs/reference/tokens.md has the layouts."""

import io
import struct
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy

from ....errors import UserError
from ..storage import File, companion_of, read_at, size_of
from . import text

BARE_IDS = "bare ids"  # the writer of a file with no header, whose type of id is a guess
_HEAD_BYTES = 2**13  # enough for any header, and some ids
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type code, sequences, document bounds
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_TYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLM_C_HEADER = struct.Struct("<iii")  # magic, version, tokens; the rest is padding
_LLM_C_HEADER_BYTES = 1024
_LLM_C_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by magic and version
_ZIP_MAGIC = b"PK\3\4"
_TORCH_PICKLE_MAGIC = b"\x80\2\x8a\nl"


class Layout(NamedTuple):
    """How one token file is to be read, and what else its header says."""

    writer: str  # the program that made it
    dtype: str
    offset: int  # of the first id, in bytes
    tokens: int
    documents: int | None = None
    tokenizer: str | None = None


def layout_of(file: File, token_type: str | None, vocab_size: int) -> Layout:
    """The file's layout. Without a header, its ids are of `token_type`, or the smallest type for the vocabulary."""
    if text.is_compressed(file):
        raise UserError(f"{file} is compressed, and tokens are read in place; unpack it")
    head = read_at(file, 0, _HEAD_BYTES)
    smallest_dtype = "<u2" if vocab_size <= 2**16 else "<u4"
    dtype = np.dtype(token_type or smallest_dtype).newbyteorder("<").str

    layout = _layout_by_header(file, head)
    if layout is None:
        if text.extension_of(file) == ".ds":
            layout = _datatrove_layout(file, dtype)
        else:
            layout = Layout(BARE_IDS, dtype, offset=0, tokens=size_of(file) // np.dtype(dtype).itemsize)
        if not token_type and not layout.tokenizer:
            _require_plausible_width(file, head, layout.dtype)

    size = size_of(file)
    expected_size = layout.offset + layout.tokens * np.dtype(layout.dtype).itemsize
    if size != expected_size:
        raise UserError(
            f"{file} has {size:,} bytes, but as {layout.writer} of {layout.tokens:,} tokens it should have "
            f"{expected_size:,}; copy it again"
        )
    return layout


def _layout_by_header(file: File, head: bytes) -> Layout | None:
    """The layout of a file from Megatron, NumPy or llm.c, or None if it is none of theirs."""
    if text.extension_of(file) == ".bin":
        index = companion_of(file, str(file)[: -len(".bin")] + ".idx")
        if index:
            return _megatron_layout(index)
    if head.startswith(npy.MAGIC_PREFIX):
        return _numpy_layout(file, head)
    if len(head) >= _LLM_C_HEADER.size:
        magic, version, tokens = _LLM_C_HEADER.unpack_from(head)
        if (magic, version) in _LLM_C_TYPES:
            return Layout("llm.c", _LLM_C_TYPES[magic, version], _LLM_C_HEADER_BYTES, tokens)
    if head.startswith((_ZIP_MAGIC, _TORCH_PICKLE_MAGIC)):
        raise UserError(f"{file} was written by torch.save or numpy.savez, and is not read; use numpy.save")
    return None


def _megatron_layout(index: File) -> Layout:
    """After its header, the index has each sequence's length as int32, and then each one's byte offset as int64."""
    try:
        header = read_at(index, 0, _MEGATRON_HEADER.size)
        magic, version, type_code, sequences, document_bounds = _MEGATRON_HEADER.unpack(header)
        if magic != _MEGATRON_MAGIC or version != 1 or type_code not in _MEGATRON_TYPES:
            raise ValueError
        dtype = _MEGATRON_TYPES[type_code]
        tokens = 0
        if sequences:
            lengths_start = _MEGATRON_HEADER.size
            offsets_start = lengths_start + 4 * sequences
            (last_length,) = struct.unpack("<i", read_at(index, lengths_start + 4 * (sequences - 1), 4))
            (last_offset,) = struct.unpack("<q", read_at(index, offsets_start + 8 * (sequences - 1), 8))
            tokens = last_offset // np.dtype(dtype).itemsize + last_length
    except (struct.error, ValueError, OverflowError):
        raise UserError(f"{index} is not a complete Megatron index of integer tokens; copy it again") from None
    return Layout("Megatron", dtype, offset=0, tokens=tokens, documents=max(0, document_bounds - 1))


def _numpy_layout(file: File, head: bytes) -> Layout:
    """The header is parsed as a literal, and an array of objects is never opened."""
    header = io.BytesIO(head)
    try:
        version = npy.read_magic(header)
        read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        shape, fortran_order, dtype = read_header(header)
    except Exception as error:  # the parser of literals has several kinds
        raise UserError(f"{file} has a broken NumPy header ({error}); copy it again") from None
    if dtype.kind not in "iu":
        raise UserError(f"{file} is not an array of token ids, but of {dtype}; save it as integers")
    if fortran_order and len(shape) > 1:
        raise UserError(f"{file} is stored column by column; save numpy.ascontiguousarray of it")
    return Layout("NumPy", dtype.str, offset=header.tell(), tokens=int(np.prod(shape)))


def _datatrove_layout(file: File, dtype: str) -> Layout:
    """Beside X.ds, X.ds.metadata begins with TOKENIZER|BYTES_PER_ID, and X.ds.index has each document's end."""
    tokenizer = None
    if metadata := companion_of(file, f"{file}.metadata"):
        tokenizer = read_at(metadata, 0, _HEAD_BYTES).decode(errors="replace").partition("\n")[0].strip()
        if "|" in tokenizer:
            tokenizer, _, width = tokenizer.rpartition("|")
            if width not in ("2", "4"):
                raise UserError(f"{metadata} should begin with a tokenizer's name and |2 or |4; repair it")
            dtype = f"<u{width}"
        if tokenizer == "Unknown Tokenizer":
            tokenizer = None

    tokens = size_of(file) // np.dtype(dtype).itemsize
    documents = None
    if index := companion_of(file, f"{file}.index"):
        documents = size_of(index) // 8  # each end is a uint64
        if documents:
            tokens = int.from_bytes(read_at(index, 8 * (documents - 1), 8), "little")
    return Layout("datatrove", dtype, offset=0, tokens=tokens, documents=documents, tokenizer=tokenizer)


def _require_plausible_width(file: File, head: bytes, dtype: str) -> None:
    """With no header, only the ids can tell: wide ones read as narrow have about zero in every other place."""
    width = np.dtype(dtype).itemsize
    pairs = len(head) // (2 * width)
    ids = np.frombuffer(head[: pairs * 2 * width], dtype)
    low_halves = ids[::2]
    high_halves = ids[1::2]
    largest_high_half = 3 if width == 2 else 0  # for a vocabulary of up to 2**18
    if len(ids) >= 16 and low_halves.any() and (high_halves <= largest_high_half).all():
        wider = "int64" if width == 4 or not ids[2::4].any() else "uint32"
        raise UserError(f"{file} does not seem to hold {np.dtype(dtype).name} ids; use data.token_type={wider}")
    if size_of(file) % width:
        raise UserError(f"{file} does not hold a whole number of {np.dtype(dtype).name} ids; see data.token_type")
