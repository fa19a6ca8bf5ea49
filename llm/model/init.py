"""Initial weights, as a function of the seed, the parameter's name and the place in it.

Each band of rows has a seed of its own. So a rank draws little more than its share, and every layout and device
starts from the same model.
"""

import hashlib
from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor

from llm.config.schema import ModelConfig
from llm.model.roles import role_of

BAND_ROWS = 256
HEAD_SCALE = 0.25  # small logits: the first loss is close to ln V
BRANCH_SCALE = 0.25  # each block starts as a small change to the residual stream


def initial_std(name: str, config: ModelConfig, fan_in: int) -> float:
    role = role_of(name, config.tie_embeddings)
    if role == "embedding":
        return 1.0
    if role == "head":
        return HEAD_SCALE * fan_in**-0.5
    if name.removesuffix(".weight").endswith(("output", "down")):
        stack = config.vision if config.vision and name.startswith("vision.") else config
        return BRANCH_SCALE * (fan_in * stack.num_layers) ** -0.5
    return fan_in**-0.5


@torch.no_grad()
def initialize(name: str, fan_in: int, offset: Sequence[int], local: Tensor, config: ModelConfig, seed: int) -> None:
    """Fill the part that starts at `offset` of a parameter whose rows are `fan_in` wide."""
    if role_of(name, config.tie_embeddings) == "gain":
        local.fill_(0 if name.endswith(".bias") else 1)
        return
    if local.ndim == 1:
        local, offset = local[None], (0, *offset)
    *stack, num_rows, width = local.shape
    first, std = offset[-2], initial_std(name, config, fan_in)
    for index in product(*map(range, stack)):
        matrix = [i + start for i, start in zip(index, offset, strict=False)]
        for band in range(first - first % BAND_ROWS, first + num_rows, BAND_ROWS):
            key = hashlib.sha256(f"{seed} {name} {matrix} {band}".encode()).digest()
            generator = torch.Generator().manual_seed(int.from_bytes(key[:8]))
            rows = torch.empty(BAND_ROWS, fan_in, dtype=torch.float32).normal_(0, std, generator=generator)
            low, high = max(band, first), min(band + BAND_ROWS, first + num_rows)
            local[index][low - first : high - first] = rows[low - band : high - band, offset[-1] : offset[-1] + width]
