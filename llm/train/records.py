"""The files of a run folder beside its checkpoints: the resolved config, the history, and lines of metrics."""

import json
import logging
import mmap
import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from llm.checkpoint.manifest import FOLDER
from llm.checkpoint.mirror import HISTORY
from llm.config.load import to_yaml
from llm.config.schema import RunConfig
from llm.errors import UserError
from llm.files import finite, first_free, parse_manifest, replace_text

log = logging.getLogger(__name__)

CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
DETAILS = "details.jsonl"
TENSORBOARD = "tensorboard"
RECORDS = (CONFIG, HISTORY, METRICS, DETAILS)  # the first marks the folder as a run's
HEADER = "# Resolved and written by `llm train`.\n"


class Event(BaseModel):
    kind: Literal["resume", "rollback", "stop"]
    step: int
    text: str


class History(BaseModel):
    """What has happened to a run. Unlike its metrics, this is never wound back."""

    format: str = "llm-history"
    version: int = 1
    id: str = Field(default_factory=lambda: secrets.token_hex(6))
    skips: list[tuple[int, int]] = []  # also those that no checkpoint knows of yet
    events: list[Event] = []

    @classmethod
    def read(cls, out: Path) -> "History | None":
        path = out / HISTORY
        return parse_manifest(path.read_bytes(), str(path), cls) if path.exists() else None

    def write(self, out: Path) -> None:
        replace_text(out / HISTORY, self.model_dump_json(indent=1) + "\n")


def is_run_folder(out: Path) -> bool:
    return (out / CONFIG).is_file() and (out / CONFIG).read_bytes().startswith(HEADER.strip().encode())


def check_run_folder(out: Path, resuming: bool) -> None:
    """A run may share its folder, but never takes over a file that it did not write."""
    if out.exists() and not out.is_dir():
        raise UserError(f"out={out} is a file. Give a folder.")
    if is_run_folder(out):
        return
    for name in (CONFIG,) if resuming else (*RECORDS, FOLDER):
        if (out / name).exists():
            raise UserError(f"{out / name} exists and was not written by `llm train`. Move it, or change `out`.")


def set_aside(out: Path) -> None:
    """Keep the records of another run that left no checkpoint here."""
    folder = first_free(lambda number: out / f"earlier-{number}")
    folder.mkdir()
    for path in filter(Path.exists, (out / name for name in (TENSORBOARD, *reversed(RECORDS)))):
        path.rename(folder / path.name)
    log.warning("Moved the records of an earlier run to %s", folder)


def config_text(config: RunConfig) -> str:
    return HEADER + to_yaml(config)


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Without one that is still being written."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        yield from filter(None, map(_parse, file))


def append_line(path: Path, values: dict[str, Any]) -> None:
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(finite(values)) + "\n")
    except OSError as error:
        raise UserError(
            f"{path} could not be written ({error.strerror}). The checkpoints are intact. "
            "Make room on the disk, and run the same command again."
        ) from None


def wind_back(out: Path, step: int, names: Sequence[str] = (METRICS, DETAILS)) -> None:
    """Drop the lines of any steps after `step`, which will be trained again. Only those are read."""
    for name in names:
        with (out / name).open("a+b") as file:
            if end := file.tell():
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
                    while end:
                        start = text.rfind(b"\n", 0, end - 1) + 1
                        if (line := _parse(text[start:end])) and line["step"] <= step:
                            break
                        end = start
                file.truncate(end)


def last_line(path: Path) -> dict[str, Any] | None:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 65536))
        return _parse(b"".join(file.readlines()[-1:]))


def _parse(line: bytes) -> dict[str, Any] | None:
    with suppress(ValueError):  # after a power cut, the end of a file can hold anything
        if line.endswith(b"\n") and isinstance(values := json.loads(line), dict) and "step" in values:
            return values
    return None
