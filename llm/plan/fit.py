"""Fitting a law to runs: robustly, with intervals, and with a test on runs that it has not seen."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from llm.errors import UserError
from llm.plan.laws import Law

HUBER = 1e-3  # on the log of the loss
# Tiny models gain abilities in jumps, which no law follows. Below this, a run counts by the root of its compute.
FULL_WEIGHT_FLOPS = 1e18
MIN_RUNS, MIN_SPREAD, MIN_RATIO_SPREAD = 8, 3.0, 2.0
OUTLIER_DEVIATIONS, OUTLIER_FLOOR = 8, 0.07
HELD_OUT_SHARE = 0.2
NUM_RESAMPLES = 200
MIN_EXPONENT, MAX_EXPONENT = 0.02, 2.0
CONSTANTS = ("E", "A", "B", "alpha", "beta")


@dataclass(frozen=True)
class Fit:
    law: Law
    num_runs: int
    outliers: list[int]  # counting from 0
    mean_error: float
    held_out_error: float | None  # on the runs with the most compute, of a law fitted to the others

    def summary(self) -> dict[str, Any]:
        bounds = np.quantile(self.law.resamples, [0.05, 0.95], axis=0).T.tolist()
        params = self.law.best_params(most := self.law.flops_range[1])
        return {
            **{name: getattr(self.law, name) for name in CONSTANTS},
            "intervals": dict(zip(CONSTANTS, bounds, strict=True)),
            "runs": self.num_runs,
            "outliers": len(self.outliers),
            "mean_error": self.mean_error,
            "held_out_error": self.held_out_error,
            "tokens_per_param": most / 6 / params**2,
        }


def fit_law(runs: Sequence[tuple[float, float, float]], num_experts: int = 0, seq_len: int | None = None) -> Fit:
    """Each run is its parameters, its tokens and its loss."""
    logs = np.log(np.array(runs, dtype=float).reshape(-1, 3))
    if problem := _too_narrow(logs):
        raise UserError(f"These runs cannot support a fit: {problem}. `llm sweep` trains a ladder that can.")
    kept = np.ones(len(logs), bool)
    best = _fit(logs)
    # Even under Huber's loss, a few bad runs at the edge bend the law. So the worst goes, for as long as it stands out.
    while (~kept).sum() < 0.1 * len(logs):
        errors = np.abs(_residuals(best, logs)) * kept
        without = kept & (errors < errors.max())
        if errors.max() < max(OUTLIER_FLOOR, OUTLIER_DEVIATIONS * np.median(errors[kept])) or _too_narrow(
            logs[without]
        ):
            break
        kept, best = without, _fit(logs[without], [best])
    logs, rng = logs[kept], np.random.default_rng(0)
    if not MIN_EXPONENT < min(best[3:]) <= max(best[3:]) < MAX_EXPONENT or min(_shares(best, logs)) < HUBER:
        raise UserError("The loss of these runs does not fall with both parameters and tokens, so no law fits them.")
    resamples = [_fit(logs[rng.integers(len(logs), size=len(logs))], [best]) for _ in range(NUM_RESAMPLES)]
    flops = 6 * np.exp(logs[:, :2].sum(1))
    law = replace(
        Law(*_constants(best)),
        flops_range=(float(flops.min()), float(flops.max())),
        num_experts=num_experts,
        seq_len=seq_len,
        least_ratio=float(np.exp(np.diff(logs[:, :2]).min())),
        resamples=tuple(map(_constants, resamples)),
    )
    seen, unseen = np.split(logs[flops.argsort()], [len(logs) - max(1, round(HELD_OUT_SHARE * len(logs)))])
    held_out = None if _too_narrow(seen, MIN_RUNS - 2) else _error(_fit(seen), unseen)
    return Fit(law, len(runs), np.flatnonzero(~kept).tolist(), _error(best, logs), held_out)


def _too_narrow(logs: np.ndarray, least: int = MIN_RUNS) -> str | None:
    if (count := len(np.unique(logs[:, :2], axis=0))) < least:
        return f"five constants need {least} different runs, and there are {count}"
    for name, column in (("parameters", logs[:, 0]), ("tokens", logs[:, 1])):
        if np.ptp(column) < np.log(MIN_SPREAD) or len(np.unique(column.round(1))) < 3:
            return f"their {name} must take three values or more, and span a factor of {MIN_SPREAD:g}"
    if np.ptp(logs[:, 1] - np.polyval(np.polyfit(logs[:, 0], logs[:, 1], 1), logs[:, 0])) < np.log(MIN_RATIO_SPREAD):
        return "their tokens follow from their size, so the effects of the two cannot be told apart"
    return None


def _fit(logs: np.ndarray, starts: Sequence[np.ndarray] = ()) -> np.ndarray:
    """The logs of E, A and B, then alpha and beta."""
    from scipy.optimize import least_squares

    if not starts:  # each term starts as a share of the typical loss
        params, tokens, loss = logs.mean(0)
        starts = [
            np.array([loss + np.log(floor), rest + alpha * params, rest + beta * tokens, alpha, beta])
            for floor, alpha, beta in product((0.3, 0.7), (0.2, 0.6), (0.2, 0.6))
            for rest in [loss + np.log((1 - floor) / 2)]
        ]
    bounds = ([-10, -50, -50, 0, 0], [10, 100, 100, 1.01 * MAX_EXPONENT, 1.01 * MAX_EXPONENT])
    options = {"loss": "huber", "f_scale": HUBER, "x_scale": "jac", "ftol": 1e-10, "max_nfev": 300}
    weights = _weights(logs)
    residuals, slopes = lambda x: _residuals(x, logs) * weights, lambda x: _slopes(x, logs) * weights[:, None]
    results = (least_squares(residuals, start, slopes, bounds, **options) for start in starts)
    return min(results, key=lambda result: result.cost).x


def _weights(logs: np.ndarray) -> np.ndarray:
    flops = np.minimum(6 * np.exp(logs[:, :2].sum(1)), FULL_WEIGHT_FLOPS)
    return np.sqrt(flops / flops.max())


def _terms(x: np.ndarray, logs: np.ndarray) -> np.ndarray:
    return np.exp(np.stack([np.full(len(logs), x[0]), x[1] - x[3] * logs[:, 0], x[2] - x[4] * logs[:, 1]], axis=1))


def _residuals(x: np.ndarray, logs: np.ndarray) -> np.ndarray:
    return np.log(_terms(x, logs).sum(1)) - logs[:, 2]


def _slopes(x: np.ndarray, logs: np.ndarray) -> np.ndarray:
    terms = _terms(x, logs)
    shares = terms / terms.sum(1, keepdims=True)
    return np.hstack([shares, -shares[:, 1:] * logs[:, :2]])


def _shares(x: np.ndarray, logs: np.ndarray) -> np.ndarray:
    """How much of the loss the size and the tokens each move, over these runs."""
    return np.ptp(_terms(x, logs)[:, 1:], axis=0) / np.exp(logs[:, 2].mean())


def _error(x: np.ndarray, logs: np.ndarray) -> float:
    return float(np.abs(np.expm1(_residuals(x, logs))).mean())


def _constants(x: np.ndarray) -> tuple[float, float, float, float, float]:
    return (*np.exp(x[:3]).tolist(), *x[3:].tolist())
