"""Training a byte-level BPE with Llama 4's split pattern."""

from collections.abc import Iterator

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.prep.passages import passages
from llm.prep.sources import Corpus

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
_IMAGE_MARKERS = ("image_start", "image_end", "tile_x_separator", "tile_y_separator", "image", "patch")
SPECIAL_TOKENS = [BOS, EOS, PAD, *(f"<|{name}|>" for name in _IMAGE_MARKERS)]
MIN_VOCAB, MAX_VOCAB = 256 + len(SPECIAL_TOKENS), 1 << 21
SAMPLE_BYTES, MAX_SAMPLE_BYTES = 200_000_000, 2**31 - 1  # the trainer counts pairs in 32 bits


def train_bpe(corpus: Corpus, vocab_size: int, sample_bytes: int = SAMPLE_BYTES) -> Tokenizer:
    """Learn up to `vocab_size` ids, special tokens included; fewer if the text runs out of pairs to merge."""
    if not MIN_VOCAB <= vocab_size <= MAX_VOCAB:
        raise UserError(
            f"--vocab-size {vocab_size} must be from {MIN_VOCAB} (the bytes and the special tokens) to {MAX_VOCAB:,}."
        )
    if not 0 < sample_bytes <= MAX_SAMPLE_BYTES:
        raise UserError(f"--sample-bytes must be from 1 to {MAX_SAMPLE_BYTES:,}.")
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
    texts = list(sample(corpus, sample_bytes))  # a broken file stops the job here, before any training
    if not texts:
        raise UserError("The input holds no text.")
    backend.train_from_iterator(texts, trainer)
    backend.add_special_tokens(SPECIAL_TOKENS)
    backend.post_processor = processors.TemplateProcessing(
        single=f"{BOS} $A", pair=f"{BOS} $A {BOS}:1 $B:1", special_tokens=[(BOS, backend.token_to_id(BOS))]
    )
    return Tokenizer(backend, eos=EOS, bos=BOS, pad=PAD)


def sample(corpus: Corpus, num_bytes: int) -> Iterator[str]:
    """At most `num_bytes` of text from the starts of all files, each in proportion to its size."""
    sizes = [path.stat().st_size for path in corpus.files]
    size_left = sum(sizes)
    for path, size in zip(corpus.files, sizes, strict=True):
        quota = num_bytes * size // max(size_left, 1)
        size_left -= size
        for passage in (passage for document in corpus.read(path) for passage in passages(document, 0)):
            taken = passage.encode()[:quota]
            quota, num_bytes = quota - len(taken), num_bytes - len(taken)
            yield taken.decode(errors="ignore")
            if quota == 0:
                break
