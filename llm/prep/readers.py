"""The documents in a file of text or of records. A reader that is given a share reads only that part of its file."""

import codecs
import csv
import io
import json
import re
import tarfile
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any, BinaryIO

from llm.errors import UserError
from llm.prep import pictures
from llm.prep.columns import read_columns
from llm.prep.inputs import File
from llm.prep.records import (
    MAX_RECORD,
    Broken,
    Options,
    Record,
    Share,
    Text,
    first_bad,
    from_record,
    no_field,
    not_utf8,
    place_in,
    too_long,
    unreadable,
)

BLOCK = 1 << 22  # characters read from a text file at a time
JSON_LINES, TABLES, COLUMNS = {".jsonl", ".ndjson", ".json"}, {".csv"}, {".parquet", ".arrow", ".feather"}
_FIRST, _NEXT = re.compile(r"\s*\[\s*"), re.compile(r"\s*,\s*")  # what comes before a record of a JSON array


def is_plain_text(file: File) -> bool:
    return file.kind not in {*JSON_LINES, *TABLES, *COLUMNS, ".tar"}


def is_divisible(file: File) -> bool:
    return not file.codec and (file.kind in COLUMNS or (file.kind in JSON_LINES and not _is_array(file)))


def read_file(file: File, share: Share, options: Options) -> Iterator[Record]:
    try:
        if file.kind in COLUMNS:
            yield from read_columns(file, share, options)
        elif file.kind in TABLES:
            yield from _table(file, options)
        elif file.kind in JSON_LINES:
            yield from _json_array(file, options) if _is_array(file) else _json_lines(file, options, share)
        elif file.kind == ".tar":
            yield from _samples(file, options)
        elif options.separator:
            yield from _separated(file, options.separator)
        else:
            yield _whole(file)
    except (OSError, tarfile.TarError) as error:
        raise unreadable(file, error) from None


def _decoded(file: File, newline: str | None = None) -> io.TextIOWrapper:
    return io.TextIOWrapper(file.open(), "utf-8-sig", "surrogateescape", newline)


def _blocks(file: File) -> Iterator[str]:
    try:
        with _decoded(file) as stream:
            yield from iter(partial(stream.read, BLOCK), "")
    except OSError as error:
        raise unreadable(file, error) from None


def _whole(file: File) -> Text | Broken:
    """A long file is read twice, so that no part of a broken one is used."""
    line, kept = 1, list[str]()
    for block in _blocks(file):
        if (bad := first_bad(block)) is not None:
            return not_utf8(partial(place_in, file, "line", line + block.count("\n", 0, bad)))
        line, kept = line + block.count("\n"), [*kept[:1], block]
    return kept if len(kept) < 2 else _blocks(file)


def _separated(file: File, separator: str) -> Iterator[Record]:
    line, rest, overlong = 1, "", False
    for block in chain(_blocks(file), [None]):
        *pieces, rest = (rest + block).split(separator) if block else (rest, "")
        for piece in pieces:
            bad = first_bad(piece)
            if overlong:
                pass  # the end of a document that has been reported
            elif len(piece) > MAX_RECORD:
                yield too_long(partial(place_in, file, "line", line))
            elif bad is not None:
                yield not_utf8(partial(place_in, file, "line", line + piece.count("\n", 0, bad)))
            elif piece and not piece.isspace():
                yield (piece.strip("\n"),)
            line, overlong = line + piece.count("\n") + separator.count("\n"), False
        if len(rest) > MAX_RECORD + len(separator):
            if not overlong:
                yield too_long(partial(place_in, file, "line", line))
            line, rest, overlong = line + rest.count("\n", 0, -len(separator)), rest[-len(separator) :], True


def _json_lines(file: File, options: Options, share: Share) -> Iterator[Record]:
    """A share has the lines that start in its bytes."""

    def place(offset: int, column: str = "") -> str:
        with file.open() as again:
            sizes = (min(BLOCK, offset - start) for start in range(0, offset, BLOCK))
            return place_in(file, "line", 1 + sum(again.read(size).count(b"\n") for size in sizes)) + column

    span = share.range(file.size)
    with file.open() as stream:
        end = stream.seek(span.start - 1) + _skip_line(stream) if span.start else 0
        while (share.of == 1 or end < span.stop) and (line := stream.readline(MAX_RECORD + 1)):
            start, end = end, end + len(line)
            if len(line) > MAX_RECORD:
                end += 0 if line.endswith(b"\n") else _skip_line(stream)
                yield too_long(partial(place, start))
            elif (line := line.removeprefix(codecs.BOM_UTF8)) and not line.isspace():
                try:
                    yield from_record(json.loads(line.decode()), options, partial(place, start), file)
                except UnicodeDecodeError:
                    yield not_utf8(partial(place, start))
                except (ValueError, RecursionError) as error:
                    column = f", column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
                    problem = f"{getattr(error, 'msg', error)}. Each line must be one JSON object. Repair it"
                    yield Broken("broken", partial(place, start, column), problem)


def _skip_line(stream: BinaryIO) -> int:
    length = 0
    while part := stream.readline(BLOCK):
        length += len(part)
        if part.endswith(b"\n"):
            break
    return length


def _is_array(file: File) -> bool:
    if file.kind != ".json":
        return False
    try:
        with file.open() as stream:
            return stream.read(4096).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[")
    except OSError as error:
        raise unreadable(file, error) from None


def _json_array(file: File, options: Options) -> Iterator[Record]:
    """Record by record, with the parser of JSON lines. The streaming parsers alter halves of surrogate pairs."""
    blocks, decode, text, at, number = _blocks(file), json.JSONDecoder().raw_decode, "", 0, 1
    while True:
        place, lead = partial(place_in, file, "record", number), (_FIRST if number == 1 else _NEXT).match(text, at)
        try:
            record, end = decode(text, lead.end() if lead else len(text))
            if end == len(text):  # a number may go on
                raise ValueError("Expecting ']'")
        except (ValueError, RecursionError) as error:
            if len(text) - at <= MAX_RECORD and (block := next(blocks, "")):
                text, at = text[at:] + block, 0
                continue
            if "".join(text[at:].split()) == ("[]" if number == 1 else "]"):
                return
            problem = f"{getattr(error, 'msg', error)}. The file must be one JSON array, of records under 64 MiB"
            raise UserError(f"{place()}: {problem}.") from None
        yield from_record(record, options, place, file) if first_bad(text[at:end]) is None else not_utf8(place)
        at, number = end, number + 1


def _table(file: File, options: Options) -> Iterator[Record]:
    field = options.text_field
    csv.field_size_limit(MAX_RECORD)
    with _decoded(file, newline="") as stream:
        number, head = next(((n, line) for n, line in enumerate(stream, 1) if line.strip(" ,;\t\r\n")), (0, ""))
        if not head:
            return
        if first_bad(head) is not None:
            raise UserError(f"{file}, line {number}: not UTF-8 text. Save the file as UTF-8.")
        delimiter = max(",;\t", key=re.sub('".*?"', "", head).count)
        dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in head}
        names = [name.strip() for name in next(csv.reader([head], **dialect))]
        names = names if field in names else [field if name.lower() == field.lower() else name for name in names]
        if names.count(field) != 1:
            problem = f"two columns are named `{field}`. Rename one" if field in names else no_field(field, names)
            raise UserError(f"{file}, line {number}: {problem}.")
        rows = csv.reader(stream, strict=True, **dialect)
        while True:
            place = partial(place_in, file, "line", number + rows.line_num + 1)
            try:
                row = next(rows, None)
            except csv.Error as error:  # past a stray quote, nobody can tell where the records are
                raise UserError(f"{place()}: {error}. Quote the field, and double each quote inside it.") from None
            if row is None:
                return
            if not "".join(row).strip():
                continue
            if len(row) < len(names) or any(row[len(names) :]):
                yield Broken("broken", place, f"{len(row)} values for {len(names)} columns. Quote the text")
            elif first_bad((record := dict(zip(names, row, strict=False)))[field]) is None:
                yield from_record(record, options, place, file)
            else:
                yield not_utf8(place)


def _samples(file: File, options: Options) -> Iterator[Record]:
    """WebDataset's: a sample's images, and then its `.txt`, or else the text or the caption in its `.json`."""
    for key, members in pictures.tar_samples(file):
        place, contents = partial("{}, sample {}".format, file, key), dict(members)
        found = [(suffix, data) for suffix, data in members if suffix in pictures.KINDS]
        if not found:
            yield Broken("bad image", place, "it has no image. Of a tar file, only WebDataset's images can be read")
        elif None in (contents.get(".txt", b""), *(data for _, data in found)):
            yield too_long(place)
        else:
            try:
                text = (contents.get(".txt") or b"").decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n")
                fields = {} if text else json.loads(contents.get(".json") or "{}")
                caption = text or fields.get(options.text_field) or fields.get("caption")
            except (ValueError, AttributeError):
                yield Broken("broken", place, "its caption is not UTF-8 text, or its JSON is not one object. Repair it")
                continue
            yield from_record({options.text_field: caption, "images": [data for _, data in found]}, options, place)
