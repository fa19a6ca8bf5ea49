"""The collectives that several axes use."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import all_to_all_single
from torch.distributed.device_mesh import DeviceMesh


def all_to_all(x: Tensor, mesh: DeviceMesh, sent: list[int] | None = None, received: list[int] | None = None) -> Tensor:
    """Along dimension 0, in equal parts unless given. It is differentiable, and only the result's first use waits."""
    return all_to_all_single(x.contiguous(), received, sent, mesh)


def sum_over(tensors: Sequence[Tensor], mesh: DeviceMesh) -> None:
    """In place and in one message, wherever the tensors are."""
    flat = torch.cat([tensor.flatten() for tensor in tensors]).to(mesh.device_type)
    dist.all_reduce(flat, group=mesh.get_group())
    for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(total.view_as(tensor))
