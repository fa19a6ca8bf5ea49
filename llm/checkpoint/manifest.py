"""What a checkpoint says about itself, and finding one. docs/checkpoints.md describes the format."""

import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from llm.config.load import build_config, flatten
from llm.config.schema import RunConfig
from llm.data import tokenizer
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.files import MANIFEST, check_file, read_manifest

FOLDER = "checkpoints"  # inside a run folder
WEIGHTS = "model"  # the group of tensors that is enough to use the model


class Position(BaseModel):
    """How far a run has come."""

    step: int = 0
    seconds: float = 0.0  # wall time over all of its starts
    budget_seconds: float = 0.0  # the part of that which counts against `train.minutes`
    finished: bool = False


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


class CheckpointManifest(BaseModel):
    format: str = "llm-checkpoint"
    version: int = 1
    position: Position
    config: dict[str, Any]
    tokenizer_fingerprint: str
    data_fingerprint: str
    layout: Layout
    files: list[File] = []


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder, CheckpointManifest)
        self.config: RunConfig = build_config(flatten(self.manifest.config))

    @classmethod
    def find(cls, path: Path) -> "Checkpoint":
        """A checkpoint folder, or the latest checkpoint of a run folder."""
        if saved := list_checkpoints(path):
            return cls(saved[-1])
        if (path / MANIFEST).is_file():
            return cls(path)
        problem = "holds no checkpoint" if path.exists() else "does not exist"
        if (path / "config.json").is_file():
            problem = "is a transformers folder, which only transformers opens"
        raise UserError(f"{path} {problem}. Give the `out` folder of a training run, or one of its checkpoints.")

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.folder / tokenizer.FOLDER, self.manifest.tokenizer_fingerprint)

    def check(self, file: File, checksum: bool = True) -> Path:
        path = self.folder / Path(file.name).name
        check_file(path, file.bytes, file.sha256 if checksum else None)
        return path


def checkpoint_folder(run: Path, step: int) -> Path:
    return run / FOLDER / f"step-{step:06d}"


def list_checkpoints(run: Path) -> list[Path]:
    """A run's finished checkpoints, oldest first."""
    found = [path for path in (run / FOLDER).glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))
