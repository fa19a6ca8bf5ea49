"""The records in Parquet and Arrow files."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any, BinaryIO

from llm.errors import UserError
from llm.prep.inputs import BUFFER, File
from llm.prep.records import (
    Options,
    Record,
    Share,
    from_record,
    no_field,
    not_utf8,
    place_in,
    unreadable,
    wanted_columns,
)

ROWS = 128  # of a table, at a time
Wanted = Callable[[list[str]], list[str]]  # from a table's columns to those that are read


def read_columns(file: File, share: Share, options: Options) -> Iterator[Record]:
    import pyarrow as pa

    def wanted(names: list[str]) -> list[str]:
        if not (columns := wanted_columns(names, options)):
            raise UserError(f"{file}: {no_field(options.text_field, names)}.")
        return columns

    if file.codec:
        raise UserError(f"{file} is compressed as a whole, and its format needs to seek. Decompress it.")
    try:
        with file.open() as stream:
            for unit, batches in (_parquet if file.kind == ".parquet" else _arrow)(file, stream, share, wanted):
                for number, row in enumerate(chain.from_iterable(map(_rows, batches)), 1):
                    place = partial(place_in, file, f"{unit}, row", number)
                    yield not_utf8(place) if row is None else from_record(row, options, place, file)
    except pa.ArrowException as error:
        raise unreadable(file, error) from None


def _rows(batch: Any) -> list[dict[str, Any] | None]:
    """None stands for a row whose text is not UTF-8."""
    try:
        return batch.to_pylist()
    except UnicodeDecodeError:
        return [None] if len(batch) == 1 else [row for n in range(len(batch)) for row in _rows(batch.slice(n, 1))]


def _parquet(file: File, stream: BinaryIO, share: Share, wanted: Wanted) -> Iterator[tuple[str, Iterable[Any]]]:
    import pyarrow.parquet as pq

    table = pq.ParquetFile(stream, buffer_size=BUFFER, pre_buffer=False)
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
        if start in span:
            yield sliced(number, batch)
        if (start := source.tell()) >= span.stop:
            break
