"""A plan on its iso-FLOP curve."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from llm.plan.counts import active_params
from llm.plan.forecast import Plan


def plot_isoflop(plan: Plan, path: Path) -> None:
    (worth, tokens, supply), active = plan.worth, active_params(plan.config.model)
    figure, factors = Figure(figsize=(6.4, 4), layout="constrained"), np.geomspace(1 / 20, 20, 100)
    axes = figure.subplots()
    for budget in (1 / 3, 1, 3):
        losses = [plan.setting.law.loss(worth * factor, budget * tokens / factor, supply) for factor in factors]
        axes.plot(active * factors, losses, label=f"{budget * plan.flops:.2g} FLOPs")
    axes.plot(active, plan.loss, "ko", label="the plan")
    axes.set(xscale="log", xlabel="active parameters", ylabel="predicted loss")
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
