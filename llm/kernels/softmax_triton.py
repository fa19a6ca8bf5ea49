"""The loss's softmax in Triton: two reads and one write of the logits, in place, and no FP32 copy of them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK, NUM_WARPS = 4096, 8


@triton.jit
def softmax_kernel(logits: tl.tensor, log_totals: tl.tensor, width: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = logits + tl.program_id(0).to(tl.int64) * width
    top, total = -float("inf"), 0.0
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        scores = tl.load(row + columns, columns < width, other=-float("inf")).to(tl.float32)
        new_top = tl.maximum(top, tl.max(scores))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(scores - new_top))
        top = new_top
    log_total = top + tl.log(total)
    tl.store(log_totals + tl.program_id(0), log_total)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        scores = tl.load(row + columns, columns < width).to(tl.float32)
        tl.store(row + columns, tl.exp(scores - log_total).to(logits.dtype.element_ty), columns < width)


def softmax(logits_NV: Tensor) -> Tensor:
    assert logits_NV.is_contiguous()
    log_totals_N1 = logits_NV.new_empty(len(logits_NV), 1, dtype=torch.float32)
    softmax_kernel[(len(logits_NV),)](logits_NV, log_totals_N1, logits_NV.shape[1], BLOCK, num_warps=NUM_WARPS)
    return log_totals_N1
