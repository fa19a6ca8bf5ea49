"""One update of every parameter: Muon or AdamW on the blocks' matrices, and AdamW on the rest.

It works on each rank's plain pieces, and keeps its state under the parameters' names.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from llm.config.schema import RunConfig
from llm.model.roles import Role, role_of
from llm.optim import muon
from llm.parallel.pieces import Piece
from llm.parallel.world import DTYPES, World

# Rates as multiples of `optim.lr`. The embedding starts at unit scale, so it takes far larger steps.
LR_FACTORS: dict[Role, float] = {"matrix": 1.0, "embedding": 16.0, "head": 0.5, "router": 0.5, "gain": 1.0}
BETAS = (0.8, 0.95)
EPS = 1e-10
MOMENTUM = 0.9
UPDATE_RMS = 0.2  # about that of an AdamW update, so that one learning rate serves both
BATCH_ELEMENTS = {"cpu": 1 << 21, "cuda": 1 << 27}  # matrices are orthogonalised in stacks of about this size


class Optimizer:
    def __init__(self, weights: Mapping[str, Piece], config: RunConfig, world: World) -> None:
        self._config, self._world = config, world
        self._dtype = DTYPES[config.train.precision]
        self._adam: dict[Role, list[str]] = defaultdict(list)
        self.state = {"updates": Piece.whole(torch.zeros((), dtype=torch.int64))}
        matrices: list[str] = []
        for name, piece in weights.items():
            role = role_of(name, config.model.tie_embeddings)
            uses_muon = role == "matrix" and config.optim.name == "muon"
            (matrices if uses_muon else self._adam[role]).append(name)
            for moment in ("momentum",) if uses_muon else ("exp_avg", "exp_avg_sq"):
                self.state[f"{moment}.{name}"] = piece.zeros_like()
        self._stacks = list(_stacks(matrices, weights, world))

    @torch.no_grad()
    def step(self, weights: Mapping[str, Piece], grads: Mapping[str, Tensor], lr: float, grad_scale: float) -> None:
        """Apply `grad_scale` times the gradients, which are overwritten."""
        done = int(self.state["updates"].local)
        for role, names in self._adam.items():
            if names := [name for name in names if grads[name].numel()]:
                self._adamw(role, names, weights, grads, lr, grad_scale, done)
        for names in self._stacks:
            self._muon(names, weights, grads, lr, grad_scale)
        self.state["updates"].local.add_(1)

    def _adamw(
        self,
        role: Role,
        names: list[str],
        weights: Mapping[str, Piece],
        grads: Mapping[str, Tensor],
        lr: float,
        grad_scale: float,
        done: int,
    ) -> None:
        device = self._world.device
        adamw(
            [weights[name].local for name in names],
            [grads[name] for name in names],
            [self.state[f"exp_avg.{name}"].local for name in names],
            [self.state[f"exp_avg_sq.{name}"].local for name in names],
            [],
            list(torch.full((len(names),), float(done), device=device).unbind()),
            fused=True,
            grad_scale=None if grad_scale == 1 else torch.full((), 1 / grad_scale, device=device),
            lr=lr * LR_FACTORS[role],
            weight_decay=0.0 if role == "gain" else self._config.optim.weight_decay / LR_FACTORS[role],
            beta1=BETAS[0],
            beta2=BETAS[1],
            eps=EPS,
            amsgrad=False,
            maximize=False,
        )

    def _muon(
        self, names: list[str], weights: Mapping[str, Piece], grads: Mapping[str, Tensor], lr: float, grad_scale: float
    ) -> None:
        first = weights[names[0]]
        *_, num_rows, width = first.shape
        stack = first.local.new_empty(len(names), *first.local.shape, dtype=self._dtype)
        for name, direction in zip(names, stack, strict=True):
            momentum, grad = self.state[f"momentum.{name}"].local, grads[name]
            momentum.mul_(MOMENTUM).add_(grad, alpha=grad_scale)
            torch.add(grad, momentum, alpha=MOMENTUM / grad_scale, out=direction)  # Nesterov; its scale is immaterial
        parts = stack.flatten(0, -3)
        by_rows = first.dim == len(first.shape) - 2
        updates = muon.orthogonalize(muon.to_owners(parts, num_rows, self._world) if by_rows else parts)
        if by_rows:
            updates = muon.from_owners(updates, parts.shape, self._world)
        step_size = lr * UPDATE_RMS * math.sqrt(max(num_rows, width))
        for name, update in zip(names, updates.reshape(stack.shape), strict=True):
            weights[name].local.mul_(1 - lr * self._config.optim.weight_decay).add_(update, alpha=-step_size)


def _stacks(names: list[str], weights: Mapping[str, Piece], world: World) -> Iterator[list[str]]:
    """Parameters of one shape, from all layers, in groups that give every rank work and fit its memory."""
    by_shape = defaultdict(list)
    for name in names:
        by_shape[weights[name].shape].append(name)
    for shape, group in by_shape.items():
        per_rank = BATCH_ELEMENTS[world.device.type] / math.prod(shape)
        size = max(1, int(per_rank)) * world.size if len(shape) == 2 else max(1, int(per_rank * world.size))
        yield from (group[start : start + size] for start in range(0, len(group), size))
