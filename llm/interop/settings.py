"""Our model's settings as the fields of transformers' `config.json`, and back. Nothing here needs torch."""

from typing import Any

from pydantic import ValidationError

from llm.config.rules import check_model
from llm.config.schema import ModelConfig
from llm.errors import UserError
from llm.interop.vision import read_vision

_SHARED = {
    "vocab_size": "vocab_size",
    "dim": "hidden_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "norm_eps": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
}
_LLAMA = _SHARED | {"ffn_dim": "intermediate_size"}
_LLAMA4 = _SHARED | {
    "ffn_dim": "intermediate_size_mlp",
    "expert_dim": "intermediate_size",
    "qk_norm": "use_qk_norm",
    "temperature_floor": "floor_scale",
    "temperature_scale": "attn_scale",
}
_SCALING = {name: name for name in ("factor", "low_freq_factor", "high_freq_factor")}
_SCALING |= {"original_context": "original_max_position_embeddings"}
_FIXED = {"hidden_act": "silu", "attention_bias": False}
_ABSENT = {"mlp_bias": False, "quantization_config": None, "partial_rotary_factor": 1, "is_causal": True}

# What transformers takes for a field that is left out. Asking it would take seconds.
_LLAMA_DEFAULTS: dict[str, Any] = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": False,
}
_LLAMA4_DEFAULTS: dict[str, Any] = {
    "vocab_size": 202048,
    "hidden_size": 5120,
    "intermediate_size": 8192,
    "intermediate_size_mlp": 16384,
    "num_hidden_layers": 48,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
    "tie_word_embeddings": False,
    "num_experts_per_tok": 1,
    "num_local_experts": 16,
    "interleave_moe_layer_step": 1,
    "use_qk_norm": True,
    "no_rope_layer_interval": 4,
    "attention_chunk_size": 8192,
    "attn_temperature_tuning": True,
    "floor_scale": 8192,
    "attn_scale": 0.1,
}
_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "llama4_text": "Llama4ForCausalLM",
    "llama4": "Llama4ForConditionalGeneration",
}
_NO_CHUNKS = 2**30  # some releases fail on null


def is_llama(config: ModelConfig) -> bool:
    """Whether `LlamaForCausalLM` can hold it. That class also demands that the heads divide the width."""
    plain = not (config.num_experts or config.qk_norm or config.attention_chunk or config.vision)
    return plain and all(map(config.uses_rope, range(config.num_layers))) and config.dim % config.num_heads == 0


def hf_config(config: ModelConfig, context_length: int) -> dict[str, Any]:
    """Every field is written, because transformers fills a missing one from another model."""
    model_type, names = ("llama", _LLAMA) if is_llama(config) else ("llama4_text", _LLAMA4)
    scaling = config.rope_scaling and {"rope_type": "llama3"} | _renamed(config.rope_scaling, _SCALING)
    return {
        "architectures": [_ARCHITECTURES[model_type]],
        "model_type": model_type,
        **_renamed(config, names),
        **_FIXED,
        **({"mlp_bias": False} if model_type == "llama" else _layer_fields(config)),
        "rope_parameters": (scaling or {"rope_type": "default"}) | {"rope_theta": config.rope_theta},
        # transformers 4 reads only these two, and silently ignores the block above.
        "rope_theta": config.rope_theta,
        "rope_scaling": scaling,
        "max_position_embeddings": context_length,
    }


def _renamed(section: Any, names: dict[str, str]) -> dict[str, Any]:
    return {theirs: getattr(section, ours) for ours, theirs in names.items()}


def _layer_fields(config: ModelConfig) -> dict[str, Any]:
    uses_rope = [config.uses_rope(layer) for layer in range(config.num_layers)]
    return {
        "num_local_experts": config.num_experts or 1,
        "num_experts_per_tok": config.top_k if config.num_experts else 1,
        "moe_layers": config.moe_layers,
        "interleave_moe_layer_step": config.moe_every if config.num_experts else config.num_layers + 1,
        "no_rope_layers": [int(rope) for rope in uses_rope],  # despite its name, 1 means RoPE
        "layer_types": ["chunked_attention" if r and config.attention_chunk else "full_attention" for r in uses_rope],
        "attention_chunk_size": config.attention_chunk or _NO_CHUNKS,
        "attn_temperature_tuning": config.temperature_scale > 0,
    }


def read_hf_config(fields: dict[str, Any], source: str, *processors: dict[str, Any]) -> tuple[ModelConfig, int]:
    """The model and its context length. Whatever would make it another model than transformers' is refused."""
    try:
        return _read(fields, processors or ({}, {}))
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"its {_LLAMA4.get(key := str(first['loc'][-1]), key)} is {first['input']}: {first['msg']}."
    except UserError as error:
        problem = str(error)
    except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        problem = f"its config.json is malformed ({error!r})."
    raise UserError(f"{source} cannot be opened: {problem}")


def _read(outer: dict[str, Any], processors: tuple[dict[str, Any], ...]) -> tuple[ModelConfig, int]:
    model_type, classes = outer.get("model_type"), outer.get("architectures") or []
    if model_type not in _ARCHITECTURES or classes not in ([], [_ARCHITECTURES[model_type]]):
        known = ", ".join(_ARCHITECTURES.values())
        raise UserError(f"it is a {', '.join(classes) or model_type} (model_type {model_type}). These open: {known}.")
    fields = (outer.get("text_config") or {}) if model_type == "llama4" else outer
    fields = (_LLAMA_DEFAULTS if model_type == "llama" else _LLAMA4_DEFAULTS) | fields
    rope = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    for key, value in (_FIXED | _ABSENT).items():
        for given in (part[key] for part in (outer, fields, rope) if part.get(key) not in (None, value)):
            raise UserError(f"its {key} is {given}, which this model cannot express.")
    fields["num_key_value_heads"] = fields.get("num_key_value_heads") or fields["num_attention_heads"]
    fields["head_dim"] = fields.get("head_dim") or fields["hidden_size"] // fields["num_attention_heads"]
    settings = {ours: fields[theirs] for ours, theirs in (_LLAMA if model_type == "llama" else _LLAMA4).items()}
    if model_type == "llama":
        settings |= {"expert_dim": settings["ffn_dim"], "nope_every": 0, "attention_chunk": None, "qk_norm": False}
    else:
        settings |= _read_layers(fields)
    vision = read_vision(outer, *processors) if model_type == "llama4" else None
    config = ModelConfig(**settings, **_read_rope(rope, fields), vision=vision)
    check_model(config)
    for key, built in _layer_fields(config).items() if model_type != "llama" else ():
        if isinstance(built, list) and (given := fields.get(key)) and given[: config.num_layers] != built:
            raise UserError(f"its {key} is {given}, which this model cannot express. The nearest is {built}.")
    if (context_length := int(fields["max_position_embeddings"])) < 1:
        raise UserError(f"its max_position_embeddings is {context_length}, and must be positive.")
    return config, context_length


def _read_rope(rope: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "llama3"):
        raise UserError(f"its rope_type is {kind}. This model has only default and llama3.")
    rope = {"original_max_position_embeddings": fields["max_position_embeddings"]} | rope
    scaling = {ours: rope[theirs] for ours, theirs in _SCALING.items()} if kind == "llama3" else None
    return {"rope_theta": rope.get("rope_theta", fields["rope_theta"]), "rope_scaling": scaling}


def _read_layers(fields: dict[str, Any]) -> dict[str, Any]:
    """The intervals that the first layer of each kind implies."""
    num_layers, step = fields["num_hidden_layers"], fields["interleave_moe_layer_step"]
    moe_layers = range(step - 1, num_layers, step) if fields.get("moe_layers") is None else fields["moe_layers"]
    settings = {"nope_every": fields["no_rope_layer_interval"], "attention_chunk": fields["attention_chunk_size"]}
    if moe_layers:
        settings |= {"num_experts": fields["num_local_experts"], "top_k": fields["num_experts_per_tok"]}
        settings |= {"moe_every": min(moe_layers) + 1}
    if uses_rope := (fields.get("no_rope_layers") or [])[:num_layers]:
        settings["nope_every"] = 0 if all(uses_rope) else uses_rope.index(0) + 1
    kinds = fields.get("layer_types")
    if settings["attention_chunk"] == _NO_CHUNKS or (kinds and "chunked_attention" not in kinds):
        settings["attention_chunk"] = None
    return settings | ({} if fields["attn_temperature_tuning"] else {"temperature_scale": 0})
