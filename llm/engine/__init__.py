"""An engine turns micro-batches into one optimizer step."""

from llm.checkpoint.manifest import Checkpoint
from llm.config.schema import RunConfig
from llm.engine.base import Engine
from llm.engine.fsdp import FsdpEngine
from llm.engine.zero import ZeroEngine
from llm.parallel.world import World


def build_engine(config: RunConfig, world: World, checkpoint: Checkpoint | None = None) -> Engine:
    return (FsdpEngine if config.parallel.engine == "fsdp" else ZeroEngine)(config, world, checkpoint)
