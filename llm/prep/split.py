"""Choosing the validation text by its content, so that equal texts are never on both sides.

A unit is held out when its hash falls below a threshold. The threshold is the wanted fraction, and then no other
document matters. Only when that would leave a small corpus lopsided is a rule fitted to the corpus.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from llm.errors import UserError
from llm.prep.passages import PASSAGE_CHARS, Cutting

ENOUGH = 32  # with this many texts on each side, the plain rule is sound and the rest need not be read
TOLERANCE = 4  # the held-out share may be off by this factor
MAX_KEPT = 1 << 20  # of the lowest hashes


class _Survey(NamedTuple):
    hashes: np.ndarray  # the lowest
    sizes: np.ndarray  # of the text under each
    total: int  # of all text


def choose_threshold(indexes: Callable[[Cutting], Iterable[np.ndarray]], fraction: float) -> tuple[Cutting, int]:
    """`indexes` encodes the corpus under a cutting, and gives the index of each part."""
    plain = max(1, int(fraction * 2**64)) if fraction else 0
    encoded = indexes(Cutting())  # the corpus must be encoded even if nothing is held out
    if not plain or not (survey := _survey(encoded, plain)) or not survey.total:
        return Cutting(), plain
    hashes, sizes, total = survey
    for threshold in (plain, _quantile(hashes, sizes, fraction * total)):
        share = sizes[hashes < np.uint64(threshold)].sum() / total
        if fraction / TOLERANCE <= share <= min(fraction * TOLERANCE, (1 + fraction) / 2):
            return Cutting(), threshold
    if len(hashes) == MAX_KEPT:  # the fraction is less than one of many documents
        return Cutting(), threshold
    # A few long documents, or one: hold out passages, shorter ones if there are too few to choose from.
    size = min(PASSAGE_CHARS, max(total // ENOUGH, 256))
    while size:
        if (survey := _survey(indexes(Cutting(0, size)), 0)) and len(survey.hashes) > 1:
            return Cutting(0, size), _quantile(survey.hashes, survey.sizes, fraction * total)
        size //= 4
    raise UserError("The input has too little distinct text to hold any out. Add text, or pass --val-fraction 0.")


def _survey(indexes: Iterable[np.ndarray], threshold: int) -> _Survey | None:
    """None as soon as the threshold is known to be sound."""
    hashes, sizes, total = np.empty(0, np.uint64), np.empty(0, np.int64), 0
    for index in indexes:
        total += int(index["chars"].sum())
        index = index[index["hash"] <= hashes[-1]] if len(hashes) == MAX_KEPT else index
        hashes, places = np.unique(np.concatenate([hashes, index["hash"]]), return_inverse=True)
        sizes = np.bincount(places, np.concatenate([sizes, index["chars"]])).astype(np.int64)
        if ENOUGH <= hashes.searchsorted(np.uint64(threshold)) <= len(hashes) - ENOUGH:
            return None
        hashes, sizes = hashes[:MAX_KEPT], sizes[:MAX_KEPT]
    return _Survey(hashes, sizes, total)


def _quantile(hashes: np.ndarray, sizes: np.ndarray, wanted: float) -> int:
    """The threshold that holds out about this much text, and at least one unit but never all."""
    count = min(max(1, int((sizes.cumsum() - sizes / 2).searchsorted(wanted, "right"))), len(hashes) - 1)
    return int(hashes[count - 1]) + 1 if count else 0
