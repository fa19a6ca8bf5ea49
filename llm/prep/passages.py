"""Cutting long documents into passages, at places where a tokenizer would cut anyway."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

PASSAGE_CHARS = 4096
WHOLE_CHARS = 1 << 20  # a longer document is divided between the splits passage by passage

# No token of Llama's or GPT-2's split patterns spans one of these places, so the passages give the whole text's ids.
_LINE_START = re.compile(r"(?<=\S\n)(?=[^\W\d_])")
_WORD_END = re.compile(r"(?<=[^\W_])(?=[\s,.\u3002\uff0c])")


class Cutting(NamedTuple):
    whole_chars: int = WHOLE_CHARS
    passage_chars: int = PASSAGE_CHARS

    def passages(self, document: Iterable[str]) -> Iterator[str]:
        """The document in one piece if it has at most `whole_chars`, else in pieces of one to four `passage_chars`."""
        text, cutting, size = "", False, self.passage_chars
        for block in document:
            text += block
            cutting = cutting or len(text) > self.whole_chars
            start = 0
            while cutting and len(text) - start > 4 * size:
                end = _cut(text, start, size)
                yield text[start:end]
                start = end
            text = text[start:]
        while cutting and len(text) > 2 * size and (end := _cut(text, 0, size)) < len(text):
            yield text[:end]
            text = text[end:]
        if text:
            yield text


def _cut(text: str, start: int, size: int) -> int:
    low, high = start + size, start + 4 * size
    found = _LINE_START.search(text, low, low + size) or _WORD_END.search(text, low, high)
    return found.start() if found else high
