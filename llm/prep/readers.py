"""The documents in a file of text or of records. A reader that is given a share reads only that part of its file."""

import codecs
import csv
import io
import json
import re
import tarfile
from collections.abc import Callable, Container, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any, BinaryIO, NamedTuple

from llm.errors import UserError
from llm.prep import pictures
from llm.prep.inputs import File
from llm.prep.pictures import Illustrated, Picture

BLOCK = 1 << 22  # characters read from a text file at a time
ROWS = 128  # of a table, at a time
MAX_RECORD = 1 << 26  # bytes of a JSON line, or characters of any other document that is read in one piece
JSON_LINES, TABLES, COLUMNS = {".jsonl", ".ndjson", ".json"}, {".csv"}, {".parquet", ".arrow", ".feather"}
_FIRST, _NEXT = re.compile(r"\s*\[\s*"), re.compile(r"\s*,\s*")  # what comes before a record of a JSON array

Text = Iterable[str]  # a document in consecutive blocks, so that one may exceed the memory
Wanted = Callable[[list[str]], list[str]]  # from a table's columns to those that are read
Place = Callable[[], str]  # called only for a message, because it may have to count lines


class Options(NamedTuple):
    text_field: str = "text"
    separator: str | None = None
    images: bool = True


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


Record = Text | Illustrated | Broken


def is_plain_text(file: File) -> bool:
    return file.kind not in {*JSON_LINES, *TABLES, *COLUMNS, ".tar"}


def is_divisible(file: File) -> bool:
    return not file.codec and (file.kind in COLUMNS or (file.kind in JSON_LINES and not _is_array(file)))


def read_file(file: File, share: Share, options: Options) -> Iterator[Record]:
    try:
        if file.kind in COLUMNS:
            yield from _columns(file, share, options)
        elif file.kind in TABLES:
            yield from _table(file, options)
        elif file.kind in JSON_LINES:
            yield from (_json_array if _is_array(file) else partial(_json_lines, share=share))(file, options)
        elif file.kind == ".tar":
            yield from _samples(file, options)
        elif options.separator:
            yield from _separated(file, options.separator)
        else:
            yield _whole(file)
    except (OSError, tarfile.TarError) as error:
        raise _unreadable(file, error) from None


def from_record(record: Any, options: Options, place: Place, file: File | None = None) -> Record:
    field = options.text_field
    if not isinstance(record, dict):
        return Broken("broken", place, "a record must be one JSON object. Repair it")
    if field not in record and not _is_interleaved(record):
        return Broken("no text field", place, _no_field(field, record))
    if not isinstance(value := record.get(field), str | None):
        return Broken("no text field", place, f"`{field}` holds {type(value).__name__}, not text. Check --text-field")
    if len(text := value or "") > MAX_RECORD:
        return _too_long(place)
    if ("image" not in record and "images" not in record) or not (options.images or field not in record):
        return (_repaired(text),)
    try:
        parts = pictures.record_parts(record, text, file, options.images) or [text]
    except UserError as error:
        return Broken("bad image", place, str(error))
    return _document(parts, place)


def wanted_columns(names: Iterable[str], options: Options) -> list[str]:
    """None, if they hold no documents."""
    names = list(names)
    if options.text_field not in names and not _is_interleaved(names):
        return []
    extra = pictures.FIELDS if options.images or options.text_field not in names else ()
    return [name for name in names if name in (options.text_field, *extra)]


def _is_interleaved(fields: Container[str]) -> bool:
    return "texts" in fields and "images" in fields


def _document(parts: list[str | Picture], place: Place) -> Text | Illustrated:
    parts = [_repaired(part) if isinstance(part, str) else part for part in parts if part]
    texts = [part for part in parts if isinstance(part, str)]
    return ("\n".join(texts),) if texts == parts else Illustrated(parts, place)


def _repaired(text: str) -> str:
    """JSON can spell half of a surrogate pair, which is no character: it becomes U+FFFD."""
    return text if _first_bad(text) is None else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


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


def _separated(file: File, separator: str) -> Iterator[Record]:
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


def _json_lines(file: File, options: Options, share: Share) -> Iterator[Record]:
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
                    yield from_record(json.loads(line.decode()), options, partial(place, start), file)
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


def _json_array(file: File, options: Options) -> Iterator[Record]:
    """Record by record, with the parser of JSON lines. The streaming parsers alter halves of surrogate pairs."""
    blocks, decode, text, at, number = _blocks(file), json.JSONDecoder().raw_decode, "", 0, 1
    while True:
        place, lead = partial(_at, file, "record", number), (_FIRST if number == 1 else _NEXT).match(text, at)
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
        yield from_record(record, options, place, file) if _first_bad(text[at:end]) is None else _not_utf8(place)
        at, number = end, number + 1


def _table(file: File, options: Options) -> Iterator[Record]:
    field = options.text_field
    csv.field_size_limit(MAX_RECORD)
    with _decoded(file, newline="") as stream:
        number, head = next(((n, line) for n, line in enumerate(stream, 1) if line.strip(" ,;\t\r\n")), (0, ""))
        if not head:
            return
        if _first_bad(head) is not None:
            raise UserError(f"{file}, line {number}: not UTF-8 text. Save the file as UTF-8.")
        delimiter = max(",;\t", key=re.sub('".*?"', "", head).count)
        dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in head}
        names = [name.strip() for name in next(csv.reader([head], **dialect))]
        names = names if field in names else [field if name.lower() == field.lower() else name for name in names]
        if names.count(field) != 1:
            problem = f"two columns are named `{field}`. Rename one" if field in names else _no_field(field, names)
            raise UserError(f"{file}, line {number}: {problem}.")
        rows = csv.reader(stream, strict=True, **dialect)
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
            elif _first_bad((record := dict(zip(names, row, strict=False)))[field]) is None:
                yield from_record(record, options, place, file)
            else:
                yield _not_utf8(place)


def _samples(file: File, options: Options) -> Iterator[Record]:
    """WebDataset's: a sample's images, and then its `.txt`, or else the text or the caption in its `.json`."""
    for key, members in pictures.tar_samples(file):
        place, contents = partial("{}, sample {}".format, file, key), dict(members)
        found = [(suffix, data) for suffix, data in members if suffix in pictures.KINDS]
        if not found:
            yield Broken("bad image", place, "it has no image. Of a tar file, only WebDataset's images can be read")
        elif None in (contents.get(".txt", b""), *(data for _, data in found)):
            yield _too_long(place)
        else:
            try:
                text = (contents.get(".txt") or b"").decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n")
                fields = {} if text else json.loads(contents.get(".json") or "{}")
                caption = text or fields.get(options.text_field) or fields.get("caption")
            except (ValueError, AttributeError):
                yield Broken("broken", place, "its caption is not UTF-8 text, or its JSON is not one object. Repair it")
                continue
            yield from_record({options.text_field: caption, "images": [data for _, data in found]}, options, place)


def _columns(file: File, share: Share, options: Options) -> Iterator[Record]:
    import pyarrow as pa

    def wanted(names: list[str]) -> list[str]:
        if not (columns := wanted_columns(names, options)):
            raise UserError(f"{file}: {_no_field(options.text_field, names)}.")
        return columns

    if file.codec:
        raise UserError(f"{file} is compressed as a whole, and its format needs to seek. Decompress it.")
    try:
        with file.open() as stream:
            for unit, batches in (_parquet if file.kind == ".parquet" else _arrow)(file, stream, share, wanted):
                for number, row in enumerate(chain.from_iterable(map(_rows, batches)), 1):
                    place = partial(_at, file, f"{unit}, row", number)
                    yield _not_utf8(place) if row is None else from_record(row, options, place, file)
    except pa.ArrowException as error:
        raise _unreadable(file, error) from None


def _rows(batch: Any) -> list[dict[str, Any] | None]:
    """None stands for a row whose text is not UTF-8."""
    try:
        return batch.to_pylist()
    except UnicodeDecodeError:
        return [None] if len(batch) == 1 else [row for n in range(len(batch)) for row in _rows(batch.slice(n, 1))]


def _parquet(file: File, stream: BinaryIO, share: Share, wanted: Wanted) -> Iterator[tuple[str, Iterable[Any]]]:
    import pyarrow.parquet as pq

    table = pq.ParquetFile(stream, buffer_size=BLOCK, pre_buffer=False)
    columns = wanted(table.schema_arrow.names)
    for group in share.range(table.num_row_groups):
        yield f"row group {group + 1}", table.iter_batches(ROWS, [group], columns, use_threads=False)


def _arrow(file: File, stream: BinaryIO, share: Share, wanted: Wanted) -> Iterator[tuple[str, Iterable[Any]]]:
    """`datasets` saves a stream of batches, which has no index. There a share has the batches that start in it."""
    import pyarrow as pa

    def sliced(number: int, batch: Any) -> tuple[str, Iterable[Any]]:
        return f"batch {number + 1}", (batch.select(columns).slice(at, ROWS) for at in range(0, len(batch), ROWS))

    indexed = stream.read(6) == b"ARROW1"
    stream.seek(0)
    source = pa.PythonFile(stream, "r") if "://" in file.url else pa.memory_map(file.url)
    table = (pa.ipc.open_file if indexed else pa.ipc.open_stream)(source)
    columns = wanted(table.schema.names)
    if indexed:
        yield from (sliced(number, table.get_batch(number)) for number in share.range(table.num_record_batches))
        return
    span, start = share.range(file.size), 0
    for number, batch in enumerate(table):
        yield from [sliced(number, batch)] if start in span else []
        if (start := source.tell()) >= span.stop:
            break
