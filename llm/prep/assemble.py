"""From parts to shards: each unit goes to its split or is left out, and each document gets its separators."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from llm.data.shards import EDGE_DTYPE, SPLITS, Shard, token_dtype
from llm.data.tokenizer import Tokenizer
from llm.files import flush
from llm.prep.parts import Part

TRAIN, VAL, DUPLICATE, IN_VALIDATION = range(4)  # what becomes of a unit
REASONS = {DUPLICATE: "duplicate", IN_VALIDATION: "in validation"}
CHUNK_TOKENS = 1 << 22


@dataclass(frozen=True)
class Placed:
    part: Part
    is_val: bool  # from the user's own validation set
    first: int  # the number of its first document, among those of all parts


@dataclass(frozen=True)
class Rules:
    threshold: int
    held_out: Path | None  # the sorted hashes of the user's own validation set
    duplicates: Path | None

    def fates(self, placed: Placed, index: np.ndarray) -> np.ndarray:
        fates = np.where(placed.is_val | (index["hash"] < np.uint64(self.threshold)), VAL, TRAIN)
        if self.duplicates:
            marks = np.fromfile(self.duplicates, bool, int(index["opens"].sum()), offset=placed.first)
            fates[marks[index["opens"].cumsum() - 1]] = DUPLICATE
        if self.held_out and not placed.is_val and len(hashes := np.load(self.held_out, "r")):
            fates[hashes[hashes.searchsorted(index["hash"]).clip(max=len(hashes) - 1)] == index["hash"]] = IN_VALIDATION
        return fates


class Assembled(BaseModel):
    shards: dict[str, Shard]
    skipped: dict[str, int]
    divided: int


def assemble(
    group: Sequence[Placed], number: int, rules: Rules, tokenizer: Tokenizer, parts: Path, folder: Path
) -> Assembled:
    """Neighbouring passages of a document stay one document for as long as they go to the same split."""
    writers = [_ShardWriter(folder, f"{split}-{number:05d}", tokenizer) for split in SPLITS]
    skipped, divided = Counter[str](), 0
    for placed in group:
        skipped += placed.part.skipped
        if not len(index := placed.part.index(parts)):
            continue
        fates = rules.fates(placed, index)
        opens = index["opens"] | (fates != np.roll(fates, 1))
        closes = np.append(opens[1:], True)
        best = np.minimum.reduceat(fates, np.flatnonzero(index["opens"]))
        skipped += {reason: int((best == fate).sum()) for fate, reason in REASONS.items()}
        divided += int((opens & (fates <= VAL)).sum() - (best <= VAL).sum())
        with placed.part.ids_path(parts).open("rb") as file:
            for units in _chunks(index["tokens"]):
                lengths = index["tokens"][units].astype(np.int64)
                ids = np.fromfile(file, writers[0].dtype, int(lengths.sum()))
                for fate, writer in enumerate(writers):
                    if (own := fates[units] == fate).any():
                        writer.write(ids[own.repeat(lengths)], lengths[own], opens[units][own], closes[units][own])
    shards = {split: shard for split, writer in zip(SPLITS, writers, strict=True) if (shard := writer.finish())}
    return Assembled(shards=shards, skipped=dict(skipped), divided=divided)


def _chunks(lengths: np.ndarray) -> Iterator[slice]:
    starts = np.flatnonzero(np.diff(lengths.cumsum(dtype=np.int64) // CHUNK_TOKENS, prepend=-1))
    return map(slice, starts, [*starts[1:], len(lengths)])


class _ShardWriter:
    def __init__(self, folder: Path, name: str, tokenizer: Tokenizer) -> None:
        self._tokenizer, self.dtype = tokenizer, token_dtype(tokenizer.vocab_size)
        self._paths = [folder / f"{name}.{suffix}" for suffix in ("tokens", "edges")]
        self._sums = [hashlib.sha256() for _ in self._paths]
        self._num_tokens = self._num_documents = 0

    def write(self, ids: np.ndarray, lengths: np.ndarray, opens: np.ndarray, closes: np.ndarray) -> None:
        opens = opens & bool(self._tokenizer.opening)
        ends = (lengths + opens + closes).cumsum()
        tokens, is_text = np.empty(ends[-1], self.dtype), np.ones(ends[-1], bool)
        firsts, lasts = (ends - lengths - closes - 1)[opens], ends[closes] - 1
        is_text[firsts] = is_text[lasts] = False
        tokens[is_text], tokens[firsts], tokens[lasts] = ids, self._tokenizer.bos_id or 0, self._tokenizer.eos_id
        edges = (self._num_tokens + ends[closes]).astype(EDGE_DTYPE)
        for path, checksum, array in zip(self._paths, self._sums, (tokens, edges), strict=True):
            checksum.update(array.data)
            with path.open("ab" if self._num_tokens else "wb") as file:
                file.write(array.data)
        self._num_tokens += len(tokens)
        self._num_documents += len(edges)

    def finish(self) -> Shard | None:
        if not self._num_tokens:
            return None
        for path in self._paths:
            flush(path)
        return Shard(
            name=self._paths[0].stem,
            tokens=self._num_tokens,
            documents=self._num_documents,
            tokens_sha256=self._sums[0].hexdigest(),
            edges_sha256=self._sums[1].hexdigest(),
        )
