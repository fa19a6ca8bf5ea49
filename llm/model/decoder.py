"""The decoder: an embedding, a stack of blocks and a head."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from llm.config.schema import ModelConfig
from llm.kernels.attention import AttentionCore, Reach, make_reach
from llm.kernels.attention import reference as reference_attention
from llm.kernels.experts import Dispatcher, grouped
from llm.kernels.loss import Loss
from llm.kernels.loss import reference as reference_loss
from llm.model import rope
from llm.model.attention import Attention, Context
from llm.model.cache import Cache, LayerCache, Window
from llm.model.moe import MoE, SwiGLU
from llm.model.vision import Vision


@dataclass(frozen=True)
class Kernels:
    """The parameter-free slots. The defaults run anywhere."""

    attention: AttentionCore = reference_attention
    dispatch: Dispatcher = grouped
    loss: Loss = reference_loss
    flex_masks: bool = False


class Block(nn.Module):
    def __init__(self, config: ModelConfig, layer: int, kernels: Kernels) -> None:
        super().__init__()
        self.uses_rope, self.is_moe = config.uses_rope(layer), config.is_moe(layer)
        self.attention_norm = nn.RMSNorm(config.dim, config.norm_eps)
        self.attention = Attention(config, self.uses_rope, kernels.attention)
        self.ffn_norm = nn.RMSNorm(config.dim, config.norm_eps)
        self.ffn = MoE(config, kernels.dispatch) if self.is_moe else SwiGLU(config.dim, config.ffn_dim)

    def forward(self, x_BTD: Tensor, context: Context, cache: LayerCache | None = None) -> tuple[Tensor, Tensor | None]:
        x_BTD = x_BTD + self.attention(self.attention_norm(x_BTD), context, cache)
        out = self.ffn(self.ffn_norm(x_BTD))
        y_BTD, router_stats = out if self.is_moe else (out, None)
        return x_BTD + y_BTD, router_stats


class Decoder(nn.Module):
    """Given `layers`, one stage of the decoder: only the first has the embedding, and only the last the head."""

    def __init__(self, config: ModelConfig, kernels: Kernels | None = None, layers: range | None = None) -> None:
        super().__init__()
        self.config, self.kernels = config, kernels or Kernels()
        layers = layers or range(config.num_layers)
        self.is_first, self.is_last = layers.start == 0, layers.stop == config.num_layers
        if self.is_first or (self.is_last and config.tie_embeddings):
            # Given its weight, an embedding skips a random initialisation that is slow to set up on the meta device.
            self.embedding = nn.Embedding.from_pretrained(torch.empty(config.vocab_size, config.dim), freeze=False)
        if config.vision:
            self.vision = Vision(config)
        self.layers = nn.ModuleDict({str(i): Block(config, i, self.kernels) for i in layers})
        if self.is_last:
            self.norm = nn.RMSNorm(config.dim, config.norm_eps)
            # Tied embeddings are one parameter under one name, so nothing can untie them.
            self.head = None if config.tie_embeddings else nn.Linear(config.dim, config.vocab_size, bias=False)

    def forward(
        self, tokens_BT: Tensor, targets_BT: Tensor, positions_BT: Tensor | None = None, x_BTD: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The summed cross-entropy, and the router statistics of the L MoE layers, [L, 2, E].

        Stages hand on the residual stream, `x_BTD`, in place of the loss.
        """
        out, stats = self.hidden(tokens_BT, positions_BT, x_BTD=x_BTD)
        if self.is_last:
            out = self.kernels.loss(out.flatten(0, 1), self.head_weight, targets_BT.flatten())
        return out, torch.stack(stats) if stats else None

    def embed(self, tokens_BT: Tensor, tiles_N3SS: Tensor, patch_places: Tensor) -> Tensor:
        """An `x_BTD` in which the vectors of the tiles take these places of the flattened tokens, in order."""
        x_BTD = self.embedding(tokens_BT)
        return x_BTD.flatten(0, 1).index_copy(0, patch_places, self.vision(tiles_N3SS).flatten(0, 1)).view_as(x_BTD)

    @property
    def vision_blocks(self) -> list[nn.Module]:
        return list(self.vision.encoder.layers.values()) if self.config.vision else []

    def logits(self, tokens_BT: Tensor, positions_BT: Tensor | None = None) -> Tensor:
        return self.unembed(self.hidden(tokens_BT, positions_BT)[0])

    def unembed(self, hidden: Tensor) -> Tensor:
        return hidden @ self.head_weight.T

    def hidden(
        self,
        tokens_BT: Tensor,
        positions_BT: Tensor | None = None,
        cache: Cache | None = None,
        x_BTD: Tensor | None = None,
    ) -> tuple[Tensor, list[Tensor]]:
        """Positions count from the start of each token's document, and no token sees past that start.

        Without them, each row is one document. With a cache they are needed, and each row continues one document.
        """
        contexts = self._contexts(tokens_BT, positions_BT, cache)
        x, stats = self.embedding(tokens_BT) if x_BTD is None else x_BTD, []
        for name, block in self.layers.items():
            x, router_stats = block(x, contexts[bool(block.uses_rope)], cache.layers[name] if cache else None)
            if router_stats is not None:
                stats.append(router_stats)
        return self.norm(x) if self.is_last else x, stats

    @property
    def head_weight(self) -> Tensor:
        return (self.head or self.embedding).weight

    def _contexts(self, tokens_BT: Tensor, positions_BT: Tensor | None, cache: Cache | None) -> dict[bool, Context]:
        """By whether a layer uses RoPE. Those that do attend within chunks, and the others over whole documents."""
        config, flex = self.config, self.kernels.flex_masks
        reach: Callable[..., Reach | Window] = cache.window if cache else partial(make_reach, flex=flex)
        chunked, whole = (reach(chunk, positions_BT) for chunk in (config.attention_chunk, None))
        if positions_BT is None:
            positions_BT = torch.arange(tokens_BT.shape[1], device=tokens_BT.device)[None]
        return {
            True: Context(rope.rotation(config, positions_BT), chunked),
            False: Context(rope.temperature(config, positions_BT), whole),
        }
