import logging
from pathlib import Path
from typing import Annotated

import typer

from llm.cli.common import Json, one_process, show
from llm.errors import UserError

log = logging.getLogger(__name__)


def command(
    runs: Annotated[list[Path], typer.Argument(metavar="RUNS_OR_CSV...", help="Runs, sweeps, or params,tokens,loss.")],
    out: Annotated[Path, typer.Option(help="A new file for the law, for `llm plan --law`.")],
    as_json: Json = False,
) -> None:
    """Fit L = E + A / N^alpha + B / D^beta to your runs."""
    from llm.plan.fit import CONSTANTS, fit_law
    from llm.plan.law_file import write_law
    from llm.report.points import read_points

    one_process("fit")
    if out.exists():
        raise UserError(f"{out} already exists. Choose another --out, or remove it.")
    points, num_experts, seq_len = read_points(runs)
    fit = fit_law([point for _, point in points], num_experts, seq_len)
    for index in fit.outliers:
        log.warning("Left out %s, whose loss is far from what the others predict.", points[index][0])
    write_law(fit.law, out)
    summary = fit.summary()
    if not as_json:
        intervals = summary.pop("intervals")
        summary |= {
            name: "{:.4g}  (90%: {:.4g} to {:.4g})".format(summary[name], *intervals[name]) for name in CONSTANTS
        }
        summary |= {key: value and f"{value:.2%}" for key, value in summary.items() if key.endswith("error")}
    show(summary | {"out": str(out)}, as_json)
