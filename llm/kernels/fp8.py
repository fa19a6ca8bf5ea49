"""A linear layer whose three matmuls run in FP8, each operand scaled by its own largest value."""

from typing import Any

import torch
from torch import Tensor, nn

# Activations and weights get the finer type, and gradients the one with more range.
FORWARD, BACKWARD = torch.float8_e4m3fn, torch.float8_e5m2


def convert(blocks: nn.Module) -> None:
    """Switch the linear layers that are wide enough to gain. Parameters keep their names and types."""
    for module in blocks.modules():
        # A narrow output, as for keys and values, saves less than quantising its input costs.
        if type(module) is nn.Linear and 2 * module.out_features > min(module.in_features, 2048):
            module.__class__ = Fp8Linear


class Fp8Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return _Linear.apply(x.flatten(0, -2), self.weight).unflatten(0, x.shape[:-1])


def _quantize(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    largest = torch.finfo(dtype).max
    scale = x.abs().amax().float().clamp(min=1e-30) / largest
    return (x.float() / scale).clamp(-largest, largest).to(dtype), scale


def _matmul(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype, fast: bool = False) -> Tensor:
    """a @ b.T, with both operands in the row-major form that the hardware demands."""
    return torch._scaled_mm(a.contiguous(), b.contiguous().T, a_scale, b_scale, out_dtype=dtype, use_fast_accum=fast)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        small, scale = _quantize(x, FORWARD)
        ctx.save_for_backward(small, scale, weight)  # an FP8 copy of the weight would outlive its resharding
        return _matmul(small, scale, *_quantize(weight, FORWARD), x.dtype, fast=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, x_scale, weight = ctx.saved_tensors
        weight, weight_scale = _quantize(weight, FORWARD)
        small, scale = _quantize(grad, BACKWARD)
        x_grad = _matmul(small, scale, weight.T, weight_scale, grad.dtype)
        return x_grad, _matmul(small.T, scale, x.T, x_scale, grad.dtype)
