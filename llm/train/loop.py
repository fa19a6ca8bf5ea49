"""The train loop: data, schedule, guards, validation and saving, in plain sight."""

import logging
import math
import signal
import time
from collections.abc import Callable
from typing import Any

import torch

from llm.checkpoint.manifest import Checkpoint, CheckpointManifest, Position, checkpoint_folder
from llm.checkpoint.store import Store
from llm.config.schema import RunConfig
from llm.data.batches import Loader
from llm.data.order import batch_number
from llm.engine.results import Details
from llm.errors import Interrupted
from llm.parallel.world import World
from llm.train import guard
from llm.train.records import METRICS, RECORDS, Event, append_line, last_line, wind_back
from llm.train.reporter import Reporter
from llm.train.resume import has_steps_left, is_finished, is_out_of_patience, schedule_of
from llm.train.rollback import roll_back
from llm.train.setup import Run, open_run
from llm.train.signals import Signals
from llm.train.tasks import TaskScorer
from llm.train.validate import evaluate, validate

log = logging.getLogger(__name__)

VALIDATION_GRACE_SECONDS = 10  # after a signal; a launcher waits only 30 for the whole save


def train(config: RunConfig, world: World) -> dict[str, Any]:
    """Train, or continue, until the run ends or reaches `stop_at_step`. Returns the last step's metrics."""
    tasks = TaskScorer(config, world) if config.eval.tasks else None  # first, so that a mistake leaves nothing behind
    with world.explaining_losses(), open_run(config, world) as run, Signals() as signals:
        if tasks:
            tasks.check_room(run)
        trainer = Trainer(run, signals, tasks)
        if not has_steps_left(config, trainer.at):
            trainer.store.finish()
            early = "has stopped early; raise eval.patience to go on" if trainer.out_of_patience else "is finished"
            log.info("Nothing to do: the run %s.", early if trainer.at.finished else "is at train.stop_at_step")
            return {"step": run.start.step}
        with Reporter(run) as reporter:
            try:
                return trainer.train(reporter)
            finally:
                if world.size == 1:  # whatever has happened, a save that is under way can be finished
                    trainer.store.finish_save()


class Trainer:
    at: Position

    def __init__(self, run: Run, signals: Signals, tasks: TaskScorer | None = None) -> None:
        self.run, self.config, self.world, self.signals = run, run.config, run.world, signals
        self.loader, self.tasks = Loader(run.config, run.data, run.world.rank, run.world.size), tasks
        records = [run.out / name for name in RECORDS]
        self.store = Store(run.out, run.config.checkpoint, run.data.tokenizer, records, run.mirror, run.world)
        self.began, self.stopping = time.perf_counter() - run.start.seconds, False
        self.healthy: Details | None = None  # of the last step that had them and was not suspect
        self.culprit = ""
        self._continue_from(run.start, run.origin)
        if run.origin and run.origin.folder != checkpoint_folder(run.out, run.start.step):
            self._save(wait=False)  # a cool-down keeps its own copy, which its parent cannot prune
        elif run.origin:
            self.store.uploads.add(run.origin.manifest, guard.trusted_step(self.at))  # in case that was cut short
        if self.at.unvalidated:
            self._make_up_validation()
        self.started = self.at

    @property
    def out_of_patience(self) -> bool:
        return is_out_of_patience(self.config, self.at)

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
        self._note_why_it_ended(interrupted=not last)
        return metrics

    def _roll_back(self, trouble: str) -> None:
        self.store.finish_save()
        trouble = f"From step {self.at.suspect_since:,} {trouble}"
        if self.culprit:
            trouble += f", {self.culprit}"
        self._continue_from(*roll_back(self.run, self.at, trouble))
        self.store.uploads.forget_after(self.at.step)

    def _note_why_it_ended(self, interrupted: bool) -> None:
        if self.out_of_patience:
            text = f"Stopped early: {self.at.stale} validations have not beaten {self.at.best_loss or math.nan:.4f}"
            log.info(text)
            self.run.note(Event(kind="stop", step=self.at.step, text=text))
        if interrupted:
            number = max(self.world.gather(self.signals.number))
            text = f"Stopped by {signal.Signals(number).name} after step {self.at.step:,}"
            self.run.note(Event(kind="stop", step=self.at.step, text=text))
            raise Interrupted(f"{text}. Run the same command again to resume.", number)

    def _continue_from(self, at: Position, checkpoint: Checkpoint | None) -> None:
        self.at, self.saved, self.has_saved, self.fresh = at, at, checkpoint is not None, True
        self.schedule = schedule_of(self.config, at, self.run.data)
        self.batches = self.loader.train_steps(at.step + 1, at.skips)

    def _step(self, reporter: Reporter) -> tuple[dict[str, Any], Details | None]:
        at, step, world = self.at, self.at.step + 1, self.world
        began = time.perf_counter()
        micro_batches, lr = next(self.batches), self.schedule.lr(step, at.budget_seconds)
        waited = time.perf_counter() - began
        detailed = self.fresh or step % self.config.log.every == 0 or at.suspect_since is not None
        result = self.run.engine.train_step(micro_batches, lr, detailed)
        self.signals.listen()

        # All ranks go by the clock of rank 0, stop together, and let a save take its next step together.
        notes = [(time.perf_counter() - self.began) * world.is_main, self.signals.number, *self.store.waiting]
        if world.size > 1:
            notes = world.sum(torch.tensor(notes, dtype=torch.float64, device=world.device)).tolist()
        seconds, self.stopping = notes[0], bool(notes[1])
        step_seconds = time.perf_counter() - began
        self.store.serve(notes[2:])

        # Each start's first step compiles, so it is not charged to the time budget.
        spent = at.budget_seconds + (0 if at is self.started else seconds - at.seconds)
        at = at.but(step=step, seconds=seconds, budget_seconds=spent, val_loss=None)
        at = guard.observe(at, result, self.config.guard)
        self.at, self.fresh = at.but(finished=is_finished(self.config, at, self.run.data)), False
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
        if not ((self.run.data.has_validation or self.tasks) and (scheduled or last)):
            return {}
        scores = self._score(lambda: not last and self.signals.older_than(VALIDATION_GRACE_SECONDS))
        self.stopping = self.world.count(bool(self.signals.number)) > 0
        self.at = at = at.but(unvalidated=scores is None)
        scores = scores or {}
        if math.isfinite(loss := scores.get("val_loss", math.nan)):
            at = at.but(val_loss=loss)
            if scheduled:  # a pause must not change when the run ends
                better = at.best_loss is None or loss < at.best_loss
                at = at.but(best_loss=loss, stale=0) if better else at.but(stale=at.stale + 1)
            self.at = at.but(finished=is_finished(self.config, at, self.run.data))
        return scores

    def _score(self, give_up: Callable[[], bool]) -> dict[str, float] | None:
        """None if it was given up."""
        losses = validate(self.run, self.loader, give_up) if self.run.data.has_validation else {}
        if self.run.data.has_validation and not losses:
            return None
        tasks = self.tasks.score(self.run, give_up) if self.tasks else {}
        return None if tasks is None else losses | tasks

    def _make_up_validation(self) -> None:
        scores, step, path = self._validate(), self.at.step, self.run.out / METRICS
        self.at = self.at.but(unvalidated=False)
        if self.world.is_main and (line := last_line(path)) and line["step"] == step:
            wind_back(self.run.out, step - 1, [METRICS])
            append_line(path, line | scores)

    def _loss_on(self, steps: list[int]) -> float:
        numbers = (batch_number(step, self.at.skips) for step in steps)
        batches = (batch for number in numbers for batch in self.loader.train_step(number))
        return evaluate(self.run, batches)["val_loss"]

    def _save_is_due(self) -> bool:
        at, saved, config = self.at, self.saved, self.config.checkpoint
        if config.every:
            return at.step // config.every > saved.step // config.every
        return at.seconds - saved.seconds >= 60 * config.minutes and not self.store.saves.running

    def _save(self, wait: bool, extra: bool = False) -> None:
        run, at = self.run, self.at
        manifest = CheckpointManifest(
            position=at,
            config=run.config.to_dict(),
            tokenizer_fingerprint=run.data.tokenizer.fingerprint,
            data_fingerprint=run.data.fingerprint,
            layout=run.engine.layout,
            extra=extra,
            first=not self.has_saved,
        )
        settled = self._is_last() and at.suspect_since is None
        self.store.save(manifest, run.engine.state(), at.step if settled else guard.trusted_step(at), wait)
        self.has_saved = True
        if not extra:
            self.saved = at
