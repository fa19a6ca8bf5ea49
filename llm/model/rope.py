"""What a token's position does to attention: rotation on RoPE layers, temperature on the others.

Both are computed in FP32 from the positions on every pass. There is no table to leave uninitialised or to round.
"""

import math

import torch
from torch import Tensor

from llm.config.schema import ModelConfig


def frequencies(config: ModelConfig, device: torch.device) -> Tensor:
    exponents = torch.arange(0, config.head_dim, 2, device=device, dtype=torch.float32) / config.head_dim
    plain = 1 / config.rope_theta**exponents
    if (scaling := config.rope_scaling) is None:
        return plain
    turns = scaling.original_context * plain / (2 * math.pi)
    low, high = scaling.low_freq_factor, scaling.high_freq_factor
    kept = ((turns - low) / (high - low)).clamp(0, 1) if high > low else (turns > high).float()
    return plain * (kept + (1 - kept) / scaling.factor)


def rotation(config: ModelConfig, positions_BT: Tensor) -> Tensor:
    """Cosines and sines, [B, T, 1, 2, C/2]."""
    angles = positions_BT[..., None, None].float() * frequencies(config, positions_BT.device)
    return torch.stack([angles.cos(), angles.sin()], dim=-2)


def rotate(x_BTHC: Tensor, rotation: Tensor) -> Tensor:
    """Turn channel i with channel i + C/2. Halves vectorise better than Llama 4's pairs; an export reorders them."""
    cos, sin = rotation.unbind(-2)
    first, second = x_BTHC.float().chunk(2, dim=-1)
    halves = (first * cos - second * sin, first * sin + second * cos)
    return torch.cat([half.type_as(x_BTHC) for half in halves], dim=-1)


def temperature(config: ModelConfig, positions_BT: Tensor) -> Tensor:
    """The factor on each query, [B, T, 1, 1]."""
    floors = (positions_BT + 1) // config.temperature_floor
    return (1 + config.temperature_scale * floors.float().log1p())[..., None, None]
