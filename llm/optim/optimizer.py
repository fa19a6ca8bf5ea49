"""One update of every parameter: Muon or AdamW on the blocks' matrices, and AdamW on the rest.

It works on each rank's plain pieces, and keeps its state under the parameters' names.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from llm.config.schema import RunConfig
from llm.model.roles import Role, is_frozen, layer_of, role_of
from llm.optim import muon, updates
from llm.optim.owners import on_whole_matrices
from llm.parallel.blocks import compile_function
from llm.parallel.pieces import Piece
from llm.parallel.weights import Weights
from llm.parallel.world import DTYPES, World
from llm.plan.memory import STACK_ELEMENTS

# Rates as multiples of `optim.lr`. The embedding starts at unit scale, so it takes far larger steps. AdamW's
# matrices bear less than half of Muon's rate, and the other parameters do not care.
ADAMW_LR_FACTORS: dict[str, dict[Role, float]] = {
    "muon": {"embedding": 12.0, "head": 0.7, "router": 0.2, "gain": 0.3},
    "adamw": {"matrix": 1.0, "expert": 1.0, "embedding": 36.0, "head": 2.0, "router": 0.6, "gain": 1.0},
}
UPDATE_RMS = 0.2  # about that of an AdamW update, so that one learning rate means the same for both


class Optimizer:
    def __init__(self, weights: Weights, config: RunConfig, world: World) -> None:
        self._weights, self._optim, self._world = weights, config.optim, world
        self._dtype = DTYPES[config.train.precision]
        self._compiled = config.train.compile
        pieces = weights.pieces()
        # Largest first: a GPU then has work while the host launches the small ones.
        names = sorted(
            (name for name in pieces if not is_frozen(name, config)), key=lambda name: -math.prod(pieces[name].shape)
        )
        self._roles = {name: role_of(name, config.model.tie_embeddings) for name in names}
        self._muon = {n for n in names if config.optim.name == "muon" and self._roles[n] in ("matrix", "expert")}
        self._factors = dict(ADAMW_LR_FACTORS[config.optim.name])
        if config.init_from:  # another model's embedding is seldom of unit scale
            self._factors["embedding"] = self._factors["head"]
        self._home = pieces[names[0]].local.device  # the host, with offloading
        self.count = torch.zeros((), dtype=torch.int64)  # of the updates so far
        self.state: dict[str, Piece] = {}
        for name in names:
            for moment in ("momentum",) if name in self._muon else ("exp_avg", "exp_avg_sq"):
                self.state[f"{moment}.{name}"] = pieces[name].zeros_like()

    @torch.no_grad()
    def step(self, grads: Mapping[str, Tensor], lr: float, grad_scale: float) -> None:
        """Apply `grad_scale` times the gradients, to the weights and to their working copies."""
        count = int(self.count.add_(1))
        pieces, working, scale = self._weights.pieces(), self._weights.working(), self._numbers(grad_scale)
        first, second = (1 / (1 - beta**count) for beta in updates.BETAS)
        adam_numbers = {
            role: self._numbers(self._kept(lr, role), lr * factor * first, grad_scale, second)
            for role, factor in self._factors.items()
        }
        due = []
        for name, role in self._roles.items():
            if name not in self._muon:
                moments = (self.state[f"{moment}.{name}"].local for moment in ("exp_avg", "exp_avg_sq"))
                self._run(
                    updates.adamw, pieces[name].local, working.get(name), grads[name], *moments, adam_numbers[role]
                )
            elif (count + layer_of(name)) % self._period(name) == 0:  # layers take turns, so that steps cost alike
                due.append(name)
            else:
                self._run(updates.nesterov, grads[name], self.state[f"momentum.{name}"].local, None, scale)
        for names in _stacks(due, pieces, self._world):
            piece, period = pieces[names[0]], self._period(names[0])
            # An update that stands for several steps is that of a larger batch, whose rate grows as the square root.
            size = lr * UPDATE_RMS * math.sqrt(max(piece.shape[-2:]) * period)
            numbers = self._numbers(self._kept(lr, "matrix") ** period, size)
            for name, update in zip(names, self._orthogonal(names, pieces, grads, scale), strict=True):
                self._run(updates.descend, pieces[name].local, working.get(name), update, numbers)

    def _orthogonal(
        self, names: list[str], pieces: Mapping[str, Piece], grads: Mapping[str, Tensor], scale: Tensor
    ) -> list[Tensor]:
        """This rank's pieces of these parameters' orthogonalised momenta."""
        wide_range = torch.float32 if self._dtype == torch.float16 else self._dtype
        sizes = [pieces[name].local.numel() for name in names]
        directions = torch.empty(sum(sizes), dtype=wide_range, device=self._home)
        for name, direction in zip(names, directions.split(sizes), strict=True):
            self._run(updates.nesterov, grads[name], self.state[f"momentum.{name}"].local, direction, scale)
        orthogonalize = partial(muon.orthogonalize, dtype=self._dtype)
        result = on_whole_matrices(orthogonalize, directions.to(self._world.device), [pieces[name] for name in names])
        return result.to(self._home).split(sizes)

    def _period(self, name: str) -> int:
        return self._optim.expert_every if self._roles[name] == "expert" else 1

    def _kept(self, lr: float, role: Role) -> float:
        return 1.0 if role == "gain" else 1 - lr * self._optim.weight_decay

    def _numbers(self, *values: float) -> Tensor:
        return torch.tensor(values, dtype=torch.float32).to(self._home, non_blocking=True)

    def _run(self, function: Callable[..., None], first: Tensor, *rest: Tensor | None) -> None:
        if first.numel():
            function = compile_function(function, dynamic=True) if self._compiled else function
            function(*(None if tensor is None else tensor.view(-1).detach() for tensor in (first, *rest)))


def _stacks(names: list[str], pieces: Mapping[str, Piece], world: World) -> Iterator[list[str]]:
    """Parameters of one shape, from all layers, in groups that give every rank work and fit its memory."""
    alike = defaultdict(list)
    for name in names:
        alike[pieces[name].shape, tuple(cut.dim for cut in pieces[name].cuts)].append(name)
    for group in alike.values():
        piece = pieces[group[0]]
        ranks = math.prod(g.size() for g in (piece.replicas, *(cut.group for cut in piece.cuts)) if g is not None)
        per_rank = STACK_ELEMENTS[world.kind] / math.prod(piece.shape)
        size = max(1, int(per_rank)) * ranks if len(piece.shape) == 2 else max(1, int(per_rank * ranks))
        yield from (group[start : start + size] for start in range(0, len(group), size))
