"""What may differ between the command that started a run and the one that continues it."""

import logging

from llm.checkpoint.manifest import Checkpoint
from llm.config.load import build_config, flatten, merge
from llm.config.schema import AUTO, RunConfig
from llm.data.shards import ShardSet
from llm.errors import UserError

log = logging.getLogger(__name__)

# These change neither the model, the data nor the schedule.
CHANGEABLE = (
    "out",
    "data.path",
    "train.stop_at_step",
    "train.micro_batch_size",
    "train.precision",
    "train.recompute",
    "train.compile",
    "parallel.",
    "checkpoint.",
    "eval.",
    "log.",
)


def resumed_config(given: RunConfig, checkpoint: Checkpoint) -> RunConfig:
    """Each `auto` keeps its saved value. Any other change takes effect and is logged, or is refused by name."""
    saved = flatten(checkpoint.config.to_dict())
    chosen = {key: value for key, value in flatten(given.to_dict()).items() if value != AUTO or key == "out"}
    changes = {key: value for key, value in chosen.items() if key not in saved or value != saved[key]}
    described = {key: f"{key} from {saved.get(key, 'another value')} to {value}" for key, value in changes.items()}
    if refused := [text for key, text in described.items() if not key.startswith(CHANGEABLE)]:
        raise UserError(
            f"{given.out} holds a run at step {checkpoint.manifest.position.step}, and resuming it cannot change "
            f"{', '.join(refused)}. Restore the setting, or start a new run with another `out`."
        )
    for text in described.values():
        log.info("Changing %s", text)
    return build_config(merge(saved, changes))


def check_same_data(shards: ShardSet, checkpoint: Checkpoint) -> None:
    for what, ours, theirs in (
        ("tokenizer", shards.manifest.tokenizer_fingerprint, checkpoint.manifest.tokenizer_fingerprint),
        ("training text", shards.fingerprint, checkpoint.manifest.data_fingerprint),
    ):
        if ours != theirs:
            raise UserError(
                f"data.path={shards.folder} has {what} {ours}, but {checkpoint.folder} was trained with {what} "
                f"{theirs}. Give the run's own shards, or start a new run with another `out`."
            )
