"""An engine turns micro-batches into one optimizer step."""

from llm.config.schema import RunConfig
from llm.engine.base import Engine, Start
from llm.engine.fsdp import FsdpEngine
from llm.engine.zero import ZeroEngine
from llm.parallel.world import World


def build_engine(config: RunConfig, world: World, start: Start = None) -> Engine:
    return (FsdpEngine if config.parallel.engine == "fsdp" else ZeroEngine)(config, world, start)
