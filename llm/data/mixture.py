"""The shards that a run trains on, and which source each place in the run reads.

That is a pure function of the weights, like the order within a source, and just as much a part of the format.
"""

import hashlib
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import cached_property
from pathlib import Path

import numpy as np

from llm.config.schema import DataConfig, VisionConfig
from llm.data.packing import Packing
from llm.data.shards import ShardSet, Split
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError


class Mixture:
    def __init__(self, config: DataConfig, vision: VisionConfig | None = None) -> None:
        self._vision, self._packings = vision, dict[Split, Packing]()
        self.config, self.sources = config, [ShardSet(Path(path)) for path in config.paths]
        first, *others = self.sources
        for other in others:
            ours, theirs = (source.manifest.tokenizer_fingerprint for source in (first, other))
            if ours != theirs:
                raise UserError(
                    f"{first.folder} has tokenizer {ours}, and {other.folder} {theirs}. Shard both with one."
                )
        names = [source.folder.absolute().name for source in self.sources]
        self.names = names if len(set(names)) == len(names) else [f"{n}-{name}" for n, name in enumerate(names, 1)]
        self.weights = [weight / sum(config.weights_at(1)) for weight in config.weights_at(1)]
        self.vocab_size, self.tokenizer_fingerprint = first.manifest.vocab_size, first.manifest.tokenizer_fingerprint
        self.has_validation = any(source.val.num_tokens for source in self.sources)

    def __str__(self) -> str:
        return f"data.path={self.config.path}" if self.config.path else "data.sources"

    @property
    def tokenizer(self) -> Tokenizer:
        return self.sources[0].tokenizer

    @cached_property
    def fingerprint(self) -> str:
        joined = "".join(source.fingerprint for source in self.sources)
        return hashlib.sha256(joined.encode()).hexdigest()[:16] if len(self.sources) > 1 else joined

    @cached_property
    def supply(self) -> int:
        """The tokens that a run can read, at the first weights, before any source repeats."""
        pairs = zip(self.sources, self.weights, strict=True)
        return min(round((self.packing(s.train) or s.train).num_tokens / weight) for s, weight in pairs if weight)

    @property
    def image_share(self) -> float:
        """At the first weights. It is 0 only if no source has images."""
        packings = [self.packing(source.train) for source in self.sources]
        shares = [weight * own.patch_share for weight, own in zip(self.weights, packings, strict=True) if own]
        return max(round(sum(shares), 3), 0.001) if shares else 0.0

    def packing(self, split: Split) -> Packing | None:
        """Of a split with images."""
        if split.num_images and split not in self._packings:
            if self._vision is None:
                raise UserError(f"{split.folder} holds images, which need model.vision. Or shard it with --no-images.")
            self._packings[split] = Packing(split, self._vision, self.tokenizer)
        return self._packings.get(split)

    def num_sequences(self, split: Split, seq_len: int) -> int:
        packing = self.packing(split)
        return len(packing.bounds(seq_len)) - 1 if packing else (split.num_tokens - 1) // seq_len

    def check_length(self, seq_len: int) -> None:
        for source in self.sources:
            self.num_sequences(source.val, seq_len)
            if not self.num_sequences(source.train, seq_len):
                raise UserError(
                    f"{source.folder} has {source.train.num_tokens} training tokens, too few for one sequence of "
                    f"data.seq_len={seq_len}. Lower it, or add text."
                )

    def draw(self, positions: np.ndarray, batch_size: int) -> tuple[np.ndarray, np.ndarray]:
        """For each position in the run: its source, and how many sequences that source has given before."""
        sources, ranks = np.zeros_like(positions), positions.copy()
        if len(self.sources) == 1:
            return sources, ranks
        for first, weights, given in self._stages(batch_size):
            if (inside := positions >= first).any():  # later stages write over this
                before, after = (_counts(positions[inside].astype(object) - first + n, weights) for n in (0, 1))
                sources[inside] = chosen = (after - before).argmax(0)
                ranks[inside] = given[chosen] + before[chosen, np.arange(len(chosen))]
        return sources, ranks

    def passes(self, steps: int, batch_size: int, seq_len: int) -> dict[str, float]:
        end = steps * batch_size
        *_, (first, weights, given) = (stage for stage in self._stages(batch_size) if stage[0] <= end)
        counts = given + _counts(np.array([end - first], object), weights)[:, 0]
        rows = zip(self.names, counts.tolist(), self.sources, strict=True)
        return {name: count / self.num_sequences(source.train, seq_len) for name, count, source in rows}

    def _stages(self, batch_size: int) -> Iterator[tuple[int, list[int], np.ndarray]]:
        """Each stage's first position, its weights, and what each source has given until then."""
        first, weights, given = 0, _whole_numbers(self.config.weights_at(1)), np.zeros(len(self.sources), np.int64)
        yield first, weights, given
        for stage in self.config.stages:
            start = (stage.from_step - 1) * batch_size
            given = given + _counts(np.array([start - first], object), weights)[:, 0]
            first, weights = start, _whole_numbers(stage.weights)
            yield first, weights, given


def _whole_numbers(weights: Sequence[float]) -> list[int]:
    fractions = [Fraction(repr(weight)) for weight in weights]
    return [int(fraction * math.lcm(*(f.denominator for f in fractions))) for fraction in fractions]


def _counts(lengths: np.ndarray, weights: list[int]) -> np.ndarray:
    """[sources, lengths]. Heaviest first, each takes its rounded share of what is left, in exact arithmetic."""
    counts, rest = np.zeros((len(weights), len(lengths)), np.int64), sum(weights)
    for source in sorted(np.flatnonzero(np.array(weights, object)), key=lambda source: -weights[source]):
        counts[source] = taken = (2 * lengths * weights[source] + rest) // (2 * rest)
        lengths, rest = lengths - taken, rest - weights[source]
    return counts
