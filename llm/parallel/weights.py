"""FP32 weights behind a model that computes in lower precision: what they offer, and how one rank keeps them."""

from collections.abc import Callable
from functools import partial
from typing import Protocol, TypeVar

import torch
from torch import Tensor, nn

from llm.parallel.pieces import Piece

T = TypeVar("T")


class Weights(Protocol):
    def pieces(self) -> dict[str, Piece]:
        """This rank's FP32 weights, by name. After writing to them, call `publish`."""

    def working(self) -> dict[str, Tensor]:
        """Any lasting copies of them in the compute type. Whoever keeps these current need not call `publish`."""

    def spend_grads(self, use: Callable[[dict[str, Tensor] | None], T]) -> T:
        """Call `use`, which may update the weights, with their gradients. These are FP32 sums over all ranks and over
        the backward passes since the last call, or None if they are already known not to be finite."""

    def publish(self) -> None:
        """Make the model compute with the current weights."""


class LocalWeights:
    """The model holds a working copy that is cast once a step, however many micro-batches there are."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
        """Gives the model's parameters new memory, uninitialised."""
        params = {}
        for name, param in list(model.named_parameters()):
            params[name] = replace_param(model, name, torch.empty(param.shape, dtype=dtype, device=device))
        self._masters = {name: param.detach().float() for name, param in params.items()}
        self._working = {} if dtype == torch.float32 else {name: param.detach() for name, param in params.items()}
        self._grads: dict[str, Tensor] = {}
        for name, param in params.items():
            param.register_post_accumulate_grad_hook(partial(_accumulate, self._grads, name))

    def pieces(self) -> dict[str, Piece]:
        return {name: Piece.whole(master) for name, master in self._masters.items()}

    def working(self) -> dict[str, Tensor]:
        return self._working

    def spend_grads(self, use: Callable[[dict[str, Tensor]], T]) -> T:
        return use({name: self._grads.pop(name) for name in self._masters if name in self._grads})

    def publish(self) -> None:
        for name, copy in self._working.items():
            copy.copy_(self._masters[name])


def replace_param(model: nn.Module, name: str, values: Tensor) -> nn.Parameter:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, param := nn.Parameter(values))
    return param


def _accumulate(grads: dict[str, Tensor], name: str, param: Tensor) -> None:
    """Sums are FP32. A step's only gradient stays in the type that it came in, which loses nothing."""
    assert param.grad is not None
    grads[name] = grads[name].float().add_(param.grad) if name in grads else param.grad
    param.grad = None
