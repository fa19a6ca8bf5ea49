"""One rank's part of a logical tensor. Initialisation, the optimizer and checkpoints see sharding only through this."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup


class Cut(NamedTuple):
    """One dimension, divided among a group of ranks."""

    dim: int | None  # None divides the flattened tensor, and is then its only cut
    bounds: np.ndarray  # rank r of the group holds from bounds[r] to bounds[r + 1]
    group: ProcessGroup

    @classmethod
    def chunks(cls, dim: int | None, length: int, group: ProcessGroup) -> "Cut":
        """Into parts as `torch.chunk` makes them: the last ones may be short or empty."""
        return cls(dim, np.minimum(np.arange(group.size() + 1) * -(-length // group.size()), length), group)

    @property
    def start(self) -> int:
        return int(self.bounds[self.group.rank()])

    @property
    def length(self) -> int:
        return int(self.bounds[self.group.rank() + 1]) - self.start


class Piece(NamedTuple):
    local: Tensor
    shape: tuple[int, ...]  # of the whole tensor
    cuts: tuple[Cut, ...] = ()  # each divides what the one before it left
    is_copy: bool = False  # another rank holds the same values, and stands for them in norms and checkpoints
    replicas: ProcessGroup | None = None  # ranks with this same piece, which can share the work on it

    @classmethod
    def whole(cls, tensor: Tensor, is_copy: bool = False) -> "Piece":
        return cls(tensor, tuple(tensor.shape), is_copy=is_copy)

    @property
    def is_flat(self) -> bool:
        return bool(self.cuts) and self.cuts[0].dim is None

    def snapshot(self) -> "Piece":
        """What must be saved of it, in the host's memory."""
        return self if self.is_copy else self._replace(local=self.local.to("cpu", copy=True))

    def zeros_like(self) -> "Piece":
        return self._replace(local=torch.zeros_like(self.local))

    def boxes(self) -> Iterator[tuple[tuple[int, ...], Tensor]]:
        """Views of `local` that are boxes of the whole tensor, with their offsets. A flat piece takes up to five."""
        if not self.is_flat:
            offset = tuple(sum(cut.start for cut in self.cuts if cut.dim == dim) for dim in range(len(self.shape)))
            if self.local.numel():
                yield offset, self.local
            return
        strides = [math.prod(self.shape[dim + 1 :]) for dim in range(len(self.shape))]
        at, rest = self.cuts[0].start, self.local
        while len(rest):
            offset = tuple(at // stride % size for stride, size in zip(strides, self.shape, strict=True))
            dim = next(dim for dim, stride in enumerate(strides) if at % stride == 0 and stride <= len(rest))
            count = min(len(rest) // strides[dim], self.shape[dim] - offset[dim])
            box, rest = rest.tensor_split([count * strides[dim]])
            yield offset, box.view(*[1] * dim, count, *self.shape[dim + 1 :])
            at += len(box)


def box_slices(offset: Sequence[int], shape: Sequence[int]) -> tuple[slice, ...]:
    """The index of a box in the tensor that holds it."""
    return tuple(slice(start, start + size) for start, size in zip(offset, shape, strict=True))
