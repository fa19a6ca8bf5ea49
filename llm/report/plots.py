"""The figures of a report, as SVG. No text from a user goes into them."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, TwoSlopeNorm, to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from llm.report.runs import RunRecords

MARKS = {"resume": (":", 1.8), "rollback": ("--", 1.6)}  # line style and width
MAX_COLUMNS = 400


def colour(index: int) -> str:
    return to_hex(colormaps["tab10"](index % 10))


def curves(runs: Sequence[RunRecords], key: str, title: str, axis: str = "tokens", log: bool = False) -> str | None:
    if not any(key in run.series for run in runs):
        return None
    axes = _axes(title)
    for index, run in enumerate(runs):
        if key in run.series:
            x, y = run.curve(key, axis)
            axes.plot(
                x,
                y,
                color=colour(index),
                linewidth=1.1,
                marker="o" if len(x) < 40 else None,
                markersize=3,
                clip_on=False,
                zorder=3,
            )
        for event in run.events:
            if event.kind in MARKS:
                style, width = MARKS[event.kind]
                axes.axvline(float(run.along(axis, event.step)), color=colour(index), ls=style, lw=width, alpha=0.6)
    axes.set(xlabel=axis, yscale="log" if log else "linear")
    axes.set_xlim(left=0)
    if not (log or "loss" in key or "bpb" in key):
        axes.set_ylim(bottom=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.25)
    return _svg(axes)


def heat_map(run: RunRecords, key: str, title: str) -> str | None:
    """A row for each layer, or for each expert of each layer, and a column for each record."""
    lines = [line for line in run.details if line.get(key)]
    if not lines:
        return None
    lines = lines[:: -(-len(lines) // MAX_COLUMNS)]
    values = np.array([line[key] for line in lines], dtype=float)
    axes, steps = _axes(title), np.array([line["step"] for line in lines])
    edges = np.concatenate([[0], steps])
    if values.ndim == 3:
        rows = np.arange(values[0].size + 1) / values.shape[2]
        style = {"cmap": "RdBu_r", "norm": TwoSlopeNorm(1, 0, max(2.0, float(np.nanmax(values))))}
        axes.set_ylabel("experts, by MoE layer")
        axes.hlines(range(1, values.shape[1]), 0, steps[-1], color="black", linewidth=0.5)
    else:
        positive = values[values > 0] if (values > 0).any() else np.ones(1)
        rows = np.arange(values.shape[1] + 1) - 1.5
        style = {"cmap": "viridis", "norm": LogNorm(positive.min(), 1.01 * positive.max())}
        axes.set_ylabel("embedding (-1), layers" + (", head" if key == "grad_norms" else ""))
    mesh = axes.pcolormesh(edges, rows, values.reshape(len(lines), -1).T, rasterized=True, **style)  # type: ignore[arg-type]
    axes.set_xlabel("step")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.figure.colorbar(mesh)
    return _svg(axes)


def _axes(title: str) -> Axes:
    axes = Figure(figsize=(5.4, 3.3), layout="constrained").subplots()
    axes.set_title(title, loc="left", fontsize=11)
    return axes


def _svg(axes: Axes) -> str:
    text = io.StringIO()
    with rc_context({"svg.fonttype": "none"}):
        axes.figure.savefig(text, format="svg", dpi=150, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))  # type: ignore[union-attr]
    return "<svg" + text.getvalue().partition("<svg")[2]
