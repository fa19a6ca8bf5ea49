import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from llm.cli.common import Inputs, Json, TextField, one_process, show
from llm.cli.inspect import describe_shards
from llm.errors import UserError


def command(
    inputs: Inputs,
    tokenizer: Annotated[str, typer.Option(help="A tokenizer's folder, or its Hub name.")],
    out: Annotated[Path, typer.Option(help="A new folder.")],
    val_fraction: Annotated[float | None, typer.Option(help="The share to hold out. [default: 0.01]")] = None,
    val: Annotated[list[str] | None, typer.Option(metavar="INPUT", help="Your own validation text instead.")] = None,
    text_field: TextField = "text",
    workers: Annotated[int | None, typer.Option(min=1, help="Threads that encode. [default: all cores]")] = None,
    as_json: Json = False,
) -> None:
    """Tokenize a corpus into training and validation shards."""
    from rich.console import Console

    from llm.prep.encode import find_tokenizer
    from llm.prep.shard import VAL_FRACTION, write_shards
    from llm.prep.sources import Corpus

    one_process("shard")
    if val and val_fraction is not None:
        raise UserError("--val and --val-fraction each choose the validation text. Keep one.")
    _check_val_glob(inputs)
    if workers:
        os.environ["RAYON_NUM_THREADS"] = os.environ["FASTOKENS_BPE_THREADS"] = str(workers)
    corpus = Corpus.find(inputs, text_field)
    held_out = Corpus.find(val, text_field) if val else VAL_FRACTION if val_fraction is None else val_fraction
    with Console(stderr=True).status("Sharding") as status:
        shards = write_shards(
            corpus, find_tokenizer(tokenizer), out, held_out, on_progress=lambda n: status.update(f"{n:,} tokens")
        )
    show(describe_shards(shards), as_json)


def _check_val_glob(inputs: list[str]) -> None:
    """A shell expands `--val v/*` into one value and more inputs, which would put validation text into training."""
    for option, following in zip(sys.argv, sys.argv[2:], strict=False):
        if option == "--val" and following in inputs and len(inputs) > 1:
            raise UserError(
                f"--val takes one INPUT, so {following} would be trained on. Quote a glob, repeat --val, "
                "or give the training input first."
            )
