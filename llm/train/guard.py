"""Telling a lasting loss spike from noise and from hard data, and saying where in the model it began.

All that it remembers is in the run's position, so a resumed run judges as an unbroken one does.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import fmean, median

from llm.checkpoint.manifest import Position
from llm.config.schema import GuardConfig
from llm.engine.results import Details, StepResult

MAX_SKIPS = 5  # updates in a row whose gradient is not finite
WINDOW, RECENT = 32, 8  # losses that give the noise, and those that give the level
MARGIN = 3  # steps before a spike that may have caused it
PROBE_STEPS = 4
MODEL_SHARE = 1 / 3  # of a rise, that old batches must show too; new data makes a model forget a little
NEARBY_STEPS = 200  # failures closer than this are attempts at the same place


def observe(at: Position, result: StepResult, config: GuardConfig) -> Position:
    """`at` is already at the step that gave `result`."""
    losses, since = _finite(at.losses[-WINDOW:]), at.suspect_since
    if not result.applied:
        since = since or at.step
    elif config.patience and len(losses) >= RECENT:
        noise = median(abs(b - a) for a, b in pairwise(losses))  # for a normal distribution, about its deviation
        if result.loss > _level(losses) + max(4 * noise, _tolerance(_level(losses))):
            since = since or at.step
    remembered = [*at.losses, result.loss if result.applied else None][-WINDOW - 2 * (config.patience or MAX_SKIPS) :]
    return at.but(losses=remembered, suspect_since=since)


def judge(at: Position, config: GuardConfig, loss_on: Callable[[list[int]], float]) -> tuple[Position, str | None]:
    """What has gone wrong, if it lasts. `loss_on` gives the present loss on the batches of some earlier steps."""
    if at.suspect_since is None:
        return at, None
    if at.losses[-1] is None:
        lasting = at.finished or at.losses[-MAX_SKIPS:] == [None] * MAX_SKIPS
        return at, "the gradient is not finite" if lasting else None
    age = at.step - at.suspect_since + 1
    before, lately = at.losses[:-age], _finite(at.losses[-max(1, age // 2) :])
    if not config.patience or len(_finite(before)) < RECENT:
        return at.but(suspect_since=None), None
    level, due = _level(_finite(before)), age >= config.patience or at.finished
    rise = fmean(lately) - level
    high = rise > _tolerance(level) / 2
    if high and (age == 1 or due) and not at.model_at_fault:
        # The batches may just be hard. The model is at fault only if it now does worse on those that it has learnt.
        numbered = list(enumerate(before, at.suspect_since - len(before)))[:-MARGIN]
        known = [(step, loss) for step, loss in numbered if loss is not None][-PROBE_STEPS:]
        then, now = fmean(loss for _, loss in known), loss_on([step for step, _ in known])
        at = at.but(model_at_fault=not now <= then + max(_tolerance(then), MODEL_SHARE * rise))
    if due and high and at.model_at_fault:
        return at, f"the loss rose from {level:.3f} to {max(_finite(at.losses[-age:])):.3f}"
    return at.but(suspect_since=None, model_at_fault=False) if due else at, None


def trusted_step(at: Position) -> int:
    """The last step whose weights have given a healthy loss, or from which the user chose to go on differently."""
    onset = at.suspect_since or at.step + 1
    return max(onset - 2, at.turn.step if at.turn and at.turn.step < onset else 0)


def attempts(at: Position) -> int:
    """Rollbacks that have already been tried against the present trouble."""
    return sum(first_step > (at.suspect_since or at.step) - NEARBY_STEPS for first_step, _ in at.skips)


def first_suspect_step(at: Position) -> int:
    """The first whose batch is skipped, unless a good checkpoint is later. Each attempt goes further back."""
    return max(1, (at.suspect_since or at.step) - min(MARGIN * 4 ** attempts(at), NEARBY_STEPS // 2))


def culprit(now: Details, healthy: Details | None) -> str:
    """The first part whose output is not finite or has changed much, or else what the gradients point to."""
    names = ["the embedding", *(f"layer {layer}" for layer in range(len(now.activation_rms) - 1)), "the head"]
    for name, size in zip(names, now.activation_rms, strict=False):
        if not math.isfinite(size):
            return f"first in {name}, whose output is not finite"
    if broken := [name for name, norm in zip(names, now.grad_norms, strict=True) if not math.isfinite(norm)]:
        return f"first in {broken[-1]}, whose gradient is not finite"  # the backward pass reaches it first
    healthy = healthy or Details([1.0] * len(names), now.activation_rms, [])
    for name, size, usual in zip(names, now.activation_rms, healthy.activation_rms, strict=False):
        if not usual / 2 <= size <= usual * 2:
            return f"first in {name}, whose output's size went from {usual:.3g} to {size:.3g}"
    growth = [norm / max(usual, 1e-30) for norm, usual in zip(now.grad_norms, healthy.grad_norms, strict=True)]
    return f"with outputs of their usual size, and the gradient growing most in {names[growth.index(max(growth))]}"


def _finite(losses: Sequence[float | None]) -> list[float]:
    return [loss for loss in losses if loss is not None]


def _level(losses: list[float]) -> float:
    return min(median(losses[-RECENT:]), median(losses[-WINDOW:]))


def _tolerance(loss: float) -> float:
    return max(0.1, 0.05 * loss)
