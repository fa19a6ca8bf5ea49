"""The machine and the data that `llm plan` and `llm check` work out a run for, which need not be here."""

from pathlib import Path

from llm.config.schema import AUTO, RunConfig
from llm.data.mixture import Mixture
from llm.errors import UserError
from llm.plan.hardware import Device, find_gpu
from llm.plan.recipe import Setting

ASSUMED_VOCAB = 32768


def find_device(name: str) -> Device:
    if name != "local":
        return find_gpu(name)
    from llm.parallel.device import describe_device
    from llm.parallel.world import World

    return describe_device(World.detect().device)


def planned_setting(config: RunConfig | None, data: Path | None, device: Device, num_ranks: int) -> Setting:
    if not 1 <= num_ranks <= 2**20:
        raise UserError("--gpus must be from 1 to 1,048,576.")
    if config and (data or any(Path(path).is_dir() for path in config.data.paths)):
        mixture = Mixture(config.data, config.model.vision)
        return Setting(device, num_ranks, mixture.vocab_size, mixture.supply, image_share=mixture.image_share)
    vocab_size = config.model.vocab_size if config and config.model.vocab_size != AUTO else ASSUMED_VOCAB
    return Setting(device, num_ranks, vocab_size)
