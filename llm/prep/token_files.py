"""The documents in a stream of ids that another stack has written."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from llm.errors import UserError
from llm.prep.inputs import PIECE_BYTES, File
from llm.prep.records import Share
from llm.prep.token_indexes import document_edges, mismatch

SCAN = 1 << 20  # ids that are searched for separators at once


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
            if len(ids):
                yield ids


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
        edges = document_edges(index, share, width)
        ends_right = edges[-1] == self.size // width or share.number + 1 < share.of
        if (np.diff(edges) < 0).any() or edges[-1] > self.size // width or not ends_right:
            raise mismatch(index, self.files[0])
        return (range(*pair) for pair in pairwise(edges.tolist()))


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
            if start is not None and at > start:
                yield range(start, at)
            if at >= own.stop:
                return
            start = at + 1
    if start is not None and length > start:
        yield range(start, length)
