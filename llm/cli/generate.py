import time
from typing import Annotated

import typer

from llm.cli.common import Json, Model, show, size


def command(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="The text to continue. [default: start a new document]")] = "",
    max_tokens: Annotated[int, typer.Option(parser=size, metavar="N", help="The most new tokens.")] = 200,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.8,
    top_k: Annotated[int | None, typer.Option(help="Sample among the K likeliest tokens.")] = None,
    top_p: Annotated[float, typer.Option(help="Sample among the likeliest tokens that together reach P.")] = 1.0,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    dtype: Annotated[str | None, typer.Option(metavar="fp32|bf16", help="[default: bf16 on a GPU, else fp32]")] = None,
    as_json: Json = False,
) -> None:
    """Stream new text from a trained model."""
    import llm

    lm = llm.load(model, dtype)
    start = time.perf_counter()
    stream = lm.stream_ids(prompt, max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
    if as_json:
        ids = list(stream)
        speed = len(ids) / (time.perf_counter() - start)
        show({"text": lm.tokenizer.decode(ids), "token_ids": ids, "tokens_per_s": speed}, as_json)
        return
    for text in lm.tokenizer.decode_stream(stream):
        print(text, end="", flush=True)
    print()
