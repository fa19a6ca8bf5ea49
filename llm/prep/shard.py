"""From a corpus to shards: read, assign to a split, encode in batches, write."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from llm.data import tokenizer as tokenizer_files
from llm.data.shards import SPLITS, ShardManifest, ShardSet
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.files import MANIFEST, new_folder, write_json
from llm.prep.encode import BulkEncoder
from llm.prep.sources import Corpus
from llm.prep.split import SplitRule, choose_rule, content_hash
from llm.prep.writer import SHARD_TOKENS, SplitWriter, token_dtype

VAL_FRACTION = 0.01
BATCH_CHARS = 1 << 22


class Piece(NamedTuple):
    text: str
    split: str
    opens: bool  # it starts a stored document


def write_shards(
    corpus: Corpus,
    tokenizer: Tokenizer,
    out: Path,
    val: Corpus | float = VAL_FRACTION,
    shard_tokens: int = SHARD_TOKENS,
    on_progress: Callable[[int], None] = lambda num_tokens: None,
) -> ShardSet:
    """`val` is the user's own validation corpus, or the fraction of `corpus` to hold out."""
    skipped: Counter[str] = Counter()
    pieces = _given_split(corpus, val, skipped) if isinstance(val, Corpus) else _content_split(corpus, val, skipped)
    with new_folder(out, last=MANIFEST) as folder:
        writers = {split: SplitWriter(folder, split, tokenizer, shard_tokens) for split in SPLITS}
        encode, num_tokens = BulkEncoder(tokenizer), 0
        for batch in _batches(pieces):
            encoded = encode([piece.text for piece in batch])
            for piece, ids in zip(batch, encoded, strict=True):
                if piece.opens:
                    writers[piece.split].end_document()
                writers[piece.split].add(ids)
            for writer in writers.values():
                writer.flush()
            num_tokens += sum(map(len, encoded))
            on_progress(num_tokens)
        splits = {split: writer.finish() for split, writer in writers.items()}
        if not splits["train"]:
            raise UserError(f"The input holds no text{' that --val does not' if skipped['in validation'] else ''}.")
        if isinstance(val, Corpus) and not splits["val"]:
            raise UserError("--val holds no text.")
        tokenizer.save(folder / tokenizer_files.FOLDER)
        manifest = ShardManifest(
            tokenizer_fingerprint=tokenizer.fingerprint,
            vocab_size=tokenizer.vocab_size,
            dtype=token_dtype(tokenizer.vocab_size).str,  # type: ignore[arg-type]
            splits=splits,
            skipped=+skipped,
        )
        write_json(folder / MANIFEST, manifest.model_dump())
    return ShardSet(out)


def _content_split(corpus: Corpus, fraction: float, skipped: Counter[str]) -> Iterator[Piece]:
    if not 0 <= fraction < 1:
        raise UserError(f"--val-fraction {fraction} must be at least 0 and below 1.")
    rule = choose_rule(corpus, fraction)
    return _pieces(corpus, rule, lambda unit: "val" if rule.holds_out(unit) else "train", skipped)


def _given_split(corpus: Corpus, val: Corpus, skipped: Counter[str]) -> Iterator[Piece]:
    val_files = {path.resolve() for path in val.files}
    if both := [path for path in corpus.files if path.resolve() in val_files]:
        raise UserError(f"{both[0]} is in both the input and --val. Leave it out of the input.")
    held_out: set[int] = set()

    def to_val(unit: str) -> str:
        held_out.add(content_hash(unit))
        return "val"

    def to_train(unit: str) -> str | None:
        return None if content_hash(unit) in held_out else "train"

    yield from _pieces(val, SplitRule(0), to_val, skipped)
    yield from _pieces(corpus, SplitRule(0), to_train, skipped)


def _pieces(
    corpus: Corpus, rule: SplitRule, assign: Callable[[str], str | None], skipped: Counter[str]
) -> Iterator[Piece]:
    """Neighbouring passages of a document stay one document for as long as they go to the same split."""
    for document in corpus.documents():
        previous, empty = None, True
        for unit in rule.units(document):
            if split := assign(unit):
                yield Piece(unit, split, opens=split != previous)
            else:
                skipped["in validation"] += 1
            previous, empty = split, False
        skipped["empty"] += empty


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text) + 64  # so that a batch of tiny documents is bounded too
        if size >= BATCH_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
