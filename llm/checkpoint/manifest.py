"""What a checkpoint says about itself, and finding one. docs/checkpoints.md describes the format."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from llm.config.load import build_config, flatten
from llm.config.schema import RunConfig
from llm.data import tokenizer
from llm.data.order import Skips
from llm.data.tokenizer import Tokenizer
from llm.errors import Damaged, UserError
from llm.files import MANIFEST, check_file, fields_checksum, flush, read_manifest, sha256
from llm.optim.schedule import Turn

FOLDER = "checkpoints"  # inside a run folder
WEIGHTS = "model"  # the group of tensors that is enough to use the model


class Position(BaseModel):
    """How far a run has come."""

    step: int = 0
    seconds: float = 0.0  # wall time over all of its starts
    budget_seconds: float = 0.0  # the part of that which counts against `train.minutes`
    finished: bool = False
    turn: Turn | None = None
    skips: list[tuple[int, int]] = []
    losses: list[float | None] = []  # of the latest steps, for the guard; None where the update was skipped
    suspect_since: int | None = None  # the first step of a spike that may yet pass
    model_at_fault: bool = False  # for that spike, and not the data
    val_loss: float | None = None  # if this step was validated
    best_loss: float | None = None
    unvalidated: bool = False  # a signal cut this step's validation short
    stale: int = 0  # validations since the best

    def undone_by(self, skips: Skips) -> bool:
        """Whether a rollback since has gone back to before this step."""
        return any(first_step <= self.step for first_step, _ in skips[len(self.skips) :])

    def but(self, **changes: Any) -> "Position":
        return self.model_copy(update=changes)


class Layout(BaseModel):
    """How the run was laid out when it saved. No reader depends on it."""

    engine: str
    mesh: dict[str, int]
    params_per_rank: int
    device: str
    kernels: dict[str, str]


class File(BaseModel):
    name: str
    bytes: int
    sha256: str
    group: str
    boxes: dict[str, tuple[list[int], list[int]]]  # for each tensor in it: where its part starts, and its shape

    @classmethod
    def describe(cls, path: Path, group: str, boxes: dict[str, tuple[list[int], list[int]]]) -> "File":
        """Of a file that has just been written, which is also made durable."""
        flush(path)
        return cls(name=path.name, bytes=path.stat().st_size, sha256=sha256(path), group=group, boxes=boxes)

    @property
    def place(self) -> str:
        """Inside the checkpoint's folder, whatever the manifest says."""
        name = Path(self.name).name
        return f"{tokenizer.FOLDER}/{name}" if self.group == tokenizer.FOLDER else name


class CheckpointManifest(BaseModel):
    format: str = "llm-checkpoint"
    version: int = 1
    position: Position
    config: dict[str, Any]
    tokenizer_fingerprint: str
    data_fingerprint: str
    layout: Layout
    files: list[File] = []
    extra: bool = False  # saved only for its validation loss, so it is not one of the latest that are kept
    first: bool = False  # the run had saved nothing before

    @property
    def run_config(self) -> RunConfig:
        return build_config(flatten(self.config))

    @property
    def places(self) -> list[str]:
        """Of all files but the manifest. It need not list the tokenizer's."""
        always = (f"{tokenizer.FOLDER}/{name}" for name in (tokenizer.MODEL_FILE, tokenizer.CONFIG_FILE))
        return list(dict.fromkeys([*(file.place for file in self.files), *always]))

    def to_json(self) -> str:
        """With a checksum of the fields, which `parse_manifest` checks and removes."""
        fields = self.model_dump(mode="json")
        return json.dumps(fields | {"checksum": fields_checksum(fields)})


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder, CheckpointManifest)
        self.verified = False  # whether the checksums of all files are known to hold
        self.config = self.manifest.run_config

    @classmethod
    def find(cls, path: Path) -> "Checkpoint":
        """A checkpoint folder, or the latest checkpoint of a run folder."""
        if saved := list_checkpoints(path):
            return cls(saved[-1])
        if (path / MANIFEST).is_file():
            return cls(path)
        problem = "holds no checkpoint" if path.exists() else "does not exist"
        if (path / "config.json").is_file():
            problem = "is a transformers folder, which holds no training state"
        raise UserError(f"{path} {problem}. Give the `out` folder of a training run, or one of its checkpoints.")

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.folder / tokenizer.FOLDER, self.manifest.tokenizer_fingerprint)

    def check(self, file: File, checksum: bool = True) -> Path:
        path = self.folder / file.place
        check_file(path, file.bytes, file.sha256 if checksum and not self.verified else None)
        return path


def checkpoint_folder(run: Path, step: int) -> Path:
    return run / FOLDER / f"step-{step:06d}"


def list_checkpoints(run: Path) -> list[Path]:
    """A run's finished checkpoints, oldest first."""
    return list(checkpoints_by_step(run).values())


def checkpoints_by_step(run: Path) -> dict[int, Path]:
    names = by_step(path.name for path in (run / FOLDER).glob("step-*"))
    return {step: run / FOLDER / name for step, name in names.items()}


def readable_manifests(run: Path) -> dict[Path, CheckpointManifest]:
    """Without their lists of files."""
    manifests = {}
    for folder in list_checkpoints(run):
        with suppress(Damaged, FileNotFoundError):
            manifests[folder] = _summary(folder, sha256(folder / MANIFEST))
    return manifests


@lru_cache(maxsize=1024)
def _summary(folder: Path, checksum: str) -> CheckpointManifest:
    """Cached, because a manifest grows with the ranks and each save asks for them all."""
    return read_manifest(folder, CheckpointManifest).model_copy(update={"files": []})


def by_step(names: Iterable[str]) -> dict[int, str]:
    """Those that are checkpoints' names, oldest first."""
    return dict(sorted((int(match[1]), name) for name in names if (match := re.fullmatch(r"step-(\d+)", name))))
