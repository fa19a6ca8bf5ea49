"""The train loop: data, schedule, validation and saving, in plain sight."""

import logging
import time
from pathlib import Path
from typing import Any

from llm.checkpoint.manifest import CheckpointManifest, Position
from llm.checkpoint.store import save_checkpoint
from llm.config.schema import RunConfig
from llm.data.batches import Loader
from llm.engine.base import StepResult
from llm.errors import UserError
from llm.optim.schedule import Schedule
from llm.parallel.world import World
from llm.plan.counts import flops_per_token
from llm.plan.recipe import step_limit
from llm.train.progress import display
from llm.train.setup import Run, open_run
from llm.train.validate import validate

log = logging.getLogger(__name__)

MAX_SKIPS = 5  # in a row


def train(config: RunConfig, world: World) -> dict[str, Any]:
    """Train, or continue, until the run ends or reaches `stop_at_step`. Returns the last step's metrics."""
    with world.explaining_losses(), open_run(config, world) as run:
        if run.start.finished or run.start.step >= (config.train.stop_at_step or float("inf")):
            log.info("Nothing to do: the run %s.", "is finished" if run.start.finished else "is at train.stop_at_step")
            return {"step": run.start.step}
        return run_steps(run)


def run_steps(run: Run) -> dict[str, Any]:
    config, world, at = run.config, run.world, run.start
    loader = Loader(config, world.rank, world.size)
    schedule = Schedule(config.optim, step_limit(config, run.shards.train.num_tokens), config.train.minutes)
    began, saved, num_skipped = time.perf_counter() - at.seconds, at, 0
    with display(world.is_main) as screen:
        step_began = time.perf_counter()
        for step, micro_batches in enumerate(loader.train_steps(run.shards.train, at.step + 1), at.step + 1):
            lr = schedule.lr(step, at.budget_seconds)
            result = run.engine.train_step(micro_batches, lr)
            seconds = world.from_main(time.perf_counter() - began)
            step_seconds = time.perf_counter() - step_began

            # Each start's first step compiles, so it is not charged to the time budget.
            spent = at.budget_seconds + (seconds - at.seconds if at is not run.start else 0)
            progress = schedule.progress(step, spent)
            at = Position(step=step, seconds=seconds, budget_seconds=spent, finished=progress == 1)
            last = at.finished or step == config.train.stop_at_step
            num_skipped = 0 if result.applied else num_skipped + 1

            metrics = _metrics(run, at, result, lr, step_seconds)
            if run.shards.val.num_tokens and (last or step % config.eval.every == 0):
                metrics |= validate(run, loader)
            if run.records:
                run.records.append(metrics)
            screen.show(metrics, progress)
            if num_skipped:
                _on_skip(step, num_skipped, saved, last)
            elif last or _save_is_due(config, at, saved):
                saved = _save(run, at)
            if last:
                break
            step_began = time.perf_counter()
    return metrics


def _metrics(run: Run, at: Position, result: StepResult, lr: float, step_seconds: float) -> dict[str, Any]:
    config = run.config
    speed = config.tokens_per_step / step_seconds
    return {
        "step": at.step,
        "tokens": at.step * config.tokens_per_step,
        "seconds": at.seconds,
        "loss": result.loss,
        "grad_norm": result.grad_norm,
        "lr": lr,
        "tokens_per_s": speed,
        "mfu": run.peak_flops and speed * flops_per_token(config.model, config.data.seq_len) / run.peak_flops,
    } | ({} if result.max_expert_load is None else {"max_expert_load": result.max_expert_load})


def _on_skip(step: int, num_skipped: int, saved: Position, last: bool) -> None:
    """Weights that give a non-finite gradient are never saved, so they cannot displace a good checkpoint."""
    log.warning("step %d: the gradient is not finite, so the update was skipped", step)
    if num_skipped == MAX_SKIPS or last:
        kept = f"The checkpoint of step {saved.step} is intact" if saved.step else "Nothing was saved"
        raise UserError(f"Training diverged by step {step}. {kept}. Try a new run with a lower optim.lr.")


def _save_is_due(config: RunConfig, at: Position, saved: Position) -> bool:
    if every := config.checkpoint.every:
        return at.step // every > saved.step // every
    return at.seconds - saved.seconds >= 60 * config.checkpoint.minutes


def _save(run: Run, at: Position) -> Position:
    if run.records:
        run.records.flush()
    manifest = CheckpointManifest(
        position=at,
        config=run.config.to_dict(),
        tokenizer_fingerprint=run.shards.tokenizer.fingerprint,
        data_fingerprint=run.shards.fingerprint,
        layout=run.engine.layout,
    )
    out, keep = Path(run.config.out), run.config.checkpoint.keep
    log.info("Saved %s", save_checkpoint(out, manifest, run.shards.tokenizer, run.engine.save, run.world, keep))
    return at
