"""Reading a corpus: from INPUT arguments to files, and from files to documents."""

import glob
import io
import json
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from llm.errors import UserError
from llm.files import user_path

log = logging.getLogger(__name__)

BLOCK = 1 << 22  # characters read from a text file at a time
CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
RECORDS = {".jsonl", ".ndjson", ".parquet"}
# As plain text these would train on their syntax, without any error.
UNSUPPORTED = {".csv", ".tsv", ".arrow", ".tar", ".tgz", ".zip", ".xz", ".pdf", ".docx", ".xlsx", ".bin", ".npy"}

Document = Iterable[str]  # its text in consecutive blocks, so that one document may exceed the memory


@dataclass(frozen=True)
class Corpus:
    files: Sequence[Path]
    text_field: str = "text"

    @classmethod
    def find(cls, inputs: Sequence[str], text_field: str = "text") -> "Corpus":
        """Expand files, folders and globs, in a fixed order and with each file once."""
        files = {path.resolve(): path for name in inputs for path in _expand(name)}
        for path in files.values():
            if _kind(path) in UNSUPPORTED:
                raise UserError(f"{path}: {_kind(path)} files are not supported. Convert it to text, JSONL or Parquet.")
        return cls(list(files.values()), text_field)

    def documents(self) -> Iterator[Document]:
        for path in self.files:
            yield from self.read(path)

    def read(self, path: Path) -> Iterator[Document]:
        if _kind(path) == ".parquet":
            return _parquet(path, self.text_field)
        if _kind(path) in (".jsonl", ".ndjson", ".json"):
            return _json_lines(path, self.text_field)
        return iter([_text(path)])


def _kind(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in CODECS else path).suffix.lower()


def _expand(name: str) -> list[Path]:
    path = user_path(name)
    if path.is_file():
        return [path]
    if path.is_dir():
        return _folder(path)
    if path.exists():
        raise UserError(f"{name} is a pipe or a device, and inputs are read more than once. Save it to a file.")
    if "://" in name or name.startswith("hf:"):
        raise UserError(f"{name}: only local files are supported. Download it first.")
    matches = [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]  # noqa: PTH207
    files = [match for match in matches if match.is_file()] or [file for match in matches for file in _folder(match)]
    if not files:
        raise UserError(f"{name}: no such file or folder.")
    return files


def _folder(folder: Path) -> list[Path]:
    files = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    if not files:
        raise UserError(f"{folder} holds no files.")
    if any(_kind(path) in RECORDS for path in files):
        # A data set's folder also holds its README and its metadata, which are not training text.
        others = {path for path in files if not _is_data(path)}
        if others:
            names = sorted(path.name for path in others)
            log.warning("%s: left out %d file(s) beside the data: %s", folder, len(names), ", ".join(names[:5]))
        files = [path for path in files if path not in others]
    return sorted(files)


def _is_data(path: Path) -> bool:
    plain_text = _kind(path) == ".txt" and path.stem.upper() not in ("README", "LICENSE", "LICENCE")
    return plain_text or _kind(path) in RECORDS or path.suffix.lower() in CODECS


def _open(path: Path) -> io.BufferedReader:
    return io.BufferedReader(pa.input_stream(path.open("rb"), CODECS.get(path.suffix.lower())), 1 << 16)


def _text(path: Path) -> Iterator[str]:
    try:
        with io.TextIOWrapper(_open(path), encoding="utf-8-sig") as file:
            while block := file.read(BLOCK):
                yield block
    except UnicodeDecodeError as error:
        culprit = error.object[max(error.start - 20, 0) : error.end]
        raise UserError(f"{path} is not UTF-8 text, at {culprit!r}. Save it as UTF-8, or leave it out.") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error}") from None


def _json_lines(path: Path, field: str) -> Iterator[Document]:
    number = 0
    try:
        with _open(path) as file:
            for number, line in enumerate(file, 1):
                if not (text := line.decode("utf-8-sig").strip()):
                    continue
                record = json.loads(text)
                if not isinstance(record, dict):
                    raise json.JSONDecodeError("Expecting an object", text, 0)
                if field not in record:
                    raise _no_field(f"{path}, line {number}", field, record)
                yield _document(record[field], f"{path}, line {number}", field)
    except UnicodeDecodeError:
        raise UserError(f"{path}, line {number}: not UTF-8 text. Save the file as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {number}, column {error.colno}: {error.msg}. Each line must be one JSON object."
        ) from None
    except OSError as error:
        raise UserError(f"{path} cannot be read after line {number}: {error}") from None


def _parquet(path: Path, field: str) -> Iterator[Document]:
    try:
        with pq.ParquetFile(path) as file:
            if field not in file.schema_arrow.names:
                raise _no_field(str(path), field, file.schema_arrow.names)
            for batch in file.iter_batches(batch_size=1024, columns=[field]):
                yield from (_document(value, str(path), field) for value in batch.column(0).to_pylist())
    except (OSError, pa.ArrowException, UnicodeDecodeError) as error:
        raise UserError(f"{path} cannot be read as Parquet: {error}") from None


def _no_field(place: str, field: str, fields: Iterable[str]) -> UserError:
    return UserError(f"{place}: no field `{field}` among {list(fields)[:10]}. Name the right one with --text-field.")


def _document(value: Any, place: str, field: str) -> Document:
    if value is None:
        return []
    if not isinstance(value, str):
        raise UserError(f"{place}: `{field}` holds {type(value).__name__}, not text. Check --text-field.")
    try:
        value.encode()
    except UnicodeEncodeError:  # JSON can spell half of a surrogate pair, which is no character: it becomes U+FFFD
        value = value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return [value]
