"""Documents with images: in records, by path or as bytes, and in WebDataset's tar files."""

import re
import tarfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from llm.errors import UserError
from llm.prep.inputs import File, find_file

KINDS = {".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".jp2", ".ppm", ".pgm"}
FIELDS = ("image", "images", "texts")
MAX_BYTES = 1 << 26
PLACEHOLDER = re.compile(r"<\|image\|>|<image>")


class Picture(NamedTuple):
    name: str
    read: Callable[[], bytes]


class Stored(NamedTuple):
    """A picture that has been decoded once, and so is known to be sound."""

    data: bytes
    height: int
    width: int


class Illustrated(NamedTuple):
    """Its pictures are read only by whoever needs them."""

    parts: list[str | Picture]
    place: Callable[[], str]

    def loaded(self) -> list[str | Stored]:
        from llm.data.images import open_image

        def load(picture: Picture) -> Stored:
            image = open_image(data := picture.read(), picture.name)
            return Stored(data, image.height, image.width)

        return [part if isinstance(part, str) else load(part) for part in self.parts]


def record_parts(record: Mapping[str, Any], text: str, file: File | None, wanted: bool) -> list[str | Picture] | None:
    """None if it has no image. Raises a UserError that does not say which record it is."""
    given, texts = record.get("images"), record.get("texts")
    if isinstance(given, list) and isinstance(texts, list):
        if len(given) != len(texts) or not all(isinstance(own, str | None) for own in texts):
            raise UserError("`images` and `texts` must be lists of one length, with null where the other has a part")
        pairs = zip((image and wanted and _picture(image, file) for image in given), texts, strict=True)
        return [part for pair in pairs for part in pair if part]
    given = record.get("image") or given
    pictures = [_picture(image, file) for image in (given if isinstance(given, list) else [given]) if image]
    return interleave(text, pictures) if pictures else None


def interleave(text: str, pictures: list[Picture]) -> list[str | Picture]:
    """Each at its placeholder or, if the text has none, all before it."""
    first, *others = PLACEHOLDER.split(text)
    if not others:
        return [*pictures, text]
    if len(others) != len(pictures):
        raise UserError(f"the text has {len(others)} placeholder(s) for {len(pictures)} image(s)")
    return [first, *(part for pair in zip(pictures, others, strict=True) for part in pair)]


def _picture(value: Any, file: File | None) -> Picture:
    if isinstance(value, Mapping):  # as `datasets` stores one
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes):
        return Picture("its image", partial(_checked, len(value), "its image", lambda: value))
    if not isinstance(value, str) or "://" in value or "\0" in value:
        raise UserError("its image is neither a path nor bytes, and no URL is fetched. For the text, pass --no-images")
    return Picture(value, partial(_read, value, file))


def _read(path: str, beside: File | None) -> bytes:
    """Lists that were made on Windows have backslashes."""
    is_local = beside is not None and "://" not in beside.url
    for name in dict.fromkeys([path, path.replace("\\", "/")]):
        try:
            if file := find_file(name) if is_local and Path(name).is_absolute() else beside and beside.beside(name):
                with file.open() as stream:
                    return _checked(file.size, path, stream.read)
        except OSError as error:
            raise UserError(f"{path} cannot be read: {error.strerror or error}") from None
    raise UserError(f"{path} is missing. An image's path starts from the folder of the file that names it")


def _checked(size: int, name: str, read: Callable[[], bytes]) -> bytes:
    if size > MAX_BYTES:
        raise UserError(f"{name} is over the limit of {MAX_BYTES >> 20} MiB. Shrink it or leave it out")
    return read()


def tar_samples(file: File) -> Iterator[tuple[str, list[tuple[str, bytes | None]]]]:
    """Each key with its members' suffixes and contents. Nothing is extracted, and one past the limit is None."""

    def key(member: tarfile.TarInfo) -> str:
        path = PurePosixPath(member.name)
        return str(path.with_name(path.name.partition(".")[0]))

    with file.open() as stream, tarfile.open(fileobj=stream, mode="r|", tarinfo=_Member) as archive:

        def content(member: tarfile.TarInfo) -> bytes | None:
            archive.members.clear()  # type: ignore[attr-defined]  # it would list them all
            return inner.read() if member.size <= MAX_BYTES and (inner := archive.extractfile(member)) else None

        members = (m for m in iter(archive.next, None) if m.isfile() and not Path(m.name).name.startswith((".", "__")))
        for name, group in groupby(members, key):
            yield name, [(PurePosixPath(member.name).suffix.lower(), content(member)) for member in group]


class _Member(tarfile.TarInfo):
    """tarfile takes a header that is cut off or damaged for the end of the archive."""

    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> Any:
        try:
            return super().frombuf(buf, encoding, errors)
        except tarfile.HeaderError as error:
            if len(buf) == tarfile.BLOCKSIZE and not any(buf):
                raise
            raise tarfile.ReadError(error) from None
