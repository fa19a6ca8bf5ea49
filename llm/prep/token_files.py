"""Ids that another stack has written: Megatron, llm.c, nanoGPT, OLMo and datatrove."""

import re
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy

from llm.errors import UserError
from llm.prep.inputs import PIECE_BYTES, File
from llm.prep.records import Share

KINDS = {".bin", ".npy", ".ds"}
SIDECARS = (".idx", ".ds.index", ".ds.metadata", ".ds.loss")
LLMC = {20240520: "<u2", 20240801: "<u4"}  # by magic number
LLMC_OTHERS = {20240522, 20240326, 20240327, 20240328}
MEGATRON = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
MEGATRON_HEADER = struct.Struct("<9sQBQQ")
SCAN, ZERO_TAIL = 1 << 20, 32


class Vocabulary(NamedTuple):
    """What the files do not record."""

    size: int
    separators: tuple[int, ...]
    id_bytes: int | None = None  # of files without a header; if None, the fewest that hold the size


class Ids(NamedTuple):
    """A document, which is read when it is needed."""

    span: range
    read: Callable[[int, int], np.ndarray]
    separators: tuple[int, ...]

    def runs(self, length: int) -> Iterator[np.ndarray]:
        """Without the separators around it."""
        for start in self.span[::length]:
            ids = self.read(start, stop := min(start + length, self.span.stop))
            ids = ids[:-1] if stop == self.span.stop and ids[-1] in self.separators else ids
            ids = ids[1:] if start == self.span.start and len(ids) and ids[0] in self.separators else ids
            yield from [ids] if len(ids) else []


@dataclass(frozen=True)
class TokenSource:
    """One stream of ids. The numbered files of llm.c are one together, because documents run on between them."""

    files: tuple[File, ...]
    headers: tuple[int, ...]  # bytes before each file's ids
    dtype: str
    vocabulary: Vocabulary
    index: File | None = None  # of the documents; without one, separators divide them

    def __str__(self) -> str:
        return str(self.files[0])

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files) - sum(self.headers)

    @property
    def num_pieces(self) -> int:
        return max(1, -(-self.size // PIECE_BYTES))

    @property
    def is_validation(self) -> bool:
        return bool(re.search(r"(?<![a-z])val(id|idation)?(?![a-z])", self.files[0].path.name.lower()))

    def read(self, share: Share) -> Iterator[Ids]:
        width, separators = np.dtype(self.dtype).itemsize, self.vocabulary.separators
        sizes = ((file.size - header) // width for file, header in zip(self.files, self.headers, strict=True))
        starts = np.array([0, *accumulate(sizes)])
        with ExitStack() as stack:
            opened = cache(lambda number: stack.enter_context(self.files[number].open()))

            def read(start: int, stop: int) -> np.ndarray:
                number = int(starts.searchsorted(start, "right")) - 1
                offset, count = start - int(starts[number]), min(stop, int(starts[number + 1])) - start
                opened(number).seek(self.headers[number] + width * offset)
                ids = np.frombuffer(opened(number).read(width * count), self.dtype)
                if ids.max() >= self.vocabulary.size or (ids.dtype.kind == "i" and ids.min() < 0):
                    at = int(((ids >= self.vocabulary.size) | (ids < 0)).argmax())
                    raise UserError(
                        f"{self.files[number]}, token {offset + at + 1}: id {ids[at]} is not among the tokenizer's "
                        f"{self.vocabulary.size}. Give the --tokenizer that made it, or check --id-bytes."
                    )
                return ids if start + count == stop else np.concatenate([ids, read(start + count, stop)])

            spans = self._indexed(share) if self.index else _separated(read, share, int(starts[-1]), separators)
            yield from (Ids(span, read, separators) for span in spans)

    def _indexed(self, share: Share) -> Iterator[range]:
        index, width = self.index, np.dtype(self.dtype).itemsize
        assert index is not None
        reader = {".idx": _megatron_edges, ".index": _datatrove_edges, ".csv": _olmo_edges}[index.kind]
        edges = reader(index, share, width).astype(np.int64)
        ends_right = edges[-1] == self.size // width or share.number + 1 < share.of
        if (np.diff(edges) < 0).any() or edges[-1] > self.size // width or not ends_right:
            raise _mismatch(index, self.files[0])
        return (range(*pair) for pair in pairwise(edges.tolist()))


def is_sidecar(file: File) -> bool:
    name = file.path.name
    olmo = name.endswith(".csv.gz") and file.beside(name.removesuffix(".csv.gz") + ".npy")
    return name.lower().endswith(SIDECARS) or bool(olmo)


def token_sources(files: Sequence[File], vocabulary: Vocabulary) -> list[TokenSource]:
    names = [file.path.name for file in files]
    if any(n.endswith("_unshuffled.ds") for n in names) and any(n.endswith("_shuffled.ds") for n in names):
        raise UserError("datatrove's shuffled and unshuffled files hold the same documents. Give one kind.")
    sources: list[TokenSource] = []
    for source in (_identify(file, vocabulary) for file in files):
        if (last := sources[-1] if sources else None) and _continues(last, source):
            sources[-1] = replace(last, files=last.files + source.files, headers=last.headers + source.headers)
        else:
            sources.append(source)
    return sources


def _continues(before: TokenSource, after: TokenSource) -> bool:
    first, second = (re.fullmatch(r"(.*_)(\d+)\.\w+", file.url) for file in (before.files[-1], after.files[0]))
    alike = all(before.headers + after.headers) and before.dtype == after.dtype
    return bool(alike and first and second and (first[1], int(first[2]) + 1) == (second[1], int(second[2])))


def _identify(file: File, vocabulary: Vocabulary) -> TokenSource:
    if file.codec:
        raise UserError(f"{file} holds compressed ids. Decompress it.")
    magic, _, count = _array(file, "<i4", 0, 3).tolist() if file.size >= 12 else (0, 0, 0)
    if file.kind == ".ds":
        return _datatrove(file, vocabulary)
    if file.kind == ".bin" and (index := file.beside(f"{file.path.stem}.idx")):
        return TokenSource((file,), (0,), _megatron_header(index)[0], vocabulary, index)
    if magic in LLMC_OTHERS:
        raise UserError(f"{file} is a file of llm.c that holds no stream of ids. Leave it out.")
    if magic in LLMC:
        return _sized(file, 1024, LLMC[magic], count, vocabulary)
    if magic == int.from_bytes(b"\x93NUM", "little", signed=True):
        return _numpy(file, vocabulary)
    return _raw(file, vocabulary)


def _numpy(file: File, vocabulary: Vocabulary) -> TokenSource:
    with file.open() as stream:
        try:
            is_old = npy.read_magic(stream) == (1, 0)
            shape, _, dtype = (npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0)(stream)
        except ValueError:
            raise UserError(f"{file} is cut off or damaged. Get it again.") from None
        if len(shape) != 1 or dtype.kind not in "iu":
            raise UserError(f"{file} holds {dtype} of shape {shape}, not one row of ids. Leave it out.")
        return _sized(file, stream.tell(), dtype.str, shape[0], vocabulary)


def _sized(file: File, header: int, dtype: str, count: int, vocabulary: Vocabulary) -> TokenSource:
    if file.size != header + count * np.dtype(dtype).itemsize:
        raise UserError(f"{file} has {file.size:,} bytes, which are not its {count:,} ids. Get it again.")
    return TokenSource((file,), (header,), dtype, vocabulary)


def _raw(file: File, vocabulary: Vocabulary) -> TokenSource:
    width = vocabulary.id_bytes or (2 if vocabulary.size <= 1 << 16 else 4)
    if file.size % width:
        raise UserError(f"{file} does not hold whole ids of {width} bytes. Check --id-bytes, or get it again.")
    count = file.size // width
    head, tail = (
        _array(file, f"<u{width}", width * at, min(count, ZERO_TAIL)) for at in (0, max(0, count - ZERO_TAIL))
    )
    if count >= ZERO_TAIL and not tail.any():
        raise UserError(f"{file} ends in zeros, as an interrupted job leaves it. Write it again.")
    if width == 2 and count >= 4 and not head[1::2].any():
        raise UserError(f"{file} has a zero in every second place, as ids of 4 bytes would. Pass --id-bytes 4.")
    index = file.beside(f"{file.path.stem}.csv.gz") if file.kind == ".npy" else None
    return TokenSource((file,), (0,), f"<u{width}", vocabulary, index)


def _datatrove(file: File, vocabulary: Vocabulary) -> TokenSource:
    if not (index := file.beside(f"{file.path.name}.index")):
        return _raw(file, vocabulary)
    if (mask := file.beside(f"{file.path.name}.loss")) and not _array(mask, "u1", 0, min(mask.size, SCAN)).all():
        raise UserError(
            f"{mask} keeps some ids out of the loss, which shards cannot. Move it away to train on them all."
        )
    count = int(_array(index, "<u8", index.size - 8, 1)[0]) if index.size else 0
    if file.size not in (2 * count, 4 * count):
        raise _mismatch(index, file)
    return TokenSource((file,), (0,), "<u2" if file.size == 2 * count else "<u4", vocabulary, index)


def _mismatch(index: File, file: File | str) -> UserError:
    return UserError(f"{index} does not describe {file}: one of them is cut off or damaged. Get both again.")


def _array(file: File, dtype: str, offset: int, count: int) -> np.ndarray:
    if not 0 <= offset <= file.size - (size := count * np.dtype(dtype).itemsize):
        raise UserError(f"{file} is cut off. Get it again.")
    with file.open() as stream:
        stream.seek(offset)
        return np.frombuffer(stream.read(size), dtype)


def _separated(
    read: Callable[[int, int], np.ndarray], share: Share, length: int, separators: tuple[int, ...]
) -> Iterator[range]:
    """A share has the documents that follow its separators, and reads on until the last of them ends."""
    own = share.range(length)
    start = None if share.number else 0
    for first in range(own.start, length, SCAN):
        if start is None and first >= own.stop:
            return
        found = first + np.flatnonzero(np.isin(read(first, min(first + SCAN, length)), separators))
        for at in found.tolist():
            yield from [range(start, at)] if start is not None and at > start else []
            if at >= own.stop:
                return
            start = at + 1
    yield from [range(start, length)] if start is not None and length > start else []


def _megatron_header(index: File) -> tuple[str, int, int]:
    """The type of its ids, and its numbers of sequences and of documents' edges."""
    magic, version, code, sequences, edges = MEGATRON_HEADER.unpack(_array(index, "u1", 0, MEGATRON_HEADER.size).data)
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in MEGATRON:
        raise UserError(f"{index} is not Megatron's index of a file of ids. Leave it out.")
    return MEGATRON[code], sequences, edges


def _megatron_edges(index: File, share: Share, width: int) -> np.ndarray:
    _, num_sequences, num_edges = _megatron_header(index)
    own, header = share.range(num_edges - 1), MEGATRON_HEADER.size
    edges = _array(index, "<i8", header + 12 * num_sequences + 8 * own.start, len(own) + 1)
    if (np.diff(edges) < 0).any() or not 0 <= edges[0] <= edges[-1] <= num_sequences:
        raise _mismatch(index, "its documents")
    first = max(0, int(edges[0]) - 1)  # from the sequence before, whose end must be this share's start
    lengths = _array(index, "<i4", header + 4 * first, int(edges[-1]) - first)
    starts = _array(index, "<i8", header + 4 * num_sequences + 8 * first, len(lengths))
    offsets = np.cumsum(np.concatenate([starts[:1] // width if first else [0], lengths]), dtype=np.int64)
    if not np.array_equal(width * offsets[:-1], starts):
        raise _mismatch(index, "its sequences")
    return offsets[edges - first]


def _datatrove_edges(index: File, share: Share, width: int) -> np.ndarray:
    own = share.range(index.size // 8)
    ends = _array(index, "<u8", 8 * max(0, own.start - 1), len(own) + bool(own.start)).astype(np.int64)
    return ends if own.start else np.concatenate([[0], ends])


def _olmo_edges(index: File, share: Share, width: int) -> np.ndarray:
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
        raise _mismatch(index, "its documents") from None
    return np.concatenate([[0], ends])
