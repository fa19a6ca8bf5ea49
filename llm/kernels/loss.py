"""The output head and its cross-entropy, summed over the targets that count."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from llm.data.batches import IGNORE

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]  # (hidden_ND, head_VD, targets_N) -> FP32 sum
SoftmaxName = Literal["plain", "compiled", "triton"]
VOCAB_MULTIPLE = 8  # a GPU's fast matmuls need rows of whole 16-byte units


def reference(hidden_ND: Tensor, head_VD: Tensor, targets_N: Tensor) -> Tensor:
    return F.cross_entropy((hidden_ND @ head_VD.T).float(), targets_N, ignore_index=IGNORE, reduction="sum")


class VocabPart(NamedTuple):
    """The head holds only some of the ids. The loss is then that of the targets among them; the gradients are those
    of the whole loss, as far as it passes through this part."""

    first_id: int
    gather: Callable[[Tensor], Tensor]  # stacks the tensors of all parts


class ChunkedLoss:
    """Holds the logits of one chunk of tokens at a time, by taking each chunk's gradients during the forward pass."""

    def __init__(self, softmax: SoftmaxName, chunk_tokens: int, part: VocabPart | None = None) -> None:
        self._softmax: Callable[[Tensor], Tensor] = _softmax
        if softmax == "compiled":
            self._softmax = torch.compile(_softmax, fullgraph=True, dynamic=False)
        elif softmax == "triton":
            from llm.kernels import softmax_triton

            self._softmax = softmax_triton.softmax
        self._chunk_tokens, self._part = chunk_tokens, part

    def __call__(self, hidden_ND: Tensor, head_VD: Tensor, targets_N: Tensor) -> Tensor:
        options = (self._chunk_tokens, self._softmax, self._part, torch.is_grad_enabled())
        return _Chunked.apply(hidden_ND, head_VD, targets_N, options)


def choose_softmax(device: torch.device, compiled: bool) -> SoftmaxName:
    return ("triton" if device.type == "cuda" else "compiled") if compiled else "plain"


def _softmax(logits_NV: Tensor) -> Tensor:
    """Overwrite the logits with their probabilities, and return the log of each row's normaliser."""
    scores_NV = logits_NV.float()
    if torch.compiler.is_compiling():  # fused, a second exp costs less than storing the first
        log_total_N1 = scores_NV.logsumexp(-1, keepdim=True)
        logits_NV.copy_((scores_NV - log_total_N1).exp())
        return log_total_N1
    top_N1 = scores_NV.amax(-1, keepdim=True)
    total_N1 = scores_NV.sub_(top_N1).exp_().sum(-1, keepdim=True)
    logits_NV.copy_(scores_NV.mul_(1 / total_N1))
    return top_N1 + total_N1.log()


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden_ND: Tensor, head_VD: Tensor, targets_N: Tensor, options: Any) -> Tensor:
        size, softmax, part, with_grads = options
        vocab_size = len(head_VD)
        if vocab_size % VOCAB_MULTIPLE:
            head_VD = F.pad(head_VD, (0, 0, 0, -vocab_size % VOCAB_MULTIPLE))
        counted_N = targets_N != IGNORE
        columns_N1 = (targets_N - (part.first_id if part else 0))[:, None]
        here_N1 = (columns_N1 >= 0) & (columns_N1 < vocab_size)
        # Zeroing the hidden states of ignored tokens is far cheaper than zeroing their logits' gradients.
        hidden_ND = hidden_ND * counted_N[:, None]
        hidden_grad = torch.empty_like(hidden_ND)
        head_grad = torch.zeros_like(head_VD, dtype=torch.float32) if with_grads else None
        losses, room = [], hidden_ND.new_empty(min(size, len(hidden_ND)), len(head_VD))
        by_token = (hidden_ND, columns_N1.clamp(0, vocab_size - 1), here_N1, hidden_grad)
        for rows, columns, here, rows_grad in zip(*(x.split(size) for x in by_token), strict=True):
            logits = torch.mm(rows, head_VD.T, out=room[: len(rows)])
            logits[:, vocab_size:] = -torch.inf
            picked = logits.gather(1, columns)
            log_total = own_log_total = softmax(logits)
            if part:
                log_total = part.gather(own_log_total).logsumexp(0)
                logits *= (own_log_total - log_total).exp()
            losses.append(log_total - picked)
            if head_grad is not None:
                at_target = torch.where(here, (-losses[-1]).expm1().type_as(logits), logits.gather(1, columns))
                logits.scatter_(1, columns, at_target)  # now the loss's gradient
                torch.mm(logits, head_VD, out=rows_grad)
                head_grad += logits.T @ rows
        if head_grad is not None:
            ctx.save_for_backward(hidden_grad, head_grad[:vocab_size], counted_N)
        return (torch.cat(losses) * here_N1).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, head_grad, counted_N = ctx.saved_tensors
        dtype = hidden_grad.dtype
        return (hidden_grad * (grad * counted_N)[:, None]).to(dtype), head_grad.mul_(grad).to(dtype), None, None
