"""A tokenizer as GGUF states it. The file only names a split pattern, which llama.cpp must already know."""

import json
import logging
import unicodedata
from itertools import pairwise
from typing import Any

import gguf

from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.interop.prompts import prompt_ids
from llm.prep.bpe import SPLIT_PATTERN

log = logging.getLogger(__name__)

_LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_BYTES = {"type": "ByteLevel", "add_prefix_space": False}


def _split_by(pattern: str) -> list[dict[str, Any]]:
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return [split, _BYTES | {"use_regex": False}]


# llama.cpp's name for each list of pre-tokenizer steps.
_SPLITS = {
    "llama4": _split_by(SPLIT_PATTERN),
    "llama-bpe": _split_by(_LLAMA3_PATTERN),
    "smollm": [{"type": "Digits", "individual_digits": True}, _BYTES | {"use_regex": True}],
    "gpt-2": [_BYTES | {"use_regex": True}],
}


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Tokenizer, stop_ids: list[int]) -> None:
    spec = json.loads(tokenizer.backend.to_str())
    writer.add_tokenizer_model("gpt2")  # any byte-level BPE
    writer.add_tokenizer_pre(split := _split_name(spec))
    if split == "llama4" and (words := _split_otherwise(tokenizer)):
        log.warning(
            "llama.cpp ends a word at each combining mark, so it never gives a prompt %s of this tokenizer's %s ids, "
            "such as %r. For text with such marks, send it the ids instead.",
            f"{len(words):,}",
            f"{tokenizer.vocab_size:,}",
            min(words, key=lambda word: "\N{REPLACEMENT CHARACTER}" in word),
        )
    tokens = [f"[UNUSED{index}]" for index in range(tokenizer.vocab_size)]
    types = [gguf.TokenType.UNUSED] * len(tokens)
    for token, index in spec["model"]["vocab"].items():
        tokens[index], types[index] = token, gguf.TokenType.NORMAL
    for added in spec["added_tokens"]:
        tokens[added["id"]] = added["content"]
        types[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    # llama.cpp needs the list, which cannot be written empty. No byte is spelled with a space, so this never applies.
    writer.add_token_merges([" ".join(pair) for pair in spec["model"]["merges"]] or ["   "])
    opening = prompt_ids(tokenizer, "a")[: -len(tokenizer.encode("a"))]
    writer.add_add_bos_token(bool(opening))
    writer.add_bos_token_id((opening or tokenizer.encode_prompt(""))[0])
    writer.add_eos_token_id(tokenizer.eos_id)
    other_stops = [index for index in stop_ids if index != tokenizer.eos_id]
    for add, index in zip((writer.add_eot_token_id, writer.add_eom_token_id), other_stops, strict=False):
        add(index)
    if tokenizer.pad_id is not None:
        writer.add_pad_token_id(tokenizer.pad_id)


def _split_otherwise(tokenizer: Tokenizer) -> list[str]:
    """The tokens in which a mark follows a letter. No pattern that llama.cpp knows both keeps them and is ours."""
    words = tokenizer.backend.decode_batch([[index] for index in range(tokenizer.vocab_size)])
    return [word for word in words if any(a.isalpha() and unicodedata.category(b)[0] == "M" for a, b in pairwise(word))]


def _split_name(spec: dict[str, Any]) -> str:
    splitter = spec["pre_tokenizer"] or {}
    steps = splitter.get("pretokenizers", [splitter])
    steps = [{key: value for key, value in step.items() if key != "trim_offsets"} for step in steps]
    name = next((name for name, known in _SPLITS.items() if steps == known), None)
    if spec["model"]["type"] != "BPE" or spec["model"].get("byte_fallback"):
        reason = "is not a byte-level BPE"
    elif spec["normalizer"]:
        reason = "has a normalizer, which llama.cpp would skip"
    elif name is None:
        reason = "has a pre-tokenizer other than those of Llama 4, Llama 3, SmolLM and GPT-2"
    else:
        return name
    raise UserError(f"The tokenizer cannot be written to GGUF: it {reason}. Export with --format hf or onnx.")
