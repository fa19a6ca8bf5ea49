from pathlib import Path
from typing import Annotated

import typer

from llm.cli.common import Json, one_process, show


def command(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders; they may still be training.")],
    out: Annotated[Path, typer.Option(help="The page to write.")] = Path("report.html"),
    as_json: Json = False,
) -> None:
    """Plot and compare runs on one self-contained page."""
    from llm.report.page import write_report

    one_process("report")
    write_report(runs, out)
    show({"out": str(out), "runs": len(runs)}, as_json)
