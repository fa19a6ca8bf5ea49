"""Grouped-query attention, in Llama 4's two kinds of layer."""

from collections.abc import Callable
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from llm.config.schema import ModelConfig
from llm.kernels.attention import AttentionCore, Reach
from llm.model.cache import LayerCache, Window
from llm.model.rope import rotate


class Context(NamedTuple):
    """What one kind of layer needs to know about where the tokens stand."""

    position_effect: Tensor  # the rotation on RoPE layers, the temperature on the others
    reach: Reach | Window  # a window into the cache, if there is one


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, uses_rope: bool, core: AttentionCore) -> None:
        super().__init__()
        self.uses_rope, self.qk_norm = uses_rope, uses_rope and config.qk_norm
        self.head_dim, self.eps = config.head_dim, config.norm_eps
        self.core = core
        self.query = nn.Linear(config.dim, config.num_heads * config.head_dim, bias=False)
        self.key = nn.Linear(config.dim, config.num_kv_heads * config.head_dim, bias=False)
        self.value = nn.Linear(config.dim, config.num_kv_heads * config.head_dim, bias=False)
        self.output = nn.Linear(config.num_heads * config.head_dim, config.dim, bias=False)

    def forward(self, x_BTD: Tensor, context: Context, cache: LayerCache | None = None) -> Tensor:
        q, k, v = self.project(x_BTD, context.position_effect)
        attend: Callable[..., Tensor] = self.core if cache is None else cache.attend
        return self.output(attend(q, k, v, context.reach).flatten(2))

    def project(self, x_BTD: Tensor, position_effect: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (linear(x_BTD).unflatten(-1, (-1, self.head_dim)) for linear in (self.query, self.key, self.value))
        if self.qk_norm:  # a rotation keeps lengths, so this may come first, where it fuses better
            q, k = (F.rms_norm(x, (self.head_dim,), eps=self.eps) for x in (q, k))
        if self.uses_rope:
            q, k = (rotate(x, position_effect) for x in (q, k))
        else:
            q = (q * position_effect).type_as(k)
        return q, k, v
