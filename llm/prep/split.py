"""Choosing the validation text by its content, so that equal texts are never on both sides.

A document is held out when its hash falls below a threshold. The threshold is the wanted fraction, and then no other
document matters. Only when that would leave a small corpus lopsided is a rule fitted to the corpus.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from llm.errors import UserError
from llm.prep.passages import PASSAGE_CHARS, passages
from llm.prep.sources import Corpus, Document

WHOLE_CHARS = 1 << 20  # a longer document is divided between the splits passage by passage
ENOUGH = 32  # with this many texts on each side, the plain rule is sound and the rest need not be read
TOLERANCE = 4  # the held-out share may be off by this factor


def content_hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])


@dataclass(frozen=True)
class SplitRule:
    threshold: int
    whole_chars: int = WHOLE_CHARS
    passage_chars: int = PASSAGE_CHARS

    def units(self, document: Document) -> Iterator[str]:
        return passages(document, self.whole_chars, self.passage_chars)

    def holds_out(self, unit: str) -> bool:
        return self.threshold > 0 and content_hash(unit) < self.threshold


def choose_rule(corpus: Corpus, fraction: float) -> SplitRule:
    if fraction == 0:
        return SplitRule(0)
    plain = SplitRule(max(1, int(fraction * 2**64)))
    sizes: Counter[int] = Counter()
    sides = [0, 0]
    for key, size in _hashed_units(corpus, plain):
        sides[key < plain.threshold] += key not in sizes
        sizes[key] += size
        if min(sides) >= ENOUGH:
            return plain
    if not sizes:
        return plain
    for rule in (plain, SplitRule(_quantile(sizes, fraction))):
        share = sum(size for key, size in sizes.items() if key < rule.threshold) / sizes.total()
        if fraction / TOLERANCE <= share <= min(fraction * TOLERANCE, (1 + fraction) / 2):
            return rule
    # A few long documents, or one: hold out passages, shorter ones if there are too few to choose from.
    size = min(PASSAGE_CHARS, max(sizes.total() // ENOUGH, 256))
    while size:
        sizes = Counter()
        for key, length in _hashed_units(corpus, SplitRule(0, 0, size)):
            sizes[key] += length
        if len(sizes) > 1:
            return SplitRule(_quantile(sizes, fraction), 0, size)
        size //= 4
    raise UserError("The input has too little distinct text to hold any out. Add text, or pass --val-fraction 0.")


def _hashed_units(corpus: Corpus, rule: SplitRule) -> Iterator[tuple[int, int]]:
    return ((content_hash(unit), len(unit)) for document in corpus.documents() for unit in rule.units(document))


def _quantile(sizes: Counter[int], fraction: float) -> int:
    """The threshold that holds out about `fraction` of the text, and at least one unit but never all."""
    wanted, held, threshold = fraction * sizes.total(), 0, 0
    for key in sorted(sizes)[:-1]:
        if held and held + sizes[key] / 2 > wanted:
            break
        held, threshold = held + sizes[key], key + 1
    return threshold
