"""Cutting long documents into passages, at places where a tokenizer would cut anyway."""

import re
from collections.abc import Iterator

from llm.prep.sources import Document

PASSAGE_CHARS = 4096

# No token of Llama's or GPT-2's split patterns spans one of these places, so the passages give the whole text's ids.
_LINE_START = re.compile(r"(?<=\S\n)(?=[^\W\d_])")
_WORD_END = re.compile(r"(?<=[^\W_])(?=[\s,.\u3002\uff0c])")


def passages(document: Document, whole_chars: int, passage_chars: int = PASSAGE_CHARS) -> Iterator[str]:
    """The document in one piece if it has at most `whole_chars`, else in pieces of one to four `passage_chars`."""
    text, cutting = "", False
    for block in document:
        text += block
        cutting = cutting or len(text) > whole_chars
        start = 0
        while cutting and len(text) - start > 4 * passage_chars:
            end = _cut(text, start, passage_chars)
            yield text[start:end]
            start = end
        text = text[start:]
    while cutting and len(text) > 2 * passage_chars and (end := _cut(text, 0, passage_chars)) < len(text):
        yield text[:end]
        text = text[end:]
    if text:
        yield text


def _cut(text: str, start: int, size: int) -> int:
    low, high = start + size, start + 4 * size
    found = _LINE_START.search(text, low, low + size) or _WORD_END.search(text, low, high)
    return found.start() if found else high
