"""Loss scaling, which keeps FP16's small gradients from rounding to zero."""

import torch

INITIAL, LARGEST = 2**16, 2**30
GROWTH_STEPS = 1000


class LossScale:
    """Halved at an overflow, and doubled after many steps without one. It is always 1 in other precisions."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self.state = torch.tensor([INITIAL, 0])  # the scale, and the steps since it changed

    @property
    def value(self) -> int:
        return int(self.state[0]) if self._enabled else 1

    def reset(self) -> None:
        self.state[0], self.state[1] = INITIAL, 0

    def shrink(self) -> bool:
        """Whether there is a smaller scale to try."""
        if can_shrink := self.value > 1:
            self.state[0], self.state[1] = self.value // 2, 0
        return can_shrink

    def count_good_step(self) -> None:
        if self._enabled and self.state[1].add_(1) >= GROWTH_STEPS:
            self.state[0], self.state[1] = min(2 * self.value, LARGEST), 0
