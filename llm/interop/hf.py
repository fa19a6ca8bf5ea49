"""Export to a transformers folder, one file of weights at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from llm.checkpoint.tensors import save_tensors
from llm.files import new_folder, write_json
from llm.interop.card import model_card
from llm.interop.names import Naming
from llm.interop.prompts import save_tokenizer
from llm.interop.settings import hf_config
from llm.interop.stored import CONFIG, GENERATION, INDEX, WEIGHTS_FILE, StoredModel
from llm.interop.vision import processor_files, with_vision
from llm.model.decoder import Decoder

FILE_BYTES = 1 << 30


def export_hf(stored: StoredModel, out: Path, dtype: torch.dtype, file_bytes: int = FILE_BYTES) -> None:
    tokenizer, stops = stored.tokenizer, stored.stop_ids
    eos = stops if len(stops) > 1 else stops[0]
    ids: dict[str, Any] = {"bos_token_id": tokenizer.bos_id, "eos_token_id": eos, "pad_token_id": tokenizer.pad_id}
    fields = hf_config(stored.config, stored.context_length) | ids | {"dtype": str(dtype).removeprefix("torch.")}
    text_fields, vision = fields, stored.config.vision
    fields = with_vision(fields, vision, tokenizer) if vision else fields
    generation = stored.generation_defaults | ids
    if spare_ids := range(tokenizer.vocab_size, stored.config.vocab_size):  # rows that no text decodes from
        generation["suppress_tokens"] = sorted({*spare_ids, *(generation.get("suppress_tokens") or ())})
    with new_folder(out, last=CONFIG) as folder:
        _write_weights(stored, Naming(fields["model_type"], stored.config), folder, dtype, file_bytes)
        save_tokenizer(tokenizer, stored.chat_templates, folder)
        (folder / "README.md").write_text(model_card(stored, text_fields | fields), encoding="utf-8")
        write_json(folder / GENERATION, generation)
        for name, settings in processor_files(vision).items() if vision else ():
            write_json(folder / name, settings)
        write_json(folder / CONFIG, fields)


def _write_weights(stored: StoredModel, naming: Naming, folder: Path, dtype: torch.dtype, file_bytes: int) -> None:
    with torch.device("meta"):
        params = dict(Decoder(stored.config).to(dtype).named_parameters())

    def read(name: str) -> torch.Tensor:
        """Straight into their layout, so that a layer's experts are never held twice."""
        room = torch.empty(naming.turned(name, params[name]).shape, dtype=dtype)
        return naming.theirs(name, stored.read(name, naming.turned(name, room)))

    groups = list(_group_by_size(params, file_bytes))
    weight_map: dict[str, str] = {}
    for number, names in enumerate(groups, 1):
        file = f"model-{number:05d}-of-{len(groups):05d}.safetensors" if len(groups) > 1 else WEIGHTS_FILE
        save_tensors({naming.name(name): read(name) for name in names}, folder / file)
        weight_map |= dict.fromkeys(map(naming.name, names), file)
    if len(groups) > 1:
        metadata = {"total_size": sum(param.nbytes for param in params.values())}
        write_json(folder / INDEX, {"metadata": metadata, "weight_map": weight_map})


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
