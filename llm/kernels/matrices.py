"""Weight matrices that are only ever multiplied, each stored as its kernel reads it fastest.

A matrix is [out, in], or [E, out, in] for experts. Decoding multiplies few rows, so its time goes into reading these.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

GROUP = 32  # int4 weights that share a scale and an offset, as in llama.cpp's Q4_0
INT4_REFITS = 6
INT8_KERNEL_ROWS = 32  # with more rows, it pays to expand the weights and run a plain matmul
PACK_ROWS = 1024  # quantized at a time, in FP32
CUDA_K_TILES = 8  # of 16 columns each


class Matrix(nn.Module):
    """The weights as they are."""

    packed: Any
    scales: Tensor | None

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape[-2:]
        self.dtype = weight.dtype
        for name, part in zip(("packed", "scales"), self.pack(weight), strict=True):
            if isinstance(part, list):
                setattr(self, name, part)
            else:
                self.register_buffer(name, part)

    def forward(self, x: Tensor, expert: int | Tensor | None = None) -> Tensor:
        """`expert` may be a tensor of one index, which the host then need not wait for."""
        packed, scales = self.packed, self.scales
        if isinstance(expert, Tensor):
            packed, scales = packed[expert][0], None if scales is None else scales[expert][0]
        elif expert is not None:
            packed, scales = packed[expert], None if scales is None else scales[expert]
        return self.multiply(x, packed, scales)

    __call__ = forward  # looking for hooks costs as much as a small operation

    @property
    def weight(self) -> Tensor:
        return self.packed

    def pack(self, weight: Tensor) -> tuple[Any, Tensor | None]:
        return weight, None

    def multiply(self, x: Tensor, packed: Tensor, scales: Any) -> Tensor:
        return _fused_product(x, packed).type_as(x) if _fuses(x) else F.linear(x, packed)


class Blocked(Matrix):
    """In oneDNN's own layout, into which a CPU would otherwise copy the weights for every product."""

    @staticmethod
    def serves(device: torch.device, dtype: torch.dtype) -> bool:
        x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        available = device.type == "cpu" and x86 and torch.backends.mkldnn.is_available()
        return available and (dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())

    @property
    def weight(self) -> Tensor:
        return self.packed.to_dense()

    def pack(self, weight: Tensor) -> tuple[Any, None]:
        reorder = torch.ops.mkldnn._reorder_linear_weight
        return reorder(weight) if weight.ndim == 2 else [reorder(expert) for expert in weight], None

    def multiply(self, x: Tensor, packed: Tensor, scales: None) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.default(x, packed, None, "none", [], "")


class Int8(Matrix):
    """A byte for each weight, and a scale for each row."""

    scales: Tensor

    @property
    def weight(self) -> Tensor:
        return self.rows(slice(None))

    def rows(self, index: Tensor | slice) -> Tensor:
        return self.packed[index][..., : self.in_features].to(self.dtype) * self.scales[index][..., None]

    def pack(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        largest = torch.maximum(weight.amax(-1), -weight.amin(-1)).float()
        scales = (largest / 127).clamp(min=1e-30).bfloat16()
        packed = _pad(torch.empty_like(weight, dtype=torch.int8), GROUP)  # the CPU's kernel reads whole vectors
        for out, rows, scale in zip(*(x.flatten(0, -2).split(PACK_ROWS) for x in (packed, weight, scales[..., None]))):  # noqa: B905
            out[:, : self.in_features] = (rows.float() / scale).round().clamp(-127, 127)
        return packed, scales

    def multiply(self, x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
        x = _pad(x, GROUP)
        if x.is_cpu and x.dtype == torch.bfloat16 and x.numel() <= INT8_KERNEL_ROWS * x.shape[-1]:
            return torch._weight_int8pack_mm(x.flatten(0, -2).contiguous(), packed, scales).view(*x.shape[:-1], -1)
        if _fuses(x):
            return (_fused_product(x, packed) * scales).type_as(x)
        return F.linear(x, packed.type_as(x)) * scales


class Int8Embedding(Int8):
    def __call__(self, tokens: Tensor) -> Tensor:  # type: ignore[override]
        return self.rows(tokens)


class Int4(Matrix):
    """Four bits for each weight, and a BF16 scale and offset for each group: five bits in all."""

    @property
    def weight(self) -> Tensor:
        return self(torch.eye(self.in_features, dtype=self.dtype, device=self.packed.device)).T

    def pack(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        if weight.ndim == 3:
            packed, scales = zip(*map(self.pack, weight), strict=True)
            return torch.stack(packed), torch.stack(scales)
        weight = F.pad(_pad(weight, self._multiple(weight)), (0, 0, 0, -len(weight) % 16))
        levels, groups = (torch.cat(parts) for parts in zip(*map(fit_int4, weight.split(PACK_ROWS)), strict=True))
        if weight.is_cuda:
            tiles = torch._convert_weight_to_int4pack(levels[:, ::2] << 4 | levels[:, 1::2], CUDA_K_TILES)
        else:
            tiles = torch._convert_weight_to_int4pack_for_cpu(levels.int(), 1)
        return tiles, groups.transpose(0, 1).contiguous()

    def multiply(self, x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
        kernel = torch._weight_int4pack_mm if x.is_cuda else torch._weight_int4pack_mm_for_cpu
        out = kernel(_pad(x, self._multiple(x)).flatten(0, -2).bfloat16().contiguous(), packed, GROUP, scales)
        return out[:, : self.out_features].reshape(*x.shape[:-1], -1).type_as(x)

    @staticmethod
    def _multiple(x: Tensor) -> int:
        return 16 * CUDA_K_TILES if x.is_cuda else GROUP


def fit_int4(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Levels from 0 to 15, and each group's [scale, offset], such that a weight is (level - 8) * scale + offset.

    Starts from each group's range, then alternates rounding with a least-squares line through the result.
    """
    groups = weight.float().unflatten(1, (-1, GROUP))
    low, high, mean = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True), groups.mean(-1, keepdim=True)
    scale = ((high - low) / 15).clamp(min=1e-30)
    offset = low + 8 * scale

    def rounded() -> Tensor:
        return (groups - offset).div_(scale).round_().clamp_(-8, 7)

    for _ in range(INT4_REFITS):
        levels = rounded()
        middle = levels.mean(-1, keepdim=True)
        levels -= middle
        spread = levels.square().sum(-1, keepdim=True).clamp(min=1e-3)
        scale = (levels.mul_(groups).sum(-1, keepdim=True) / spread).clamp(min=1e-30)
        offset = mean - middle * scale
    scale, offset = scale.bfloat16(), offset.bfloat16()
    return (rounded() + 8).flatten(1).byte(), torch.cat([scale, offset], dim=-1)


def _pad(x: Tensor, multiple: int) -> Tensor:
    return F.pad(x, (0, missing)) if (missing := -x.shape[-1] % multiple) else x


def _fuses(x: Tensor) -> bool:
    return torch.compiler.is_compiling() and x.numel() == x.shape[-1]


def _fused_product(x: Tensor, packed: Tensor) -> Tensor:
    """Compiled, this reads each weight once: choosing the expert and widening the type happen on the way."""
    return (x.float()[..., None, :] * packed.float()).sum(-1)
