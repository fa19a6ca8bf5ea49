"""From a step's number to one rank's micro-batches.

The token stream is cut into windows of `seq_len` inputs; a window's targets are the same tokens, one further on.
"""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import count
from typing import NamedTuple

import numpy as np

from llm.config.layout import Grid, micro_batch_size
from llm.config.schema import RunConfig
from llm.data.mixture import Mixture
from llm.data.order import Skips, batch_number, window_at
from llm.data.shards import Split

IGNORE = -100  # a target that carries no loss
PLACED_AT_ONCE = 4096  # sequences; finding the places of few costs as much as of many


class Batch(NamedTuple):
    tokens_BT: np.ndarray
    targets_BT: np.ndarray
    positions_BT: np.ndarray | None = None  # within each document, when documents are masked


class Loader:
    def __init__(self, config: RunConfig, data: Mixture, rank: int = 0, num_ranks: int = 1) -> None:
        """Ranks that work on the same sequences get the same batches."""
        grid = Grid.of(config, num_ranks)
        self._config, self._data = config, data
        self._rank, self._num_ranks = grid.data_rank(rank), grid.data
        self._seq_len = config.data.seq_len
        self._share = config.train.batch_size // grid.data
        self._micro_size = micro_batch_size(config, self._share)
        self._block_steps = max(1, PLACED_AT_ONCE // self._share)
        self._places = lru_cache(2)(self._block_places)

    def train_step(self, step: int) -> list[Batch]:
        """This rank's part of the global batch of `step`, which counts from 1."""
        block, row = divmod(step - 1, self._block_steps)
        sources, windows = (array[row] for array in self._places(block))
        ids = np.empty((self._share, self._seq_len + 1), np.int64)
        for number in set(sources.tolist()):
            own = sources == number
            ids[own] = self._data.sources[number].train.windows(windows[own] * self._seq_len, self._seq_len + 1)
        return [self._batch(ids[start : start + self._micro_size]) for start in range(0, len(ids), self._micro_size)]

    def train_steps(self, first_step: int, skips: Skips = ()) -> Generator[list[Batch], None, None]:
        """Steps without end, each read while the one before it trains."""
        with ThreadPoolExecutor(1) as pool:
            ahead = pool.submit(self.train_step, batch_number(first_step, skips))
            for step in count(first_step + 1):
                batches, ahead = ahead.result(), pool.submit(self.train_step, batch_number(step, skips))
                yield batches

    def validation(self, split: Split) -> Iterator[Batch]:
        """This rank's part of a fixed, evenly spread sample. All ranks get as many batches, padded to one shape."""
        num_windows = -(-(split.num_tokens - 1) // self._seq_len)
        num_used = min(num_windows, max(1, self._config.eval.tokens // self._seq_len // len(self._data.sources)))
        windows = np.arange(num_used) * num_windows // num_used
        padding = np.full(-num_used % (self._num_ranks * self._micro_size), num_windows)  # past the end, so empty
        for group in np.concatenate([windows, padding]).reshape(-1, self._num_ranks, self._micro_size):
            starts = group[self._rank] * self._seq_len
            batch = self._batch(split.windows(starts, self._seq_len + 1))
            batch.targets_BT[starts[:, None] + np.arange(1, self._seq_len + 1) >= split.num_tokens] = IGNORE
            yield batch

    def _block_places(self, block: int) -> tuple[np.ndarray, np.ndarray]:
        """[steps, this rank's sequences]: the source and the window of each."""
        batch_size, steps = self._config.train.batch_size, block * self._block_steps + np.arange(self._block_steps)
        positions = steps[:, None] * batch_size + self._rank * self._share + np.arange(self._share)
        sources, windows = self._data.draw(positions.ravel(), batch_size)
        for number, source in enumerate(self._data.sources):
            own, num_windows = sources == number, (source.train.num_tokens - 1) // self._seq_len
            windows[own] = window_at(windows[own], num_windows, self._config.seed + number)
        return sources.reshape(positions.shape), windows.reshape(positions.shape)

    def _batch(self, ids: np.ndarray) -> Batch:
        tokens, targets = ids[:, :-1].copy(), ids[:, 1:].copy()
        if not self._config.data.mask_documents:
            return Batch(tokens, targets)
        columns, starts = np.arange(self._seq_len), np.zeros_like(tokens)
        starts[:, 1:] = (tokens[:, :-1] == self._data.tokenizer.eos_id) * columns[1:]
        return Batch(tokens, targets, columns - np.maximum.accumulate(starts, axis=1))
