"""A corpus: the sources that INPUT arguments name, in a fixed order, and their pieces."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from llm.errors import UserError
from llm.prep import hub, readers, token_files
from llm.prep.hub import HubSource
from llm.prep.inputs import PIECE_BYTES, File, expand, find_file
from llm.prep.readers import Broken, Options, Share, Text
from llm.prep.token_files import Ids, TokenSource, Vocabulary

log = logging.getLogger(__name__)

RECORDS = {".jsonl", ".ndjson", *readers.COLUMNS}
# As plain text these would train on their syntax, without any error.
UNSUPPORTED = {".tar", ".tgz", ".zip", ".xz", ".7z", ".lz4", ".pdf", ".docx", ".xlsx", ".pkl", ".npz", ".pt"}

Document = Text | Ids | Broken


@dataclass(frozen=True)
class FileSource:
    file: File
    options: Options

    def __str__(self) -> str:
        return str(self.file)

    @property
    def size(self) -> int:
        return self.file.size

    @property
    def num_pieces(self) -> int:
        return -(-self.size // PIECE_BYTES) if self.size > PIECE_BYTES and readers.is_divisible(self.file) else 1

    def read(self, share: Share) -> Iterator[Text | Broken]:
        return readers.read_file(self.file, share, self.options)


Source = FileSource | HubSource | TokenSource


class Piece(NamedTuple):
    """Whole documents that can be read without those before them."""

    source: Source
    share: Share

    @property
    def size(self) -> int:
        return self.source.size // self.share.of

    def read(self) -> Iterator[Document]:
        return self.source.read(self.share)


@dataclass(frozen=True)
class Corpus:
    sources: Sequence[Source]

    @classmethod
    def find(
        cls,
        inputs: Sequence[str | Path],
        text_field: str = "text",
        separator: str | None = None,
        vocabulary: Vocabulary | None = None,
    ) -> "Corpus":
        """Each file counts once. Files of ids are accepted only with their `vocabulary`."""
        options, found = Options(text_field, separator), dict[str, File | HubSource]()
        for name in map(str, inputs):
            if name.startswith(hub.PREFIX) and "://" not in name:
                found[name] = HubSource.find(name, text_field)
            else:
                found |= {file.identity: file for file in _files(name, options)}
        sources: list[Source] = []
        for are_ids, run in groupby(found.values(), lambda item: getattr(item, "kind", "") in token_files.KINDS):
            if not are_ids:
                sources += [FileSource(item, options) if isinstance(item, File) else item for item in run]
            elif vocabulary is None:
                raise UserError(f"{next(run)} holds ids, not text. Give it to `llm shard`, with its tokenizer.")
            else:
                sources += token_files.token_sources([item for item in run if isinstance(item, File)], vocabulary)
        return cls(sources)

    def check_separator(self, separator: str | None) -> None:
        if separator and not any(isinstance(s, FileSource) and readers.is_plain_text(s.file) for s in self.sources):
            raise UserError("--separator divides plain text files, and the input has none. Leave it out.")

    @property
    def size(self) -> int:
        return sum(source.size for source in self.sources)

    @property
    def names(self) -> set[str]:
        files = (getattr(source, "files", [getattr(source, "file", source)]) for source in self.sources)
        return {file.identity if isinstance(file, File) else str(file) for group in files for file in group}

    def pieces(self) -> list[Piece]:
        counted = ((source, source.num_pieces) for source in self.sources)
        return [Piece(source, Share(number, count)) for source, count in counted for number in range(count)]


def _files(name: str, options: Options) -> list[File]:
    groups = expand(name) or [[file] for file in [find_file(f"{name}.bin")] if file]  # Megatron's are named so
    if not groups:
        raise UserError(f"{File(name, 0, '')}: no such file or folder.")
    files = [file for group in groups for file in _data_among(group, name, options) if not token_files.is_sidecar(file)]
    if not files:
        raise UserError(f"{groups[0][0]} only describes a file of ids. Give that file.")
    for file in files:
        if file.kind in UNSUPPORTED:
            raise UserError(f"{file}: {file.kind} files are not supported. Convert it to text, JSONL or Parquet.")
    return files


def _data_among(files: list[File], folder: str, options: Options) -> list[File]:
    """A data set's folder also holds its README and its metadata, which are not training text."""
    kinds = {file.kind for file in files}
    main = next((group for group in (RECORDS, token_files.KINDS, readers.TABLES) if group & kinds), None)
    if main is None or len(files) == 1:
        return files

    def is_data(file: File) -> bool:
        if file.kind in main or token_files.is_sidecar(file):
            return True
        if main is token_files.KINDS or file.path.stem.upper() in ("README", "LICENSE", "LICENCE"):
            return False
        return bool(file.kind == ".txt" or file.codec) or (not readers.is_plain_text(file) and _has_text(file, options))

    data = dict.fromkeys(filter(is_data, files))
    if others := sorted(file.path.name for file in files if file not in data):
        log.warning(
            "%s: left out %d file(s) beside the data: %s", File(folder, 0, ""), len(others), ", ".join(others[:5])
        )
    return list(data)


def _has_text(file: File, options: Options) -> bool:
    with suppress(UserError):
        return not isinstance(next(readers.read_file(file, Share(), options), ()), Broken)
    return False
