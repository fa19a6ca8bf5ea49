"""A trained model with its tokenizer: what `llm.load` returns."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import fields
from os import PathLike
from typing import Any, NamedTuple, Self, overload

import torch
from torch import Tensor

from llm.data.tokenizer import TextStream, Tokenizer
from llm.errors import UserError
from llm.infer.decode import Decoding
from llm.infer.frozen import FrozenDecoder
from llm.infer.pictures import Paths, embed_prompt
from llm.infer.sampling import Sampling
from llm.infer.session import COMPILE_AFTER_STEPS, Compiler, Session
from llm.interop.prompts import prompt_ids
from llm.interop.stored import open_model
from llm.kernels.matrices import Blocked, Int4, Int8, Matrix
from llm.model.decoder import Decoder
from llm.parallel.device import missing_compiler, supports
from llm.parallel.world import DTYPES

log = logging.getLogger(__name__)

QUANTIZED: dict[str, type[Matrix]] = {"int8": Int8, "int4": Int4}


class Token(NamedTuple):
    prompt: int  # which one it continues
    id: int | None  # None for the text that was held back until the end
    text: str  # what has become certain with it


class LanguageModel:
    def __init__(
        self,
        model: Decoder,
        tokenizer: Tokenizer,
        context_length: int | None = None,
        stop_ids: Collection[int] | None = None,
        compile_after_steps: int | None = None,
    ) -> None:
        self.model, self.tokenizer, self.context_length = model, tokenizer, context_length
        self.stop_ids, self.device = stop_ids or [tokenizer.eos_id], model.norm.weight.device
        self._compiler = Compiler(model, compile_after_steps)

    @classmethod
    def load(
        cls,
        name: str | PathLike[str],
        dtype: str | None = None,
        device: str | None = None,
        quantize: str | None = None,
        compile: bool | None = None,
    ) -> Self:
        place = _device(device)
        if quantize not in (None, *QUANTIZED):
            raise UserError(f"quantize is {quantize}; it must be int8 or int4.")
        if quantize == "int4" and not (place.type in ("cpu", "cuda") and supports(place, "bf16")):
            raise UserError("int4 needs a CPU, or an NVIDIA GPU from Ampere on. Use int8.")
        if dtype is None:
            dtype = "bf16" if (quantize or place.type == "cuda") and supports(place, "bf16") else "fp32"
        if dtype not in ("fp32", "bf16"):
            raise UserError(f"dtype is {dtype}; it must be fp32 or bf16.")
        if (missing := missing_compiler(place)) and compile:
            raise UserError(f"Compiling needs {missing}. Install it, or do not ask to compile.")
        like = torch.empty(0, dtype=DTYPES[dtype], device=place)
        if quantize:
            kind = QUANTIZED[quantize]
        else:
            kind = Blocked if Blocked.serves(place, like.dtype) and not compile else Matrix
        after_steps = 0 if compile else None
        if compile is None and place.type == "cuda" and not missing:  # a CPU gains nothing
            after_steps = COMPILE_AFTER_STEPS
        stored = open_model(name)
        tokenizer = stored.tokenizer
        model = FrozenDecoder(stored.config, stored.read, like, kind)
        return cls(model, tokenizer, stored.context_length, stored.stop_ids, after_steps)

    def encode(self, prompt: str) -> list[int]:
        """A prompt's ids, opened as this model's documents were."""
        try:
            prompt.encode()
        except (UnicodeEncodeError, AttributeError):
            raise UserError("A prompt must be valid UTF-8 text.") from None
        return prompt_ids(self.tokenizer, prompt)

    @torch.no_grad()
    def logits(self, input_ids: Any) -> Tensor:
        """[B, T] ids to [B, T, V] logits. Each row is one document."""
        try:
            ids = torch.as_tensor(input_ids)
        except (TypeError, ValueError, RuntimeError) as error:
            raise UserError(f"input_ids must be rows of integers, all of one length: {error}.") from None
        vocab_size = self.model.config.vocab_size
        if ids.ndim != 2 or not ids.numel() or ids.is_floating_point():
            raise UserError(f"input_ids must be integers of shape [batch, time], not {ids.dtype} {list(ids.shape)}.")
        if (ids := ids.long()).min() < 0 or ids.max() >= vocab_size:
            raise UserError(f"input_ids must be from 0 to {vocab_size - 1}.")
        return self.model.logits(ids.to(self.device))

    @overload
    def generate(self, prompt: str, **options: Any) -> str: ...
    @overload
    def generate(self, prompt: Sequence[str], **options: Any) -> list[str]: ...
    def generate(self, prompt: str | Sequence[str], **options: Any) -> str | list[str]:
        """The new text for a prompt, or for each of a list. The options are `images` and the fields of `Sampling`."""
        if isinstance(prompt, str) or not isinstance(prompt, Collection):
            return "".join(self.stream(prompt, **options))
        texts = [""] * len(prompt)
        for token in self.tokens(prompt, **options):
            texts[token.prompt] += token.text
        return texts

    def stream(self, prompt: str, images: Paths = (), **options: Any) -> Iterator[str]:
        """The same text as `generate`, piece by piece."""
        return (token.text for token in self.tokens([prompt], [images], **options) if token.text)

    def stream_ids(self, prompt: str, images: Paths = (), **options: Any) -> Iterator[int]:
        return (token.id for token in self.tokens([prompt], [images], **options) if token.id is not None)

    def tokens(self, prompts: Sequence[str], images: Sequence[Paths] | None = None, **options: Any) -> Iterator[Token]:
        """The new tokens of all prompts, as they are chosen."""
        known = [field.name for field in fields(Sampling)]
        if unknown := options.keys() - set(known):
            raise UserError(f"There is no option {min(unknown)}. The options are {', '.join(known)}.")
        sampling, encoded = Sampling(**options), [self.encode(prompt) for prompt in prompts]
        if images and not (isinstance(images, Sequence) and len(images) == len(prompts) and all(map(_paths, images))):
            raise UserError("images must be a list of paths for one prompt, or a list of such lists for several.")
        embeddings = {}
        for row, paths in enumerate(images or ()):
            if paths:
                encoded[row], embeddings[row] = embed_prompt(self.model, self.tokenizer, prompts[row], paths)
        if not (encoded and sampling.max_tokens):
            return iter([])
        return self.continue_ids(encoded, [bool(prompt) for prompt in prompts], sampling, embeddings)

    def continue_ids(
        self, prompts: list[list[int]], continues: list[bool], sampling: Sampling, embeddings: Mapping[int, Tensor]
    ) -> Iterator[Token]:
        """`continues` says of each prompt whether it has text already."""

        def stops(ids: list[int]) -> bool:
            text = TextStream(self.tokenizer, continues=True).add(*ids) if sampling.stops else ""
            return any(stop in text for stop in sampling.stops)

        session = Session(self.model, len(prompts) * sampling.beams, self._compiler)
        decoding = Decoding(session, sampling, self.tokenizer.vocab_size, self.stop_ids, embeddings)
        texts = [_Text(TextStream(self.tokenizer, flag), sampling.stops) for flag in continues]
        live, lengths = set(range(len(prompts))), list(map(len, prompts))
        limit = self.context_length
        for row, index in decoding.sample(prompts, live) if sampling.beams == 1 else decoding.search(prompts, stops):
            if limit and lengths[row] > limit:
                log.warning(
                    "The text has passed the model's context of %s tokens; quality falls from here.", f"{limit:,}"
                )
                limit = None
            lengths[row] += 1
            if not texts[row].stopped:
                yield Token(row, index, texts[row].add(index))
            if texts[row].stopped:
                live.discard(row)
        yield from (Token(row, None, text.add(None)) for row, text in enumerate(texts) if not text.stopped)


class _Text:
    """Ends before the first stop string, and holds back whatever may yet become one."""

    def __init__(self, stream: TextStream, stops: list[str]) -> None:
        self._stream, self._stops, self._held, self.stopped = stream, stops, "", False

    def add(self, index: int | None) -> str:
        """None is the end."""
        text = self._held + (self._stream.flush() if index is None else self._stream.add(index))
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped = True
            return text[: min(found)]
        begun = [n for stop in self._stops for n in range(len(stop)) if index is not None and text.endswith(stop[:n])]
        certain = len(text) - max(begun, default=0)
        self._held = text[certain:]
        return text[:certain]


def _paths(given: Any) -> bool:
    listed = isinstance(given, Sequence) and not isinstance(given, str)
    return given is None or (listed and all(isinstance(path, str | PathLike) for path in given))


def _device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except (RuntimeError, TypeError):
        raise UserError(f"device is {name}; it must be cpu, cuda or cuda:N.") from None
    present = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if present and present.type == device.type else 0
    if device.type != "cpu" and (device.index or 0) >= count:
        raise UserError(f"There is no GPU for device {name}. Leave the device out to use what there is.")
    return device
