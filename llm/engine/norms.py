"""The gradient's norm, part by part: the embedding with any image tower, each block, and the head with its norm."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from llm.config.schema import RunConfig
from llm.model.roles import is_frozen, layer_of
from llm.parallel.pieces import Piece


class GradNorms:
    def __init__(self, pieces: Mapping[str, Piece], config: RunConfig, device: torch.device) -> None:
        self._device = device
        self._parts: list[list[str]] = [[] for _ in range(config.model.num_layers + 2)]
        for name, piece in pieces.items():
            if not (piece.is_copy or is_frozen(name, config)):
                self._parts[_part_of(name)].append(name)

    def squared(self, grads: Mapping[str, Tensor] | None) -> Tensor:
        """This rank's share of each part's. None stands for gradients that are not finite."""
        if grads is None:
            return torch.full((len(self._parts),), math.nan, device=self._device)
        nothing = next(iter(grads.values())).new_zeros(1)
        parts = ([grads[name] for name in names] or [nothing] for names in self._parts)
        return torch.stack([squared_norm(part) for part in parts]).to(self._device)


def squared_norm(grads: Iterable[Tensor]) -> Tensor:
    # Row by row: a CPU sums a whole tensor on one thread, in an order that loses digits.
    norms = [torch.linalg.vector_norm(rows, dim=-1).flatten() for grad in grads for rows in _in_rows(grad)]
    return torch.cat(norms).float().square().sum()


def _part_of(name: str) -> int:
    if name.startswith("layers."):
        return layer_of(name) + 1
    return -1 if name.startswith(("head.", "norm.")) else 0


def _in_rows(grad: Tensor, width: int = 1024) -> tuple[Tensor, ...]:
    if grad.ndim > 1 or len(grad) <= width:
        return (grad,)
    whole, rest = grad.tensor_split([len(grad) - len(grad) % width])
    return whole.view(-1, width), rest
