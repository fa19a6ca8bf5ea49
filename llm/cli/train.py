from typing import Annotated

import typer

from llm.cli.common import Json, Overrides, show


def command(
    config: Annotated[str, typer.Argument(help="A YAML file, or a preset such as tiny.")],
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Train a model. The same command resumes it."""
    from llm.data.mixture import Mixture
    from llm.train.init_from import load_run

    settings = load_run(config, overrides or [])
    Mixture(settings.data)  # a wrong path need not wait for torch to load

    from llm.parallel.world import World
    from llm.train.loop import train

    world = World.detect()
    result = train(settings, world)
    if as_json and world.is_main:
        show({"out": settings.out} | result, as_json)
    world.leave()
