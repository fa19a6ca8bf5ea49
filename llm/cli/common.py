"""Arguments and output that the verbs share."""

import json
import os
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from llm.errors import UserError

Inputs = Annotated[list[str], typer.Argument(metavar="INPUT...", help="Files, folders, globs, URLs, or hf:NAME.")]
Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run, a checkpoint, or a transformers folder or Hub name.")
]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings to override.")]
TextField = Annotated[str, typer.Option(help="The field or column of each record that holds its text.")]
SkipBad = Annotated[bool, typer.Option("--skip-bad", help="Pass over broken records instead of stopping.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def _separator(text: str) -> str:
    if not text:
        raise typer.BadParameter("it is empty.")
    return text.replace("\\n", "\n").replace("\\t", "\t")


Separator = Annotated[
    str | None, typer.Option(parser=_separator, metavar="S", help="What divides a text file into documents; \\n works.")
]


def size(text: Any) -> int:
    from llm.config.schema import parse_size

    try:
        return parse_size(text)
    except UserError as error:
        raise typer.BadParameter(f"{text}: {error}") from None


def positive(text: Any) -> float:
    try:
        number = float(text)
    except ValueError:
        number = size(text)
    if not 0 < number < 1e40:
        raise typer.BadParameter(f"{text} is not a positive number.")
    return number


def number(help_text: str) -> Any:
    return typer.Option(parser=positive, metavar="X", help=help_text)


def one_process(verb: str) -> None:
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise UserError(f"`llm {verb}` runs in one process. Start it without a launcher.")


def show(result: Mapping[str, Any], as_json: bool) -> None:
    """Print a result as JSON, or as a table of names and values."""
    if as_json:
        from llm.files import finite

        print(json.dumps(finite(dict(result))), flush=True)
        return
    width = max(map(len, result))
    for name, value in result.items():
        if value is not None:
            print(f"{name.replace('_', ' '):{width}}  {_readable(value)}", flush=True)


def _readable(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, dict):
        return ", ".join(f"{name} {_readable(item)}" for name, item in value.items()) or "none"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= value < 1e12 else f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int) else str(value)
