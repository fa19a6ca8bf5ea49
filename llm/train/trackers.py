"""Weights & Biases and TensorBoard, through accelerate's trackers. Each has a thread, so none can stop training."""

import logging
import os
import textwrap
from contextlib import suppress
from pathlib import Path
from queue import Full, Queue
from threading import Thread
from typing import Any

from llm.config.schema import RunConfig
from llm.train.records import TENSORBOARD

log = logging.getLogger(__name__)

BACKLOG = 100_000  # lines; a tracker that falls further behind misses some
CLOSING_SECONDS = 60


class _Wandb:
    name = "wandb"

    def __init__(self, config: RunConfig, run_id: str) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb
        from accelerate.tracking import WandBTracker

        # It must not ask questions, or take over the terminal.
        settings = wandb.Settings(console="off", silent=True)
        options = {"id": run_id, "name": Path(config.out).resolve().name, "dir": config.out, "settings": settings}
        mode = wandb.setup().settings.mode
        if mode == "online" and not wandb.login(prompt=False, verify=False):
            log.warning("wandb is not logged in, so it writes to %s/wandb, for `wandb sync`.", config.out)
            mode = "offline"
        self._tracker = WandBTracker(
            config.log.wandb, mode=mode, resume="allow" if mode == "online" else None, **options
        )
        self._tracker.start()
        self._tracker.store_init_configuration(config.to_dict())
        self._tracker.tracker.define_metric("*", step_metric="step")

    def log(self, values: dict[str, Any], batch: int) -> None:
        # Its own count may only rise. That of the batches does so after a rollback too, and repeats only in a replay.
        if batch >= self._tracker.tracker.step:
            self._tracker.log(values, step=batch, commit=True)

    def close(self) -> None:
        self._tracker.finish()


class _TensorBoard:
    name = "TensorBoard"

    def __init__(self, config: RunConfig, run_id: str) -> None:
        self._out, self._step = config.out, 0
        self._tracker: Any = None

    def log(self, values: dict[str, Any], batch: int) -> None:
        from accelerate.tracking import TensorBoardTracker

        if self._tracker is None or values["step"] <= self._step:  # a new file hides the old one's later steps
            self.close()
            self._tracker = TensorBoardTracker(TENSORBOARD, self._out, purge_step=values["step"])
            self._tracker.main_process_only = False  # we know our rank; accelerate would set up a job of its own
            self._tracker.start()
        self._step = values["step"]
        # It shows text as Markdown, in which indented lines stay as they are.
        shown = {k: textwrap.indent(v, "    ", lambda _: True) if isinstance(v, str) else v for k, v in values.items()}
        self._tracker.log(shown, step=self._step)

    def close(self) -> None:
        if self._tracker is not None:
            self._tracker.finish()


class Trackers:
    def __init__(self, config: RunConfig, run_id: str) -> None:
        kinds = [kind for kind, on in ((_Wandb, config.log.wandb), (_TensorBoard, config.log.tensorboard)) if on]
        self._queues: list[Queue[Any]] = [Queue(BACKLOG) for _ in kinds]
        self._threads = [
            Thread(target=_feed, args=(kind, config, run_id, lines), daemon=True)
            for kind, lines in zip(kinds, self._queues, strict=True)
        ]
        for thread in self._threads:
            thread.start()

    def log(self, metrics: dict[str, Any], details: dict[str, Any], batch: int) -> None:
        for lines in self._queues:
            with suppress(Full):
                lines.put_nowait((metrics, details, batch))

    def close(self) -> None:
        for lines, thread in zip(self._queues, self._threads, strict=True):
            with suppress(Full):
                lines.put_nowait(None)
            thread.join(CLOSING_SECONDS)


def _feed(kind: Any, config: RunConfig, run_id: str, lines: Queue[Any]) -> None:
    try:
        from accelerate import tracking

        tracking.logger = logging.getLogger(tracking.__name__)  # its own needs a job that accelerate has set up
        tracker = kind(config, run_id)
        while line := lines.get():
            tracker.log(_flat(*line[:2]), line[2])
        tracker.close()
    except Exception as error:
        reason = str(error) or type(error).__name__
        log.warning("%s failed (%s). Training goes on, and metrics.jsonl has every step.", kind.name, reason)


def _flat(metrics: dict[str, Any], details: dict[str, Any]) -> dict[str, Any]:
    values = metrics | {"sample": details.get("sample")}
    for key in ("grad_norms", "activation_rms") if "grad_norms" in details else ():
        num_layers = len(details["activation_rms"]) - 1
        names = ["embedding", *(f"layer_{layer}" for layer in range(num_layers)), "head"]
        values |= {f"{key}/{name}": value for name, value in zip(names, details[key], strict=False)}
    for row, loads in enumerate(details.get("expert_loads", ())):
        values |= {f"expert_loads/most_{row}": max(loads), f"expert_loads/least_{row}": min(loads)}
    return {key: value for key, value in values.items() if value is not None}
