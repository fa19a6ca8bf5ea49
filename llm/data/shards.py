"""The shard format, and reading it. docs/data.md describes the files."""

import hashlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel

from llm.data import tokenizer
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.files import MANIFEST, STAGING, check_file, read_manifest

SPLITS = ("train", "val")
EDGE_DTYPE = np.dtype("<u8")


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
        parts = [
            self._map(f"{shard.name}.tokens", self._dtype)[max(start - first, 0) : stop - first]
            for shard, first in self._overlapping(start, stop)
        ]
        ids = np.concatenate(parts, dtype=np.int64)
        if ids.max() >= self._vocab_size:
            raise UserError(
                f"{self._folder} is damaged: it holds id {ids.max()}, and its tokenizer has {self._vocab_size} ids. "
                "`llm inspect --verify` names the file."
            )
        return ids

    def edges(self, start: int, stop: int) -> np.ndarray:
        """The offsets in (start, stop] at which a document ends and the next begins."""
        parts = [np.empty(0, np.int64)]
        for shard, first in self._overlapping(start, stop):
            if shard.documents:
                ends = self._map(f"{shard.name}.edges", EDGE_DTYPE)
                low, high = ends.searchsorted(np.array([max(start - first, 0), stop - first], EDGE_DTYPE), "right")
                parts.append(ends[low:high].astype(np.int64) + first)
        return np.concatenate(parts)

    def documents(self) -> Iterator[np.ndarray]:
        start = 0
        for first, last in zip(self._starts[:-1].tolist(), self._starts[1:].tolist(), strict=True):
            for stop in self.edges(first, last).tolist():
                yield self.tokens(start, stop)
                start = stop

    def _overlapping(self, start: int, stop: int) -> Iterator[tuple[Shard, int]]:
        for index in range(int(self._starts.searchsorted(start, "right")) - 1, len(self._shards)):
            if self._starts[index] >= stop:
                break
            yield self._shards[index], int(self._starts[index])

    def _map(self, name: str, dtype: np.dtype) -> np.ndarray:
        # Mapped for one read, so that no number of shards exhausts the open files or fills the resident set.
        return np.memmap(f"{self._folder}/{name}", dtype, mode="r")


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
