"""Short trials of a config on the real engine and data, before money is spent on it."""

import logging
import math
import shutil
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from llm.checkpoint.manifest import FOLDER
from llm.config.layout import micro_batch_size
from llm.config.schema import RunConfig
from llm.data.batches import Loader
from llm.data.mixture import Mixture
from llm.engine import Engine, build_engine
from llm.interop.stored import StoredModel
from llm.parallel.world import World
from llm.plan.memory import GIB
from llm.train.init_from import initial_model, pinned
from llm.train.setup import plan_here

log = logging.getLogger(__name__)

INITIAL_TOLERANCE = 0.1
OVERFIT_STEPS, OVERFIT_SHARE = 200, 0.25
RANGE_STEPS, RANGE = 60, (1e-2, 1e2)  # in multiples of `optim.lr`
SMOOTHING = 5
HARMLESS_RISE = 1.05
SPARE_CHECKPOINTS = 2  # beside the latest: the best, and the one that is being written


class Finding(NamedTuple):
    name: str
    passed: bool
    text: str


def preflight(config: RunConfig, world: World, plot: Path) -> Iterator[Finding]:
    data = Mixture(config.data, config.model.vision)
    config = plan_here(pinned(config, data), data, world).config
    world = world.joined(config.parallel.timeout_minutes)
    config = world.gather(config)[0]
    start = initial_model(config, data)
    engine, loader = build_engine(config, world, start), Loader(config, data, world.rank, world.size)
    yield _disk(engine)
    yield from _first_batch(engine, loader)
    engine.load(start)
    yield _rate_range(engine, loader, plot, start)


def _disk(engine: Engine) -> Finding:
    config, out = engine.config, Path(engine.config.out).resolve()
    own = sum(p.local.nbytes for group in engine.state().values() for p in group.values() if not p.is_copy)
    size, count = sum(engine.world.gather(own)), config.checkpoint.keep + SPARE_CHECKPOINTS

    def room() -> int:
        used = sum(path.stat().st_size for path in (out / FOLDER).glob("step-*/*"))
        return used + shutil.disk_usage(next(path for path in (out, *out.parents) if path.exists())).free

    free = engine.world.on_main(room)
    text = f"{count} checkpoints take {count * size / GIB:,.3f} GiB, and there is room for {free / GIB:,.3f}"
    return Finding("disk", count * size <= free, text)


def _first_batch(engine: Engine, loader: Loader) -> Iterator[Finding]:
    config, grid = engine.config, engine.grid
    # As few micro-batches as the layout can run. They keep their shape, so nothing compiles twice.
    batches, optim = loader.train_step(1)[: grid.pipeline], config.optim
    rows = grid.data * grid.pipeline * micro_batch_size(config, config.train.batch_size // grid.data)
    first, expected = engine.train_step(batches, optim.lr / 10).loss, math.log(config.model.vocab_size)
    near = first < expected if config.init_from else abs(first / expected - 1) <= INITIAL_TOLERANCE
    yield Finding("initial_loss", near, f"{first:.3f}, and ln {config.model.vocab_size:,} is {expected:.3f}")
    for step in range(2, OVERFIT_STEPS + 1):
        loss = engine.train_step(batches, optim.lr * min(1, step / 10)).loss
        if not loss > OVERFIT_SHARE * first:
            break
    text = f"on the same {rows:,} sequences, the loss went from {first:.3f} to {loss:.3f} in {step} steps"
    yield Finding("overfit", loss <= OVERFIT_SHARE * first, text)


def _rate_range(engine: Engine, loader: Loader, plot: Path, start: StoredModel | None) -> Finding:
    """The rate rises through the range, a step at each value. The run's own must lie below where the loss turns up.

    A trained model's loss need not fall first. It must not have risen by then, against the same batches at rate 0.
    """
    lr = engine.config.optim.lr
    factors = [RANGE[0] * (RANGE[1] / RANGE[0]) ** (step / (RANGE_STEPS - 1)) for step in range(RANGE_STEPS)]
    losses: list[float] = []
    for factor, batches in zip(factors, islice(loader.train_steps(1), RANGE_STEPS), strict=True):
        losses.append(engine.train_step(batches, lr * factor).loss)
        if not losses[-1] < 2 * losses[0]:
            break
    rates = [lr * factor for factor in factors[: len(losses)]]
    smooth = [fmean(losses[max(0, i - SMOOTHING // 2) : i + SMOOTHING // 2 + 1]) for i in range(len(losses))]
    points = zip([losses[0], *smooth[1:]], rates, strict=True)
    lowest, turn = min((loss, rate) for loss, rate in points if not math.isnan(loss))
    engine.world.on_main(lambda: _plot(rates, losses, lr, plot))
    if start:
        engine.load(start)
        first, stop = RANGE_STEPS // 2 - SMOOTHING // 2, RANGE_STEPS // 2 + SMOOTHING // 2 + 1
        before = fmean(engine.train_step(loader.train_step(step + 1), 0.0).loss for step in range(first, stop))
        after = fmean(losses[first:stop] or losses[-1:])
        text = f"around optim.lr, {lr:.3g}, the loss is {after:.3f}, and without training {before:.3f}; see {plot}"
        return Finding("lr_range", after <= HARMLESS_RISE * before, text)
    text = f"the loss is lowest, {lowest:.3f}, at a rate of {turn:.3g}, and optim.lr is {lr:.3g}; see {plot}"
    return Finding("lr_range", lr <= turn and lowest < 0.95 * losses[0], text)


def _plot(rates: list[float], losses: list[float], lr: float, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(rates, losses)
    axes.axvline(lr, color="tab:red", linestyle="--", label="optim.lr")
    axes.set(xscale="log" if lr else "linear", xlabel="learning rate, raised in each step", ylabel="loss")
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
