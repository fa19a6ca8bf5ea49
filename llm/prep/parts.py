"""Encoding a task's documents into parts: ids without separators, and an index of the units that they come from.

A unit is a document or, of a long one, a passage. Nothing is left out or assigned to a split yet, so a part depends on
no other input, and a job that is started again keeps it.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from llm.data.shards import token_dtype
from llm.data.tokenizer import Tokenizer
from llm.files import flush, replace_text
from llm.prep.encode import BulkEncoder
from llm.prep.inputs import PIECE_BYTES
from llm.prep.passages import Cutting
from llm.prep.readers import Broken, Text
from llm.prep.sources import Corpus, Piece
from llm.prep.token_files import Ids, TokenSource

BATCH_CHARS = 1 << 21
PART_CHARS = 1 << 28
UNIT_CHARS = 256  # what a unit counts for beside its text, so that a batch or a part of tiny ones is bounded too
CHARS_PER_ID = 4
UNIT = np.dtype([("hash", "<u8"), ("more_hash", "<u8"), ("tokens", "<u4"), ("chars", "<u4"), ("opens", "?")])


class Part(BaseModel):
    name: str
    documents: int  # that were read, the skipped ones too
    tokens: int
    skipped: dict[str, int]

    def index(self, folder: Path) -> np.ndarray:
        return np.fromfile(folder / f"{self.name}.units", UNIT)

    def ids_path(self, folder: Path) -> Path:
        return folder / f"{self.name}.ids"


class Progress(BaseModel):
    parts: list[Part] = []
    finished: bool = False


class Unit(NamedTuple):
    content: str | np.ndarray
    before: str | None  # the text just before it, or None where it opens its document


@dataclass(frozen=True)
class Task:
    pieces: tuple[Piece, ...]
    cutting: Cutting
    tokenizer: str  # its fingerprint

    @cached_property
    def key(self) -> str:
        return hashlib.sha256(repr(self).encode(errors="replace")).hexdigest()[:24]

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)

    def progress(self, folder: Path) -> Progress:
        path = folder / f"{self.key}.json"
        return Progress.model_validate_json(path.read_bytes()) if path.exists() else Progress()

    def usable_progress(self, folder: Path, skip_bad: bool) -> Progress:
        progress = self.progress(folder)
        allowed = skip_bad or all(set(part.skipped) <= {"empty"} for part in progress.parts)
        return progress if allowed and all(part.ids_path(folder).exists() for part in progress.parts) else Progress()


def tasks_of(corpus: Corpus, cutting: Cutting, tokenizer: Tokenizer) -> list[Task]:
    """Small files of text go together."""
    groups: list[list[Piece]] = []
    room = 0
    for piece in corpus.pieces():
        size = PIECE_BYTES + 1 if isinstance(piece.source, TokenSource) else piece.size + 4096
        if size > room:
            groups.append([])
            room = PIECE_BYTES
        groups[-1].append(piece)
        room -= size
    return [Task(tuple(group), cutting, tokenizer.fingerprint) for group in groups]


def encode_task(task: Task, folder: Path, encode: BulkEncoder, skip_bad: bool) -> None:
    progress = task.usable_progress(folder, skip_bad)
    record = folder / f"{task.key}.json"
    if not progress.parts:  # it must not vouch for files that are being written again
        record.unlink(missing_ok=True)
    documents = (document for piece in task.pieces for document in piece.read())
    remaining = islice(documents, sum(part.documents for part in progress.parts), None)
    while not progress.finished:
        with _PartWriter(folder, f"{task.key}-{len(progress.parts)}", encode) as writer:
            for document in remaining:
                if not isinstance(document, Broken):
                    writer.add(_units(document, task.cutting))
                elif skip_bad:
                    writer.add(iter(()), document.reason)
                else:
                    raise document.error()
                if writer.chars >= PART_CHARS:
                    break
            else:
                progress.finished = True
            progress.parts.append(writer.finish())
        replace_text(record, progress.model_dump_json())


def _units(document: Text | Ids, cutting: Cutting) -> Iterator[Unit]:
    before = None
    if isinstance(document, Ids):
        whole = CHARS_PER_ID * len(document.span) <= cutting.whole_chars
        for ids in document.runs(max(1, len(document.span) if whole else cutting.passage_chars // CHARS_PER_ID)):
            yield Unit(ids.astype("<u4"), before)
            before = ""
        return
    for passage in cutting.passages(document):
        yield Unit(passage, before)
        before = passage[-2:]


class _PartWriter(ThreadPoolExecutor):
    """Each batch is encoded and written while the next is read."""

    def __init__(self, folder: Path, name: str, encode: BulkEncoder) -> None:
        super().__init__(1)
        self._encode, self._dtype = encode, token_dtype(encode.tokenizer.vocab_size)
        self._part, self._skipped = Part(name=name, documents=0, tokens=0, skipped={}), Counter[str]()
        self._paths = self._part.ids_path(folder), folder / f"{name}.units"
        for path in self._paths:
            path.write_bytes(b"")
        self._batch: list[Unit] = []
        self._writing: Future[None] | None = None
        self.chars = self._sent_chars = 0

    def add(self, units: Iterator[Unit], reason_if_none: str = "empty") -> None:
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
        self._send()
        for path in self._paths:
            flush(path)
        return self._part.model_copy(update={"skipped": dict(self._skipped)})

    def _send(self) -> None:
        index = _index(self._batch)
        if self._writing:
            self._writing.result()
        self._writing = self.submit(self._write, self._batch, index) if self._batch else None
        self._batch, self._sent_chars = [], self.chars

    def _write(self, batch: list[Unit], index: np.ndarray) -> None:
        contents: list = [unit.content for unit in batch]
        if isinstance(contents[0], str):
            ids, index["tokens"] = self._encode(contents, [unit.before or "" for unit in batch])
        else:
            ids, index["tokens"] = np.concatenate(contents), list(map(len, contents))
        for path, array in zip(self._paths, (ids.astype(self._dtype), index), strict=True):
            with path.open("ab") as file:
                file.write(array.tobytes())
        self._part.tokens += len(ids)


def _chars(unit: Unit) -> int:
    return len(unit.content) * (1 if isinstance(unit.content, str) else CHARS_PER_ID)


def _index(batch: list[Unit]) -> np.ndarray:
    contents = (unit.content.encode() if isinstance(unit.content, str) else unit.content.data for unit in batch)
    digests = np.frombuffer(b"".join([hashlib.sha256(content).digest() for content in contents]), ">u8")
    index = np.zeros(len(batch), UNIT)
    index["hash"], index["more_hash"] = digests[::4], digests[1::4]
    index["chars"], index["opens"] = list(map(_chars, batch)), [unit.before is None for unit in batch]
    return index
