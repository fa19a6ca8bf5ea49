"""What may differ between the command that started a run and the one that continues it."""

from llm.checkpoint.manifest import Checkpoint, CheckpointManifest, Position
from llm.config.load import build_config, flatten, merge
from llm.config.rules import LENGTH_KEYS
from llm.config.schema import AUTO, RunConfig
from llm.data.mixture import Mixture
from llm.data.order import batch_number
from llm.errors import UserError
from llm.optim.schedule import Schedule, Turn
from llm.plan.recipe import step_limit
from llm.train.init_from import stands_for

# These change neither the model, the data nor the schedule.
CHANGEABLE = (
    "out",
    "data.path",
    "data.sources",
    "data.stages",
    "data.image_share",
    "train.stop_at_step",
    "train.micro_batch_size",
    "train.precision",
    "train.recompute",
    "train.compile",
    "optim.weight_decay",
    "optim.clip",
    "optim.balance_weight",
    "optim.expert_every",
    "parallel.",
    "checkpoint.",
    "eval.",
    "guard.",
    "log.",
    "plan.",
)
LENGTH = (*LENGTH_KEYS, "train.max_passes")
RATE = ("optim.lr", "optim.schedule", "optim.warmup_steps", "optim.decay_fraction")


def resumed_config(
    given: RunConfig, manifest: CheckpointManifest, holder: str, branching: bool = False
) -> tuple[RunConfig, list[str]]:
    """Each `auto` keeps its saved value. Any other change takes effect and is described, or is refused by name."""
    saved = flatten(manifest.run_config.to_dict())
    chosen = {key: value for key, value in flatten(given.to_dict()).items() if value != AUTO or key == "out"}
    if any(chosen.get(key) for key in LENGTH_KEYS):  # a new length replaces the old, in any unit
        chosen = dict.fromkeys(LENGTH_KEYS) | chosen
    else:
        chosen = {key: value for key, value in chosen.items() if key not in LENGTH_KEYS}
    if stands_for(given.init_from, saved["init_from"]) or (given.cooldown_from and not given.init_from):
        del chosen["init_from"]
    _check_same_past(given, manifest, holder)
    if given.optim.schedule == "cosine":
        chosen.setdefault("optim.decay_fraction", 1.0)
    if "checkpoint.minutes" in chosen:
        chosen.setdefault("checkpoint.every", None)
    changes = {key: value for key, value in chosen.items() if key not in saved or value != saved[key]}
    described = {key: f"{key} from {saved.get(key, 'another value')} to {value}" for key, value in changes.items()}
    allowed: tuple[str, ...] = CHANGEABLE
    if branching:
        allowed += ("cooldown_from", *LENGTH)
    elif not given.cooldown_from:  # a cool-down's rate follows from where it began and where it ends
        allowed += LENGTH + RATE
    if refused := [text for key, text in described.items() if not key.startswith(allowed)]:
        verb = "a cool-down" if branching else "resuming it"
        raise UserError(
            f"{holder} holds a run at step {manifest.position.step}, and {verb} cannot change "
            f"{', '.join(refused)}. Restore the setting, or start a new run with another `out`."
        )
    return build_config(merge(saved, changes)), list(described.values())


def _check_same_past(given: RunConfig, manifest: CheckpointManifest, holder: str) -> None:
    """The weights may change only for batches that are still to come."""
    saved, last = manifest.run_config.data, batch_number(manifest.position.step, manifest.position.skips)
    for step in (1, *(stage.from_step for stage in (*saved.stages, *given.data.stages) if stage.from_step <= last)):
        if saved.weights_at(step) != given.data.weights_at(step):
            raise UserError(
                f"{holder} was trained with the weights {saved.weights_at(step)} from step {step}. Restore them, "
                f"and give the new ones in data.stages, with a from_step after {last}."
            )


def check_takeover(given: RunConfig, data: Mixture, manifest: CheckpointManifest) -> None:
    """A folder may go on with the mirror's run. Under another name and with other training, it is another run."""
    holder = f"checkpoint.mirror={given.checkpoint.mirror}"
    check_same_data(data, manifest, holder)
    _, changes = resumed_config(given, manifest, holder)
    if given.out != manifest.config["out"] and (other := [c for c in changes if c.startswith((*LENGTH, "optim."))]):
        raise UserError(
            f"{holder} holds the run of out={manifest.config['out']}, and this would change its {', '.join(other)}. "
            "Give a new run a mirror of its own. To change that run, first resume it here as it is."
        )


def schedule_of(config: RunConfig, at: Position, data: Mixture) -> Schedule:
    steps = step_limit(config, data.supply)
    return Schedule(config.optim, steps, config.train.minutes, at.turn, cooling=config.cooldown_from is not None)


def is_out_of_patience(config: RunConfig, at: Position) -> bool:
    return config.eval.patience is not None and at.stale >= config.eval.patience


def is_finished(config: RunConfig, at: Position, data: Mixture) -> bool:
    progress = schedule_of(config, at, data).progress(at.step, at.budget_seconds)
    return progress == 1 or is_out_of_patience(config, at)


def has_steps_left(config: RunConfig, at: Position) -> bool:
    stop = config.train.stop_at_step
    return not at.finished and (stop is None or at.step < stop)


def resumed_position(config: RunConfig, checkpoint: Checkpoint, data: Mixture) -> Position:
    """The checkpoint's position, under a config that may have changed since."""
    at, before, after = checkpoint.manifest.position, flatten(checkpoint.config.to_dict()), flatten(config.to_dict())
    changed = [key for key in (*LENGTH, *RATE, "cooldown_from") if before[key] != after[key]]
    if changed:
        if schedule_of(config, at, data).progress(at.step, at.budget_seconds) == 1:
            raise UserError(
                f"{checkpoint.folder} is at step {at.step}, which leaves nothing of the run's length. Raise "
                f"{next(key for key in (*changed, *LENGTH) if key in LENGTH and after[key])}."
            )
        old = schedule_of(checkpoint.config, at, data)
        rate = 0.0 if old.progress(at.step, at.budget_seconds) == 1 else old.lr(at.step + 1, at.budget_seconds)
        if not rate and "cooldown_from" in changed:
            raise UserError(f"{checkpoint.folder} has cooled down already. Choose an earlier checkpoint.")
        # A higher rate raises the loss, which the guard must not take for a spike.
        at = at.but(turn=Turn(at.step, at.budget_seconds, rate), losses=at.losses if at.suspect_since else [])
    if before["eval.tokens"] != after["eval.tokens"] or "cooldown_from" in changed:
        at = at.but(val_loss=None, best_loss=None, stale=0)
    return at.but(finished=is_finished(config, at, data))


def check_same_data(data: Mixture, manifest: CheckpointManifest, holder: str) -> None:
    for what, ours, theirs in (
        ("tokenizer", data.tokenizer_fingerprint, manifest.tokenizer_fingerprint),
        ("training text", data.fingerprint, manifest.data_fingerprint),
    ):
        if ours != theirs:
            raise UserError(
                f"{data} has {what} {ours}, but {holder} was trained with {what} "
                f"{theirs}. Give the run's own shards, or start a new run with another `out`."
            )
