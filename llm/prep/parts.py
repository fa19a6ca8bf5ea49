"""A part: ids without separators, and an index of the units that they come from.

A unit is a document or, of a long one, a passage. Nothing is left out or assigned to a split yet, so a part depends on
no other input.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from llm.data.shards import token_dtype
from llm.files import flush
from llm.prep.encode import BulkEncoder
from llm.prep.pictures import Stored

BATCH_CHARS = 1 << 21
UNIT_CHARS = 256  # what a unit counts for beside its text, so that a batch or a part of tiny ones is bounded too
CHARS_PER_ID = 4
UNIT = np.dtype([("hash", "<u8"), ("more_hash", "<u8"), ("tokens", "<u4"), ("chars", "<u4"), ("opens", "?")])
IMAGE = np.dtype([("unit", "<u8"), ("offset", "<u8"), ("bytes", "<u8"), ("height", "<u4"), ("width", "<u4")])


class Part(BaseModel):
    name: str
    documents: int  # that were read, the skipped ones too
    tokens: int
    skipped: dict[str, int]
    image_bytes: int = 0

    def index(self, folder: Path) -> np.ndarray:
        return np.fromfile(folder / f"{self.name}.units", UNIT)

    def contents(self, folder: Path) -> list[Path]:
        """Its ids and, if it has images, their files and an IMAGE for each."""
        suffixes = ("ids", "files", "images") if self.image_bytes else ("ids",)
        return [folder / f"{self.name}.{suffix}" for suffix in suffixes]


class Unit(NamedTuple):
    content: str | np.ndarray | list[str | Stored]
    before: str | None  # the text just before it, or None where it opens its document


class PartWriter(ThreadPoolExecutor):
    """Each batch is encoded and written while the next is read."""

    def __init__(self, folder: Path, name: str, encode: BulkEncoder) -> None:
        super().__init__(1)
        self._encode, self._dtype = encode, token_dtype(encode.tokenizer.vocab_size)
        self._part, self._skipped = Part(name=name, documents=0, tokens=0, skipped={}), Counter[str]()
        self._folder, self._num_units = folder, 0
        self._paths: set[Path] = set()
        self._batch: list[Unit] = []
        self._writing: Future[None] | None = None
        self.chars = self._sent_chars = 0

    def add(self, units: Iterable[Unit], reason_if_none: str = "empty") -> None:
        self._part.documents += 1
        before = self.chars
        for unit in units:
            self._batch.append(unit)
            self.chars += _chars(unit) + UNIT_CHARS
            if self.chars - self._sent_chars >= BATCH_CHARS:
                self._send()
        if self.chars == before:
            self._skipped[reason_if_none] += 1

    def finish(self) -> Part:
        self._send()
        self._wait()
        self._append(ids=b"", units=b"")  # an empty part has its files too
        for path in self._paths:
            flush(path)
        return self._part.model_copy(update={"skipped": dict(self._skipped)})

    def _send(self) -> None:
        index = _index(self._batch)
        self._wait()
        self._writing = self.submit(self._write, self._batch, index) if self._batch else None
        self._batch, self._sent_chars = [], self.chars

    def _wait(self) -> None:
        if self._writing:
            self._writing.result()

    def _write(self, batch: list[Unit], index: np.ndarray) -> None:
        contents: list = [unit.content for unit in batch]
        if all(isinstance(content, str) for content in contents):
            ids, index["tokens"] = self._encode(contents, [unit.before or "" for unit in batch])
        else:
            rows = contents if isinstance(contents[0], np.ndarray) else self._with_images(batch)
            ids, index["tokens"] = np.concatenate(rows), list(map(len, rows))
        self._append(ids=ids.astype(self._dtype).tobytes(), units=index.tobytes())
        self._part.tokens += len(ids)
        self._num_units += len(batch)

    def _with_images(self, batch: list[Unit]) -> list[np.ndarray]:
        """Each unit's ids. An image takes one, and goes to the part's other files."""
        from llm.data.images import markers

        units = [unit.content if isinstance(unit.content, list) else [unit.content] for unit in batch]
        texts = [
            (unit, part) for unit, parts in zip(batch, units, strict=True) for part in parts if isinstance(part, str)
        ]
        ids, lengths = self._encode([*(text for _, text in texts), ""], [*(unit.before or "" for unit, _ in texts), ""])
        encoded, marker = iter(np.split(ids, lengths.cumsum())), np.array([markers(self._encode.tokenizer).image])
        rows, images, files = [], [], []
        for number, parts in enumerate(units, self._num_units):
            row: list[np.ndarray] = []
            for part in parts:
                if isinstance(part, Stored):
                    images.append((number, sum(map(len, row)), len(part.data), part.height, part.width))
                    files.append(part.data)
                row.append(marker if isinstance(part, Stored) else next(encoded))
            rows.append(np.concatenate(row))
        self._append(files=b"".join(files), images=np.array(images, IMAGE).tobytes())
        self._part.image_bytes += sum(map(len, files))
        return rows

    def _append(self, **contents: bytes) -> None:
        for suffix, data in contents.items():
            path = self._folder / f"{self._part.name}.{suffix}"
            with path.open("ab" if path in self._paths else "wb") as file:
                file.write(data)
            self._paths.add(path)


def _chars(unit: Unit) -> int:
    if isinstance(unit.content, list):
        return sum(len(part if isinstance(part, str) else part.data) for part in unit.content)
    return len(unit.content) * (1 if isinstance(unit.content, str) else CHARS_PER_ID)


def _digest(content: str | np.ndarray | list[str | Stored]) -> bytes:
    """The first half decides the split. There one image must be on one side, whatever its captions."""
    if not isinstance(content, list):
        return hashlib.sha256(content.encode() if isinstance(content, str) else content.data).digest()[:16]
    digests = [hashlib.sha256(part.encode() if isinstance(part, str) else part.data).digest() for part in content]
    first = next(digest for digest, part in zip(digests, content, strict=True) if isinstance(part, Stored))
    return first[:8] + hashlib.sha256(b"".join(digests)).digest()[:8]


def _index(batch: list[Unit]) -> np.ndarray:
    index = np.zeros(len(batch), UNIT)
    digests = np.frombuffer(b"".join([_digest(unit.content) for unit in batch]), ">u8")
    index["hash"], index["more_hash"] = digests[::2], digests[1::2]
    index["chars"], index["opens"] = list(map(_chars, batch)), [unit.before is None for unit in batch]
    return index
