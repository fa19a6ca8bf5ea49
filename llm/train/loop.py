"""The train loop: data, schedule, guards, validation and saving, in plain sight."""

import logging
import math
import signal
import time
from typing import Any

import torch

from llm.checkpoint.manifest import Checkpoint, CheckpointManifest, Position, checkpoint_folder, list_checkpoints
from llm.checkpoint.recover import recover
from llm.checkpoint.store import Store
from llm.config.schema import RunConfig
from llm.data.batches import Loader
from llm.data.order import batch_number
from llm.engine.base import Details
from llm.errors import Interrupted, UserError
from llm.parallel.world import World
from llm.train import guard
from llm.train.records import RECORDS, Event, wind_back
from llm.train.reporter import Reporter
from llm.train.resume import is_finished, resumed_position, schedule_of
from llm.train.setup import Run, open_run
from llm.train.signals import Signals
from llm.train.validate import evaluate

log = logging.getLogger(__name__)

VALIDATION_GRACE_SECONDS = 10  # after a signal; a launcher waits only 30 for the whole save


def train(config: RunConfig, world: World) -> dict[str, Any]:
    """Train, or continue, until the run ends or reaches `stop_at_step`. Returns the last step's metrics."""
    with world.explaining_losses(), open_run(config, world) as run, Signals() as signals:
        trainer = Trainer(run, signals)
        if run.start.finished or run.start.step >= (config.train.stop_at_step or math.inf):
            trainer.store.background.finish()
            log.info("Nothing to do: the run %s.", "is finished" if run.start.finished else "is at train.stop_at_step")
            return {"step": run.start.step}
        with Reporter(run) as reporter:
            try:
                return trainer.train(reporter)
            finally:
                if world.size == 1:  # whatever has happened, a save that is under way can be finished
                    trainer.store.background.finish()


class Trainer:
    at: Position

    def __init__(self, run: Run, signals: Signals) -> None:
        self.run, self.config, self.world, self.signals = run, run.config, run.world, signals
        self.loader = Loader(run.config, run.world.rank, run.world.size)
        records = [run.out / name for name in RECORDS]
        self.store = Store(run.out, run.config.checkpoint, run.shards.tokenizer, records, run.mirror, run.world)
        self.began, self.stopping = time.perf_counter() - run.start.seconds, False
        self.healthy: Details | None = None  # of the last step that had them and was not suspect
        self.culprit = ""
        self._continue_from(run.start, run.origin)
        if run.origin and run.origin.folder != checkpoint_folder(run.out, run.start.step):
            self._save(wait=False)  # a cool-down keeps its own copy, which its parent cannot prune
        elif run.origin:
            self.store.mirror_if_missing(run.origin.manifest)

    def train(self, reporter: Reporter) -> dict[str, Any]:
        while True:
            metrics, details = self._step(reporter)
            self.at, trouble = guard.judge(self.at, self.config.guard, self._loss_on)
            if trouble:
                reporter.record(self.at, metrics, details)
                self._roll_back(trouble)
                continue
            best_before = self.at.best_loss
            metrics |= self._validate()
            last = self._is_last()
            reporter.record(self.at, metrics, details, last)
            if last or self.stopping:
                break
            due, best = self._save_is_due(), self.config.checkpoint.best and self.at.best_loss != best_before
            if (due or best) and self.at.losses[-1] is not None:  # not weights that give no finite gradient
                self._save(wait=False, extra=not due)
        self._save(wait=True)
        if self.at.finished and self.at.stale >= (self.config.eval.patience or math.inf):
            text = f"Stopped early: {self.at.stale} validations have not beaten {self.at.best_loss or math.nan:.4f}"
            log.info(text)
            self.run.note(Event(kind="stop", step=self.at.step, text=text))
        if not last:
            number = max(self.world.gather(self.signals.number))
            text = f"Stopped by {signal.Signals(number).name} after step {self.at.step:,}"
            self.run.note(Event(kind="stop", step=self.at.step, text=text))
            raise Interrupted(f"{text}. Run the same command again to resume.", number)
        return metrics

    def _continue_from(self, at: Position, checkpoint: Checkpoint | None) -> None:
        self.at, self.saved, self.has_saved, self.fresh = at, at, checkpoint is not None, True
        self.schedule = schedule_of(self.config, at, self.run.shards)
        self.batches = self.loader.train_steps(self.run.shards.train, at.step + 1, at.skips)

    def _step(self, reporter: Reporter) -> tuple[dict[str, Any], Details | None]:
        at, step, world, background = self.at, self.at.step + 1, self.world, self.store.background
        began = time.perf_counter()
        micro_batches, lr = next(self.batches), self.schedule.lr(step, at.budget_seconds)
        waited = time.perf_counter() - began
        detailed = self.fresh or step % self.config.log.every == 0 or at.suspect_since is not None
        result = self.run.engine.train_step(micro_batches, lr, detailed)
        self.signals.listen()

        # All ranks go by the clock of rank 0, stop together, and let a save take its next step together.
        notes = [(time.perf_counter() - self.began) * world.is_main, self.signals.number, background.waiting]
        if world.size > 1:
            notes = world.sum(torch.tensor(notes, dtype=torch.float64, device=world.device)).tolist()
        seconds, self.stopping = notes[0], bool(notes[1])
        step_seconds = time.perf_counter() - began
        if notes[2] == world.size:
            background.serve()

        # Each start's first step compiles, so it is not charged to the time budget.
        spent = at.budget_seconds + (0 if at is self.run.start else seconds - at.seconds)
        at = guard.observe(
            at.but(step=step, seconds=seconds, budget_seconds=spent, val_loss=None), result, self.config.guard
        )
        self.at, self.fresh = at.but(finished=is_finished(self.config, at, self.run.shards)), False
        if not result.applied:
            log.warning("step %d: the gradient is not finite, so the update was skipped", step)
        if at.suspect_since is None:
            self.healthy, self.culprit = result.details or self.healthy, ""
        elif result.details and (not self.culprit or not result.applied):
            self.culprit = guard.culprit(result.details, self.healthy)
        return reporter.measure(self.at, result, lr, step_seconds, waited), result.details

    def _is_last(self) -> bool:
        return self.at.finished or self.at.step == self.config.train.stop_at_step

    def _validate(self) -> dict[str, float]:
        at, last = self.at, self._is_last()
        scheduled = at.finished or at.step % self.config.eval.every == 0
        if not (self.run.shards.val.num_tokens and (scheduled or last)):
            return {}
        batches = self.loader.validation(self.run.shards.val)
        scores = evaluate(self.run, batches, lambda: not last and self.signals.older_than(VALIDATION_GRACE_SECONDS))
        self.stopping = self.world.count(bool(self.signals.number)) > 0
        if math.isfinite(loss := scores.get("val_loss", math.nan)):
            at = at.but(val_loss=loss)
            if scheduled:  # a pause must not change when the run ends
                better = at.best_loss is None or loss < at.best_loss
                at = at.but(best_loss=loss, stale=0) if better else at.but(stale=at.stale + 1)
            self.at = at.but(finished=is_finished(self.config, at, self.run.shards))
        return scores

    def _loss_on(self, steps: list[int]) -> float:
        numbers = (batch_number(step, self.at.skips) for step in steps)
        batches = (batch for number in numbers for batch in self.loader.train_step(self.run.shards.train, number))
        return evaluate(self.run, batches)["val_loss"]

    def _roll_back(self, trouble: str) -> None:
        """To before the trouble began, and on past the batches read since. That is recorded first, for any resume."""
        run, at, attempts = self.run, self.at, guard.attempts(self.at)
        self.store.background.finish()
        first = max(guard.first_suspect_step(at), self.world.on_main(lambda: _earliest_step(run)) + 1)
        run.history.skips = skips = [*at.skips, (first, batch_number(at.step, at.skips) + 1 - first)]
        trouble = f"From step {at.suspect_since:,} {trouble}" + f", first in {self.culprit}" * bool(self.culprit)
        run.note(Event(kind="rollback", step=first - 1, text=f"{trouble}; skipped {at.step + 1 - first} batches"))
        checkpoint = recover(run.out, None, skips, self.world)
        start = resumed_position(self.config, checkpoint, run.shards) if checkpoint else Position()
        if attempts >= self.config.guard.rollbacks:
            kept = f"The checkpoint of step {start.step} is intact" if checkpoint else "Nothing was saved"
            raise UserError(
                f"Training diverged, and {attempts} rollback(s) did not help. {trouble}. {kept}. "
                "Run the same command with a lower optim.lr."
            )
        log.warning(
            "%s. Rolling back to step %d, to skip the batches of steps %d to %d.", trouble, start.step, first, at.step
        )
        run.engine.load(checkpoint)
        self.world.on_main(lambda: wind_back(run.out, start.step))
        self._continue_from(start.but(skips=skips, seconds=at.seconds, budget_seconds=at.budget_seconds), checkpoint)

    def _save_is_due(self) -> bool:
        at, saved, config = self.at, self.saved, self.config.checkpoint
        if config.every:
            return at.step // config.every > saved.step // config.every
        return at.seconds - saved.seconds >= 60 * config.minutes and not self.store.background.running

    def _save(self, wait: bool, extra: bool = False) -> None:
        run, at = self.run, self.at
        manifest = CheckpointManifest(
            position=at,
            config=run.config.to_dict(),
            tokenizer_fingerprint=run.shards.tokenizer.fingerprint,
            data_fingerprint=run.shards.fingerprint,
            layout=run.engine.layout,
            extra=extra,
            first=not self.has_saved,
        )
        settled = self._is_last() and at.suspect_since is None
        self.store.save(manifest, run.engine.state(), at.step if settled else guard.trusted_step(at), wait)
        self.saved, self.has_saved = self.saved if extra else at, True


def _earliest_step(run: Run) -> int:
    """That a rollback can return to. The start counts only as long as the run's first checkpoint is still there."""
    if not (folders := list_checkpoints(run.out)):
        return 0
    oldest = Checkpoint(folders[0]).manifest
    return 0 if oldest.first else oldest.position.step
