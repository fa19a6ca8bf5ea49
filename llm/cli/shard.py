from __future__ import annotations

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from llm.cli.common import Inputs, Json, Separator, SkipBad, TextField, show
from llm.cli.inspect import describe_shards
from llm.errors import UserError

if TYPE_CHECKING:
    from llm.prep.sources import Corpus


def command(
    inputs: Inputs,
    tokenizer: Annotated[str, typer.Option(help="A tokenizer's folder or Hub name, or any MODEL.")],
    out: Annotated[Path, typer.Option(help="A new folder. The same command continues it.")],
    val_fraction: Annotated[float | None, typer.Option(help="The share to hold out. [default: 0.01]")] = None,
    val: Annotated[list[str] | None, typer.Option(metavar="INPUT", help="Your own validation text instead.")] = None,
    text_field: TextField = "text",
    separator: Separator = None,
    dedup: Annotated[bool, typer.Option("--dedup", help="Keep only the first of equal documents.")] = False,
    skip_bad: SkipBad = False,
    images: Annotated[bool, typer.Option(" /--no-images", help="Take only the text of records with images.")] = True,
    id_bytes: Annotated[
        int | None, typer.Option(metavar="2|4", help="Of token files without a header. [default: by the vocabulary]")
    ] = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Cores to use on each machine. [default: all]")] = None,
    as_json: Json = False,
) -> None:
    """Tokenize a corpus into training and validation shards. Under torchrun or srun, the ranks share the work."""
    from llm.prep.encode import fast_backend, find_tokenizer

    if val and val_fraction is not None:
        raise UserError("--val and --val-fraction each choose the validation text. Keep one.")
    if id_bytes not in (None, 2, 4):
        raise UserError("--id-bytes must be 2 or 4.")
    _check_val_glob(inputs)
    loaded = find_tokenizer(_tokenizer_of(tokenizer))
    with ThreadPoolExecutor(1) as beside:  # the imports and the fingerprint take as long as this
        beside.submit(fast_backend, loaded)
        from rich.console import Console

        from llm.prep.shard import write_shards
        from llm.prep.sources import Corpus
        from llm.prep.token_files import TokenSource, Vocabulary

        _ = loaded.fingerprint
    vocabulary = Vocabulary(loaded.vocab_size, (*loaded.opening, loaded.eos_id), id_bytes)
    corpus, *own = (Corpus.find(names, text_field, separator, vocabulary, images) for names in (inputs, val) if names)
    sources = [source for either in (corpus, *own) for source in either.sources]
    Corpus(sources).check_options(text_field, separator)
    raw = (source for source in sources if isinstance(source, TokenSource) and not any(source.headers))
    if id_bytes and not any(source.dtype == f"<u{id_bytes}" for source in raw):
        raise UserError("--id-bytes is for token files that do not tell their width, and the input has none.")
    corpus, held_out = _own_split(corpus, own[0] if own else None, val_fraction)
    rank = os.environ.get("RANK", os.environ.get("SLURM_PROCID"))
    with Console(stderr=True, quiet=rank not in (None, "0")).status("Sharding") as status:
        options = {"dedup": dedup, "skip_bad": skip_bad, "together": rank is not None}
        shards = write_shards(
            corpus, loaded, out, held_out, workers=workers, on_progress=lambda x: status.update(f"{x:.0%}"), **options
        )
    if rank in (None, "0"):
        show(describe_shards(shards), as_json)


def _tokenizer_of(name: str) -> str:
    """A run, a checkpoint or a set of shards stands for the tokenizer in it."""
    from llm.data.tokenizer import FOLDER, MODEL_FILE
    from llm.files import MANIFEST, user_path

    if ((folder := user_path(name)) / MODEL_FILE).is_file():
        return name
    from llm.checkpoint.manifest import list_checkpoints

    folder = (list_checkpoints(folder) or [folder])[-1]
    return str(folder / FOLDER) if (folder / MANIFEST).is_file() else name


def _own_split(corpus: Corpus, given: Corpus | None, fraction: float | None) -> tuple[Corpus, Corpus | float]:
    """Token files say by their names which are for validation."""
    from llm.prep.shard import VAL_FRACTION
    from llm.prep.sources import Corpus

    val = [source for source in corpus.sources if getattr(source, "is_validation", False)]
    if len(val) in (0, len(corpus.sources)):
        return corpus, given or (VAL_FRACTION if fraction is None else fraction)
    if fraction is not None:
        raise UserError(f"{val[0]} is a validation split already. Leave it out of the input, or drop --val-fraction.")
    train = [source for source in corpus.sources if not getattr(source, "is_validation", False)]
    return Corpus(train), Corpus(list(dict.fromkeys([*val, *(given.sources if given else ())])))


def _check_val_glob(inputs: list[str]) -> None:
    """A shell expands `--val v/*` into one value and more inputs, which would put validation text into training."""
    words = [part for word in sys.argv for part in (word.split("=", 1) if word.startswith("--val=") else [word])]
    for option, following in zip(words, words[2:], strict=False):
        if option == "--val" and following in inputs and len(inputs) > 1:
            raise UserError(
                f"--val takes one INPUT, so {following} would be trained on. Quote a glob, repeat --val, "
                "or give the training input first."
            )
