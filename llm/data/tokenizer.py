"""A tokenizer as the rest of the stack sees it: text to ids and back, its separators and its fingerprint."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from llm.errors import Damaged
from llm.files import write_json

FOLDER = "tokenizer"  # its name inside shards and checkpoints
MODEL_FILE = "tokenizer.json"
CONFIG_FILE = "tokenizer_config.json"


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, eos: str, bos: str | None = None, pad: str | None = None) -> None:
        # A saved tokenizer keeps its truncation and padding, which would cut documents, but forgets that text which
        # spells a special token is only text.
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True
        self.backend = backend
        self._names = {"bos_token": bos, "eos_token": eos, "pad_token": pad}
        self.eos_id: int = backend.token_to_id(eos)
        if self.eos_id is None:
            raise Damaged(f"the EOS token {eos} is not in the vocabulary")
        self.bos_id: int | None = backend.token_to_id(bos) if bos else None
        self.pad_id: int | None = backend.token_to_id(pad) if pad and pad not in (bos, eos) else None
        self.vocab_size: int = max(backend.get_vocab().values()) + 1

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled backend forgets what a saved one does."""
        return type(self), (self.backend, *(self._names[f"{role}_token"] for role in ("eos", "bos", "pad")))

    @classmethod
    def load(cls, folder: Path, fingerprint: str | None = None) -> "Tokenizer":
        """Open what `save` wrote. `fingerprint` is the one that the folder's owner was made with."""
        try:
            names = json.loads((folder / CONFIG_FILE).read_bytes())
            backend = tokenizers.Tokenizer.from_file(str(folder / MODEL_FILE))
            tokenizer = cls(backend, names["eos_token"], names.get("bos_token"), names.get("pad_token"))
        except Exception as error:  # tokenizers raises the base class
            raise Damaged(f"{folder} does not hold a readable tokenizer: {error}") from None
        if fingerprint is not None and fingerprint != tokenizer.fingerprint:
            raise Damaged(
                f"The tokenizer in {folder} has fingerprint {tokenizer.fingerprint}, but {folder.parent} was made "
                f"with tokenizer {fingerprint}. Put the original back."
            )
        return tokenizer

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        (folder / MODEL_FILE).write_text(self.backend.to_str(), encoding="utf-8")
        # The generic class makes AutoTokenizer use tokenizer.json as it is, whatever model sits beside it.
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
        write_json(folder / CONFIG_FILE, settings | {key: name for key, name in self._names.items() if name})

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the vocabulary, the merges, the split pattern and the separators.

        It is stored with shards and checkpoints, so it reads no field that a new `tokenizers` might add or respell.
        """
        spec = json.loads(self.backend.to_str())
        merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in spec["model"].get("merges", [])]
        rules = list(_rules([spec["normalizer"], spec["pre_tokenizer"]]))
        identity = [sorted(self.backend.get_vocab().items()), merges, rules, self.bos_id, self.eos_id]
        return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]

    @cached_property
    def token_bytes(self) -> np.ndarray:
        """How many bytes of text each id stands for. Special tokens stand for none."""
        lengths = np.zeros(self.vocab_size, np.int64)
        vocab = self.backend.get_vocab()
        if isinstance(self.backend.decoder, tokenizers.decoders.ByteLevel):  # which spells each byte as one character
            lengths[list(vocab.values())] = list(map(len, vocab))
        else:  # a token may stand for a space only after another
            lead = self.encode("a")
            texts = self.backend.decode_batch([[*lead, index] for index in vocab.values()])
            for (token, index), text in zip(vocab.items(), texts, strict=True):
                lengths[index] = 1 if re.fullmatch("<0x..>", token) else len(text.encode()) - 1
        for index, added in self.backend.get_added_tokens_decoder().items():
            lengths[index] = 0 if added.special else len(added.content.encode())
        return lengths

    @property
    def opening(self) -> list[int]:
        """The ids stored before each document's text. Where BOS and EOS are one token, the EOS before it serves."""
        return [] if self.bos_id is None or self.bos_id == self.eos_id else [self.bos_id]

    def encode(self, text: str) -> list[int]:
        return self.backend.encode(text, add_special_tokens=False).ids

    def encode_prompt(self, text: str) -> list[int]:
        """Encode text as the start of a document."""
        return (self.opening or [self.eos_id]) + self.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=True)


class TextStream:
    """Decodes ids as they arrive, holding back a character until all of its bytes are in."""

    def __init__(self, tokenizer: Tokenizer, continues: bool = False) -> None:
        self._tokenizer, self._continues = tokenizer, continues
        self._pending: list[int] = []
        # SentencePiece drops the space that opens a text, so ids that continue one are decoded behind a letter.
        self._lead = tokenizer.encode("a")

    def add(self, *ids: int) -> str:
        self._pending += ids
        text = self._text()
        return self.flush() if text and not text.endswith("\N{REPLACEMENT CHARACTER}") else ""

    def flush(self) -> str:
        text = self._text()
        self._pending, self._continues = [], True
        return text

    def _text(self) -> str:
        lead, decode = self._lead if self._continues else [], self._tokenizer.decode
        return decode(lead + self._pending)[len(decode(lead)) :]


def _rules(node: Any) -> Iterator[Any]:
    """The steps of a normalizer or pre-tokenizer, and the patterns that they match."""
    if isinstance(node, dict):
        yield from (node[key] for key in ("type", "Regex", "String", "add_prefix_space", "use_regex") if key in node)
        node = [node[key] for key in sorted(node)]
    if isinstance(node, list):
        for child in node:
            yield from _rules(child)
