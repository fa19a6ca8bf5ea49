"""The loss that a size and a token count should reach."""

import math
from dataclasses import dataclass

# Repeated tokens lose their worth over about this many passes (Muennighoff et al., "Scaling Data-Constrained
# Language Models").
REPEAT_SCALE = 15.387756


@dataclass(frozen=True)
class Law:
    """L = E + A / N^alpha + B / D^beta, for N parameters (embeddings included) and D tokens."""

    E: float
    A: float
    B: float
    alpha: float
    beta: float

    def loss(self, params: float, tokens: float, supply: float | None = None) -> float:
        if supply is not None and tokens > supply:
            tokens = supply * (1 - REPEAT_SCALE * math.expm1(-(tokens / supply - 1) / REPEAT_SCALE))
        return self.E + self.A / params**self.alpha + self.B / tokens**self.beta


# Epoch AI's refit of the Chinchilla runs. Unlike the paper's printed constants, it agrees with the paper's own table.
CHINCHILLA = Law(E=1.81686, A=482.01, B=2085.43, alpha=0.34781, beta=0.36585)
