"""A task: the pieces of a corpus that one worker encodes into parts. A job that is started again keeps those."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

from pydantic import BaseModel

from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.files import replace_text
from llm.prep.encode import BulkEncoder
from llm.prep.inputs import PIECE_BYTES
from llm.prep.parts import CHARS_PER_ID, Part, PartWriter, Unit
from llm.prep.passages import Cutting
from llm.prep.pictures import Illustrated
from llm.prep.records import Broken, Text
from llm.prep.sources import Corpus, Document, Piece
from llm.prep.token_files import Ids, TokenSource

PART_CHARS = 1 << 28


class Progress(BaseModel):
    parts: list[Part] = []
    finished: bool = False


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
        return sum(piece.work for piece in self.pieces)

    def progress(self, folder: Path) -> Progress:
        path = folder / f"{self.key}.json"
        return Progress.model_validate_json(path.read_bytes()) if path.exists() else Progress()

    def usable_progress(self, folder: Path, skip_bad: bool) -> Progress:
        progress = self.progress(folder)
        allowed = skip_bad or all(set(part.skipped) <= {"empty"} for part in progress.parts)
        present = all(path.exists() for part in progress.parts for path in part.contents(folder))
        return progress if allowed and present else Progress()


def tasks_of(corpus: Corpus, cutting: Cutting, tokenizer: Tokenizer) -> list[Task]:
    """Small files of text go together."""
    groups: list[list[Piece]] = []
    room = 0
    for piece in corpus.pieces():
        size = PIECE_BYTES + 1 if isinstance(piece.source, TokenSource) else piece.work + 4096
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
        with PartWriter(folder, f"{task.key}-{len(progress.parts)}", encode) as writer:
            for document in remaining:
                if not isinstance(units := _read(document, task.cutting), Broken):
                    writer.add(units)
                elif skip_bad:
                    writer.add((), units.reason)
                else:
                    raise units.error()
                if writer.chars >= PART_CHARS:
                    break
            else:
                progress.finished = True
            progress.parts.append(writer.finish())
        replace_text(record, progress.model_dump_json())


def _read(document: Document, cutting: Cutting) -> Iterable[Unit] | Broken:
    if not isinstance(document, Illustrated):
        return document if isinstance(document, Broken) else _units(document, cutting)
    try:
        return [Unit(document.loaded(), None)]
    except UserError as error:
        return Broken("bad image", document.place, str(error).rstrip("."))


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
