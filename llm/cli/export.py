from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

import typer

from llm.cli.common import Json, Model, one_process, show
from llm.errors import UserError

NEEDS = {"hf": [], "gguf": ["gguf"], "onnx": ["onnx", "onnxscript"]}


def command(
    model: Model,
    out: Annotated[Path, typer.Option(help="A new folder, or for GGUF a new file.")],
    format: Annotated[
        Literal["hf", "gguf", "onnx"] | None,
        typer.Option(help="For transformers, llama.cpp or onnxruntime. [default: gguf for NAME.gguf, else hf]"),
    ] = None,
    dtype: Annotated[Literal["fp32", "bf16"], typer.Option(help="Of the weights; fp32 is exact.")] = "fp32",
    as_json: Json = False,
) -> None:
    """Write a model for transformers, llama.cpp or onnxruntime."""
    from llm.files import user_path
    from llm.interop.stored import open_model

    one_process("export")
    format = format or ("gguf" if out.suffix.lower() == ".gguf" else "hf")
    if not all(map(find_spec, NEEDS[format])):
        raise UserError(f"--format {format} needs the {format} extra. In the checkout, run: pip install '.[{format}]'")
    stored, out = open_model(model), user_path(out)

    from llm.parallel.world import DTYPES

    getattr(import_module(f"llm.interop.{format}"), f"export_{format}")(stored, out, DTYPES[dtype])
    step = stored.checkpoint.manifest.position.step if stored.checkpoint else None
    show({"out": str(out), "format": format, "dtype": dtype, "step": step}, as_json)
