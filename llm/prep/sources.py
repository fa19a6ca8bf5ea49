"""A corpus: the sources that INPUT arguments name, in a fixed order, and their pieces."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from llm.errors import UserError
from llm.prep import hub, pictures, readers, token_formats
from llm.prep.hub import HubSource
from llm.prep.inputs import PIECE_BYTES, File, expand, find_file
from llm.prep.pictures import Illustrated
from llm.prep.records import Broken, Options, Record, Share
from llm.prep.token_files import Ids, TokenSource, Vocabulary

log = logging.getLogger(__name__)

RECORDS = {".jsonl", ".ndjson", *readers.COLUMNS}
# As plain text these would train on their syntax, without any error.
UNSUPPORTED = {".tsv", ".tgz", ".zip", ".xz", ".7z", ".lz4", ".pdf", ".docx", ".xlsx", ".pkl", ".npz", ".pt"}
TEXTS = {".txt", ".md", ".rst", ".html", ""}
LIST_FACTOR = 128

Document = Record | Ids


@dataclass(frozen=True)
class FileSource:
    file: File
    options: Options

    def __str__(self) -> str:
        return str(self.file)

    @property
    def size(self) -> int:
        return self.file.size

    @cached_property
    def work(self) -> int:
        """In bytes. A list of images' paths stands for far more than its own."""
        may_list = self.options.images and self.file.kind in readers.JSON_LINES
        if may_list and self.size > PIECE_BYTES // LIST_FACTOR:
            return self.size * (LIST_FACTOR if isinstance(_first(self.file, self.options), Illustrated) else 1)
        return self.size

    @property
    def num_pieces(self) -> int:
        return -(-self.work // PIECE_BYTES) if self.work > PIECE_BYTES and readers.is_divisible(self.file) else 1

    def read(self, share: Share) -> Iterator[Record]:
        return readers.read_file(self.file, share, self.options)


Source = FileSource | HubSource | TokenSource


class Piece(NamedTuple):
    """Whole documents that can be read without those before them."""

    source: Source
    share: Share

    @property
    def size(self) -> int:
        return self.source.size // self.share.of

    @property
    def work(self) -> int:
        return getattr(self.source, "work", self.source.size) // self.share.of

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
        images: bool = True,
    ) -> "Corpus":
        """Each file counts once. Files of ids are accepted only with their `vocabulary`."""
        options, found = Options(text_field, separator, images), dict[str, File | HubSource]()
        for name in map(str, inputs):
            if name.startswith(hub.PREFIX) and "://" not in name:
                found[name] = HubSource.find(name, options)
            else:
                found |= {file.identity: file for file in _files(name, options)}
        sources: list[Source] = []
        for are_ids, run in groupby(found.values(), lambda item: getattr(item, "kind", "") in token_formats.KINDS):
            if not are_ids:
                sources += [FileSource(item, options) if isinstance(item, File) else item for item in run]
            elif vocabulary is None:
                raise UserError(f"{next(run)} holds ids, not text. Give it to `llm shard`, with its tokenizer.")
            else:
                sources += token_formats.token_sources([item for item in run if isinstance(item, File)], vocabulary)
        return cls(sources)

    def check_options(self, text_field: str, separator: str | None) -> None:
        texts = [s for s in self.sources if not isinstance(s, TokenSource)]
        are_plain = {isinstance(source, FileSource) and readers.is_plain_text(source.file) for source in texts}
        if separator and True not in are_plain:
            raise UserError("--separator divides plain text files, and the input has none. Leave it out.")
        if text_field != Options().text_field and False not in are_plain:
            raise UserError("--text-field is for records, and no input's name ends in .jsonl, .parquet or the like.")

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


def _unbraced(name: str) -> list[str]:
    """WebDataset's `{000..123}`, as a shell expands it. Each must exist."""
    if not (match := re.search(r"\{(\d{1,7})\.\.(\d{1,7})\}", name)) or find_file(name):
        return [name]
    names = []
    for number in range(int(match[1]), int(match[2]) + 1):
        names.append(f"{name[: match.start()]}{number:0{len(match[1])}}{name[match.end() :]}")
        if not expand(names[-1]):
            raise UserError(f"{File(names[-1], 0, '')}: no such file or folder.")
    return names


def _files(name: str, options: Options) -> list[File]:
    groups = [group for each in _unbraced(name) for group in expand(each)]
    if not groups and (megatron := find_file(f"{name}.bin")):  # which names its files without the suffix
        groups = [[megatron]]
    if not groups:
        raise UserError(f"{File(name, 0, '')}: no such file or folder.")
    data = (file for group in groups for file in _data_among(group, name, options))
    files = [file for file in data if not token_formats.is_sidecar(file)]
    if not files:
        raise UserError(f"{groups[0][0]} only describes a file of ids. Give that file.")
    for file in files:
        if file.kind in pictures.KINDS:
            raise UserError(f'{file} is an image. List it in a JSONL file, as {{"image": PATH, "text": CAPTION}}.')
        if file.kind in UNSUPPORTED:
            raise UserError(f"{file}: {file.kind} files are not supported. Convert it to text, JSONL or Parquet.")
    return files


def _data_among(files: list[File], folder: str, options: Options) -> list[File]:
    """A data set's folder also holds its README and its metadata, which are not training text."""
    files = [file for file in files if file.kind not in pictures.KINDS] or files[:1]  # records may name those
    kinds, paths = {file.kind for file in files}, {file.path for file in files}
    main = next((group for group in (RECORDS, token_formats.KINDS, readers.TABLES, {".tar"}) if group & kinds), None)
    if any(file.kind == ".json" and file.codec for file in files):  # as C4's are named
        main = RECORDS
    if main is token_formats.KINDS and (texts := [f for f in files if f.kind in TEXTS and not _is_about(f)]):
        raise UserError(
            f"{folder} holds both ids and text, such as {texts[0].path.name}. Name the files that you mean."
        )
    if main is None or len(files) == 1:
        return files

    def has_text(file: File) -> bool:
        return not isinstance(_first(file, options), Broken | None)

    def is_data(file: File) -> bool:
        if file.kind == ".parquet" and file.path.with_suffix(".tar") in paths:  # img2dataset's metadata
            return False
        if file.kind in main or token_formats.is_sidecar(file):
            return True
        if main is token_formats.KINDS or _is_about(file):
            return False
        return bool(file.kind == ".txt" or file.codec) or (not readers.is_plain_text(file) and has_text(file))

    data = dict.fromkeys(filter(is_data, files))
    if others := sorted(file.path.name for file in files if file not in data):
        log.warning(
            "%s: left out %d file(s) beside the data: %s", File(folder, 0, ""), len(others), ", ".join(others[:5])
        )
    return list(data)


def _is_about(file: File) -> bool:
    return file.path.stem.upper() in ("README", "LICENSE", "LICENCE")


def _first(file: File, options: Options) -> Record | None:
    with suppress(UserError):
        return next(readers.read_file(file, Share(), options), None)
    return None
