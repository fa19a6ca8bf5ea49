"""The shard format, and reading it. docs/data.md describes the files."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel

from llm.data import tokenizer
from llm.data.tokenizer import Tokenizer
from llm.errors import Damaged, UserError
from llm.files import MANIFEST, STAGING, check_file, read_manifest

SPLITS = ("train", "val")
EDGE_DTYPE = np.dtype("<u8")
LISTED_AT_ONCE = 1 << 16


class Shard(BaseModel):
    """`NAME.tokens` holds ids end to end. `NAME.edges` holds the offset in it at which each document ends."""

    name: str
    tokens: int
    documents: int
    tokens_sha256: str
    edges_sha256: str


class ShardManifest(BaseModel):
    format: str = "llm-shards"
    version: int = 1
    tokenizer_fingerprint: str
    vocab_size: int
    dtype: Literal["<u2", "<u4"]
    splits: dict[str, list[Shard]]
    skipped: dict[str, int]  # documents that were read and not written, by reason
    read: int | None = None
    divided: int = 0  # stored documents beyond the first of each long one, whose passages went to both splits


def token_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


class Split:
    """The shards of one split, read as a single stream of tokens. A document may run on into the next shard."""

    def __init__(self, folder: Path, manifest: ShardManifest, name: str) -> None:
        self._folder = folder
        self._shards = manifest.splits[name]
        self._dtype = np.dtype(manifest.dtype)
        self._vocab_size = manifest.vocab_size
        self._starts = np.cumsum([0] + [shard.tokens for shard in self._shards], dtype=np.int64)
        self.num_tokens = int(self._starts[-1])
        self.num_documents = sum(shard.documents for shard in self._shards)

    def check(self, checksums: bool = False) -> None:
        for shard in self._shards:
            for suffix, num_bytes, checksum in (
                ("tokens", shard.tokens * self._dtype.itemsize, shard.tokens_sha256),
                ("edges", shard.documents * EDGE_DTYPE.itemsize, shard.edges_sha256),
            ):
                check_file(self._folder / f"{shard.name}.{suffix}", num_bytes, checksum if checksums else None)

    def tokens(self, start: int, stop: int) -> np.ndarray:
        return self.windows(np.array([start]), stop - start)[0]

    def windows(self, starts: np.ndarray, length: int) -> np.ndarray:
        """[starts, length], with zeros past the end. One file is open at a time, and none is mapped."""
        rows, reads = np.zeros((len(starts), length), self._dtype), defaultdict(list)
        numbers = self._starts.searchsorted(starts, "right") - 1
        for row, number, offset in zip(rows, numbers.tolist(), (starts - self._starts[numbers]).tolist(), strict=True):
            while number < len(self._shards):
                room = self._shards[number].tokens - offset
                reads[number].append((row[:room], offset * rows.itemsize))
                if length <= room or not len(row := row[room:]):
                    break
                number, offset = number + 1, 0
        for number, wanted in reads.items():
            descriptor = os.open(path := f"{self._folder}/{self._shards[number].name}.tokens", os.O_RDONLY)
            try:
                if any(os.preadv(descriptor, [part], offset) < part.nbytes for part, offset in wanted):
                    raise Damaged(f"{path} has been cut short. Restore it from a copy.")
            finally:
                os.close(descriptor)
        if rows.max(initial=0) >= self._vocab_size:
            raise UserError(
                f"{self._folder} is damaged: it holds id {rows.max()}, and its tokenizer has {self._vocab_size} ids. "
                "`llm inspect --verify` names the file."
            )
        return rows.astype(np.int64)

    def spans(self, numbers: np.ndarray) -> np.ndarray:
        """[numbers, 2]: where each of these documents starts and stops in the stream."""
        firsts, wanted = np.cumsum([0] + [shard.documents for shard in self._shards]), numbers[:, None] + [-1, 0]
        homes, offsets = firsts.searchsorted(wanted, "right") - 1, np.zeros_like(wanted)
        for number in np.unique(homes[homes >= 0]).tolist():
            edges = np.memmap(self._folder / f"{self._shards[number].name}.edges", EDGE_DTYPE, "r")
            here = homes == number
            offsets[here] = edges[wanted[here] - firsts[number]].astype(np.int64) + self._starts[number]
        return offsets

    def documents(self) -> Iterator[np.ndarray]:
        for first in range(0, self.num_documents, LISTED_AT_ONCE):
            numbers = np.arange(first, min(first + LISTED_AT_ONCE, self.num_documents))
            yield from (self.tokens(start, stop) for start, stop in self.spans(numbers).tolist())


class ShardSet:
    """A finished `llm shard` folder whose files are all present."""

    def __init__(self, folder: Path) -> None:
        if (folder / STAGING).exists() and not (folder / MANIFEST).exists():
            raise UserError(f"The shards in {folder} are unfinished. Run the same `llm shard` command again.")
        if not (folder / MANIFEST).is_file():
            problem = "holds no shards" if folder.exists() else "does not exist"
            raise UserError(f"{folder} {problem}. Give a folder that `llm shard` wrote.")
        self.folder = folder
        self.manifest = read_manifest(folder, ShardManifest)
        self.splits = {name: Split(folder, self.manifest, name) for name in SPLITS}
        self.train, self.val = self.splits.values()
        for split in self.splits.values():
            split.check()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.folder / tokenizer.FOLDER, self.manifest.tokenizer_fingerprint)

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the training tokens, wherever the folder has moved."""
        checksums = [shard.tokens_sha256 + shard.edges_sha256 for shard in self.manifest.splits["train"]]
        return hashlib.sha256("".join(checksums).encode()).hexdigest()[:16]
