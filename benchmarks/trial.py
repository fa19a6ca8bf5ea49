"""One contestant on one shape, in a process of its own. Reads a JSON request and prints a JSON result."""

import json
import math
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks.peers import Peer, ShardedPeer
from benchmarks.shapes import Shape
from llm.config.schema import DataConfig
from llm.data.batches import IGNORE, Loader
from llm.data.mixture import Mixture
from llm.data.shards import ShardSet
from llm.engine import Engine, build_engine
from llm.optim.schedule import Schedule
from llm.parallel.world import World
from llm.plan.counts import flops_per_token
from llm.plan.recipe import resolve
from llm.train.setup import local_setting

STRETCH = 4  # expert updates
WARMUP_STEPS = 12  # compilation, and on a CPU the matmul kernels for the experts' changing row counts
TIMED_STEPS = 16
TIMED_SECONDS = 10  # a slow contestant is given fewer steps
NOMINAL_STEPS = 200  # the run whose first steps are timed


def trial(
    world: World,
    name: str,
    shape: Shape,
    data: str,
    steps: int | None = None,
    lr: float | None = None,
    schedule: str = "wsd",
    engine_name: str = "fsdp",
) -> dict[str, object]:
    """Given `steps`, the validation loss of a finished run. Otherwise speed and memory."""
    shards, ours = ShardSet(Path(data)), name.startswith("ours")
    settings: dict[str, object] = {"train.steps": steps or NOMINAL_STEPS, "parallel.engine": engine_name}
    if steps:
        settings["train.batch_size"] = shape.race_batch_size
    settings["train.compile"] = "eager" not in name
    if not ours:
        settings |= {"optim.name": "adamw", "optim.schedule": schedule, "optim.lr": lr or 0.3 / shape.dim}
        settings |= {"optim.warmup_steps": (steps or NOMINAL_STEPS) // 10}
    elif "adamw" in name:
        settings["optim.name"] = "adamw"
    elif "fp8" in name:
        settings["train.precision"] = "fp8"
    setting = local_setting(world, mixture := Mixture(DataConfig(path=data)))
    config = resolve(shape.config(data, "dense" in name or name == "llama", settings), setting)
    if world.size > 1:
        world.connect()
    engine = (
        build_engine(config, world)
        if ours
        else Peer(name, config, world)
        if world.size == 1
        else ShardedPeer(config, world)
    )
    loader, rates = (
        Loader(config, mixture, world.rank, world.size),
        Schedule(config.optim, config.train.steps),
    )
    numbered = enumerate(loader.train_steps(1), 1)

    def step(frozen: bool = False) -> float:
        start = time.perf_counter()
        number, batches = (0, loader.train_step(1)) if frozen else next(numbered)
        engine.train_step(batches, rates.lr(number, 0))  # the rate of step 0 is 0
        if world.device.type == "cuda":
            torch.cuda.synchronize()
        return world.from_main(time.perf_counter() - start)

    result, period = {"first_step_seconds": step()}, config.optim.expert_every
    if steps:
        # The median leaves out compilation, and moments when the machine was busy.
        seconds = steps * _typical([step() for _ in range(steps - 1)], STRETCH * period)
        batches = list(loader.validation(shards.val))
        with torch.compiler.set_stance("force_eager"):
            loss = engine.eval_step(batches) / sum(int((batch.targets_BT != IGNORE).sum()) for batch in batches)
        return result | {"val_loss": loss if math.isfinite(loss) else 1e9, "seconds": seconds}
    _repeat(step, WARMUP_STEPS, 1)
    # A CPU compiles a matmul kernel for each new row count of an expert, which costs a long run little and a short one
    # much. So there one batch is repeated at a rate of zero: the same work and real routing, with every kernel built.
    timed = partial(step, frozen=world.device.type == "cpu")
    timed()
    seconds = _typical(_repeat(timed, TIMED_STEPS, period), period)
    speed = config.tokens_per_step / seconds
    if world.size > 1:
        return result | {"step_seconds": seconds}
    return result | {
        "step_seconds": seconds,
        "tokens_per_s": speed,
        "mfu": speed * flops_per_token(config.model, shape.seq_len) / setting.device.tflops / 1e12,
        "memory_gib": _memory(engine, step, world) / 2**30,
    }


def _typical(times: list[float], stretch: int) -> float:
    """The median over stretches of steps, each of which holds the same number of expert updates."""
    return statistics.median(statistics.mean(times[i : i + stretch]) for i in range(0, len(times), stretch))


def _repeat(step: Callable[[], float], count: int, multiple: int) -> list[float]:
    times: list[float] = []
    while len(times) % multiple or (len(times) < count and sum(times) < TIMED_SECONDS):
        times.append(step())
    return times


def _memory(engine: Engine | Peer, step: Callable[[], float], world: World) -> int:
    """The peak of live tensors in a step, beyond FP32 weights and optimizer moments."""
    if world.device.type == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        step()
        transient = torch.cuda.max_memory_allocated() - before
    else:
        with torch.profiler.profile(profile_memory=True) as profile:
            step()
        events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
        live = transient = 0
        for event in sorted(events, key=lambda event: event.start_ns()):
            live += event.nbytes()
            transient = max(transient, live)
    return transient + sum(copy.nbytes for copy in engine.weights.working().values())


if __name__ == "__main__":
    request, here = json.loads(sys.argv[1]), World.detect()
    outcome = trial(here, **request | {"shape": Shape(**request["shape"])})
    if here.is_main:
        print(json.dumps(outcome))
    here.leave()
