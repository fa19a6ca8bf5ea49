"""A trained model with its tokenizer: what `llm.load` returns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, overload

import torch
from torch import Tensor

from llm.checkpoint.manifest import WEIGHTS, Checkpoint
from llm.checkpoint.tensors import TensorReader
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.files import user_path
from llm.infer.decode import decode
from llm.infer.sampling import Sampling
from llm.model.decoder import Decoder
from llm.parallel.device import supports
from llm.parallel.world import DTYPES


@dataclass(frozen=True)
class LanguageModel:
    model: Decoder
    tokenizer: Tokenizer

    @classmethod
    def load(cls, path: str | PathLike[str], dtype: str | None = None, device: str | None = None) -> "LanguageModel":
        place = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if place.type == "cuda" and not torch.cuda.is_available():
            raise UserError(f"There is no GPU for device {device}. Leave the device out to use the CPU.")
        if dtype is None:
            dtype = "bf16" if place.type == "cuda" and supports(place, "bf16") else "fp32"
        if dtype not in ("fp32", "bf16"):
            raise UserError(f"dtype is {dtype}; it must be fp32 or bf16.")
        checkpoint = Checkpoint.find(user_path(path))
        tokenizer, reader = checkpoint.tokenizer(), TensorReader(checkpoint, WEIGHTS)
        with torch.device("meta"):
            model = Decoder(checkpoint.config.model).requires_grad_(False)
        weights = {
            name: reader.read(name, torch.empty(param.shape, dtype=DTYPES[dtype], device=place))
            for name, param in model.named_parameters()
        }
        model.load_state_dict(weights, assign=True)
        return cls(model, tokenizer)

    @torch.no_grad()
    def logits(self, input_ids: Any) -> Tensor:
        """[B, T] ids to [B, T, V] logits. Each row is one document."""
        ids = torch.as_tensor(input_ids, device=self.model.head_weight.device)
        vocab_size = self.model.config.vocab_size
        if ids.ndim != 2 or not ids.numel() or ids.is_floating_point():
            raise UserError(f"input_ids must be integers of shape [batch, time], not {ids.dtype} {list(ids.shape)}.")
        if (ids := ids.long()).min() < 0 or ids.max() >= vocab_size:
            raise UserError(f"input_ids must be from 0 to {vocab_size - 1}.")
        return self.model.logits(ids)

    @overload
    def generate(self, prompt: str, **sampling: Any) -> str: ...
    @overload
    def generate(self, prompt: Sequence[str], **sampling: Any) -> list[str]: ...
    def generate(self, prompt: str | Sequence[str], **sampling: Any) -> str | list[str]:
        """The new text for a prompt, or for each of a list. Takes max_tokens, temperature, top_k, top_p and seed."""
        if isinstance(prompt, str):
            return self.generate([prompt], **sampling)[0]
        steps = list(self._decode(prompt, sampling)) if prompt else []
        rows = ([index for step in steps if (index := step[row]) is not None] for row in range(len(prompt)))
        return [self.tokenizer.decode(ids) for ids in rows]

    def stream(self, prompt: str, **sampling: Any) -> Iterator[str]:
        """The same text as `generate`, piece by piece."""
        return self.tokenizer.decode_stream(self.stream_ids(prompt, **sampling))

    def stream_ids(self, prompt: str, **sampling: Any) -> Iterator[int]:
        return (index for (index,) in self._decode([prompt], sampling) if index is not None)

    def _decode(self, prompts: Sequence[str], sampling: dict[str, Any]) -> Iterator[list[int | None]]:
        try:
            "".join(prompts).encode()
        except UnicodeEncodeError:
            raise UserError("The prompt is not valid UTF-8 text.") from None
        encoded = [self.tokenizer.encode_prompt(prompt) for prompt in prompts]
        return decode(self.model, self.tokenizer, encoded, Sampling(**sampling))
