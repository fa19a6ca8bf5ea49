"""Export to one GGUF file for llama.cpp, a tensor at a time."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import gguf
import torch
from torch import Tensor

from llm.config.schema import ModelConfig
from llm.errors import UserError
from llm.files import new_file
from llm.interop.gguf_vocab import add_tokenizer
from llm.interop.names import hf_tensor
from llm.interop.stored import StoredModel
from llm.model import rope
from llm.model.decoder import Decoder

# What llama.cpp's `llama4` computes, whatever the file says.
CHUNK, NOPE_EVERY, TEMPERATURE_FLOOR, TEMPERATURE_SCALE = 8192, 4, 8192, 0.1
EXPERTS_WITHOUT_QK_NORM = 128

_TYPES = {
    torch.float32: (gguf.GGMLQuantizationType.F32, gguf.LlamaFileType.ALL_F32),
    torch.bfloat16: (gguf.GGMLQuantizationType.BF16, gguf.LlamaFileType.MOSTLY_BF16),
}
_NAMES = {
    "embedding": "token_embd",
    "norm": "output_norm",
    "head": "output",
    "attention_norm": "attn_norm",
    "attention.query": "attn_q",
    "attention.key": "attn_k",
    "attention.value": "attn_v",
    "attention.output": "attn_output",
    "ffn_norm": "ffn_norm",
    "ffn.router": "ffn_gate_inp",
    "ffn.experts.down": "ffn_down_exps",
    **{f"ffn.{matrix}": f"ffn_{matrix}" for matrix in ("gate", "up", "down")},
    **{f"ffn.shared.{matrix}": f"ffn_{matrix}_shexp" for matrix in ("gate", "up", "down")},
}


def export_gguf(stored: StoredModel, out: Path, dtype: torch.dtype) -> None:
    config = stored.config
    writer = gguf.GGUFWriter(None, architecture(config, stored.context_length))
    if writer.arch == "llama4" and config.num_layers < NOPE_EVERY:
        # llama.cpp aborts without a NoPE layer. Layers of zeros, which add nothing to the residual stream, supply one.
        num_experts = config.num_experts if config.moe_layers else 0
        config = config.but(num_layers=NOPE_EVERY, num_experts=num_experts)
    writer.add_file_type(_TYPES[dtype][1])
    _add_settings(writer, stored, config)
    add_tokenizer(writer, stored.tokenizer, stored.stop_ids)
    writer.add_chat_template([{"name": name, "template": text} for name, text in stored.chat_templates.items()])
    # The header lists every tensor, so a first pass takes their shapes without reading them.
    for name, tensor in _tensors(stored, config, dtype, read=False):
        writer.add_tensor_info(name, tensor.shape, None, tensor.nbytes, raw_dtype=_TYPES[tensor.dtype][0])
    with new_file(out) as path, closing(writer):
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for _, tensor in _tensors(stored, config, dtype, read=True):
            writer.write_tensor_data(tensor.contiguous().view(torch.uint8).numpy())


def architecture(config: ModelConfig, context_length: int) -> str:
    """The one that computes this model on every sequence up to the context length."""
    if config.vision:
        raise UserError("A GGUF export cannot hold model.vision. Export with --format hf.")
    layers = range(config.num_layers)
    has_nope = not all(map(config.uses_rope, layers))
    reach = min(config.attention_chunk or context_length, context_length)
    if not (has_nope or config.qk_norm or config.moe_layers) and reach == context_length:
        return "llama"

    def sharpening(floor: int, scale: float) -> tuple[int, float] | None:
        return (floor, scale) if has_nope and scale and floor <= context_length else None

    needed: dict[str, object] = {}
    if any(config.uses_rope(layer) != bool((layer + 1) % NOPE_EVERY) for layer in layers):
        needed["nope_every"] = NOPE_EVERY
    if reach != min(CHUNK, context_length):
        needed["attention_chunk"] = CHUNK
    ours = sharpening(config.temperature_floor, config.temperature_scale)
    if ours != sharpening(TEMPERATURE_FLOOR, TEMPERATURE_SCALE):
        needed |= {"temperature_floor": TEMPERATURE_FLOOR, "temperature_scale": TEMPERATURE_SCALE}
    if config.moe_layers:
        needed["qk_norm"] = config.num_experts != EXPERTS_WITHOUT_QK_NORM
    wrong = [
        f"model.{key}={value} (this model has {getattr(config, key)})".replace("None", "null").lower()
        for key, value in needed.items()
        if getattr(config, key) != value
    ]
    if wrong:
        raise UserError(
            f"llama.cpp would compute another model, because it assumes {', '.join(wrong)}. "
            "Export with --format hf or onnx, or train with what it assumes."
        )
    return "llama4"


def _add_settings(writer: gguf.GGUFWriter, stored: StoredModel, config: ModelConfig) -> None:
    writer.add_context_length(stored.context_length)
    writer.add_vocab_size(stored.tokenizer.vocab_size)
    writer.add_embedding_length(config.dim)
    writer.add_block_count(config.num_layers)
    writer.add_feed_forward_length(config.ffn_dim)
    writer.add_head_count(config.num_heads)
    writer.add_head_count_kv(config.num_kv_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    if writer.arch == "llama4":
        # A dense model must still count some experts. No layer has them, and their number sets the QK norm.
        unused = (1 if config.qk_norm else EXPERTS_WITHOUT_QK_NORM, 1, config.num_layers + 1)
        count, top_k, every = (config.num_experts, config.top_k, config.moe_every) if config.moe_layers else unused
        writer.add_expert_count(count)
        writer.add_expert_used_count(top_k)
        writer.add_interleave_moe_layer_step(every)
        writer.add_expert_feed_forward_length(config.expert_dim)


def _tensors(stored: StoredModel, config: ModelConfig, dtype: torch.dtype, read: bool) -> Iterator[tuple[str, Tensor]]:
    cpu = torch.device("cpu")
    if config.rope_scaling:  # as a divisor for each frequency
        plain = config.but(rope_scaling=None)
        yield "rope_freqs.weight", rope.frequencies(plain, cpu) / rope.frequencies(config, cpu)
    with torch.device("meta"):
        shapes, real = Decoder(config).state_dict(), Decoder(stored.config).state_dict()
    for name, tensor in shapes.items():
        if tensor.ndim > 1 and ".router." not in name:  # llama.cpp takes gains and routers in FP32
            tensor = tensor.to(dtype)
        if read:
            tensor = torch.empty_like(tensor, device=cpu)
            tensor = stored.read(name, tensor) if name in real else tensor.zero_()
        prefix, part = "", name.removesuffix(".weight")
        if name.startswith("layers."):
            _, layer, part = part.split(".", 2)
            prefix = f"blk.{layer}."
        if part in ("embedding", "head"):  # a row that is not there cannot be generated
            tensor = tensor[: stored.tokenizer.vocab_size]
        if part in ("attention.query", "attention.key"):  # both architectures pair channels as Llama 4 does
            tensor = hf_tensor(name, tensor, config)
        if part == "ffn.experts.gate_up":
            for matrix, half in zip(("gate", "up"), tensor.chunk(2, dim=1), strict=True):
                yield f"{prefix}ffn_{matrix}_exps.weight", half
        else:
            yield f"{prefix}{_NAMES[part]}.weight", tensor
