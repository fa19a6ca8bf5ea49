"""From parts to shards: each unit goes to its split or is left out, and each document gets its separators."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from llm.data.shards import EDGE_DTYPE, PICTURE, SPLITS, Images, Shard, token_dtype
from llm.data.tokenizer import Tokenizer
from llm.files import flush
from llm.prep.parts import IMAGE, Part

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
    trimmed: int


def assemble(
    group: Sequence[Placed], number: int, rules: Rules, tokenizer: Tokenizer, parts: Path, folder: Path
) -> Assembled:
    """Neighbouring passages of a document stay one document for as long as they go to the same split."""
    writers = [_ShardWriter(folder, f"{split}-{number:05d}", tokenizer) for split in SPLITS]
    skipped, divided, trimmed = Counter[str](), 0, 0
    for placed in group:
        skipped += placed.part.skipped
        if not len(index := placed.part.index(parts)):
            continue
        fates = rules.fates(placed, index)
        opens = index["opens"] | (fates != np.roll(fates, 1))
        closes = np.append(opens[1:], True)
        best, worst = (pick.reduceat(fates, np.flatnonzero(index["opens"])) for pick in (np.minimum, np.maximum))
        trimmed += int(((best <= VAL) & (worst > VAL)).sum())
        skipped += {reason: int((best == fate).sum()) for fate, reason in REASONS.items()}
        divided += int((opens & (fates <= VAL)).sum() - (best <= VAL).sum())
        ids_path, *image_paths = placed.part.contents(parts)
        starts = np.zeros(len(index), np.int64)  # of each unit's ids, in its shard
        with ids_path.open("rb") as file:
            for units in _chunks(index["tokens"]):
                lengths = index["tokens"][units].astype(np.int64)
                ids = np.fromfile(file, writers[0].dtype, int(lengths.sum()))
                for fate, writer in enumerate(writers):
                    if (own := fates[units] == fate).any():
                        marks = opens[units][own], closes[units][own]
                        starts[units][own] = writer.write(ids[own.repeat(lengths)], lengths[own], *marks)
        if image_paths:
            _copy_images(*image_paths, fates=fates, starts=starts, writers=writers)
    shards = {split: shard for split, writer in zip(SPLITS, writers, strict=True) if (shard := writer.finish())}
    return Assembled(shards=shards, skipped=dict(skipped), divided=divided, trimmed=trimmed)


def _copy_images(
    files: Path, table: Path, *, fates: np.ndarray, starts: np.ndarray, writers: list["_ShardWriter"]
) -> None:
    images = np.fromfile(table, IMAGE)
    with files.open("rb") as file:
        for chunk in (images[span] for span in _chunks(images["bytes"])):
            data = [file.read(size) for size in chunk["bytes"].tolist()]
            for fate, writer in enumerate(writers):
                if (own := fates[chunk["unit"]] == fate).any():
                    writer.write_images(b"".join(compress(data, own)), chunk[own], starts[chunk["unit"][own]])


def _chunks(lengths: np.ndarray) -> Iterator[slice]:
    starts = np.flatnonzero(np.diff(lengths.cumsum(dtype=np.int64) // CHUNK_TOKENS, prepend=-1))
    return map(slice, starts, [*starts[1:], len(lengths)])


class _ShardWriter:
    def __init__(self, folder: Path, name: str, tokenizer: Tokenizer) -> None:
        self._path, self._tokenizer, self.dtype = folder / name, tokenizer, token_dtype(tokenizer.vocab_size)
        self._sums: dict[str, Any] = {}  # by suffix
        self._counts = Counter[str]()  # of the items in each file

    def write(self, ids: np.ndarray, lengths: np.ndarray, opens: np.ndarray, closes: np.ndarray) -> np.ndarray:
        """Returns where each unit's ids start."""
        opens, before = opens & bool(self._tokenizer.opening), self._counts["tokens"]
        ends = (lengths + opens + closes).cumsum()
        starts, tokens, is_text = ends - lengths - closes, np.empty(ends[-1], self.dtype), np.ones(ends[-1], bool)
        firsts, lasts = starts[opens] - 1, ends[closes] - 1
        is_text[firsts] = is_text[lasts] = False
        tokens[is_text], tokens[firsts], tokens[lasts] = ids, self._tokenizer.bos_id or 0, self._tokenizer.eos_id
        self._append(tokens=tokens, edges=(before + ends[closes]).astype(EDGE_DTYPE))
        return before + starts

    def write_images(self, data: bytes, images: np.ndarray, unit_starts: np.ndarray) -> None:
        pictures = np.empty(len(images), PICTURE)
        pictures["offset"] = unit_starts.astype(np.uint64) + images["offset"]
        pictures["end"] = np.uint64(self._counts["images"]) + images["bytes"].cumsum()
        pictures["height"], pictures["width"] = images["height"], images["width"]
        self._append(images=np.frombuffer(data, np.uint8), pictures=pictures)

    def finish(self) -> Shard | None:
        for suffix in self._sums:
            flush(self._path.with_suffix(f".{suffix}"))
        sums, counts = {f"{suffix}_sha256": own.hexdigest() for suffix, own in self._sums.items()}, self._counts
        if not counts["tokens"]:
            return None
        images = Images(count=counts["pictures"], bytes=counts["images"], **sums) if counts["pictures"] else None
        return Shard(name=self._path.name, tokens=counts["tokens"], documents=counts["edges"], images=images, **sums)

    def _append(self, **arrays: np.ndarray) -> None:
        for suffix, array in arrays.items():
            with self._path.with_suffix(f".{suffix}").open("ab" if suffix in self._sums else "wb") as file:
                file.write(data := array.view(np.uint8).data)
            self._sums.setdefault(suffix, hashlib.sha256()).update(data)
            self._counts[suffix] += len(array)
