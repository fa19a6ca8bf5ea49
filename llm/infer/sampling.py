"""Choosing the next token."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from llm.errors import UserError


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 200
    temperature: float = 0.8
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, valid, expected in (
            ("max_tokens", self.max_tokens >= 0, "at least 0"),
            ("temperature", 0 <= self.temperature < math.inf, "at least 0, which is greedy"),
            ("top_k", self.top_k is None or self.top_k >= 1, "at least 1"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("seed", self.seed is None or 0 <= self.seed < 2**64, "from 0 to 2^64 - 1"),
        ):
            if not valid:
                raise UserError(f"{name.replace('_', '-')} is {getattr(self, name)}; it must be {expected}.")

    def choose(self, logits_BV: Tensor, generator: torch.Generator) -> Tensor:
        if self.temperature < torch.finfo(torch.float32).tiny:
            return logits_BV.argmax(-1)
        logits_BV = (logits_BV.float() - logits_BV.amax(-1, keepdim=True)) / self.temperature
        if self.top_k is None and self.top_p == 1:
            return logits_BV.softmax(-1).multinomial(1, generator=generator).squeeze(1)
        best, ids = logits_BV.topk(min(self.top_k or logits_BV.shape[1], logits_BV.shape[1]))
        probs = best.softmax(-1)
        probs[:, 1:] *= probs.cumsum(-1)[:, :-1] < self.top_p  # keep the smallest set whose mass reaches top_p
        return ids.gather(1, probs.multinomial(1, generator=generator)).squeeze(1)
