"""Our tensors and settings as transformers' `Llama4ForCausalLM` names and lays them out."""

import re
from typing import Any

from torch import Tensor

from llm.config.schema import ModelConfig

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
    return _OUTER.get(name) or ".".join(["model", *(_IN_LAYER.get(part, part) for part in name.split("."))])


def hf_tensor(name: str, tensor: Tensor, config: ModelConfig) -> Tensor:
    if ".experts." in name:  # stored [E, in, out]
        return tensor.mT
    if re.search(r"\.(query|key)\.", name):  # RoPE turns neighbouring channels there, and halves of a head here
        return tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    return tensor


def hf_config(config: ModelConfig, context_length: int) -> dict[str, Any]:
    """Every field is written, because transformers fills a missing one from Llama 4 Scout."""
    uses_rope = [config.uses_rope(layer) for layer in range(config.num_layers)]
    scaling = config.rope_scaling and {
        "rope_type": "llama3",
        "factor": config.rope_scaling.factor,
        "low_freq_factor": config.rope_scaling.low_freq_factor,
        "high_freq_factor": config.rope_scaling.high_freq_factor,
        "original_max_position_embeddings": config.rope_scaling.original_context,
    }
    return {
        "architectures": ["Llama4ForCausalLM"],
        "model_type": "llama4_text",
        "vocab_size": config.vocab_size,
        "hidden_size": config.dim,
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": config.num_heads,
        "num_key_value_heads": config.num_kv_heads,
        "head_dim": config.head_dim,
        "intermediate_size": config.expert_dim,
        "intermediate_size_mlp": config.ffn_dim,
        "num_local_experts": config.num_experts or 1,
        "num_experts_per_tok": config.top_k if config.num_experts else 1,
        "moe_layers": config.moe_layers,
        "interleave_moe_layer_step": config.moe_every if config.num_experts else config.num_layers + 1,
        "no_rope_layers": [int(rope) for rope in uses_rope],  # despite its name, 1 means RoPE
        "layer_types": ["chunked_attention" if r and config.attention_chunk else "full_attention" for r in uses_rope],
        "attention_chunk_size": config.attention_chunk or 2**30,  # some releases fail on null
        "use_qk_norm": config.qk_norm,
        "attn_temperature_tuning": config.temperature_scale > 0,
        "floor_scale": config.temperature_floor,
        "attn_scale": config.temperature_scale,
        "rope_parameters": (scaling or {"rope_type": "default"}) | {"rope_theta": config.rope_theta},
        # transformers 4 reads only these two, and silently ignores the block above.
        "rope_theta": config.rope_theta,
        "rope_scaling": scaling,
        "max_position_embeddings": context_length,
        "rms_norm_eps": config.norm_eps,
        "hidden_act": "silu",
        "attention_bias": False,
        "tie_word_embeddings": config.tie_embeddings,
    }
