"""Running each token through its chosen experts. No token is dropped."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# A CPU compiles a matmul kernel for each new row count, so there groups grow in steps of this share of their mean.
CPU_GROUP_STEPS = 16
GPU_MAX_GROUPS = 1023  # in one grouped matmul


class Routing(NamedTuple):
    experts_NK: Tensor
    scores_NK: Tensor
    counts_E: Tensor


Shared = Callable[[Tensor], Tensor]
# (x_ND, routing, gate_up [E, 2F, D], down [E, D, F], the shared expert) -> the sum of each token's experts.
# A dispatcher that sends tokens away runs the shared expert while they travel.
Dispatcher = Callable[[Tensor, Routing, Tensor, Tensor, Shared], Tensor]


class Order(NamedTuple):
    """Rows sorted by their expert. A row's slot is its place in that order."""

    slots: Tensor  # of each row
    rows: Tensor  # in each slot; -1 for padding
    ends_E: Tensor  # the slot at which each expert ends

    def sort(self, x: Tensor) -> Tensor:
        return _Gather.apply(x, self.rows, self.slots, True)

    def restore(self, x: Tensor) -> Tensor:
        return _Gather.apply(x, self.slots, self.rows, False)


def reference(x_ND: Tensor, routing: Routing, gate_up: Tensor, down: Tensor, shared: Shared) -> Tensor:
    """Every expert on every token, its score zero unless it was chosen."""
    scores_NE = x_ND.new_zeros(len(x_ND), len(gate_up)).scatter(1, routing.experts_NK, routing.scores_NK)
    x_END = x_ND * scores_NE.T[..., None]
    return shared(x_ND) + (swiglu(x_END @ gate_up.mT) @ down.mT).sum(0)


def grouped(x_ND: Tensor, routing: Routing, gate_up: Tensor, down: Tensor, shared: Shared) -> Tensor:
    """Sort the tokens by expert and run two grouped matmuls. All shapes are fixed, so the host never waits."""
    y_ND = shared(x_ND)
    order = order_by_expert(routing.experts_NK.flatten(), routing.counts_E, group_multiple(routing))
    rows = run_experts(order.sort(scored_rows(x_ND, routing)), gate_up, down, order.ends_E)
    return y_ND + sum_choices(order.restore(rows), routing)


def scored_rows(x_ND: Tensor, routing: Routing) -> Tensor:
    """A row for each choice. Llama 4 scales an expert's input, not its output."""
    return (x_ND[:, None] * routing.scores_NK[..., None]).flatten(0, 1)


def sum_choices(rows: Tensor, routing: Routing) -> Tensor:
    top_k = routing.experts_NK.shape[1]
    return rows.unflatten(0, (-1, top_k)).sum(1) if top_k > 1 else rows


def run_experts(rows: Tensor, gate_up: Tensor, down: Tensor, ends_E: Tensor) -> Tensor:
    return grouped_linear(swiglu(grouped_linear(rows, gate_up, ends_E)), down, ends_E)


def group_multiple(routing: Routing) -> int:
    mean_rows = routing.experts_NK.numel() // len(routing.counts_E)
    return 1 << (mean_rows // CPU_GROUP_STEPS // 2).bit_length() if routing.counts_E.device.type == "cpu" else 1


def order_by_expert(experts: Tensor, counts_E: Tensor, multiple: int) -> Order:
    """Pads each expert's rows to a multiple."""
    experts, order = experts.int().sort(stable=True)
    # No group is left empty: on some GPUs, an empty group's weight gradient is never written.
    padding_E = torch.where(counts_E > 0, -counts_E % multiple, multiple)
    sorted_slots = torch.arange(order.shape[0], device=order.device) + (padding_E.cumsum(0) - padding_E)[experts]
    slots = torch.empty_like(order).scatter(0, order, sorted_slots)
    rows = order.new_full((order.shape[0] + len(padding_E) * multiple,), -1).scatter(0, sorted_slots, order)
    return Order(slots, rows, (counts_E + padding_E).cumsum(0, dtype=torch.int32))


def router_logits(x_ND: Tensor, weight_ED: Tensor) -> Tensor:
    """In FP32, because BF16 would round close logits into ties. The backward pass has no such need."""
    return _RouterLogits.apply(x_ND, weight_ED)


class _RouterLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_ND: Tensor, weight_ED: Tensor) -> Tensor:
        ctx.save_for_backward(x_ND, weight_ED)
        return x_ND.float() @ weight_ED.float().T

    @staticmethod
    def backward(ctx: Any, grad_NE: Tensor) -> tuple[Tensor, Tensor]:
        x_ND, weight_ED = ctx.saved_tensors
        grad_NE = grad_NE.type_as(x_ND)
        return grad_NE @ weight_ED, grad_NE.T @ x_ND


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


def _gather(rows: Tensor, index: Tensor, padded: bool) -> Tensor:
    return rows.index_select(0, index.clamp(min=0)) * (index >= 0)[:, None] if padded else rows.index_select(0, index)


class _Gather(torch.autograd.Function):
    """Rows move one to one, so the backward pass is a gather too, where autograd would scatter with atomics."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor, inverse: Tensor, padded: bool) -> Tensor:
        ctx.save_for_backward(inverse)
        ctx.padded = padded
        return _gather(rows, index, padded)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _gather(grad, ctx.saved_tensors[0], not ctx.padded), None, None, None


# The compiler traces torch's grouped matmul in BF16 only. As operators of our own, these compile in any type.
@torch.library.custom_op("llm::grouped_linear", mutates_args=())
def grouped_linear(rows: Tensor, weight: Tensor, ends_E: Tensor) -> Tensor:
    """Each expert's rows times its [out, in] weight. Rows past the last end are left unwritten."""
    return F.grouped_mm(rows.contiguous(), weight.mT, offs=ends_E)


@torch.library.custom_op("llm::grouped_weight_grad", mutates_args=())
def _grouped_weight_grad(grad: Tensor, rows: Tensor, ends_E: Tensor) -> Tensor:
    return F.grouped_mm(grad.contiguous().T, rows.contiguous(), offs=ends_E)


def _remember(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    rows, weight, ends_E = ctx.saved_tensors
    return grouped_linear(grad, weight.mT, ends_E), _grouped_weight_grad(grad, rows, ends_E), None


grouped_linear.register_autograd(_backward, setup_context=_remember)
grouped_linear.register_fake(lambda rows, weight, ends: rows.new_empty(rows.shape[0], weight.shape[1]))
_grouped_weight_grad.register_fake(lambda grad, rows, ends: rows.new_empty(len(ends), grad.shape[1], rows.shape[1]))
