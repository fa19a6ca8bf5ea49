"""Muon's core: turning a stack of matrices into the nearest orthogonal ones."""

import torch
from torch import Tensor

from llm.plan.counts import muon_iterations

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
    start = len(COEFFICIENTS) - muon_iterations(min(matrices.shape[-2:]))
    scale = 1.9 if start else 0.98  # the second polynomial expects the results of the first, which reach 2
    x = (matrices * (scale / (norms + 1e-20)).type_as(matrices)).to(dtype)
    for a, b, c in COEFFICIENTS[start:]:
        gram = x.mT @ x if tall else x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, polynomial, beta=a) if tall else torch.baddbmm(x, polynomial, x, beta=a)
    return x
