"""Returning a run to its last good checkpoint, and moving its data on past the batches that it has read since."""

import logging
from contextlib import suppress

from llm.checkpoint.manifest import Checkpoint, Position, readable_manifests
from llm.checkpoint.mirror import MirrorError
from llm.checkpoint.recover import recover
from llm.checkpoint.retention import remove_after
from llm.data.order import batch_number
from llm.errors import UserError
from llm.train import guard
from llm.train.init_from import initial_model
from llm.train.records import Event, wind_back
from llm.train.resume import resumed_position
from llm.train.setup import Run

log = logging.getLogger(__name__)


def roll_back(run: Run, at: Position, trouble: str) -> tuple[Position, Checkpoint | None]:
    """No checkpoint that later steps have shown to be good is ever given up. The skip is recorded before anything
    is removed, so a resume replays the same history."""
    limit, ask_mirror = run.world.on_main(lambda: _latest_to_return_to(run, at))
    checkpoint = recover(run.out, run.mirror if ask_mirror else None, at.skips, run.world, up_to=limit)
    start = resumed_position(run.config, checkpoint, run.data) if checkpoint else Position()
    first, attempts = max(guard.first_suspect_step(at), start.step + 1), guard.attempts(at)
    giving_up = attempts >= run.config.guard.rollbacks
    if checkpoint or not giving_up:
        num_skipped = 0 if giving_up else at.step + 1 - first
        run.history.skips = [*at.skips, (first, batch_number(at.step, at.skips) - at.step + num_skipped)]
        text = f"{trouble}; {'gave up' if giving_up else f'skipped {num_skipped} batches'}"
        run.note(Event(kind="stop" if giving_up else "rollback", step=first - 1, text=text))
        run.world.on_main(lambda: remove_after(run.out, start.step))
    if giving_up:
        kept = f"The checkpoint of step {start.step} is intact" if checkpoint else "No checkpoint is known to be good"
        raise UserError(
            f"Training diverged, and {attempts} rollback(s) did not help. {trouble}. {kept}. "
            "Run the same command with a lower optim.lr."
        )
    log.warning(f"{trouble}. Rolling back to step {start.step}, to skip the batches of steps {first} to {at.step}.")
    run.engine.load(checkpoint or initial_model(run.config, run.data))
    run.world.on_main(lambda: wind_back(run.out, start.step))
    return start.but(skips=run.history.skips, seconds=at.seconds, budget_seconds=at.budget_seconds), checkpoint


def _latest_to_return_to(run: Run, at: Position) -> tuple[int, bool]:
    """And whether the mirror is needed for it. The start will do only while the run's first checkpoint is there."""
    trusted, manifests, ask_mirror = guard.trusted_step(at), list(readable_manifests(run.out).values()), False
    if run.mirror and not any(manifest.position.step <= trusted for manifest in manifests):
        with suppress(MirrorError):
            if ask_mirror := run.mirror.stored_run_id() == run.history.id:
                there = filter(None, run.mirror.readable().values())
                manifests += [manifest for manifest in there if not manifest.position.undone_by(at.skips)]
    oldest = min(manifests, key=lambda manifest: manifest.position.step, default=None)
    if oldest is None or oldest.position.step <= trusted or (oldest.first and _start_is_there(run)):
        return trusted, ask_mirror
    return oldest.position.step, ask_mirror


def _start_is_there(run: Run) -> bool:
    """The model that the run began from may be gone by now."""
    try:
        initial_model(run.config, run.data)
    except UserError:
        return False
    return True
