"""Finding the documents that equal an earlier one, in time that grows with their number and in bounded memory."""

import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from llm.files import flush

BUCKET_DOCUMENTS = 1 << 22
ENTRY = np.dtype([("hash", "<u8"), ("more_hash", "<u8"), ("number", "<i8")])


def mark_duplicates(indexes: Iterable[np.ndarray], most: int, path: Path) -> None:
    """Write a byte for each document in the parts, of which there are at `most`: 1 if it is a repeat."""
    buckets = [path.with_suffix(".buckets") / str(number) for number in range(most // BUCKET_DOCUMENTS + 1)]
    shutil.rmtree(buckets[0].parent, ignore_errors=True)
    buckets[0].parent.mkdir()
    count, waiting, num_written = 0, [], 0
    for index in indexes:
        waiting.append(_entries(index, count))
        count += len(waiting[-1])
        if count - num_written >= BUCKET_DOCUMENTS:
            _distribute(waiting, buckets)
            waiting, num_written = [], count
    _distribute([*waiting, np.empty(0, ENTRY)], buckets)
    partial = path.with_suffix(".partial")
    marks = np.memmap(partial, np.uint8, "w+", shape=max(count, 1))
    for bucket in buckets:
        entries = np.fromfile(bucket, ENTRY)
        marks[_repeats(entries)] = 1
        bucket.unlink()
    marks.flush()
    flush(partial)
    partial.replace(path)


def _entries(index: np.ndarray, first: int) -> np.ndarray:
    """A document of several passages gets the sum of their hashes, each times an odd number for its place."""
    starts = np.flatnonzero(index["opens"])
    places = np.arange(len(index)) - np.repeat(starts, np.diff(starts, append=len(index)))
    entries = np.empty(len(starts), ENTRY)
    for field in ("hash", "more_hash"):
        entries[field] = np.add.reduceat(index[field] * (2 * places + 1).astype(np.uint64), starts)
    entries["number"] = first + np.arange(len(starts))
    return entries


def _distribute(waiting: list[np.ndarray], buckets: list[Path]) -> None:
    entries = np.concatenate(waiting)
    homes = (entries["more_hash"] % np.uint64(len(buckets))).astype(np.intp)
    groups = np.split(entries[homes.argsort(kind="stable")], np.bincount(homes, minlength=len(buckets)).cumsum()[:-1])
    for bucket, group in zip(buckets, groups, strict=True):
        with bucket.open("ab") as file:
            file.write(group.tobytes())


def _repeats(entries: np.ndarray) -> np.ndarray:
    """The sort is stable, so the first of each kind stays."""
    entries = entries[np.lexsort((entries["more_hash"], entries["hash"]))]
    same = (entries["hash"][1:] == entries["hash"][:-1]) & (entries["more_hash"][1:] == entries["more_hash"][:-1])
    return entries["number"][1:][same]
