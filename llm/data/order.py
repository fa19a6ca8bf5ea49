"""The order of the samples: a pure function of the seed and the position in the run, in constant memory.

A checkpoint records only its step and any skips, so this order is part of its format and must never change.
"""

from collections.abc import Sequence

import numpy as np

ROUNDS = 6

# In the order of the rollbacks that made them: from this step on, read the batch that lies this many further on.
Skips = Sequence[tuple[int, int]]


def batch_number(step: int, skips: Skips) -> int:
    return step + next((ahead for first_step, ahead in reversed(skips) if first_step <= step), 0)


def window_at(positions: np.ndarray, num_windows: int, seed: int) -> np.ndarray:
    """The window read at each position of a run. Every pass visits each window once, in an order of its own."""
    passes, index = np.divmod(positions.astype(np.uint64), np.uint64(num_windows))
    keys = _mix(_mix(np.full_like(passes, seed % 2**64)) + passes)
    half_bits = max(1, ((num_windows - 1).bit_length() + 1) // 2)
    # The cipher permutes a power of four. Repeating it until the result is in range permutes the windows alone.
    pending = np.ones(len(index), bool)
    while pending.any():
        index[pending] = _feistel(index[pending], keys[pending], half_bits)
        pending = index >= num_windows
    return index.astype(np.int64)


def _feistel(values: np.ndarray, keys: np.ndarray, half_bits: int) -> np.ndarray:
    shift, mask = np.uint64(half_bits), np.uint64((1 << half_bits) - 1)
    left, right = values >> shift, values & mask
    for _ in range(ROUNDS):
        keys = _mix(keys)
        left, right = right, left ^ (_mix(right ^ keys) & mask)
    return (left << shift) | right


def _mix(values: np.ndarray) -> np.ndarray:
    """The SplitMix64 hash."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
