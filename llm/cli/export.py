from pathlib import Path
from typing import Annotated, Literal

import typer

from llm.cli.common import Json, Model, one_process, show


def command(
    model: Model,
    out: Annotated[Path, typer.Option(help="A new folder.")],
    format: Annotated[Literal["hf"], typer.Option(help="transformers' Llama4ForCausalLM.")] = "hf",
    dtype: Annotated[Literal["fp32", "bf16"], typer.Option(help="Of the weights; fp32 is exact.")] = "fp32",
    as_json: Json = False,
) -> None:
    """Write a model as a transformers folder."""
    from llm.checkpoint.manifest import Checkpoint
    from llm.files import user_path

    one_process("export")
    checkpoint = Checkpoint.find(user_path(model))

    from llm.interop.hf import export_hf
    from llm.parallel.world import DTYPES

    export_hf(checkpoint, out, DTYPES[dtype])
    show({"out": str(out), "format": format, "dtype": dtype, "step": checkpoint.manifest.position.step}, as_json)
