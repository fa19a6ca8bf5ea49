"""The elementwise parts of the optimizers, on flat tensors.

Compiled, each is one pass over memory, from a gradient of any type to the working copy of the weight. That matters
most for experts, whose updates cost by the total parameter count. Whatever changes from step to step comes in a
tensor, so that nothing recompiles.
"""

from torch import Tensor

BETAS = (0.8, 0.95)
EPS = 1e-10
MOMENTUM = 0.9


def adamw(weight: Tensor, working: Tensor | None, grad: Tensor, mean: Tensor, square: Tensor, numbers: Tensor) -> None:
    """`numbers` holds those of `descend`, then the gradient's scale and the bias correction of `square`."""
    grad = grad.float() * numbers[2]
    mean.lerp_(grad, 1 - BETAS[0])
    square.lerp_(grad.square_(), 1 - BETAS[1])
    descend(weight, working, mean / (square * numbers[3]).sqrt_().add_(EPS), numbers)


def nesterov(grad: Tensor, momentum: Tensor, direction: Tensor | None, scale: Tensor) -> None:
    grad = grad.float() * scale
    momentum.mul_(MOMENTUM).add_(grad)
    if direction is not None:
        direction.copy_(grad.add_(momentum, alpha=MOMENTUM))


def descend(weight: Tensor, working: Tensor | None, update: Tensor, numbers: Tensor) -> None:
    """`numbers` holds what weight decay leaves of the weight, and the step size."""
    weight.mul_(numbers[0]).sub_(update.float() * numbers[1])
    if working is not None:
        working.copy_(weight)
