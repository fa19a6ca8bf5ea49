"""One rank's part of a logical tensor. Initialisation, the optimizer and checkpoints see sharding only through this."""

from typing import NamedTuple

import torch
from torch import Tensor


class Piece(NamedTuple):
    local: Tensor
    shape: tuple[int, ...]  # of the whole tensor
    offset: tuple[int, ...]  # of `local` in it
    dim: int | None = None  # the axis that is cut over the ranks, into parts as `torch.chunk` makes them

    @classmethod
    def whole(cls, tensor: Tensor) -> "Piece":
        return cls(tensor, tuple(tensor.shape), (0,) * tensor.ndim)

    def zeros_like(self) -> "Piece":
        return self._replace(local=torch.zeros_like(self.local))
