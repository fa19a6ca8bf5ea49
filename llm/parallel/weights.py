"""FP32 weights and gradients behind a model that computes in lower precision, on one rank or sharded over many."""

from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn

from llm.model.decoder import Decoder
from llm.parallel.pieces import Piece
from llm.parallel.world import World


class Weights(Protocol):
    def pieces(self) -> dict[str, Piece]:
        """This rank's FP32 weights, by name. After writing to them, call `publish`."""

    def working(self) -> dict[str, Tensor]:
        """Any lasting copies of them in the compute type. Whoever keeps these current need not call `publish`."""

    def take_grads(self) -> dict[str, Tensor]:
        """Their gradients, summed in FP32 over the backward passes since the last call and averaged over the ranks."""

    def publish(self) -> None:
        """Make the model compute with the current weights."""


def place_weights(model: Decoder, dtype: torch.dtype, world: World) -> Weights:
    """Give a model on the meta device its memory, uninitialised."""
    return ShardedWeights(model, dtype, world) if world.size > 1 else LocalWeights(model, dtype, world.device)


class LocalWeights:
    """The model holds a working copy that is cast once a step, however many micro-batches there are."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
        params = dict(model.to(dtype).to_empty(device=device).named_parameters())
        self._masters = {name: param.detach().float() for name, param in params.items()}
        self._working = {} if dtype == torch.float32 else {name: param.detach() for name, param in params.items()}
        self._grads: dict[str, Tensor] = {}
        for name, param in params.items():
            param.register_post_accumulate_grad_hook(partial(_accumulate, self._grads, name))

    def pieces(self) -> dict[str, Piece]:
        return {name: Piece.whole(master) for name, master in self._masters.items()}

    def working(self) -> dict[str, Tensor]:
        return self._working

    def take_grads(self) -> dict[str, Tensor]:
        return {name: self._grads.pop(name) for name in self._masters}

    def publish(self) -> None:
        for name, copy in self._working.items():
            copy.copy_(self._masters[name])


def _accumulate(grads: dict[str, Tensor], name: str, param: Tensor) -> None:
    """Sums are FP32. A step's only gradient stays in the type that it came in, which loses nothing."""
    assert param.grad is not None
    grads[name] = grads[name].float().add_(param.grad) if name in grads else param.grad
    param.grad = None


class ShardedWeights:
    """FSDP2, with each block as one unit."""

    def __init__(self, model: Decoder, dtype: torch.dtype, world: World) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
        from torch.distributed.tensor import Shard

        def placement(param: nn.Parameter) -> Shard:
            # Whole experts spare Muon any traffic. Where they do not go round, cutting by rows avoids padding.
            by_rows = param.ndim == 3 and param.shape[0] % world.size and param.shape[1] % world.size == 0
            return Shard(1 if by_rows else 0)

        mesh = init_device_mesh(world.device.type, (world.size,))
        # Casting a block's inputs would round the RoPE angles.
        policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        blocks = list(model.layers.values())
        for unit in (*blocks, model):
            # The backward pass starts with the last block and the head, so those stay gathered.
            reshard = unit is not model and unit is not blocks[-1]
            fully_shard(unit, mesh=mesh, mp_policy=policy, shard_placement_fn=placement, reshard_after_forward=reshard)
        self._model = model.to_empty(device=world.device)
        self._params = dict(model.named_parameters())
        self._world = world

    @torch.no_grad()
    def pieces(self) -> dict[str, Piece]:
        pieces = {}
        for name, param in self._params.items():
            dim = param.placements[0].dim  # type: ignore[attr-defined]
            start = min(self._world.rank * -(-param.shape[dim] // self._world.size), param.shape[dim])
            offset = tuple(start if axis == dim else 0 for axis in range(param.ndim))
            pieces[name] = Piece(param.to_local().detach(), tuple(param.shape), offset, dim)  # type: ignore[attr-defined]
        return pieces

    def working(self) -> dict[str, Tensor]:
        return {}

    @torch.no_grad()
    def take_grads(self) -> dict[str, Tensor]:
        grads = {name: param.grad.to_local() for name, param in self._params.items()}  # type: ignore[union-attr]
        for param in self._params.values():
            param.grad = None
        return grads

    def publish(self) -> None:
        for unit in (*self._model.layers.values(), self._model):
            unit.reshard()  # type: ignore[operator]
