"""What every reader gives: from a record of any format to a document, or to the reason why it is none."""

from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple

from llm.errors import UserError
from llm.prep import pictures
from llm.prep.inputs import File
from llm.prep.pictures import Illustrated, Picture

MAX_RECORD = 1 << 26  # bytes of a JSON line, or characters of any other document that is read in one piece
Text = Iterable[str]  # a document in consecutive blocks, so that one may exceed the memory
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


def from_record(record: Any, options: Options, place: Place, file: File | None = None) -> Record:
    field = options.text_field
    if not isinstance(record, dict):
        return Broken("broken", place, "a record must be one JSON object. Repair it")
    if field not in record and not _is_interleaved(record):
        return Broken("no text field", place, no_field(field, record))
    if not isinstance(value := record.get(field), str | None):
        return Broken("no text field", place, f"`{field}` holds {type(value).__name__}, not text. Check --text-field")
    if len(text := value or "") > MAX_RECORD:
        return too_long(place)
    if ("image" not in record and "images" not in record) or (field in record and not options.images):
        return (_repaired(text),)
    try:
        parts = pictures.record_parts(record, text, file, options.images) or [text]
    except UserError as error:
        return Broken("bad image", place, str(error))
    return _document(parts, place)


def wanted_columns(names: Iterable[str], options: Options) -> list[str]:
    """Empty if they hold no documents."""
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
    return text if first_bad(text) is None else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def no_field(field: str, fields: Iterable[str]) -> str:
    return f"no field `{field}` among {list(fields)[:10]}. Name the right one with --text-field"


def too_long(place: Place) -> Broken:
    return Broken("too long", place, f"the document is over the limit of {MAX_RECORD >> 20} MiB. Divide it")


def not_utf8(place: Place) -> Broken:
    return Broken("not UTF-8", place, "not UTF-8 text. Save the file as UTF-8")


def unreadable(file: File, error: Exception) -> UserError:
    return UserError(f"{file} cannot be read: {str(error).rstrip('.')}. If it is cut off or damaged, get it again.")


def place_in(file: File, unit: str, number: int) -> str:
    return f"{file}, {unit} {number}"


def first_bad(text: str) -> int | None:
    """Where a byte that is not UTF-8 stands, or half of a surrogate pair."""
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None
