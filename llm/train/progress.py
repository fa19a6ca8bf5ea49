"""What a run shows while it trains: a live bar on a terminal, and a line now and then in a log."""

import logging
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from llm.train.tasks import PREFIX

log = logging.getLogger(__name__)

LOG_SECONDS = 15


class Display:
    def __init__(self, bar: Progress) -> None:
        self._bar, self._task = bar, bar.add_task("first step", total=1)
        self._recent: deque[tuple[float, float]] = deque(maxlen=200)
        self._logged = -float("inf")

    def show(self, metrics: dict[str, Any], progress: float) -> None:
        now = time.monotonic()
        self._recent.append((now, progress))
        then, earlier = self._recent[0]
        parts = [f"step {metrics['step']:,}", f"loss {metrics['loss']:.3f}", f"{metrics['tokens_per_s']:,.0f} tokens/s"]
        if metrics["mfu"] is not None:
            parts.append(f"MFU {metrics['mfu']:.0%}")
        if progress > earlier:
            parts.append(f"{timedelta(seconds=round((1 - progress) * (now - then) / (progress - earlier)))} left")
        self._bar.update(self._task, completed=progress, description="  ".join(parts))
        if self._bar.disable and now - self._logged >= LOG_SECONDS:
            log.info("  ".join(parts))
            self._logged = now
        if "val_loss" in metrics:
            line = "step {step:,}  validation loss {val_loss:.4f}  {val_bpb:.4f} bits per byte".format(**metrics)
            sources = {key.removeprefix("val_loss/"): loss for key, loss in metrics.items() if "val_loss/" in key}
            log.info("  ".join([line, *(f"{name} {loss:.4f}" for name, loss in sources.items())]))
        if tasks := [f"{key.removeprefix(PREFIX)} {x:.4g}" for key, x in metrics.items() if key.startswith(PREFIX)]:
            log.info("  ".join([f"step {metrics['step']:,}", *tasks]))


@contextmanager
def display() -> Iterator[Display]:
    console = Console(stderr=True)
    columns = BarColumn(bar_width=12), TaskProgressColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=console, disable=not console.is_terminal, refresh_per_second=2) as bar:
        yield Display(bar)
