"""Any MODEL: a run folder, a checkpoint, or a transformers folder or Hub name.

Opening one reads only its settings and needs no torch. The tokenizer and the weights are read when they are asked for.
"""

from __future__ import annotations

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm.checkpoint.manifest import WEIGHTS, Checkpoint, list_checkpoints
from llm.config.schema import ModelConfig
from llm.data.tokenizer import CONFIG_FILE, Tokenizer
from llm.errors import Damaged, UserError
from llm.files import is_hub_name, user_path
from llm.interop.prompts import CHAT_TEMPLATE, DEFAULT, NAMED_TEMPLATES, as_in_shards
from llm.interop.settings import read_hf_config
from llm.interop.vision import IMAGE_PROCESSOR, PROCESSOR, check_patch_token
from llm.prep.download import TOKENIZER_FILES, download

if TYPE_CHECKING:
    from torch import Tensor

    from llm.checkpoint.tensors import Reader
    from llm.parallel.pieces import Piece

CONFIG, GENERATION = "config.json", "generation_config.json"
WEIGHTS_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"
_SMALL_FILES = [CONFIG, GENERATION, INDEX, PROCESSOR, IMAGE_PROCESSOR, "*chat_template*", *TOKENIZER_FILES]


def open_model(name: str | os.PathLike[str]) -> StoredModel:
    name, path = os.fspath(name), user_path(name)
    if (path / CONFIG).is_file() and not list_checkpoints(path):
        return TransformersModel(name, path)
    if not path.exists() and is_hub_name(name):
        return HubModel(name)
    return CheckpointModel(Checkpoint.find(path))


class StoredModel(ABC):
    """Its tensors have our names and shapes, wherever they come from."""

    name: str
    config: ModelConfig
    context_length: int
    checkpoint: Checkpoint | None = None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self._load_tokenizer()

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end a generation."""
        return [self.tokenizer.eos_id]

    @property
    def chat_templates(self) -> dict[str, str]:
        """By name. Like the next, they are only handed on to exports."""
        return {}

    @property
    def generation_defaults(self) -> dict[str, Any]:
        return {}

    def read(self, name: str, like: Tensor) -> Tensor:
        """A whole tensor, into `like`."""
        return self._reader.read(name, like)

    def fill(self, pieces: Mapping[str, Piece]) -> None:
        """Reads only the boxes that the pieces hold."""
        self._reader.fill(pieces)

    @cached_property
    def _reader(self) -> Reader:
        return self._open_weights()

    @abstractmethod
    def _load_tokenizer(self) -> Tokenizer: ...

    @abstractmethod
    def _open_weights(self) -> Reader: ...


class CheckpointModel(StoredModel):
    checkpoint: Checkpoint

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.name, self.checkpoint, self.config = str(checkpoint.folder), checkpoint, checkpoint.config.model
        scaling = self.config.rope_scaling
        stretched = int(scaling.factor * scaling.original_context) if scaling else 0
        self.context_length = max(checkpoint.config.data.seq_len, stretched)

    def _load_tokenizer(self) -> Tokenizer:
        return as_in_shards(self.checkpoint.tokenizer())

    def _open_weights(self) -> Reader:
        from llm.checkpoint.tensors import TensorReader

        return TensorReader(self.checkpoint, WEIGHTS)


class TransformersModel(StoredModel):
    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder
        self.fields = self.read_json(CONFIG)
        if not self.fields:
            raise UserError(f"{name} has no settings in a {CONFIG}, so it is not a transformers model.")
        self.config, self.context_length = read_hf_config(
            self.fields, name, *map(self.read_json, (PROCESSOR, IMAGE_PROCESSOR))
        )

    @property
    def stop_ids(self) -> list[int]:
        ids = self.generation_defaults.get("eos_token_id", self.fields.get("eos_token_id"))
        if not isinstance(ids, list):
            ids = [] if ids is None else [ids]
        if not all(isinstance(index, int) for index in ids):
            raise UserError(f"{self.name} has eos_token_id {ids}. Make it an id or a list of ids.")
        return ids or super().stop_ids

    @property
    def chat_templates(self) -> dict[str, str]:
        """Files of their own come before the older places, as in transformers."""
        files = {path.stem: path for path in sorted(self.folder.glob(f"{NAMED_TEMPLATES}/*.jinja"))}
        files[DEFAULT] = self.folder / CHAT_TEMPLATE
        older = (self.read_json(name).get("chat_template") for name in ("chat_template.json", CONFIG_FILE))
        given: Any = next(filter(None, older), [])
        try:
            if own := {name: path.read_text("utf-8") for name, path in files.items() if path.is_file()}:
                return own
            return {DEFAULT: given} if isinstance(given, str) else {each["name"]: each["template"] for each in given}
        except (ValueError, TypeError, KeyError) as error:
            raise Damaged(f"The chat template of {self.name} cannot be read: {error!r}") from None

    @property
    def generation_defaults(self) -> dict[str, Any]:
        return self.read_json(GENERATION)

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        try:
            return {**json.loads((self.folder / name).read_bytes())}
        except FileNotFoundError:
            return {}
        except (ValueError, TypeError) as error:
            raise Damaged(f"{self.folder / name} cannot be read: {error}") from None

    def fetch(self, name: str) -> Path:
        return self.folder / name

    def _load_tokenizer(self) -> Tokenizer:
        from llm.prep.encode import find_tokenizer

        if not any(self.folder.glob("tokenizer*")):
            raise UserError(f"{self.name} holds no tokenizer. Save the model's tokenizer into that folder.")
        tokenizer = find_tokenizer(str(self.folder))
        if tokenizer.vocab_size > self.config.vocab_size:
            raise UserError(
                f"{self.name} has a tokenizer of {tokenizer.vocab_size:,} ids, but embeds only "
                f"{self.config.vocab_size:,}. Resize its embeddings in transformers."
            )
        if self.config.vision:
            check_patch_token(self.fields, tokenizer, self.name)
        return tokenizer

    def _open_weights(self) -> Reader:
        from llm.interop.hf_weights import TransformersReader

        return TransformersReader(self)


class HubModel(TransformersModel):
    """A file of weights is downloaded when it is first needed, from the revision that the settings came from."""

    def __init__(self, name: str) -> None:
        super().__init__(name, download(name, _SMALL_FILES))

    def fetch(self, name: str) -> Path:
        path = self.folder / name
        return path if path.is_file() else download(self.name, [name], self.folder.name) / name
