import contextlib
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from llm.cli.common import Json, Model, one_process, show, size


def command(
    model: Model,
    prompt: Annotated[
        str | None, typer.Argument(help="The text to continue. [default: ask on a terminal, else start a document]")
    ] = None,
    image: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Goes before the prompt, or at its <image>. May be repeated."),
    ] = None,
    max_tokens: Annotated[int, typer.Option(parser=size, metavar="N", help="The most new tokens.")] = 200,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy. [default: 0.8]")] = None,
    top_k: Annotated[int | None, typer.Option(help="Sample among the K likeliest tokens.")] = None,
    top_p: Annotated[float, typer.Option(help="Sample among the likeliest tokens that together reach P.")] = 1.0,
    beams: Annotated[int, typer.Option(help="Search with this many beams instead of sampling.")] = 1,
    stop: Annotated[list[str] | None, typer.Option(help="End before this text; \\n works. May be repeated.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="fp32|bf16", help="[default: bf16 on a GPU or when quantized, else fp32]")
    ] = None,
    quantize: Annotated[str | None, typer.Option(metavar="int8|int4", help="Shrink the weights as they load.")] = None,
    compile: Annotated[
        bool | None, typer.Option("--compile/--no-compile", help="Compile the decoding step. [default: if it pays]")
    ] = None,
    as_json: Json = False,
) -> None:
    """Stream new text from a model."""
    import llm
    from llm.infer.sampling import Sampling

    one_process("generate")
    options: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p}
    options |= {"seed": seed, "beams": beams, "stop": [text.replace("\\n", "\n") for text in stop or []]}
    Sampling(**options)  # refuse a bad value before the wait for the model
    lm = llm.load(model, dtype, quantize=quantize, compile=compile)
    if as_json:
        start = time.perf_counter()
        tokens = list(lm.tokens([prompt or ""], [image or ()], **options))
        ids = [token.id for token in tokens if token.id is not None]
        speed = len(ids) / (time.perf_counter() - start)
        show({"text": "".join(token.text for token in tokens), "token_ids": ids, "tokens_per_s": speed}, as_json)
    elif prompt is None and not image and sys.stdin.isatty() and sys.stdout.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing and a history)
        print("Type a text to continue. Ctrl-C ends an answer, and Ctrl-D leaves.", file=sys.stderr)
        while (line := _ask()) is not None:
            with contextlib.suppress(KeyboardInterrupt):
                _print(lm.stream(line, **options))
    else:
        _print(lm.stream(prompt or "", image or (), **options))


def _ask() -> str | None:
    try:
        return input("> ")
    except (EOFError, KeyboardInterrupt):
        print()
        return None


def _print(pieces: Iterable[str]) -> None:
    try:
        for text in pieces:
            print(text, end="", flush=True)
    finally:
        print()
