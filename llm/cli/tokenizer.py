from pathlib import Path
from typing import Annotated

import typer

from llm.cli.common import Inputs, Json, Separator, SkipBad, TextField, one_process, show, size
from llm.errors import UserError


def command(
    inputs: Inputs,
    vocab_size: Annotated[int, typer.Option(parser=size, metavar="N", help="Ids in all, special tokens included.")],
    out: Annotated[Path, typer.Option(help="A new folder.")],
    text_field: TextField = "text",
    separator: Separator = None,
    skip_bad: SkipBad = False,
    sample_bytes: Annotated[
        int | None, typer.Option(parser=size, metavar="N", help="The most text to learn from. [default: 200M]")
    ] = None,
    as_json: Json = False,
) -> None:
    """Train a byte-level BPE tokenizer."""
    from llm.data.tokenizer import MODEL_FILE
    from llm.files import new_folder
    from llm.prep.bpe import SAMPLE_BYTES, bytes_per_token, check_size, sample, train_bpe
    from llm.prep.sources import Corpus

    one_process("tokenizer")
    check_size(vocab_size)
    corpus = Corpus.find(inputs, text_field, separator)
    corpus.check_options(text_field, separator)
    with new_folder(out, last=MODEL_FILE) as folder:
        texts = sample(corpus, SAMPLE_BYTES if sample_bytes is None else sample_bytes, skip_bad)
        tokenizer = train_bpe(texts, vocab_size)
        if tokenizer.vocab_size < vocab_size:
            raise UserError(
                f"The text yields only {tokenizer.vocab_size} ids, not --vocab-size {vocab_size}. "
                f"Add text, or pass --vocab-size {tokenizer.vocab_size} or less."
            )
        tokenizer.save(folder)
    result = {"out": str(out), "vocab_size": tokenizer.vocab_size, "fingerprint": tokenizer.fingerprint}
    show(result | {"bytes_per_token": bytes_per_token(tokenizer, texts)}, as_json)
