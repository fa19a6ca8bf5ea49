"""Training a byte-level BPE with Llama 4's split pattern."""

from collections.abc import Iterator

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from llm.data.images import Markers
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.prep.encode import BulkEncoder
from llm.prep.passages import Cutting
from llm.prep.pictures import Illustrated
from llm.prep.records import Broken
from llm.prep.sources import Corpus, Piece
from llm.prep.token_files import Ids

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
SPLIT_PATTERN = "|".join(
    [
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)

BOS, EOS, PAD = "<|begin_of_text|>", "<|end_of_text|>", "<|finetune_right_pad|>"
# Llama 4's image markers cost six ids, and adding them later would change every shard's tokenizer.
SPECIAL_TOKENS = [BOS, EOS, PAD, *(f"<|{name}|>" for name in Markers._fields)]
MIN_VOCAB, MAX_VOCAB = 256 + len(SPECIAL_TOKENS), 1 << 21
SAMPLE_BYTES, MAX_SAMPLE_BYTES = 200_000_000, 2**31 - 1  # the trainer counts pairs in 32 bits
MIN_QUOTA, MEASURED_PASSAGES = 4096, 2000


def check_size(vocab_size: int) -> None:
    if not MIN_VOCAB <= vocab_size <= MAX_VOCAB:
        raise UserError(
            f"--vocab-size {vocab_size} must be from {MIN_VOCAB} (the bytes and the special tokens) to {MAX_VOCAB:,}."
        )


def train_bpe(texts: list[str], vocab_size: int) -> Tokenizer:
    """Learn up to `vocab_size` ids, special tokens included; fewer if the text runs out of pairs to merge."""
    check_size(vocab_size)
    backend = tokenizers.Tokenizer(models.BPE(ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(SPLIT_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size - len(SPECIAL_TOKENS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    if not any(texts):
        raise UserError("The input holds no text.")
    backend.train_from_iterator(texts, trainer)
    backend.add_special_tokens(SPECIAL_TOKENS)
    backend.post_processor = processors.TemplateProcessing(
        single=f"{BOS} $A", pair=f"{BOS} $A {BOS}:1 $B:1", special_tokens=[(BOS, backend.token_to_id(BOS))]
    )
    return Tokenizer(backend, eos=EOS, bos=BOS, pad=PAD)


def sample(corpus: Corpus, num_bytes: int, skip_bad: bool = False) -> list[str]:
    """At most `num_bytes` of text, from the start of every piece of the corpus, each in proportion to its size."""
    if not 0 < num_bytes <= MAX_SAMPLE_BYTES:
        raise UserError(f"--sample-bytes must be from 1 to {MAX_SAMPLE_BYTES:,}.")
    texts, size_left, owed = [], corpus.size, 0
    for piece in (pieces := corpus.pieces()):
        owed += piece.size
        quota = num_bytes if piece is pieces[-1] else num_bytes * owed // max(size_left, 1)
        if quota < min(MIN_QUOTA, piece.size) and piece is not pieces[-1]:  # too many pieces to open them all
            continue
        size_left, owed = size_left - owed, 0
        for passage in _passages(piece, skip_bad):
            taken = passage.encode()[:quota]
            quota, num_bytes = quota - len(taken), num_bytes - len(taken)
            texts.append(taken.decode(errors="ignore"))
            if quota == 0:
                break
    return texts


def bytes_per_token(tokenizer: Tokenizer, texts: list[str]) -> float:
    """On passages from all over the sample."""
    texts = texts[:: len(texts) // MEASURED_PASSAGES + 1]
    return sum(len(text.encode()) for text in texts) / len(BulkEncoder(tokenizer)(texts)[0])


def _passages(piece: Piece, skip_bad: bool) -> Iterator[str]:
    for document in piece.read():
        if isinstance(document, Broken) and not skip_bad:
            raise document.error()
        if isinstance(document, Illustrated):
            yield from (part for part in document.parts if isinstance(part, str))
        elif not isinstance(document, Broken | Ids):
            yield from Cutting(0).passages(document)
