"""What a step reports. It is the same on every rank."""

from typing import NamedTuple


class Details(NamedTuple):
    """A step, layer by layer. Norms and sizes are of the embedding and then each block; the norms end with the head."""

    grad_norms: list[float]
    activation_rms: list[float]
    expert_loads: list[list[float]]  # for each MoE layer, each expert's tokens over the mean


class StepResult(NamedTuple):
    loss: float  # cross-entropy alone, over the global batch
    grad_norm: float  # before clipping
    applied: bool  # false if the gradient was not finite, and nothing was changed
    max_expert_load: float | None  # the busiest expert's tokens over the mean
    dead_experts: int | None = None  # over all layers, those that got no token
    details: Details | None = None
