"""What the train loop asks of an engine."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from llm.checkpoint.manifest import Checkpoint, File, Layout
from llm.data.batches import Batch


class StepResult(NamedTuple):
    loss: float  # cross-entropy alone, over the global batch
    grad_norm: float  # before clipping
    applied: bool  # false if the gradient was not finite, and nothing was changed
    max_expert_load: float | None  # the busiest expert's tokens over the mean


class Engine(Protocol):
    """Every rank makes the same calls with its own share of the data, and gets the same results."""

    layout: Layout

    def train_step(self, micro_batches: Sequence[Batch], lr: float) -> StepResult:
        """One update, from the gradient of the summed loss over the step's global count of targets."""

    def eval_step(self, micro_batches: Iterable[Batch]) -> float:
        """The summed loss over all ranks."""

    def save(self, folder: Path) -> list[File]: ...

    def load(self, checkpoint: Checkpoint) -> None: ...
