"""Writing one split's shards."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from llm.data.shards import EDGE_DTYPE, Shard
from llm.data.tokenizer import Tokenizer
from llm.files import sha256

SHARD_TOKENS = 1 << 28


def token_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


class SplitWriter:
    """Stores each document as BOS, its ids and EOS. A shard is closed at the first flush that finds it full."""

    def __init__(self, folder: Path, split: str, tokenizer: Tokenizer, shard_tokens: int = SHARD_TOKENS) -> None:
        self._folder, self._split, self._shard_tokens = folder, split, shard_tokens
        self._dtype = token_dtype(tokenizer.vocab_size)
        self._opening = np.array(tokenizer.opening, self._dtype)
        self._closing = np.array([tokenizer.eos_id], self._dtype)
        self._shards: list[Shard] = []
        self._parts: list[np.ndarray] = []
        self._edges: list[int] = []
        self._num_tokens = self._num_documents = 0
        self._in_document = False

    def add(self, ids: np.ndarray) -> None:
        """Append to the open document, or open one."""
        self._append([ids] if self._in_document else [self._opening, ids])
        self._in_document = True

    def end_document(self) -> None:
        if self._in_document:
            self._append([self._closing])
            self._edges.append(self._num_tokens)
            self._in_document = False

    def flush(self) -> None:
        if self._parts:
            with self._path("tokens").open("ab") as file:
                file.write(np.concatenate(self._parts, dtype=self._dtype, casting="unsafe").data)
            with self._path("edges").open("ab") as file:
                file.write(np.array(self._edges, EDGE_DTYPE).data)
            self._num_documents += len(self._edges)
            self._parts, self._edges = [], []
        if self._num_tokens >= self._shard_tokens:
            self._close_shard()

    def finish(self) -> list[Shard]:
        self.end_document()
        self.flush()
        if self._num_tokens:
            self._close_shard()
        return self._shards

    def _append(self, parts: Sequence[np.ndarray]) -> None:
        self._parts += parts
        self._num_tokens += sum(map(len, parts))

    def _path(self, suffix: str) -> Path:
        return self._folder / f"{self._split}-{len(self._shards):05d}.{suffix}"

    def _close_shard(self) -> None:
        self._shards.append(
            Shard(
                name=self._path("tokens").stem,
                tokens=self._num_tokens,
                documents=self._num_documents,
                tokens_sha256=sha256(self._path("tokens")),
                edges_sha256=sha256(self._path("edges")),
            )
        )
        self._num_tokens = self._num_documents = 0
