"""Everything that a run says about its steps: on the screen, in its records, and to trackers."""

import logging
import resource
import sys
import time
from collections import deque
from contextlib import ExitStack
from statistics import median
from typing import Any

import torch

from llm.checkpoint.manifest import Position
from llm.data.order import batch_number
from llm.engine.results import Details, StepResult
from llm.files import finite
from llm.plan.counts import run_flops_per_token
from llm.plan.memory import GIB
from llm.train.progress import display
from llm.train.records import DETAILS, METRICS, append_line
from llm.train.resume import schedule_of
from llm.train.setup import Run
from llm.train.trackers import Trackers
from llm.train.validate import sample_text

log = logging.getLogger(__name__)

SETTLING_STEPS = 30
SAMPLE_SECONDS, SAMPLING_SHARE = 300, 0.005  # samples are at least this far apart, and take at most this share of time


class Reporter(ExitStack):
    """Every rank makes the same calls, and only rank 0 writes."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run, self._schedule = run, schedule_of(run.config, run.start, run.data)
        self._step_flops = run.config.tokens_per_step * run_flops_per_token(run.config)
        self._next_sample = run.start.seconds + SAMPLE_SECONDS
        self._speeds: deque[float] = deque(maxlen=SETTLING_STEPS)
        if run.world.is_main:
            self._trackers = Trackers(run.config, run.history.id)
            self.callback(self._trackers.close)
            self._screen = self.enter_context(display())

    def measure(self, at: Position, result: StepResult, lr: float, seconds: float, waited: float) -> dict[str, Any]:
        run = self._run
        metrics = {
            "step": at.step,
            "tokens": at.step * run.config.tokens_per_step,
            "seconds": at.seconds,
            "loss": result.loss,
            "grad_norm": result.grad_norm,
            "lr": lr,
            "tokens_per_s": run.config.tokens_per_step / seconds,
            "mfu": run.peak_flops and self._step_flops / seconds / run.peak_flops,
            "memory_gib": _peak_memory(run.world.device) / GIB,
            "data_wait_s": waited,
        }
        if result.max_expert_load is not None:
            metrics |= {"max_expert_load": result.max_expert_load, "dead_experts": result.dead_experts}
        return metrics

    def record(self, at: Position, metrics: dict[str, Any], details: Details | None, last: bool = False) -> None:
        run, more = self._run, details._asdict() if details else {}
        if run.config.log.sample_tokens and (last or at.seconds >= self._next_sample):
            began = time.perf_counter()
            more["sample"] = sample_text(run)
            took = run.world.from_main(time.perf_counter() - began)
            self._next_sample = at.seconds + max(SAMPLE_SECONDS, took / SAMPLING_SHARE)
        if run.world.is_main:
            append_line(run.out / METRICS, metrics)
            if more:
                append_line(run.out / DETAILS, {"step": at.step} | more)
            self._trackers.log(finite(metrics), finite(more), batch_number(at.step, at.skips))
            self._compare_with_plan(metrics, at.finished)
            self._screen.show(metrics, self._schedule.progress(at.step, at.budget_seconds))

    def _compare_with_plan(self, metrics: dict[str, Any], finished: bool) -> None:
        """Once the speed has settled, and at the end."""
        self._speeds.append(metrics["tokens_per_s"])
        if finished or metrics["step"] == self._run.start.step + SETTLING_STEPS:
            actual = {"tokens_per_s": median(self._speeds)}
            if self._run.world.device.type == "cuda":  # a process on a CPU also counts its libraries
                actual["memory_gib"] = metrics["memory_gib"]
            actual |= {"loss": metrics["val_loss"]} if finished and "val_loss" in metrics else {}
            for key, planned in self._run.config.plan:
                if planned and key in actual:
                    value, style = actual[key], ",.0f" if planned >= 100 else ".2f"
                    log.info(f"{key} is {value:{style}}, {value / planned - 1:+.0%} from the plan's {planned:{style}}")


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
