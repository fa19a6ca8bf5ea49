"""The documents in a file of text or of records. A reader that is given a share reads only that part of its file."""

import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any, BinaryIO, NamedTuple

from llm.errors import UserError
from llm.prep.inputs import File

BLOCK = 1 << 22  # characters read from a text file at a time
MAX_RECORD = 1 << 26  # bytes of a JSON line, or characters of any other document that is read in one piece
JSON_LINES, TABLES, COLUMNS = {".jsonl", ".ndjson", ".json"}, {".csv", ".tsv"}, {".parquet", ".arrow", ".feather"}

Text = Iterable[str]  # a document in consecutive blocks, so that one may exceed the memory
Place = Callable[[], str]  # called only for a message, because it may have to count lines


class Options(NamedTuple):
    text_field: str = "text"
    separator: str | None = None


class Share(NamedTuple):
    number: int = 0
    of: int = 1

    def range(self, length: int) -> range:
        return range(length * self.number // self.of, length * (self.number + 1) // self.of)


class Broken(NamedTuple):
    """A record that cannot be used. The ones after it can."""

    reason: str
    place: Place
    problem: str

    def error(self) -> UserError:
        return UserError(f"{self.place()}: {self.problem}, or pass --skip-bad.")


def is_plain_text(file: File) -> bool:
    return file.kind not in JSON_LINES | TABLES | COLUMNS


def is_divisible(file: File) -> bool:
    return not file.codec and (file.kind in COLUMNS or (file.kind in JSON_LINES and not _is_array(file)))


def read_file(file: File, share: Share, options: Options) -> Iterator[Text | Broken]:
    try:
        if file.kind in COLUMNS:
            yield from _columns(file, share, options.text_field)
        elif file.kind in TABLES:
            yield from _table(file, options.text_field)
        elif file.kind in JSON_LINES:
            yield from (_json_array if _is_array(file) else partial(_json_lines, share=share))(file, options.text_field)
        elif options.separator:
            yield from _separated(file, options.separator)
        else:
            yield _whole(file)
    except OSError as error:
        raise _unreadable(file, error) from None


def from_record(record: Any, field: str, place: Place) -> Text | Broken:
    if not isinstance(record, Mapping):
        return Broken("broken", place, "a record must be one JSON object. Repair it")
    if field not in record:
        return Broken("no text field", place, _no_field(field, record))
    if (value := record[field]) is None:
        return ()
    if not isinstance(value, str):
        return Broken("no text field", place, f"`{field}` holds {type(value).__name__}, not text. Check --text-field")
    if len(value) > MAX_RECORD:
        return _too_long(place)
    # JSON can spell half of a surrogate pair, which is no character: it becomes U+FFFD.
    return (
        value if _first_bad(value) is None else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace"),
    )


def _no_field(field: str, fields: Iterable[str]) -> str:
    return f"no field `{field}` among {list(fields)[:10]}. Name the right one with --text-field"


def _too_long(place: Place) -> Broken:
    return Broken("too long", place, f"the document is over the limit of {MAX_RECORD >> 20} MiB. Divide it")


def _not_utf8(place: Place) -> Broken:
    return Broken("not UTF-8", place, "not UTF-8 text. Save the file as UTF-8")


def _unreadable(file: File, error: Exception) -> UserError:
    return UserError(f"{file} cannot be read: {str(error).rstrip('.')}. If it is cut off or damaged, get it again.")


def _at(file: File, unit: str, number: int) -> str:
    return f"{file}, {unit} {number}"


def _first_bad(text: str) -> int | None:
    """Where a byte that is not UTF-8 stands, or half of a surrogate pair."""
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


def _decoded(file: File, newline: str | None = None) -> io.TextIOWrapper:
    return io.TextIOWrapper(file.open(), "utf-8-sig", "surrogateescape", newline)


def _blocks(file: File) -> Iterator[str]:
    try:
        with _decoded(file) as stream:
            yield from iter(partial(stream.read, BLOCK), "")
    except OSError as error:
        raise _unreadable(file, error) from None


def _whole(file: File) -> Text | Broken:
    """A long file is read twice, so that no part of a broken one is used."""
    line, kept = 1, list[str]()
    for block in _blocks(file):
        if (bad := _first_bad(block)) is not None:
            return _not_utf8(partial(_at, file, "line", line + block.count("\n", 0, bad)))
        line, kept = line + block.count("\n"), [*kept[:1], block]
    return kept if len(kept) < 2 else _blocks(file)


def _separated(file: File, separator: str) -> Iterator[Text | Broken]:
    line, rest, overlong = 1, "", False
    for block in chain(_blocks(file), [None]):
        *pieces, rest = (rest + block).split(separator) if block else (rest, "")
        for piece in pieces:
            bad = _first_bad(piece)
            if overlong or len(piece) > MAX_RECORD:
                yield from [] if overlong else [_too_long(partial(_at, file, "line", line))]
            elif bad is not None:
                yield _not_utf8(partial(_at, file, "line", line + piece.count("\n", 0, bad)))
            elif piece and not piece.isspace():
                yield (piece.strip("\n"),)
            line, overlong = line + piece.count("\n") + separator.count("\n"), False
        if len(rest) > MAX_RECORD + len(separator):
            yield from [] if overlong else [_too_long(partial(_at, file, "line", line))]
            line, rest, overlong = line + rest.count("\n", 0, -len(separator)), rest[-len(separator) :], True


def _json_lines(file: File, field: str, share: Share) -> Iterator[Text | Broken]:
    """A share has the lines that start in its bytes."""

    def place(offset: int, column: str = "") -> str:
        with file.open() as again:
            sizes = (min(BLOCK, offset - start) for start in range(0, offset, BLOCK))
            return _at(file, "line", 1 + sum(again.read(size).count(b"\n") for size in sizes)) + column

    span = share.range(file.size)
    with file.open() as stream:
        end = stream.seek(span.start - 1) + _skip_line(stream) if span.start else 0
        while (share.of == 1 or end < span.stop) and (line := stream.readline(MAX_RECORD + 1)):
            start, end = end, end + len(line)
            if len(line) > MAX_RECORD:
                end += 0 if line.endswith(b"\n") else _skip_line(stream)
                yield _too_long(partial(place, start))
            elif (line := line.removeprefix(codecs.BOM_UTF8)) and not line.isspace():
                try:
                    yield from_record(json.loads(line.decode()), field, partial(place, start))
                except UnicodeDecodeError:
                    yield _not_utf8(partial(place, start))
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
        raise _unreadable(file, error) from None


def _json_array(file: File, field: str) -> Iterator[Text | Broken]:
    import ijson

    number = 0
    with file.open() as head, file.open() as stream:
        stream.read(3 * (head.read(3) == codecs.BOM_UTF8))
        try:
            for number, record in enumerate(ijson.items(stream, "item", use_float=True), 1):
                yield from_record(record, field, partial(_at, file, "record", number))
        except (ijson.JSONError, UnicodeError) as error:
            cause = "not UTF-8 text" if isinstance(error, UnicodeError) else str(error).splitlines()[0].rstrip(".")
            raise UserError(f"{file}, after record {number}: {cause}. Save it as one JSON array, in UTF-8.") from None


def _table(file: File, field: str) -> Iterator[Text | Broken]:
    csv.field_size_limit(MAX_RECORD)
    with _decoded(file, newline="") as stream:
        number, head = next(((n, line) for n, line in enumerate(stream, 1) if line.strip(" ,;\t\r\n")), (0, ""))
        if not head:
            return
        if _first_bad(head) is not None:
            raise UserError(f"{file}, line {number}: not UTF-8 text. Save the file as UTF-8.")
        delimiter = max("\t,;" if file.kind == ".tsv" else ",;\t", key=re.sub('".*?"', "", head).count)
        dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in head}
        names = [name.strip() for name in next(csv.reader([head], **dialect))]
        names = names if field in names else [field if name.lower() == field.lower() else name for name in names]
        if names.count(field) != 1:
            problem = f"two columns are named `{field}`. Rename one" if field in names else _no_field(field, names)
            raise UserError(f"{file}, line {number}: {problem}.")
        rows, column = csv.reader(stream, strict=True, **dialect), names.index(field)
        while True:
            place = partial(_at, file, "line", number + rows.line_num + 1)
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
            else:
                yield (row[column],) if _first_bad(row[column]) is None else _not_utf8(place)


def _columns(file: File, share: Share, field: str) -> Iterator[Text | Broken]:
    import pyarrow as pa

    if file.codec:
        raise UserError(f"{file} is compressed as a whole, and its format needs to seek. Decompress it.")
    try:
        with file.open() as stream:
            for unit, column in (_parquet if file.kind == ".parquet" else _arrow)(file, stream, share, field):
                for number, value in enumerate(_values(column), 1):
                    place = partial(_at, file, f"{unit}, row", number)
                    yield _not_utf8(place) if value is ... else from_record({field: value}, field, place)
    except pa.ArrowException as error:
        raise _unreadable(file, error) from None


def _values(column: Iterable[Any]) -> Iterator[Any]:
    """Of Arrow arrays. An ellipsis stands for text that is not UTF-8."""
    for value in chain.from_iterable(column):
        try:
            yield value.as_py()
        except UnicodeDecodeError:
            yield ...


def _check_columns(file: File, names: list[str], field: str) -> None:
    if field not in names:
        raise UserError(f"{file}: {_no_field(field, names)}.")


def _parquet(file: File, stream: BinaryIO, share: Share, field: str) -> Iterator[tuple[str, Iterable[Any]]]:
    import pyarrow.parquet as pq

    table = pq.ParquetFile(stream, buffer_size=BLOCK, pre_buffer=False)
    _check_columns(file, table.schema_arrow.names, field)
    for group in share.range(table.num_row_groups):
        batches = table.iter_batches(256, [group], [field], use_threads=False)
        yield f"row group {group + 1}", (batch.column(0) for batch in batches)


def _arrow(file: File, stream: BinaryIO, share: Share, field: str) -> Iterator[tuple[str, Iterable[Any]]]:
    """`datasets` saves a stream of batches, which has no index. There a share has the batches that start in it."""
    import pyarrow as pa

    indexed = stream.read(6) == b"ARROW1"
    stream.seek(0)
    source = pa.PythonFile(stream, "r") if "://" in file.url else pa.memory_map(file.url)
    table = (pa.ipc.open_file if indexed else pa.ipc.open_stream)(source)
    _check_columns(file, table.schema.names, field)
    if indexed:
        yield from ((f"batch {n + 1}", [table.get_batch(n)[field]]) for n in share.range(table.num_record_batches))
        return
    span, start = share.range(file.size), 0
    for number, batch in enumerate(table, 1):
        yield from [(f"batch {number}", [batch[field]])] if start in span else []
        if (start := source.tell()) >= span.stop:
            break
