"""The shard format, and reading it. docs/data.md describes the files."""

import hashlib
import os
from bisect import bisect_left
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
# The offset of its id among the shard's tokens, the byte at which its file ends, and its upright size.
PICTURE = np.dtype([("offset", "<u8"), ("end", "<u8"), ("height", "<u4"), ("width", "<u4")])
LISTED_AT_ONCE = 1 << 16


class Images(BaseModel):
    """`NAME.images` holds image files end to end, and `NAME.pictures` a PICTURE for each."""

    count: int
    bytes: int
    images_sha256: str
    pictures_sha256: str


class Shard(BaseModel):
    """`NAME.tokens` holds ids end to end. `NAME.edges` holds the offset in it at which each document ends."""

    name: str
    tokens: int
    documents: int
    tokens_sha256: str
    edges_sha256: str
    images: Images | None = None


class ShardManifest(BaseModel):
    format: str = "llm-shards"
    version: int = 2  # a set without images is written as 1
    tokenizer_fingerprint: str
    vocab_size: int
    dtype: Literal["<u2", "<u4"]
    splits: dict[str, list[Shard]]
    skipped: dict[str, int]  # documents that were read and not written, by reason
    read: int | None = None
    divided: int = 0  # stored documents beyond the first of each long one, whose passages went to both splits
    trimmed: int = 0  # long documents that lost the passages which the user's validation set has too


def token_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


class Split:
    """The shards of one split, read as a single stream of tokens. A document may run on into the next shard."""

    def __init__(self, folder: Path, manifest: ShardManifest, name: str) -> None:
        self.folder = folder
        self._shards = manifest.splits[name]
        self._dtype = np.dtype(manifest.dtype)
        self._vocab_size = manifest.vocab_size
        self._starts = np.cumsum([0] + [shard.tokens for shard in self._shards], dtype=np.int64)
        self.num_tokens = int(self._starts[-1])
        self.num_documents = sum(shard.documents for shard in self._shards)
        self.num_images = sum(shard.images.count for shard in self._shards if shard.images)

    def check(self, checksums: bool = False) -> None:
        for shard in self._shards:
            files = [
                ("tokens", shard.tokens * self._dtype.itemsize, shard.tokens_sha256),
                ("edges", shard.documents * EDGE_DTYPE.itemsize, shard.edges_sha256),
            ]
            if own := shard.images:
                files.append(("images", own.bytes, own.images_sha256))
                files.append(("pictures", own.count * PICTURE.itemsize, own.pictures_sha256))
            for suffix, num_bytes, checksum in files:
                check_file(self.folder / f"{shard.name}.{suffix}", num_bytes, checksum if checksums else None)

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
            descriptor = os.open(path := f"{self.folder}/{self._shards[number].name}.tokens", os.O_RDONLY)
            try:
                if any(os.preadv(descriptor, [part], offset) < part.nbytes for part, offset in wanted):
                    raise Damaged(f"{path} has been cut short. Restore it from a copy.")
            finally:
                os.close(descriptor)
        if rows.max(initial=0) >= self._vocab_size:
            raise UserError(
                f"{self.folder} is damaged: it holds id {rows.max()}, and its tokenizer has {self._vocab_size} ids. "
                "`llm inspect --verify` names the file."
            )
        return rows.astype(np.int64)

    def spans(self, numbers: np.ndarray) -> np.ndarray:
        """[numbers, 2]: where each of these documents starts and stops in the stream."""
        firsts, wanted = np.cumsum([0] + [shard.documents for shard in self._shards]), numbers[:, None] + [-1, 0]
        homes, offsets = firsts.searchsorted(wanted, "right") - 1, np.zeros_like(wanted)
        for number in np.unique(homes[homes >= 0]).tolist():
            edges = np.memmap(self.folder / f"{self._shards[number].name}.edges", EDGE_DTYPE, "r")
            here = homes == number
            offsets[here] = edges[wanted[here] - firsts[number]].astype(np.int64) + self._starts[number]
        return offsets

    def documents(self) -> Iterator[np.ndarray]:
        for first in range(0, self.num_documents, LISTED_AT_ONCE):
            numbers = np.arange(first, min(first + LISTED_AT_ONCE, self.num_documents))
            yield from (self.tokens(start, stop) for start, stop in self.spans(numbers).tolist())

    def layouts(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Of each shard in a set with images, where no document runs on: its offset, its edges and its pictures."""
        for shard, first in zip(self._shards, self._starts.tolist(), strict=False):
            path = f"{self.folder}/{shard.name}"
            pictures = np.fromfile(f"{path}.pictures", PICTURE) if shard.images else np.empty(0, PICTURE)
            yield first, np.fromfile(f"{path}.edges", EDGE_DTYPE).astype(np.int64), pictures

    def images(self, start: int, stop: int) -> Iterator[tuple[int, str, bytes]]:
        """The offset, a name and the file of each image among these tokens, which are of one shard."""
        number = int(self._starts.searchsorted(start, "right")) - 1
        if not (shard := self._shards[number]).images:
            return
        path, first = self.folder / f"{shard.name}.images", int(self._starts[number])
        pictures = np.memmap(str(path.with_suffix(".pictures")), PICTURE, "r").view(np.ndarray)
        low, high = (bisect_left(pictures["offset"], offset - first) for offset in (start, stop))
        with path.open("rb") as file:
            at = file.seek(int(pictures["end"][low - 1]) if low else 0)
            for count, (offset, end, _, _) in enumerate(pictures[low:high].tolist(), low + 1):
                yield first + offset, f"Image {count} of {path}", file.read(end - at)
                at = end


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
        train = self.manifest.splits["train"]
        checksums = [s.tokens_sha256 + s.edges_sha256 + (s.images.images_sha256 if s.images else "") for s in train]
        return hashlib.sha256("".join(checksums).encode()).hexdigest()[:16]
