"""Tensor parallelism, with sequence and loss parallelism.

Between matmuls a rank holds a part of each sequence. Attention, each SwiGLU and the head gather the tokens and run
their part of the heads, the hidden width or the vocabulary. Routed experts stay whole, and take the rank's own tokens.
"""

from functools import partial
from typing import Any

import numpy as np
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from llm.kernels.loss import VocabPart
from llm.model.attention import Attention
from llm.model.decoder import Decoder
from llm.model.moe import SwiGLU
from llm.parallel.pieces import Cut

# The dimension of each layer's weight that is cut.
DIMS = {"query": 0, "key": 0, "value": 0, "gate": 0, "up": 0, "output": 1, "down": 1, "embedding": 0, "head": 0}


def vocab_part(vocab_size: int, mesh: DeviceMesh) -> VocabPart:
    def gather(tensor: Tensor) -> Tensor:
        parts = tensor.new_empty(mesh.size(), *tensor.shape)
        dist.all_gather(list(parts), tensor, mesh.get_group())
        return parts

    return VocabPart(_even(0, vocab_size, mesh).start, gather)


def split_tensors(model: Decoder, mesh: DeviceMesh) -> dict[str, Cut]:
    """Shrink the weights of a model on the meta device to this rank's part. Its loss must have a `vocab_part`."""
    cuts = {}
    for name, module in model.named_modules():
        if (dim := DIMS.get(name.rpartition(".")[2])) is not None:
            cuts[f"{name}.weight"] = cut = _even(dim, module.weight.shape[dim], mesh)
            module.weight = nn.Parameter(module.weight.narrow(dim, 0, cut.length).clone())
        if isinstance(module, Attention | SwiGLU):
            dim = 1 if isinstance(module, Attention) else 0  # a SwiGLU takes tokens in any order, and 0 needs no copy
            module.register_forward_pre_hook(partial(_gather_input, mesh, dim))
            module.register_forward_hook(partial(_scatter_output, mesh, dim))
    if model.is_first:
        model.embedding.forward = partial(_embed, model.embedding, cuts["embedding.weight"].start)
        model.embedding.register_forward_hook(partial(_scatter_output, mesh, 1))
    if model.is_last:
        model.norm.register_forward_hook(lambda module, args, x: _gather(x, mesh, 1))
    return cuts


def _even(dim: int, length: int, mesh: DeviceMesh) -> Cut:
    """Only the vocabulary may not divide. Unlike in chunks, no part of it is empty."""
    return Cut(dim, np.arange(mesh.size() + 1) * length // mesh.size(), mesh.get_group())


def _embed(embedding: nn.Embedding, first_id: int, tokens_BT: Tensor) -> Tensor:
    """Zeros for the ids that another rank holds."""
    rows_BT = (tokens_BT - first_id).clamp(0, len(embedding.weight) - 1)
    return F.embedding(rows_BT, embedding.weight) * (rows_BT + first_id == tokens_BT)[..., None]


def _gather(x: Tensor, mesh: DeviceMesh, dim: int) -> Tensor:
    parts = DTensor.from_local(x, mesh, [Shard(dim)], run_check=False)
    return parts.redistribute(mesh, [Replicate()]).to_local(grad_placements=[Partial()])


def _gather_input(mesh: DeviceMesh, dim: int, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return _gather(args[0], mesh, dim), *args[1:]


def _scatter_output(mesh: DeviceMesh, dim: int, module: nn.Module, args: Any, x: Tensor) -> Tensor:
    return DTensor.from_local(x, mesh, [Partial()], run_check=False).redistribute(mesh, [Shard(dim)]).to_local()
