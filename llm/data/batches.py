"""From a step's number to one rank's micro-batches.

The token stream is cut into windows of `seq_len` inputs; a window's targets are the same tokens, one further on.
"""

from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from itertools import count
from typing import NamedTuple

import numpy as np

from llm.config.layout import Grid, micro_batch_size
from llm.config.schema import RunConfig
from llm.data.mixture import Mixture
from llm.data.order import Skips, batch_number, window_at
from llm.data.packing import PADDING, Pictures
from llm.data.shards import Split
from llm.machine import own_cores

IGNORE = -100  # a target that carries no loss
MAX_DECODERS = 16  # threads, for images
PLACED_AT_ONCE = 4096  # sequences; finding the places of few costs as much as of many


class Batch(NamedTuple):
    tokens_BT: np.ndarray
    targets_BT: np.ndarray
    positions_BT: np.ndarray | None = None  # within each document, when documents are masked
    # For a model with vision: the tiles of all images, and the places in `tokens_BT.flat` that their vectors take.
    tiles_N3SS: np.ndarray | None = None
    patch_places: np.ndarray | None = None


def with_blank_images(batch: Batch, config: RunConfig, share: float) -> Batch:
    """For trials without data: this share of the tokens become patches, if the run has images."""
    if not ((vision := config.model.vision) and config.data.image_share):
        return batch
    count = int(share * batch.tokens_BT.size) // vision.tokens_per_tile
    tiles = np.zeros((count, 3, vision.tile_size, vision.tile_size), np.uint8)
    return batch._replace(tiles_N3SS=tiles, patch_places=np.arange(count * vision.tokens_per_tile))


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
        self._has_images = any(split.num_images for source in data.sources for split in source.splits.values())
        self._decoders = ThreadPoolExecutor(min(MAX_DECODERS, max(1, own_cores() // 2)))

    def train_step(self, step: int) -> list[Batch]:
        """This rank's part of the global batch of `step`, which counts from 1."""
        block, row = divmod(step - 1, self._block_steps)
        sources, windows = (array[row] for array in self._places(block))
        ids, pictures = np.empty((self._share, self._seq_len + 1), np.int64), dict[int, Pictures]()
        for number in set(sources.tolist()):
            rows = np.flatnonzero(sources == number)
            ids[rows], own = self._read(self._data.sources[number].train, windows[rows])
            pictures.update(zip(rows.tolist(), own, strict=False))
        parts = (range(len(ids))[start : start + self._micro_size] for start in range(0, len(ids), self._micro_size))
        return [self._batch(ids[rows.start : rows.stop], list(map(pictures.get, rows))) for rows in parts]

    def train_steps(self, first_step: int, skips: Skips = ()) -> Generator[list[Batch], None, None]:
        """Steps without end, each read while the one before it trains."""
        with ThreadPoolExecutor(1) as pool:
            ahead = pool.submit(self.train_step, batch_number(first_step, skips))
            for step in count(first_step + 1):
                batches, ahead = ahead.result(), pool.submit(self.train_step, batch_number(step, skips))
                yield batches

    def validation(self, split: Split) -> Iterator[Batch]:
        """This rank's part of a fixed, evenly spread sample. All ranks get as many batches, padded to one shape."""
        num_windows = self._data.num_sequences(split, self._seq_len)
        if not split.num_images and (split.num_tokens - 1) % self._seq_len:
            num_windows += 1  # for the rest of the text
        num_used = min(num_windows, max(1, self._config.eval.tokens // self._seq_len // len(self._data.sources)))
        windows = np.arange(num_used) * num_windows // num_used
        padding = np.full(-num_used % (self._num_ranks * self._micro_size), PADDING)
        for group in np.concatenate([windows, padding]).reshape(-1, self._num_ranks, self._micro_size):
            ids, own = np.full((self._micro_size, self._seq_len + 1), PADDING), group[self._rank]
            ids[own != PADDING], pictures = self._read(split, own[own != PADDING])
            if not split.num_images:
                ids[own[:, None] * self._seq_len + np.arange(self._seq_len + 1) >= split.num_tokens] = PADDING
            yield self._batch(ids, pictures)

    def _read(self, split: Split, windows: np.ndarray) -> tuple[np.ndarray, list[Pictures]]:
        if not (len(windows) and (packing := self._data.packing(split))):
            return split.windows(windows * self._seq_len, self._seq_len + 1), []
        rows = list(self._decoders.map(partial(packing.read, seq_len=self._seq_len), windows.tolist()))
        return np.stack([ids for ids, _ in rows]), [pictures for _, pictures in rows]

    def _block_places(self, block: int) -> tuple[np.ndarray, np.ndarray]:
        """[steps, this rank's sequences]: the source and the window of each."""
        batch_size, steps = self._config.train.batch_size, block * self._block_steps + np.arange(self._block_steps)
        positions = steps[:, None] * batch_size + self._rank * self._share + np.arange(self._share)
        sources, windows = self._data.draw(positions.ravel(), batch_size)
        for number, source in enumerate(self._data.sources):
            own, num_windows = sources == number, self._data.num_sequences(source.train, self._seq_len)
            windows[own] = window_at(windows[own], num_windows, self._config.seed + number)
        return sources.reshape(positions.shape), windows.reshape(positions.shape)

    def _batch(self, ids: np.ndarray, pictures: Sequence[Pictures | None]) -> Batch:
        batch = Batch(ids[:, :-1].copy(), ids[:, 1:].copy())
        if (ids[:, -1] == PADDING).any():
            batch.tokens_BT[batch.tokens_BT == PADDING] = 0
            batch.targets_BT[batch.targets_BT == PADDING] = IGNORE
        if self._config.data.mask_documents:
            columns, starts = np.arange(self._seq_len), np.zeros_like(batch.tokens_BT)
            starts[:, 1:] = (ids[:, :-2] == self._data.tokenizer.eos_id) * columns[1:]
            batch = batch._replace(positions_BT=columns - np.maximum.accumulate(starts, axis=1))
        if not ((vision := self._config.model.vision) and self._has_images):
            return batch
        tiles, places = [np.empty((0, 3, vision.tile_size, vision.tile_size), np.uint8)], [np.empty(0, np.int64)]
        for row, own in enumerate(pictures):
            if own:
                batch.targets_BT[row, own.columns[own.columns > 0] - 1] = IGNORE
                tiles += own.tiles
                places.append(row * self._seq_len + own.patch_columns)
        return batch._replace(tiles_N3SS=np.concatenate(tiles), patch_places=np.concatenate(places))
