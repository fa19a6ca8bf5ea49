"""Sequences from shards with images. A stored image is one id, and takes as many places as the model's tiles need.

Documents are packed in their order. One that fits into a sequence is never divided, and a longer one never inside an
image. Like the sample order, this is part of the checkpoints' format.
"""

from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from llm.config.schema import VisionConfig
from llm.data import images
from llm.data.shards import Split
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError

PADDING = -1


class Pictures(NamedTuple):
    """Those of one sequence."""

    columns: np.ndarray  # of all their ids
    patch_columns: np.ndarray
    tiles: list[np.ndarray]


class Packing:
    def __init__(self, split: Split, vision: VisionConfig, tokenizer: Tokenizer) -> None:
        self._split, self._vision, self._patch = split, vision, images.markers(tokenizer).patch
        self._grid = lru_cache(1 << 16)(lambda height, width: images.tile_grid((height, width), vision))
        self._ids = lru_cache(None)(lambda grid: np.array(images.image_ids(grid, vision, tokenizer)))
        self.bounds = lru_cache(1)(self._bounds)

    @cached_property
    def image_tokens(self) -> int:
        return sum(int(self._lengths(pictures).sum()) for _, _, pictures in self._split.layouts())

    @property
    def num_tokens(self) -> int:
        return self._split.num_tokens - self._split.num_images + self.image_tokens

    @property
    def patch_share(self) -> float:
        """Counting three markers for each image."""
        return (self.image_tokens - 3 * self._split.num_images) / self.num_tokens

    def read(self, number: int, seq_len: int) -> tuple[np.ndarray, Pictures]:
        """`seq_len` ids and one more, with padding at the end."""
        start, stop = self.bounds(seq_len)[number : number + 2].tolist()
        stored, ids = self._split.tokens(start, stop), np.full(seq_len + 1, PADDING)
        is_image, tiles, taken, column = np.zeros(seq_len + 1, bool), [], 0, 0
        for offset, name, data in self._split.images(start, stop):
            image, text = images.open_image(data, name), stored[taken : offset - start]
            layout, first = self._ids(self._grid(image.height, image.width)), column + len(text)
            ids[column:first], column, taken = text, first + len(layout), offset - start + 1
            ids[first:column], is_image[first:column] = layout, True
            tiles.append(images.tiles(image, self._vision))
        ids[column : column + len(stored) - taken] = stored[taken:]
        return ids, Pictures(np.flatnonzero(is_image), np.flatnonzero(is_image & (ids == self._patch)), tiles)

    def _lengths(self, pictures: np.ndarray) -> np.ndarray:
        sizes, places = np.unique(pictures["height"].astype(np.int64) << 32 | pictures["width"], return_inverse=True)
        return np.array([len(self._ids(self._grid(*divmod(size, 1 << 32)))) for size in sizes.tolist()], int)[places]

    def _bounds(self, seq_len: int) -> np.ndarray:
        """The stored offset at which each sequence starts, and the end of the last."""
        bounds = [np.zeros(1, np.int64)]
        for first, edges, pictures in self._split.layouts():
            lengths, offsets = self._lengths(pictures), pictures["offset"].astype(np.int64)
            if lengths.max(initial=0) >= seq_len:
                raise UserError(
                    f"An image in {self._split.folder} takes {lengths.max()} tokens, and data.seq_len={seq_len} must "
                    "be more. Raise it, or lower model.vision.max_tiles."
                )
            added = np.concatenate([[0], (lengths - 1).cumsum()])
            starts, ends = offsets + added[:-1], offsets + added[1:] + 1
            stops = _stops(edges + added[offsets.searchsorted(edges)], starts, ends, seq_len)
            bounds.append(first + stops - added[ends.searchsorted(stops, "right")])
        return np.concatenate(bounds)


def _stops(edges: np.ndarray, image_starts: np.ndarray, image_ends: np.ndarray, seq_len: int) -> np.ndarray:
    """Where each sequence of a shard ends, counting every place of the images."""
    stops, start = [], 0
    while (stop := start + seq_len) < edges[-1]:
        done, image = edges.searchsorted(stop, "right"), image_ends.searchsorted(stop, "right")
        if done and edges[done - 1] > start and edges[done] - edges[done - 1] <= seq_len:
            stop = edges[done - 1]
        elif image < len(image_starts):
            stop = min(stop, image_starts[image])
        stops.append(start := stop)
    return np.array([*stops, edges[-1]], np.int64)
