"""Where the documents in a file of ids end, by the indexes of Megatron, datatrove and OLMo."""

import struct
from functools import lru_cache

import numpy as np

from llm.errors import UserError
from llm.prep.inputs import File
from llm.prep.records import Share

MEGATRON = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
MEGATRON_HEADER = struct.Struct("<9sQBQQ")


def document_edges(index: File, share: Share, width: int) -> np.ndarray:
    """Where the share's first document starts, and where each ends. They count ids, of `width` bytes."""
    if index.kind == ".idx":
        return _megatron_edges(index, share, width)
    return (_datatrove_edges if index.kind == ".index" else _olmo_edges)(index, share).astype(np.int64)


def mismatch(index: File, file: File | str) -> UserError:
    return UserError(f"{index} does not describe {file}: one of them is cut off or damaged. Get both again.")


def read_array(file: File, dtype: str, offset: int, count: int) -> np.ndarray:
    if not 0 <= offset <= file.size - (size := count * np.dtype(dtype).itemsize):
        raise UserError(f"{file} is cut off. Get it again.")
    with file.open() as stream:
        stream.seek(offset)
        return np.frombuffer(stream.read(size), dtype)


def megatron_header(index: File) -> tuple[str, int, int]:
    """The type of its ids, and its numbers of sequences and of documents' edges."""
    magic, version, code, sequences, edges = MEGATRON_HEADER.unpack(
        read_array(index, "u1", 0, MEGATRON_HEADER.size).data
    )
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in MEGATRON:
        raise UserError(f"{index} is not Megatron's index of a file of ids. Leave it out.")
    return MEGATRON[code], sequences, edges


def _megatron_edges(index: File, share: Share, width: int) -> np.ndarray:
    _, num_sequences, num_edges = megatron_header(index)
    own, header = share.range(num_edges - 1), MEGATRON_HEADER.size
    edges = read_array(index, "<i8", header + 12 * num_sequences + 8 * own.start, len(own) + 1)
    if (np.diff(edges) < 0).any() or not 0 <= edges[0] <= edges[-1] <= num_sequences:
        raise mismatch(index, "its documents")
    first = max(0, int(edges[0]) - 1)  # from the sequence before, whose end must be this share's start
    lengths = read_array(index, "<i4", header + 4 * first, int(edges[-1]) - first)
    starts = read_array(index, "<i8", header + 4 * num_sequences + 8 * first, len(lengths))
    offsets = np.cumsum(np.concatenate([starts[:1] // width if first else [0], lengths]), dtype=np.int64)
    if not np.array_equal(width * offsets[:-1], starts):
        raise mismatch(index, "its sequences")
    return offsets[edges - first]


def _datatrove_edges(index: File, share: Share) -> np.ndarray:
    own = share.range(index.size // 8)
    ends = read_array(index, "<u8", 8 * max(0, own.start - 1), len(own) + bool(own.start)).astype(np.int64)
    return ends if own.start else np.concatenate([[0], ends])


def _olmo_edges(index: File, share: Share) -> np.ndarray:
    own = share.range(len(edges := _all_olmo_edges(index)) - 1)
    return edges[own.start : own.stop + 1]


@lru_cache(1)
def _all_olmo_edges(index: File) -> np.ndarray:
    from pyarrow import ArrowException, csv

    options = {"read_options": csv.ReadOptions(autogenerate_column_names=True)}
    try:
        with index.open() as stream:
            only = csv.ConvertOptions(include_columns=["f1"], column_types={"f1": "int64"})
            ends = csv.read_csv(stream, convert_options=only, **options)["f1"].to_numpy()
    except (OSError, ArrowException):
        raise mismatch(index, "its documents") from None
    return np.concatenate([[0], ends])
