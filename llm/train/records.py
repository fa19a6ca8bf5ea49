"""The files of a run folder beside its checkpoints: the resolved config, and one line of metrics for each step."""

import json
import logging
import math
from itertools import count
from pathlib import Path
from typing import Any

from llm.checkpoint.manifest import FOLDER
from llm.config.load import to_yaml
from llm.config.schema import RunConfig
from llm.errors import UserError
from llm.files import flush, replace_text

log = logging.getLogger(__name__)

CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
HEADER = "# Resolved and written by `llm train`.\n"


def is_run_folder(out: Path) -> bool:
    return (out / CONFIG).is_file() and (out / CONFIG).read_bytes().startswith(HEADER.strip().encode())


def check_run_folder(out: Path, resuming: bool) -> None:
    """A run may share its folder, but never takes over a file that it did not write."""
    if out.exists() and not out.is_dir():
        raise UserError(f"out={out} is a file. Give a folder.")
    for name in () if is_run_folder(out) else (CONFIG,) if resuming else (CONFIG, METRICS, FOLDER):
        if (out / name).exists():
            raise UserError(f"{out / name} exists and was not written by `llm train`. Move it, or change `out`.")


def _set_aside(out: Path) -> None:
    """Keep the records of another run that left no checkpoint here."""
    folder = next(path for number in count(1) if not (path := out / f"earlier-{number}").exists())
    folder.mkdir()
    for path in filter(Path.exists, (out / METRICS, out / CONFIG)):
        path.rename(folder / path.name)
    log.warning("Moved the records of an earlier run to %s", folder)


class Records:
    def __init__(self, config: RunConfig, step: int) -> None:
        """Drops the lines of any steps after `step`, which were not saved and will be trained again."""
        self._path = Path(config.out, METRICS)
        config_path, text = Path(config.out, CONFIG), HEADER + to_yaml(config)
        if step == 0 and config_path.exists() and config_path.read_bytes() != text.encode():
            _set_aside(Path(config.out))
        replace_text(config_path, text)
        with self._path.open("a+b") as file:
            file.seek(0)
            size = 0
            for line in file:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
                size += len(line)
            file.truncate(size)

    def append(self, metrics: dict[str, Any]) -> None:
        finite = {key: None if value is None or not math.isfinite(value) else value for key, value in metrics.items()}
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(finite) + "\n")

    def flush(self) -> None:
        flush(self._path)
