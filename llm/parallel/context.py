"""Context parallelism, in the manner of DeepSpeed-Ulysses.

A rank holds a part of each sequence. For attention it trades that for all of the sequence and a part of the heads.
So masks, positions and kernels are those of one process, and causal attention loads all ranks alike.
"""

import math
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from llm.model.attention import Attention
from llm.model.decoder import Decoder
from llm.parallel.collectives import all_to_all


def split_sequences(model: Decoder, mesh: DeviceMesh) -> None:
    """The model is still given whole sequences. Call after `split_tensors`."""

    def own(x_BT: Tensor) -> Tensor:
        return x_BT.chunk(mesh.size(), dim=1)[mesh.get_local_rank()]

    model.register_forward_pre_hook(lambda module, args: (args[0], own(args[1]), *args[2:]))
    if model.is_first:
        model.embedding.register_forward_pre_hook(lambda module, args: own(args[0]))
    for attention in (module for module in model.modules() if isinstance(module, Attention)):
        # One exchange for each, so that the queries travel while the keys are computed.
        for linear in (attention.query, attention.key, attention.value):
            linear.register_forward_hook(partial(_to_heads, mesh, attention.head_dim))
        attention.output.register_forward_pre_hook(partial(_to_tokens, mesh))


def _to_heads(mesh: DeviceMesh, head_dim: int, module: nn.Module, args: Any, x: Tensor) -> Tensor:
    """[B, T / ranks, H C] to [B, T, H C / ranks]. Key and value heads are repeated until they go round."""
    size, x_BTHC = mesh.size(), x.unflatten(-1, (-1, head_dim))
    if (repeats := size // math.gcd(size, x_BTHC.shape[2])) > 1:
        x_BTHC = x_BTHC.repeat_interleave(repeats, dim=2)
    return all_to_all(x_BTHC.flatten(2).unflatten(2, (size, -1)).movedim(2, 0), mesh).movedim(0, 1).flatten(1, 2)


def _to_tokens(mesh: DeviceMesh, module: nn.Module, args: tuple[Tensor]) -> Tensor:
    return all_to_all(args[0].unflatten(1, (mesh.size(), -1)).movedim(1, 0), mesh).movedim(0, 2).flatten(2)
