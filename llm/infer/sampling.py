"""Choosing the next token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from llm.errors import UserError

DEFAULT_TEMPERATURE = 0.8


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 200
    temperature: float | None = None
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None
    beams: int = 1
    stop: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        def whole(value: Any, low: int, high: float = math.inf) -> bool:
            return isinstance(value, Integral) and low <= int(value) < high

        heat = 0 if self.temperature is None else self.temperature
        for name, valid, expected in (
            ("max_tokens", whole(self.max_tokens, 0), "a whole number, at least 0"),
            ("temperature", isinstance(heat, Real) and 0 <= heat < math.inf, "at least 0, which is greedy"),
            ("top_k", self.top_k is None or whole(self.top_k, 1), "a whole number, at least 1"),
            ("top_p", isinstance(self.top_p, Real) and 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("seed", self.seed is None or whole(self.seed, 0, 2**64), "a whole number from 0 to 2^64 - 1"),
            ("beams", whole(self.beams, 1, 1025), "a whole number from 1 to 1024"),
            ("stop", all(isinstance(text, str) and text for text in self.stops), "text that is not empty"),
        ):
            if not valid:
                raise UserError(f"{name.replace('_', '-')} is {getattr(self, name)!r}; it must be {expected}.")
        if self.beams > 1 and (self.temperature or self.top_k or self.top_p < 1):
            raise UserError("Beam search does not sample. Leave out temperature, top-k and top-p, or the beams.")

    @property
    def stops(self) -> list[str]:
        if self.stop is None:
            return []
        return list(self.stop) if isinstance(self.stop, Sequence) and not isinstance(self.stop, str) else [self.stop]

    def generator(self, device: torch.device) -> torch.Generator:
        generator = torch.Generator(device)
        return generator.manual_seed(generator.seed() if self.seed is None else int(self.seed))

    def choose(self, logits_BV: Tensor, generator: torch.Generator) -> Tensor:
        temperature = DEFAULT_TEMPERATURE if self.temperature is None else self.temperature
        if temperature < torch.finfo(torch.float32).tiny:
            return logits_BV.max(-1).indices  # on a CPU, several times as fast as argmax
        logits_BV = (logits_BV.float() - logits_BV.amax(-1, keepdim=True)) / temperature
        if self.top_k is None and self.top_p == 1:
            return _draw(logits_BV.softmax(-1), generator).squeeze(1)
        best, ids = logits_BV.topk(min(self.top_k or logits_BV.shape[1], logits_BV.shape[1]))
        probs = best.softmax(-1)
        probs[:, 1:] *= probs.cumsum(-1)[:, :-1] < self.top_p  # keep the smallest set whose mass reaches top_p
        return ids.gather(1, _draw(probs, generator)).squeeze(1)


def _draw(weights_BV: Tensor, generator: torch.Generator) -> Tensor:
    if not weights_BV.is_cpu:
        return weights_BV.multinomial(1, generator=generator)
    # On a CPU that draws a number for every id, which takes as long as several layers.
    totals_BV = weights_BV.cumsum(-1)
    return torch.searchsorted(totals_BV, (1 - torch.rand(len(totals_BV), 1, generator=generator)) * totals_BV[:, -1:])
