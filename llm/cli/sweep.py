import logging
import shlex
from pathlib import Path
from typing import Annotated

import typer

from llm.cli.common import Json, Overrides, number, show
from llm.errors import UserError

log = logging.getLogger(__name__)


def command(
    config: Annotated[str, typer.Argument(help="The run to prepare for. The ladder keeps all of it but its size.")],
    out: Annotated[Path, typer.Option(help="A new folder. The same command continues it.")],
    overrides: Overrides = None,
    hours: Annotated[float | None, number("A budget of wall time.")] = None,
    flops: Annotated[float | None, number("A budget of FLOPs; a tenth of CONFIG's unless given.")] = None,
    as_json: Json = False,
) -> None:
    """Train a ladder of small models, for `llm fit`."""
    from llm.config.load import ANY_SIZE, build_config, has_size, load_settings
    from llm.config.schema import AUTO
    from llm.train.init_from import build_run

    if hours and flops:
        raise UserError("Give one of --hours and --flops.")
    given = load_settings(config, overrides or [], {"out": str(out)})
    if has_size(given):
        settings = build_run(given)
    elif (hours or flops) and given.get("data.seq_len", AUTO) != AUTO:
        settings = build_config(given | ANY_SIZE)
    else:
        raise UserError(f"{config} has no model to go by, so the sweep needs data.seq_len, and --hours or --flops.")

    from llm.parallel.world import World
    from llm.train.sweep import sweep

    world = World.detect()
    with world.explaining_losses():
        runs = sweep(settings, out, flops, hours, world)
    log.info("Fit a law to them with: llm fit %s --out law.json", shlex.quote(str(out)))
    if as_json and world.is_main:
        show({"out": str(out), "runs": list(map(str, runs))}, as_json)
    world.leave()
