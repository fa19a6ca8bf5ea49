"""What checkpoints and logging cost, how resuming scales, and whether the guards work on real text."""

import argparse
import json
import logging
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from llm.checkpoint.manifest import Checkpoint
from llm.config.load import build_config
from llm.engine.base import Engine
from llm.files import MANIFEST
from llm.parallel.world import World
from llm.train import loop
from llm.train.records import METRICS, History, read_lines

SMALL = {"model.dim": 64, "model.num_layers": 2, "model.num_experts": 4, "data.seq_len": 128, "train.batch_size": 8}
DAMAGE: dict[str, tuple[str, Callable[[torch.Tensor], object]]] = {
    "NaN in one matrix": ("layers.1.attention.output", lambda weight: weight.fill_(torch.nan)),
    "noise on all matrices": ("layers.", lambda weight: weight.add_(torch.randn_like(weight), alpha=0.3)),
    "one layer erased": ("layers.0.", torch.Tensor.zero_),
    "the head negated": ("head.", torch.Tensor.neg_),
}


class Bench:
    def __init__(self, data: Path, scratch: Path) -> None:
        self._data, self._scratch, self._world = data, scratch, World.detect()

    def train(self, name: str, settings: dict[str, Any]) -> dict[str, Any]:
        settings = {"out": str(self._scratch / name), "data.path": str(self._data), "train.compile": False} | settings
        return loop.train(build_config(settings), self._world)

    def overhead(self) -> dict[str, float]:
        """A whole run at its defaults. The bill is the loop's time outside steps and validations, plus all the
        processor time of the saves beside it, plus what detailed steps take over the others."""
        seconds: dict[str, list[float]] = {name: [] for name in ("loop", "validation", "saves", "plain", "detailed")}

        def timed(target: str, kind: Callable[..., str], clock: Callable[[], float] = time.perf_counter) -> Any:
            owner, name = target.split(".")
            cls = {"Trainer": loop.Trainer, "Engine": Engine, "Store": loop.Store}[owner]
            function = getattr(cls, name)

            def call(*args: Any) -> Any:
                began, result = clock(), function(*args)
                seconds[kind(*args)].append(clock() - began)
                return result

            return patch.object(cls, name, call)

        with (
            timed("Trainer.train", lambda *_: "loop"),
            timed("Trainer._validate", lambda *_: "validation"),
            timed("Store._save", lambda *_: "saves", time.thread_time),
            timed("Engine.train_step", lambda *args: "detailed" if args[-1] else "plain"),
        ):
            self.train(
                "overhead", {"model.dim": 192, "model.num_layers": 4, "model.num_experts": 16, "train.minutes": 2}
            )
        steps = sum(seconds["plain"]) + sum(seconds["detailed"])
        extra = statistics.median(seconds["detailed"]) - statistics.median(seconds["plain"])
        parts = {
            "in the loop": seconds["loop"][0] - steps - sum(seconds["validation"]),
            "beside it": sum(seconds["saves"][:-1]),  # the loop waits for the last
            "details": max(extra, 0) * len(seconds["detailed"]),
        }
        shares = {name: part / steps for name, part in parts.items()}
        return shares | {"total": sum(shares.values()), "saves": len(seconds["saves"]), "step seconds": steps}

    def resuming(self) -> dict[str, float]:
        """Seconds from the call to the end of the next step and its save. The long run is a short one, renumbered."""
        settings, results = SMALL | {"train.steps": 2_000_000, "log.sample_tokens": 0, "eval.tokens": 128}, {}
        self.train("short", settings | {"train.stop_at_step": 10})
        for step in (10, 1_000_000):
            out = shutil.copytree(self._scratch / "short", self._scratch / f"at-{step}")
            checkpoint, line = Checkpoint.find(out), next(read_lines(out / METRICS))
            checkpoint.manifest.position.step = step
            (checkpoint.folder / MANIFEST).write_text(checkpoint.manifest.to_json())
            checkpoint.folder.rename(checkpoint.folder.with_name(f"step-{step:06d}"))
            with (out / METRICS).open("w") as file:
                file.writelines(json.dumps(line | {"step": number}) + "\n" for number in range(1, step + 1))
            os.sync()
            times = []
            for later in range(1, 10):
                began = time.perf_counter()
                self.train(out.name, settings | {"train.stop_at_step": step + later})
                times.append(time.perf_counter() - began)
            results[f"step {step}"] = statistics.median(times)
        return results

    def guards(self) -> dict[str, Any]:
        settings, step = SMALL | {"train.steps": 300, "checkpoint.every": 50}, Engine.train_step

        def outcome(name: str, more: dict[str, Any]) -> dict[str, float]:
            loss, history = self.train(name, settings | more)["val_loss"], History.read(self._scratch / name)
            return {"val_loss": round(loss, 4), "rollbacks": len(history.skips) if history else 0}

        optimizers = ("muon", "adamw")
        results = {f"seed {n}": outcome(str(n), {"seed": n, "optim.name": optimizers[n % 2]}) for n in range(10)}
        for name, (part, damage) in DAMAGE.items():
            pending = [damage]

            def stepping(engine: Engine, *args: Any, part: str = part, pending: list[Any] = pending) -> Any:
                result = step(engine, *args)
                if engine.optimizer.count == 200 and pending:
                    hit = [piece.local for key, piece in engine.weights.pieces().items() if part in key]
                    list(map(pending.pop(), hit))
                    engine.weights.publish()
                return result

            with patch.object(Engine, "train_step", stepping):
                results[name] = outcome(name, {"seed": 0})
        return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="shards")
    parser.add_argument("--part", choices=["overhead", "resuming", "guards"], action="append")
    args = parser.parse_args()
    logging.getLogger("llm").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        for part in args.part or ("overhead", "resuming", "guards"):
            print(json.dumps({part: getattr(Bench(args.data, Path(scratch)), part)()}), flush=True)


if __name__ == "__main__":
    main()
