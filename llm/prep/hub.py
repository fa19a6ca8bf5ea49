"""A source of the `datasets` library, streamed."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from llm.errors import UserError
from llm.prep.download import cause
from llm.prep.inputs import PIECE_BYTES
from llm.prep.records import Options, Record, Share, from_record, wanted_columns

PREFIX = "hf:"


@dataclass(frozen=True)
class HubSource:
    name: str  # hf:NAME[:CONFIG[:SPLIT]]
    options: Options
    num_pieces: int
    stamp: str  # changes with the data set's files

    @classmethod
    def find(cls, name: str, options: Options) -> "HubSource":
        dataset, stamp = _open(name)
        return cls(name, options, dataset.num_shards, stamp)

    def __str__(self) -> str:
        return self.name

    @property
    def size(self) -> int:
        """A guess."""
        return self.num_pieces * PIECE_BYTES

    def read(self, share: Share) -> Iterator[Record]:
        dataset = _open(self.name)[0].shard(share.of, share.number)
        if columns := wanted_columns(dataset.column_names or (), self.options):
            dataset = dataset.select_columns(columns).decode(False)
        place, number = f"{self.name}, file {share.number + 1}, record {{}}".format, 0
        try:
            for number, record in enumerate(dataset, 1):
                yield from_record(record, self.options, partial(place, number))
        except Exception as error:  # each of its readers raises kinds of its own
            raise UserError(f"{place(number + 1)} cannot be read: {error}") from None


@cache
def _open(name: str) -> tuple[Any, str]:
    import datasets

    datasets.disable_progress_bars()
    path, config, split, *_ = [*name.removeprefix(PREFIX).split(":", 2), "", ""]
    try:
        builder = datasets.load_dataset_builder(path, config or None)
        return builder.as_streaming_dataset(split or "train"), f"{builder.config_id} {builder.hash}"
    except Exception as error:
        raise UserError(f"{name} cannot be opened: {cause(error)}. Write it as hf:NAME[:CONFIG[:SPLIT]].") from None
