"""From a step's number to one rank's micro-batches.

The token stream is cut into windows of `seq_len` inputs; a window's targets are the same tokens, one further on.
"""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import NamedTuple

import numpy as np

from llm.config.layout import Grid, micro_batch_size
from llm.config.schema import RunConfig
from llm.data.order import Skips, batch_number, window_at
from llm.data.shards import Split

IGNORE = -100  # a target that carries no loss


class Batch(NamedTuple):
    tokens_BT: np.ndarray
    targets_BT: np.ndarray
    positions_BT: np.ndarray | None = None  # within each document, when documents are masked


class Loader:
    def __init__(self, config: RunConfig, rank: int, num_ranks: int) -> None:
        """Ranks that work on the same sequences get the same batches."""
        grid = Grid.of(config, num_ranks)
        self._config = config
        self._rank, self._num_ranks = grid.data_rank(rank), grid.data
        self._seq_len = config.data.seq_len
        self._share = config.train.batch_size // grid.data
        self._micro_size = micro_batch_size(config, self._share)

    def train_step(self, split: Split, step: int) -> list[Batch]:
        """This rank's part of the global batch of `step`, which counts from 1."""
        first = (step - 1) * self._config.train.batch_size + self._rank * self._share
        num_windows = (split.num_tokens - 1) // self._seq_len
        windows = window_at(np.arange(first, first + self._share), num_windows, self._config.seed)
        return [self._read(split, windows[i : i + self._micro_size]) for i in range(0, self._share, self._micro_size)]

    def train_steps(self, split: Split, first_step: int, skips: Skips = ()) -> Generator[list[Batch], None, None]:
        """Steps without end, each read while the one before it trains."""
        with ThreadPoolExecutor(1) as pool:
            ahead = pool.submit(self.train_step, split, batch_number(first_step, skips))
            for step in count(first_step + 1):
                batches, ahead = ahead.result(), pool.submit(self.train_step, split, batch_number(step, skips))
                yield batches

    def validation(self, split: Split) -> Iterator[Batch]:
        """This rank's part of a fixed, evenly spread sample. All ranks get as many batches, padded to one shape."""
        num_windows = -(-(split.num_tokens - 1) // self._seq_len)
        num_used = min(num_windows, max(1, self._config.eval.tokens // self._seq_len))
        windows = np.arange(num_used) * num_windows // num_used
        padding = np.full(-num_used % (self._num_ranks * self._micro_size), num_windows)  # past the end, so empty
        for group in np.concatenate([windows, padding]).reshape(-1, self._num_ranks, self._micro_size):
            yield self._read(split, group[self._rank])

    def _read(self, split: Split, windows: np.ndarray) -> Batch:
        shape, masked = (len(windows), self._seq_len), self._config.data.mask_documents
        tokens, targets, starts = np.zeros(shape, np.int64), np.full(shape, IGNORE), np.zeros(shape, np.int64)
        for row, start in enumerate((windows * self._seq_len).tolist()):
            if (length := min(self._seq_len, split.num_tokens - 1 - start)) > 0:
                ids = split.tokens(start, start + length + 1)
                tokens[row, :length], targets[row, :length] = ids[:-1], ids[1:]
                if masked:
                    columns = split.edges(start, start + length - 1) - start
                    starts[row, columns] = columns
        positions = np.arange(self._seq_len) - np.maximum.accumulate(starts, axis=1) if masked else None
        return Batch(tokens, targets, positions)
