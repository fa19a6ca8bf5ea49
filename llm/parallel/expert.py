"""Expert parallelism: each rank keeps some of the experts, and tokens travel to them and back."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from llm.kernels.experts import Routing, Shared, group_multiple, order_by_expert, run_experts, scored_rows, sum_choices
from llm.model.decoder import Decoder
from llm.model.roles import is_expert
from llm.parallel.collectives import all_to_all
from llm.parallel.pieces import Cut
from llm.parallel.weights import replace_param


def split_experts(model: Decoder, mesh: DeviceMesh) -> dict[str, Cut]:
    """Shrink the experts of a model on the meta device to this rank's. It must dispatch with `Exchange`."""
    cuts = {}
    for name, param in list(model.named_parameters()):
        if is_expert(name):
            cuts[name] = Cut.chunks(0, len(param), mesh.get_group())
            replace_param(model, name, param[: cuts[name].length].clone())
    return cuts


@dataclass(frozen=True)
class Exchange:
    """A dispatcher. No token is dropped, so the host must wait once in each layer to learn the message sizes."""

    mesh: DeviceMesh
    simulated: bool = False  # there are no counts to read, so take the routing to be even

    def __call__(self, x_ND: Tensor, routing: Routing, gate_up: Tensor, down: Tensor, shared: Shared) -> Tensor:
        size, num_local = self.mesh.size(), len(gate_up)
        # An expert without tokens is sent one row of zeros, so that no message and no rank is ever empty.
        order = order_by_expert(routing.experts_NK.flatten(), routing.counts_E, 1)
        sent_RE = routing.counts_E.clamp(min=1).view(size, num_local)
        received_RE = all_to_all(sent_RE, self.mesh)
        if self.simulated:
            sent = received = [len(order.rows) // size] * size
        else:
            sent, received = torch.stack([sent_RE.sum(1), received_RE.sum(1)]).cpu().tolist()
            for count in (*sent, *received):  # for the compiler, which cannot see the values
                torch._check(count >= 1)
            torch._check(sum(sent) <= len(order.rows))
        order = order._replace(rows=order.rows[: sum(sent)])
        rows = all_to_all(order.sort(scored_rows(x_ND, routing)), self.mesh, sent, received)
        y_ND = shared(x_ND)
        if num_local == 1:
            rows = run_experts(rows, gate_up, down, received_RE.sum(0, dtype=torch.int32))
        else:  # the rows come by rank first
            ends = received_RE.flatten().cumsum(0)
            experts = torch.bucketize(torch.arange(sum(received), device=ends.device), ends, right=True) % num_local
            local = order_by_expert(experts, received_RE.sum(0), group_multiple(routing))
            rows = local.restore(run_experts(local.sort(rows), gate_up, down, local.ends_E))
        return y_ND + sum_choices(order.restore(all_to_all(rows, self.mesh, received, sent)), routing)
