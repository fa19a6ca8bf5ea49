"""Tensors on disk. Each rank writes its own pieces as safetensors, and any layout can read any part back."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from llm.checkpoint.manifest import Checkpoint, File
from llm.errors import UserError
from llm.parallel.pieces import Piece, box_slices


def write_tensors(folder: Path, group: str, pieces: Mapping[str, Piece], rank: int) -> list[File]:
    """A file holds one box of each tensor, so flat pieces take a few files."""
    by_file: dict[int, dict[str, tuple[tuple[int, ...], Tensor]]] = defaultdict(dict)
    for name, piece in pieces.items():
        for index, box in enumerate(() if piece.is_copy else piece.boxes()):
            by_file[index][name] = box
    files = []
    for index, own in by_file.items():
        suffix = f"-{index}" if index else ""
        path = folder / f"{group}-{rank:05d}{suffix}.safetensors"
        save_tensors({name: box for name, (_, box) in own.items()}, path)
        boxes = {name: (list(offset), list(box.shape)) for name, (offset, box) in own.items()}
        files.append(File.describe(path, group, boxes))
    return files


def save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    try:
        save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"{path}: {error}") from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves its files private


class Reader(ABC):
    def read(self, name: str, like: Tensor) -> Tensor:
        """A whole tensor, into `like`."""
        self.fill({name: Piece.whole(like)})
        return like

    @torch.no_grad()
    def fill(self, pieces: Mapping[str, Piece]) -> None:
        for name, piece in pieces.items():
            for offset, box in piece.boxes():
                self._fill_box(name, piece.shape, offset, box)

    @abstractmethod
    def _fill_box(self, name: str, shape: tuple[int, ...], offset: tuple[int, ...], box: Tensor) -> None:
        """`box` starts at `offset` in a tensor of this shape."""


class TensorReader(Reader):
    """One group of a checkpoint. A file's checksum is verified before anything is read from it."""

    def __init__(self, checkpoint: Checkpoint, group: str) -> None:
        self._checkpoint = checkpoint
        self._files: dict[str, list[File]] = defaultdict(list)
        self._verified: dict[str, Path] = {}
        for file in checkpoint.manifest.files:
            for name in file.boxes if file.group == group else ():
                self._files[name].append(file)

    def _fill_box(self, name: str, shape: tuple[int, ...], offset: tuple[int, ...], box: Tensor) -> None:
        num_filled = 0
        for file in self._files[name]:
            start, extent = file.boxes[name]
            low = [max(a, b) for a, b in zip(start, offset, strict=True)]
            ends = zip(start, extent, offset, box.shape, strict=True)
            sizes = [min(a + m, b + n) - at for (a, m, b, n), at in zip(ends, low, strict=True)]
            if all(size > 0 for size in sizes):
                with self._open(file) as stored:
                    box[_slices(low, sizes, offset)] = stored.get_tensor(name)[_slices(low, sizes, start)]
                num_filled += math.prod(sizes)
        if num_filled != box.numel():
            raise UserError(f"{self._checkpoint.folder} is incomplete: it lacks all or part of {name}.")

    def _open(self, file: File) -> Any:
        if file.name not in self._verified:
            self._verified[file.name] = self._checkpoint.check(file)
        return safe_open(self._verified[file.name], "pt")


def _slices(low: list[int], sizes: list[int], origin: Any) -> tuple[slice, ...]:
    return box_slices([at - zero for at, zero in zip(low, origin, strict=True)], sizes)
