"""Finding the user's tokenizer, and encoding in bulk with the ids that `tokenizers` gives."""

import json
import logging
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from llm.data.tokenizer import CONFIG_FILE, MODEL_FILE, Tokenizer
from llm.errors import UserError
from llm.files import is_hub_name, user_path
from llm.prep.download import TOKENIZER_FILES, download

log = logging.getLogger(__name__)

CHECK_CHARS = 1000
AWKWARD = "It's  Hello,\r\n\tcafé 世界 😀 12345 ."


def find_tokenizer(name: str) -> Tokenizer:
    """A folder that `llm tokenizer` wrote, or any tokenizer that transformers opens by folder or Hub name."""
    folder = user_path(name)
    if folder.is_file():
        raise UserError(f"--tokenizer {name} is a file. Give the folder that holds it.")
    if folder.is_dir() and not any((folder / file).is_file() for file in (MODEL_FILE, CONFIG_FILE, "config.json")):
        raise UserError(f"{folder} holds no {MODEL_FILE}. Make a tokenizer with `llm tokenizer`.")
    if not folder.is_dir() and not is_hub_name(name):
        raise UserError(f"--tokenizer {name} is neither a folder nor a Hub name such as openai-community/gpt2.")
    folder = folder if folder.is_dir() else download(name, TOKENIZER_FILES)
    tokenizer = Tokenizer.load(folder) if _is_generic(folder) else _from_transformers(folder, name)
    if tokenizer.decode(tokenizer.encode(AWKWARD)) != AWKWARD:
        log.warning(
            "The tokenizer %s does not keep all text as it is, so documents may not decode to their text.", name
        )
    return tokenizer


def _is_generic(folder: Path) -> bool:
    """Whether its file says all. transformers takes seconds to load, and rebuilds some byte-level BPEs otherwise."""
    try:
        settings = json.loads((folder / CONFIG_FILE).read_bytes())
        generic = settings.get("tokenizer_class") in (None, "PreTrainedTokenizerFast", "TokenizersBackend")
        spec = json.loads((folder / MODEL_FILE).read_bytes()) if not generic else {}
        return isinstance(settings["eos_token"], str) and (generic or spec["decoder"]["type"] == "ByteLevel")
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return False


def _from_transformers(folder: Path, name: str) -> Tokenizer:
    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        backend = loaded.backend_tokenizer
    except Exception as error:  # each of its back ends raises kinds of its own
        raise UserError(f"The tokenizer {name} cannot be loaded: {str(error).strip().splitlines()[0]}") from None
    if (eos := loaded.eos_token or loaded.sep_token) is None:
        raise UserError(f"The tokenizer {name} has no EOS token to end documents with. Set one in its {CONFIG_FILE}.")
    return Tokenizer(backend, eos, loaded.bos_token or loaded.cls_token, loaded.pad_token)


@lru_cache(1)
def fast_backend(tokenizer: Tokenizer) -> Any:
    """None if fastokens cannot read it. Building starts no thread, so workers that are forked afterwards can use it."""
    try:
        import fastokens

        return fastokens.Tokenizer.from_json_str(tokenizer.backend.to_str())
    except (ImportError, ValueError):
        return None


class BulkEncoder:
    """Encodes with fastokens where that can, and checks one text of every batch against `tokenizers`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, encode = tokenizer, tokenizer.encode
        # Many tokenizers put a space before a text, which a passage in the middle of a document must not get.
        self._needs_context = any(encode(a) + encode(b) != encode(a + b) for a, b in (("a\n", "b"), ("a", ".")))
        self._fast = fast_backend(tokenizer)
        self._encode([AWKWARD])

    def __call__(self, texts: list[str], before: list[str] | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The ids of all texts end to end, and how many each has. `before` holds the text that leads up to each."""
        if not (self._needs_context and before and any(before)):
            return self._encode(texts)
        ids, lengths = self._encode([lead + text for lead, text in zip(before, texts, strict=True)])
        encoded = np.split(ids, lengths.cumsum()[:-1])
        for number, lead in enumerate(map(self.tokenizer.encode, before)):
            apart = encoded[number][: len(lead)].tolist() == lead
            encoded[number] = encoded[number][len(lead) :] if apart else self._encode([texts[number]])[0]
        return np.concatenate(encoded), np.array(list(map(len, encoded)))

    def _encode(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        if self._fast is not None:
            try:
                if encoded := self._checked(texts):
                    return encoded
                self._fast = None
            except ValueError:  # a byte that the vocabulary lacks, which `tokenizers` drops
                if half := len(texts) // 2:
                    ids, lengths = zip(self._encode(texts[:half]), self._encode(texts[half:]), strict=True)
                    return np.concatenate(ids), np.concatenate(lengths)
        rows = [row.ids for row in self.tokenizer.backend.encode_batch_fast(texts, add_special_tokens=False)]
        return np.fromiter(chain.from_iterable(rows), np.uint32), np.array(list(map(len, rows)))

    def _checked(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray] | None:
        probe = texts[len(texts) // 2][:CHECK_CHARS]
        flat, offsets = self._fast.encode_batch_flat([*texts, probe], split_special_tokens=True)
        ids, starts = np.frombuffer(flat, "<u4"), np.frombuffer(offsets, "<i8")[:-1]
        same = ids[starts[-1] :].tolist() == self.tokenizer.encode(probe)
        return (ids[: starts[-1]], np.diff(starts)) if same else None
