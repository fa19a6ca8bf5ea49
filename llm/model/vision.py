"""Llama 4's image tower: tiles of pixels in, embeddings for the decoder out.

Here N counts tiles, S is a tile's side in pixels, and T counts its patches with the class token.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llm.config.schema import ModelConfig, VisionConfig
from llm.kernels.attention import choose_attention
from llm.model.rope import rotate


class VisionAttention(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.head_dim = config.dim // config.num_heads
        self.query, self.key, self.value, self.output = (nn.Linear(config.dim, config.dim) for _ in range(4))

    def forward(self, x_NTD: Tensor, rotation: Tensor) -> Tensor:
        q, k, v = (linear(x_NTD).unflatten(-1, (-1, self.head_dim)) for linear in (self.query, self.key, self.value))
        q, k, v = (x.transpose(1, 2) for x in (rotate(q, rotation), rotate(k, rotation), v))
        if choose_attention(q.device.type, q.dtype, q.shape[2]) == "blocked":  # where matmuls beat the fused kernel
            out_NHTC = ((q * self.head_dim**-0.5) @ k.mT).softmax(-1) @ v
        else:
            out_NHTC = F.scaled_dot_product_attention(q, k, v)
        return self.output(out_NHTC.transpose(1, 2).flatten(2))


class VisionBlock(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(config.dim)
        self.attention = VisionAttention(config)
        self.ffn_norm = nn.LayerNorm(config.dim)
        self.up = nn.Linear(config.dim, 4 * config.dim)
        self.down = nn.Linear(4 * config.dim, config.dim)

    def forward(self, x_NTD: Tensor, rotation: Tensor) -> Tensor:
        x_NTD = x_NTD + self.attention(self.attention_norm(x_NTD), rotation)
        return x_NTD + self.down(F.gelu(self.up(self.ffn_norm(x_NTD))))


class Encoder(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.config = config
        self.patches = nn.Linear(3 * config.patch_size**2, config.dim, bias=False)
        self.class_embedding = nn.Parameter(torch.empty(config.dim))
        self.position_embedding = nn.Parameter(torch.empty(config.patches_per_side**2 + 1, config.dim))
        self.first_norm = nn.LayerNorm(config.dim)
        self.layers = nn.ModuleDict({str(i): VisionBlock(config) for i in range(config.num_layers)})
        self.last_norm = nn.LayerNorm(config.dim)

    def forward(self, tiles_N3SS: Tensor) -> Tensor:
        """A vector for each patch, row by row."""
        count, side, size = len(tiles_N3SS), self.config.patches_per_side, self.config.patch_size
        patches = tiles_N3SS.reshape(count, 3, side, size, side, size).permute(0, 2, 4, 1, 3, 5)
        x = self.patches(normalize(patches.reshape(count, side**2, -1)).to(self.class_embedding.dtype))
        x = self.first_norm(torch.cat([x, self.class_embedding.expand(count, 1, -1)], dim=1) + self.position_embedding)
        rotation = _rotation(self.config, x.device)
        for block in self.layers.values():
            x = block(x, rotation)
        return self.last_norm(x[:, :-1])


class Vision(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        assert config.vision is not None
        self.config = vision = config.vision
        self.encoder = Encoder(vision)
        self.adapter_in = nn.Linear(4 * vision.dim, vision.adapter_dim, bias=False)
        self.adapter_out = nn.Linear(vision.adapter_dim, vision.adapter_dim, bias=False)
        self.projector = nn.Linear(vision.adapter_dim, config.dim, bias=False)

    def forward(self, tiles_N3SS: Tensor) -> Tensor:
        """From bytes to [N, tokens in a tile, the decoder's width].

        Without tiles, a blank one runs and is dropped. Every weight then has a gradient, of zero, and a rank that
        has no image takes part in the same collectives as the others.
        """
        count, half = len(tiles_N3SS), self.config.patches_per_side // 2
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.config.frozen):
            x = self.encoder(tiles_N3SS if count else tiles_N3SS.new_zeros(1, *tiles_N3SS.shape[1:]))
        x = x.reshape(len(x), half, 2, half, -1).transpose(2, 3).reshape(len(x), half**2, -1)  # the pixel shuffle
        return self.projector(F.gelu(self.adapter_out(F.gelu(self.adapter_in(x)))))[:count]


def normalize(pixels: Tensor) -> Tensor:
    """From bytes to -1 ... 1. It rounds to BF16 at every precision, because transformers' processor does."""
    return (pixels.bfloat16() * (1 / 255) - 0.5) * 2


def _rotation(config: VisionConfig, device: torch.device) -> Tensor:
    """For `rotate`. Half of a head turns with the patch's column and half with its row; the class token stays."""
    head_dim = config.dim // config.num_heads
    frequencies = 1 / config.rope_theta ** (torch.arange(0, head_dim, 4, device=device, dtype=torch.float32) / head_dim)
    steps = torch.arange(1, config.patches_per_side + 1, device=device, dtype=torch.float32)
    places_T2 = F.pad(torch.cartesian_prod(steps, steps).flip(1), (0, 0, 0, 1))
    angles = (places_T2[..., None] * frequencies).flatten(1)[:, None]
    return torch.stack([angles.cos(), angles.sin()], dim=-2)
