"""Stored files: writing them so that none is left half-made or overwritten, and holding them to their manifests."""

import hashlib
import json
import math
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout
from pydantic import BaseModel

from llm.errors import Damaged, UserError

MANIFEST = "manifest.json"
STAGING = ".llm-partial"
LOCK = ".llm-lock"

Manifest = TypeVar("Manifest", bound=BaseModel)


def user_path(path: str | os.PathLike[str]) -> Path:
    """Expand `~` as a shell does: where it names no user, it stays."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def is_hub_name(name: str) -> bool:
    """A mistyped folder must not become a request to the Hub, so a name needs its owner."""
    return bool(re.fullmatch(r"\w[\w-]*/\w[\w.-]*", name)) and not Path(name).parent.is_dir()


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Create `folder` and keep other jobs out of it. The lock dies with the process."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another job is writing to {folder}. Wait for it, or choose another folder.") from None
    try:
        yield
    finally:
        (folder / LOCK).unlink(missing_ok=True)
        lock.release()


def finished_names(folder: Path) -> set[str]:
    """What it holds, beside locks and unfinished work."""
    return {path.name for path in folder.glob("*") if not path.name.startswith((STAGING, LOCK))}


def folder_taken(out: Path) -> UserError:
    return UserError(f"{out} already exists and is not an empty folder. Choose another --out, or remove it.")


@contextmanager
def new_folder(out: Path, last: str) -> Iterator[Path]:
    """Yield a staging folder whose files move into `out` on success, the file named `last` after all the others."""
    existed = out.exists()
    if existed and (not out.is_dir() or {path.name for path in out.iterdir()} - {STAGING, LOCK}):
        raise folder_taken(out)
    staging = out / STAGING
    try:
        with exclusive(out):
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            try:
                yield staging
                for path in staging.rglob("*"):
                    flush(path)
                for path in sorted(staging.iterdir(), key=lambda path: path.name == last):
                    path.rename(out / path.name)
                flush(out)
            finally:
                shutil.rmtree(staging)
    finally:
        if not existed and out.is_dir() and not any(out.iterdir()):
            out.rmdir()


@contextmanager
def new_file(out: Path) -> Iterator[Path]:
    """Yield a staging path whose file becomes `out` on success."""
    taken = UserError(f"{out} already exists. Give --out the name of a new file.")
    if out.exists() or out.is_symlink():
        raise taken
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f"{STAGING}-", dir=out.parent) as staging:
        yield (path := Path(staging, out.name))
        flush(path)
        try:
            out.touch(exist_ok=False)  # another job may have taken the name meanwhile
        except FileExistsError:
            raise taken from None
        path.replace(out)
    flush(out.parent)


def first_free(names: Callable[[int], Path]) -> Path:
    """The first of the paths for 1, 2 and so on that does not exist."""
    return next(path for path in map(names, count(1)) if not path.exists())


def flush(path: Path) -> None:
    """Make a file's content, or a folder's list of names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_text(path: Path, text: str) -> None:
    """Write a file in one step: readers see the old text or the new."""
    partial = path.with_name(f"{STAGING}-{path.name}")
    partial.write_text(text, encoding="utf-8")
    flush(partial)
    partial.replace(path)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_file(path: Path, num_bytes: int, checksum: str | None = None) -> None:
    """Hold a file to the size, and optionally the checksum, that its manifest records."""
    if not path.is_file():
        raise Damaged(f"{path} is missing. Restore it from a copy.")
    if (size := path.stat().st_size) != num_bytes:
        raise Damaged(f"{path} is damaged: it has {size:,} bytes instead of {num_bytes:,}. Restore it from a copy.")
    if checksum is not None and sha256(path) != checksum:
        raise Damaged(f"{path} is damaged: its checksum has changed. Restore it from a copy.")


def finite(value: Any) -> Any:
    """JSON has no NaN, so null stands for it."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def fields_checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def read_manifest(folder: Path, schema: type[Manifest]) -> Manifest:
    path = folder / MANIFEST
    if not path.exists():
        raise Damaged(f"{path} is missing. Restore it from a copy.")
    return parse_manifest(path.read_bytes(), str(path), schema)


def parse_manifest(text: bytes, path: str, schema: type[Manifest]) -> Manifest:
    """`schema` states, as defaults, the `format` and the newest `version` that it reads."""
    kind, newest = schema.model_fields["format"].default, schema.model_fields["version"].default
    try:
        fields = json.loads(text)
        if not isinstance(fields, dict) or fields.get("format") != kind:
            raise ValueError(f"its format is not {kind}")
        checksum = fields.pop("checksum", None)
        # A flipped bit can raise the version too.
        if fields["version"] > newest and checksum != fields_checksum(fields | {"version": newest}):
            raise UserError(f"{path} has version {fields['version']}, which needs a newer llm-pretrain.")
        if checksum not in (None, fields_checksum(fields)):
            raise ValueError("it is damaged, and its checksum has changed")
        return schema.model_validate(fields)
    except UserError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{path} cannot be read: {error}") from None
