"""The learning rate over a run, and when the run ends."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from llm.config.schema import OptimConfig


class Turn(NamedTuple):
    """Where a run's schedule was last changed, and the rate that the old one had for the next step."""

    step: int
    seconds: float
    lr: float


@dataclass(frozen=True)
class Schedule:
    """A run is bounded by steps, by time, or by both, and has come as far as the nearer bound says."""

    optim: OptimConfig
    steps: int | None
    minutes: float | None = None
    turn: Turn | None = None
    cooling: bool = False  # from the turn on, the rate falls straight to zero

    def progress(self, steps_done: int, seconds: float) -> float:
        steps, minutes = self.steps, self.minutes
        return min(1.0, max(steps_done / steps if steps else 0.0, seconds / (60 * minutes) if minutes else 0.0))

    def lr(self, step: int, seconds: float) -> float:
        """The rate of `step`, which counts from 1 and begins `seconds` into the time budget."""
        optim, turn = self.optim, self.turn
        left = 1 - self.progress(step - 1, seconds)
        if turn and self.cooling:
            return turn.lr * left / (1 - self.progress(turn.step, turn.seconds))
        if optim.schedule == "cosine":
            decay = (1 - math.cos(math.pi * left)) / 2
        else:
            decay = min(1.0, left / optim.decay_fraction) if optim.decay_fraction else 1.0
        warmup_steps = max(optim.warmup_steps, 1)
        rate = optim.lr * min(1.0, step / warmup_steps) * decay
        # A change that raises the rate, as extending a finished run does, warms up again.
        return min(rate, turn.lr + optim.lr * (step - turn.step) / warmup_steps) if turn else rate
