"""Pipeline parallelism, on torch's 1F1B and interleaved schedules."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh


class Pipeline:
    """Runs this rank's stages. Each takes the batch by keyword and, but for the first, the stream of the one before.

    The last stage returns the number to differentiate.
    """

    def __init__(self, stages: Sequence[nn.Module], mesh: DeviceMesh, device: torch.device) -> None:
        self._stages, self._mesh, self._device = stages, mesh, device
        self._schedules: dict[tuple[int, torch.Size, bool], Any] = {}

    def run(self, inputs: Sequence[dict[str, Tensor]], stream: Tensor, backward: bool) -> None:
        """`stream` has the shape and type of what passes between stages for one micro-batch."""
        if (key := (len(inputs), stream.shape, backward)) not in self._schedules:
            self._schedules[key] = self._schedule(len(inputs), stream.requires_grad_())
        batch = {name: torch.cat([tensors[name] for tensors in inputs]) for name in inputs[0]}
        run = self._schedules[key].step if backward else self._schedules[key].eval
        run(target=torch.empty(len(inputs)), return_outputs=False, **batch)

    def _schedule(self, num_micro_batches: int, stream: Tensor) -> Any:
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

        group, stages = self._mesh.get_group(), []
        num_stages = group.size() * len(self._stages)
        for index, module in zip(range(group.rank(), num_stages, group.size()), self._stages, strict=True):
            takes = (stream,) if index else ()
            gives = stream if index < num_stages - 1 else torch.empty((), device="meta", requires_grad=True)
            stages.append(PipelineStage(module, index, num_stages, self._device, takes, gives, group=group))
        options: dict[str, Any] = {"loss_fn": lambda objective, target: objective, "scale_grads": False}
        if len(stages) == 1:
            return Schedule1F1B(stages[0], num_micro_batches, **options)
        return ScheduleInterleaved1F1B([*stages], num_micro_batches, **options)


def sum_at_ends(tensor: Tensor, mesh: DeviceMesh) -> None:
    """On the first and the last rank, which both hold a tied embedding, add the other's tensor to this one."""
    group, ours = mesh.get_group(), tensor.to(mesh.device_type)
    theirs, peer = torch.empty_like(ours), dist.get_global_rank(group, group.size() - 1 - group.rank())
    messages = [dist.P2POp(dist.isend, ours, peer, group), dist.P2POp(dist.irecv, theirs, peer, group)]
    for message in dist.batch_isend_irecv(messages):
        message.wait()
    tensor += theirs.to(tensor.device)
