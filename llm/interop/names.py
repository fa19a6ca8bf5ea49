"""Our tensors as transformers names and lays them out, for import and export alike."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from llm.config.schema import ModelConfig
from llm.interop.vision import TOWER_PARTS
from llm.model.roles import is_expert

_OUTER = {"embedding.weight": "model.embed_tokens.weight", "norm.weight": "model.norm.weight"}
_OUTER |= {"head.weight": "lm_head.weight"}
_IN_LAYER = {
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attention": "self_attn",
    "query": "q_proj",
    "key": "k_proj",
    "value": "v_proj",
    "output": "o_proj",
    "ffn": "feed_forward",
    "shared": "shared_expert",
    "gate": "gate_proj",
    "up": "up_proj",
    "gate_up": "gate_up_proj",
    "down": "down_proj",
}


def hf_name(name: str) -> str:
    """In `Llama4ForCausalLM`."""
    return _OUTER.get(name) or ".".join(["model", *(_IN_LAYER.get(part, part) for part in name.split("."))])


def hf_tensor(name: str, tensor: Tensor, config: ModelConfig) -> Tensor:
    """In `Llama4ForCausalLM`."""
    return Naming("llama4_text", config).theirs(name, tensor)


@dataclass(frozen=True)
class Naming:
    model_type: str  # llama, llama4_text, or llama4, which also has a vision tower
    config: ModelConfig

    def name(self, name: str) -> str:
        if self.model_type == "llama":
            return hf_name(name).replace(".feed_forward.", ".mlp.")
        if name.startswith("vision."):
            return ".".join((_IN_LAYER | TOWER_PARTS).get(part, part) for part in name.split(".")[1:])
        return f"language_model.{hf_name(name)}" if self.model_type == "llama4" else hf_name(name)

    def theirs(self, name: str, ours: Tensor) -> Tensor:
        rows = self._their_rows(name, len(ours))
        return self.turned(name, ours) if rows is None else ours[rows.argsort()]

    def ours(self, name: str, theirs: Tensor, box: tuple[slice, ...]) -> Tensor:
        """A box of our tensor. No other part of theirs is touched."""
        rows = self._their_rows(name, len(theirs))
        return self.turned(name, theirs)[box] if rows is None else theirs[:, *box[1:]][rows[box[0]]]

    def turned(self, name: str, tensor: Tensor) -> Tensor:
        """A view in the other's shape: they store experts as [E, in, out]."""
        return tensor.mT if is_expert(name) else tensor

    def _their_rows(self, name: str, num_rows: int) -> Tensor | None:
        """Llama 4's RoPE turns neighbouring channels. Ours, like Llama's, turns the halves of a head."""
        if self.model_type == "llama" or not re.search(r"\.attention\.(query|key)\.", name):
            return None
        vision = self.config.vision if name.startswith("vision.") else None
        head_dim = vision.dim // vision.num_heads if vision else self.config.head_dim
        return torch.arange(num_rows, device="cpu").view(-1, head_dim // 2, 2).mT.flatten()
