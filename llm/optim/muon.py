"""Muon's core: turning a stack of matrices into the nearest orthogonal ones, each on exactly one rank."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from llm.parallel.world import World
from llm.plan.counts import MUON_WIDE

# The Polar Express polynomials of Amsel et al. Together they take singular values from 0.001 on to about 1.
COEFFICIENTS = (
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Newton-Schulz iteration on [M, rows, columns]. A matrix of zeros stays one."""
    tall = matrices.shape[-2] > matrices.shape[-1]
    norms = torch.linalg.vector_norm(torch.linalg.vector_norm(matrices, dim=-1).float(), dim=-1)[:, None, None]
    # A small matrix has few singular values, so none is tiny. It skips the first polynomial, whose results reach 2.
    start, scale = (1, 1.9) if min(matrices.shape[-2:]) < MUON_WIDE else (0, 0.98)
    x = (matrices * (scale / (norms + 1e-20)).type_as(matrices)).to(dtype)
    for a, b, c in COEFFICIENTS[start:]:
        gram = x.mT @ x if tall else x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, polynomial, beta=a) if tall else torch.baddbmm(x, polynomial, x, beta=a)
    return x


def to_owners(parts: Tensor, num_rows: int, world: World) -> Tensor:
    """From some rows of all M matrices to all rows of M / ranks of them. Zeros fill any gaps."""
    count, local_rows, width = parts.shape
    rows = -(-num_rows // world.size)
    received = _exchange(F.pad(parts, (0, 0, 0, rows - local_rows, 0, -count % world.size)))
    return received.view(world.size, -1, rows, width).transpose(0, 1).flatten(1, 2)[:, :num_rows]


def from_owners(matrices: Tensor, shape: torch.Size, world: World) -> Tensor:
    """The reverse of `to_owners`, back to parts of this shape."""
    padded = F.pad(matrices, (0, 0, 0, -matrices.shape[1] % world.size))
    parts = _exchange(padded.unflatten(1, (world.size, -1)).transpose(0, 1).flatten(0, 1))
    return parts[: shape[0], : shape[1]]


def _exchange(sent: Tensor) -> Tensor:
    sent = sent.contiguous()
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent)
    return received
