"""Applying a function to whole matrices when ranks hold only pieces, so that each matrix is worked on once."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from llm.parallel.pieces import Cut, Piece

Function = Callable[[Tensor], Tensor]


def on_whole_matrices(function: Function, values: Tensor, pieces: Sequence[Piece]) -> Tensor:
    """`function` maps a stack of matrices to another. `values` and the result are laid out like the pieces, flattened
    and joined. These are of one shape, and cut along the same dimensions."""
    piece = pieces[0]
    *stack, num_rows, width = piece.shape
    if piece.replicas is not None:
        function = partial(_shared_out, function, piece.replicas)
    if piece.is_flat:
        starts_M1 = np.arange(math.prod(stack))[:, None] * num_rows * width
        bounds_MR = np.concatenate([(p.cuts[0].bounds - starts_M1).clip(0, num_rows * width) for p in pieces])
        sizes_MR = np.diff(bounds_MR)
        sizes_MR = sizes_MR[sizes_MR.any(1)]  # other groups have the other experts
        return _at_owners(function, values, sizes_MR, (num_rows, width), piece.cuts[0].group)
    for cut in piece.cuts:
        if cut.dim == len(stack):
            function = partial(_across_rows, function, cut)
        elif cut.dim == len(stack) + 1:
            function = partial(_transposed, partial(_across_rows, partial(_transposed, function), cut))
    *stack, num_rows, width = piece.local.shape
    return function(values.view(len(pieces) * math.prod(stack), num_rows, width)).flatten()


def _transposed(function: Function, matrices: Tensor) -> Tensor:
    return function(matrices.mT).mT


def _across_rows(function: Function, cut: Cut, parts: Tensor) -> Tensor:
    count, _, width = parts.shape
    sizes_MR = np.tile(np.diff(cut.bounds) * width, (count, 1))
    return _at_owners(function, parts.flatten(), sizes_MR, (int(cut.bounds[-1]), width), cut.group).view(parts.shape)


def _at_owners(
    function: Function, values: Tensor, sizes_MR: np.ndarray, shape: tuple[int, int], group: ProcessGroup
) -> Tensor:
    """Rank r holds `sizes_MR[m, r]` consecutive values of matrix m. Each rank gets an equal run of whole matrices."""
    (count, size), held_R = sizes_MR.shape, (sizes_MR > 0).sum(0)
    if held_R.sum() == count and np.ptp(held_R) <= 1:  # that is so already
        return function(values.view(held_R[group.rank()], *shape)).flatten()
    firsts = np.arange(size + 1) * count // size
    sent = np.diff(np.concatenate([[0], sizes_MR[:, group.rank()].cumsum()])[firsts]).tolist()
    owned_MR = sizes_MR[firsts[group.rank()] : firsts[group.rank() + 1]]
    received = owned_MR.sum(0).tolist()
    matrices = _regroup(_exchange(values, sent, received, group), owned_MR.T).view(len(owned_MR), *shape)
    return _exchange(_regroup(function(matrices).flatten(), owned_MR), received, sent, group)


def _regroup(values: Tensor, sizes: np.ndarray) -> Tensor:
    """From runs of these sizes, row by row, to the same runs column by column."""
    if min(sizes.shape) <= 1:
        return values
    if np.ptp(sizes) == 0:
        return values.view(*sizes.shape, sizes.item(0)).transpose(0, 1).flatten()
    places = np.cumsum(sizes > 0).reshape(sizes.shape) - 1
    runs = values.split(sizes[sizes > 0].tolist())
    return torch.cat([runs[place] for place in places.T[sizes.T > 0]])


def _exchange(values: Tensor, sent: list[int], received: list[int], group: ProcessGroup) -> Tensor:
    result = values.new_empty(sum(received))
    dist.all_to_all_single(result, values.contiguous(), received, sent, group)
    return result


def _shared_out(function: Function, group: ProcessGroup, matrices: Tensor) -> Tensor:
    """All ranks of the group hold the same matrices."""
    each = -(-len(matrices) // group.size())
    own = function(matrices[group.rank() * each :][:each])
    results = own.new_empty(group.size(), each, *own.shape[1:])
    dist.all_gather(list(results), F.pad(own, (0, 0, 0, 0, 0, each - len(own))).contiguous(), group)
    return results.flatten(0, 1)[: len(matrices)]
