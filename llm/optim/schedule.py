"""The learning rate over a run, and when the run ends."""

import math
from dataclasses import dataclass

from llm.config.schema import OptimConfig


@dataclass(frozen=True)
class Schedule:
    """A run is bounded by steps, by time, or by both, and has come as far as the nearer bound says."""

    optim: OptimConfig
    steps: int | None
    minutes: float | None = None

    def progress(self, steps_done: int, seconds: float) -> float:
        steps, minutes = self.steps, self.minutes
        return min(1.0, max(steps_done / steps if steps else 0.0, seconds / (60 * minutes) if minutes else 0.0))

    def lr(self, step: int, seconds: float) -> float:
        """The rate of `step`, which counts from 1 and begins `seconds` into the time budget."""
        optim = self.optim
        left = 1 - self.progress(step - 1, seconds)
        if optim.schedule == "cosine":
            decay = (1 - math.cos(math.pi * left)) / 2
        else:
            decay = min(1.0, left / optim.decay_fraction) if optim.decay_fraction else 1.0
        return optim.lr * min(1.0, step / max(optim.warmup_steps, 1)) * decay
