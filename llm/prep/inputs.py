"""From an INPUT argument to files, here or behind a URL, and opening them."""

import glob
import io
import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from llm.errors import UserError
from llm.files import user_path

CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
BUFFER = 1 << 20
PIECE_BYTES = 1 << 24  # what a worker takes on at once; it never depends on the workers, and so neither does the result


@dataclass(frozen=True)
class File:
    url: str  # or an absolute path
    size: int
    stamp: int | str  # changes when the content does

    def __str__(self) -> str:
        """Without any password or signature in it."""
        scheme, is_url, rest = self.url.partition("://")
        host, slash, path = rest.partition("/")
        return f"{scheme}://{host.rpartition('@')[2]}{slash}{path.partition('?')[0]}" if is_url else self.url

    @property
    def path(self) -> PurePosixPath:
        return PurePosixPath(str(self))

    @property
    def identity(self) -> str:
        """The same for one file, however it was reached."""
        return str(self) if "://" in self.url else os.path.realpath(self.url)

    @property
    def codec(self) -> str | None:
        return CODECS.get(self.path.suffix.lower())

    @property
    def kind(self) -> str:
        """Its suffix, under that of any compression."""
        return PurePosixPath(self.path.stem if self.codec else self.path).suffix.lower()

    def open(self) -> BinaryIO:
        """Decompressed."""
        if "://" in self.url:
            system, path = _remote(self.url)
            stream = system.open(path, "rb")
        else:
            stream = Path(self.url).open("rb", BUFFER)  # noqa: SIM115
        if not self.codec:
            return stream
        import pyarrow as pa

        return io.BufferedReader(pa.input_stream(stream, self.codec), BUFFER)

    def beside(self, name: str) -> "File | None":
        """The file of this name in the same folder, if there is one."""
        return find_file(f"{self.url.rpartition('/')[0]}/{name}")


def find_file(name: str) -> File | None:
    if "://" not in name:
        return _local(local) if (local := user_path(name)).is_file() else None
    system, path = _remote(name)
    try:
        info = system.info(path)
    except FileNotFoundError:
        return None
    return _described(name, info) if info["type"] == "file" else None


def expand(name: str) -> list[list[File]]:
    """For each file or folder that a name or a glob matches, its files."""
    if "://" in name:
        return _expand_url(name)
    if (path := user_path(name)).exists() and not (path.is_file() or path.is_dir()):
        raise UserError(f"{name} is a pipe or a device, and inputs are read more than once. Save it to a file.")
    matches = [path] if path.exists() else list(map(Path, sorted(glob.glob(str(path), recursive=True))))  # noqa: PTH207
    groups = [[_local(match)] if match.is_file() else _folder(match) for match in matches if match.exists()]
    if matches and not any(groups):
        raise UserError(f"{name} holds no files.")
    return list(filter(None, groups))


def _local(path: Path) -> File:
    status = path.stat()
    return File(str(path.absolute()), status.st_size, status.st_mtime_ns)


def _folder(folder: Path) -> list[File]:
    paths = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        paths += [Path(parent, name) for name in names if not name.startswith(".")]
    return list(map(_local, sorted(paths)))


def _remote(url: str) -> tuple[Any, str]:
    from fsspec.core import url_to_fs

    try:
        return url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise UserError(f"{File(url, 0, '')} cannot be opened: {error}") from None


def _expand_url(url: str) -> list[list[File]]:
    system, path = _remote(url)
    if "*" not in url and (file := find_file(url)) and not url.endswith("/"):
        return [[file]]
    listing = system.glob(path, detail=True) if glob.has_magic(path) else system.find(path, detail=True)
    # A listing gives bare paths. Whatever came before ours, such as a host and a user, must go before them too.
    front = url.rstrip("/").removesuffix(path.rstrip("/")) if path.rstrip("/") in url else None
    files = [
        _described(system.unstrip_protocol(name) if front is None else front + name, info)
        for name, info in sorted(listing.items())
        if info["type"] == "file" and "/." not in name.removeprefix(path.partition("*")[0].rstrip("/"))
    ]
    if glob.has_magic(path):
        return [[file] for file in files]
    return [files] if files else []


def _described(url: str, info: dict[str, Any]) -> File:
    if info["size"] is None:
        raise UserError(f"{File(url, 0, '')} does not tell its size. Download it first.")
    stamps = (info.get(key) for key in ("ETag", "etag", "blob_id", "mtime", "LastModified", "last_modified"))
    return File(url, info["size"], str(next(filter(None, stamps), "")))
