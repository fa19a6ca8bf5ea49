"""Export to a transformers folder, a few gigabytes at a time."""

from collections.abc import Iterator
from pathlib import Path

import torch

from llm.checkpoint.manifest import WEIGHTS, Checkpoint
from llm.checkpoint.tensors import TensorReader, save_tensors
from llm.files import new_folder, write_json
from llm.interop.names import hf_name, hf_tensor
from llm.interop.settings import hf_config
from llm.model.decoder import Decoder

FILE_BYTES = 4 << 30


def export_hf(checkpoint: Checkpoint, out: Path, dtype: torch.dtype, file_bytes: int = FILE_BYTES) -> None:
    model, tokenizer = checkpoint.config.model, checkpoint.tokenizer()
    ids = {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id, "pad_token_id": tokenizer.pad_id}
    context_length = checkpoint.config.data.seq_len
    if model.rope_scaling:
        context_length = max(context_length, int(model.rope_scaling.factor * model.rope_scaling.original_context))
    with new_folder(out, last="config.json") as folder:
        _write_weights(checkpoint, folder, dtype, file_bytes)
        tokenizer.save(folder)
        spare_ids = list(range(tokenizer.vocab_size, model.vocab_size))  # rows that no text decodes from
        write_json(folder / "generation_config.json", ids | ({"suppress_tokens": spare_ids} if spare_ids else {}))
        type_name = {"dtype": str(dtype).removeprefix("torch.")}
        write_json(folder / "config.json", hf_config(model, context_length) | ids | type_name)


def _write_weights(checkpoint: Checkpoint, folder: Path, dtype: torch.dtype, file_bytes: int) -> None:
    config, reader = checkpoint.config.model, TensorReader(checkpoint, WEIGHTS)
    with torch.device("meta"):
        params = dict(Decoder(config).to(dtype).named_parameters())
    groups = list(_group_by_size(params, file_bytes))
    weight_map: dict[str, str] = {}
    for number, names in enumerate(groups, 1):
        file = f"model-{number:05d}-of-{len(groups):05d}.safetensors" if len(groups) > 1 else "model.safetensors"
        tensors = {}
        for name in names:
            ours = reader.read(name, torch.empty(params[name].shape, dtype=dtype))
            tensors[hf_name(name)] = hf_tensor(name, ours, config).contiguous()
        save_tensors(tensors, folder / file)
        weight_map |= dict.fromkeys(tensors, file)
    if len(groups) > 1:
        metadata = {"total_size": sum(param.nbytes for param in params.values())}
        write_json(folder / "model.safetensors.index.json", {"metadata": metadata, "weight_map": weight_map})


def _group_by_size(tensors: dict[str, torch.nn.Parameter], limit: int) -> Iterator[list[str]]:
    group: list[str] = []
    size = 0
    for name, tensor in tensors.items():
        if group and size + tensor.nbytes > limit:
            yield group
            group, size = [], 0
        group.append(name)
        size += tensor.nbytes
    yield group
