"""Finding the user's tokenizer, and encoding in bulk with the ids that `tokenizers` gives."""

import json
import logging
import re
from pathlib import Path

import numpy as np
import tokenizers

from llm.data.tokenizer import CONFIG_FILE, MODEL_FILE, Tokenizer
from llm.errors import UserError
from llm.files import user_path

log = logging.getLogger(__name__)

CHECK_CHARS = 2000


def find_tokenizer(name: str) -> Tokenizer:
    """A folder that `llm tokenizer` wrote, or any byte-level BPE that transformers opens by folder or Hub name."""
    folder = user_path(name)
    if folder.is_file():
        raise UserError(f"--tokenizer {name} is a file. Give the folder that holds it.")
    if folder.is_dir() and not (folder / MODEL_FILE).is_file():
        raise UserError(f"{folder} holds no {MODEL_FILE}. Make a tokenizer with `llm tokenizer`.")
    # A mistyped folder must not become a request to the Hub, so a name needs its owner.
    if not folder.is_dir() and (not re.fullmatch(r"\w[\w-]*/\w[\w.-]*", name) or folder.parent.is_dir()):
        raise UserError(f"--tokenizer {name} is neither a folder nor a Hub name such as openai-community/gpt2.")
    tokenizer = Tokenizer.load(folder) if _names_its_eos(folder) else _from_transformers(name)
    if not isinstance(tokenizer.backend.decoder, tokenizers.decoders.ByteLevel):
        raise UserError(f"{name} is not a byte-level BPE, so it may lose text. Make a tokenizer with `llm tokenizer`.")
    return tokenizer


def _names_its_eos(folder: Path) -> bool:
    try:
        return isinstance(json.loads((folder / CONFIG_FILE).read_bytes())["eos_token"], str)
    except (OSError, ValueError, KeyError):
        return False


def _from_transformers(name: str) -> Tokenizer:
    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # each of its back ends raises kinds of its own
        raise UserError(f"The tokenizer {name} cannot be loaded: {str(error).splitlines()[0]}") from None
    if loaded.eos_token is None:
        raise UserError(f"The tokenizer {name} has no EOS token to end documents with. Set one in its {CONFIG_FILE}.")
    return Tokenizer(loaded.backend_tokenizer, loaded.eos_token, loaded.bos_token, loaded.pad_token)


class BulkEncoder:
    """Encodes on all cores with fastokens, and checks one text of every batch against `tokenizers`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        try:
            import fastokens

            self._fast = fastokens.Tokenizer.from_json_str(tokenizer.backend.to_str())
        except (ImportError, ValueError) as error:
            log.warning("Encoding with the slower `tokenizers`, because fastokens cannot: %s", error)
            self._fast = None

    def __call__(self, texts: list[str]) -> list[np.ndarray]:
        if self._fast is None:
            encodings = self._tokenizer.backend.encode_batch_fast(texts, add_special_tokens=False)
            return [np.array(encoding.ids, np.uint32) for encoding in encodings]
        probe = texts[len(texts) // 2][:CHECK_CHARS]
        ids, offsets = self._fast.encode_batch_flat([*texts, probe], split_special_tokens=True)
        *encoded, probed = np.split(np.frombuffer(ids, "<u4"), np.frombuffer(offsets, "<i8")[1:-1])
        if probed.tolist() != self._tokenizer.encode(probe):
            raise RuntimeError(f"fastokens and tokenizers give different ids for {probe!r}")
        return encoded
