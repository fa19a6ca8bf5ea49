"""The page: a table of the runs, their curves together, and then each run's layers, events and samples."""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from llm.errors import UserError
from llm.files import replace_text
from llm.report import plots
from llm.report.runs import RunRecords

MAX_SAMPLES = 8
HEAD = """<!doctype html>
<!-- Written by `llm report`. -->
"""
STYLE = """<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<title>Training report</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff }
body { max-width: 1400px; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; margin: 1em 0; display: block; overflow-x: auto }
th, td { text-align: left; vertical-align: top; padding: .25em 1.2em .25em 0; border-bottom: 1px solid #ddd }
pre { margin: 0; white-space: pre-wrap; overflow-wrap: anywhere; unicode-bidi: isolate }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(400px, 100%), 1fr)); gap: .5em }
.plots svg { width: 100%; height: auto }
</style>
"""
CURVES = (
    ("loss", "Training loss"),
    ("val_loss", "Validation loss"),
    ("val_bpb", "Validation bits per byte, by wall time", "seconds"),
    ("grad_norm", "Gradient norm", "tokens", True),
    ("lr", "Learning rate"),
    ("tokens_per_s", "Tokens per second"),
    ("max_expert_load", "The busiest expert's load over the mean"),
    ("dead_experts", "Experts without a token"),
    ("memory_gib", "Peak memory of rank 0, in GiB"),
    ("data_wait_s", "Wait for data in a step, in seconds"),
)
HEAT_MAPS = (
    ("expert_loads", "Expert loads over the mean"),
    ("grad_norms", "Gradient norms"),
    ("activation_rms", "Activation sizes (RMS)"),
)


class Html(str):
    """Text that is already markup. Everything else is escaped."""


def write_report(folders: Sequence[Path], out: Path) -> None:
    if out.exists() and not (out.is_file() and out.read_bytes().startswith(HEAD.encode())):
        raise UserError(f"{out} exists and was not written by `llm report`. Choose another --out.")
    names = [folder.resolve().name for folder in folders]
    names = names if len(set(names)) == len(names) else list(map(str, folders))
    runs = [RunRecords.read(folder, name) for folder, name in zip(folders, names, strict=True)]
    labels = [Html(f'<span style="color: {plots.colour(i)}">■</span> {escape(run.name)}') for i, run in enumerate(runs)]
    parts = [HEAD, STYLE, "<h1>Training report</h1>", _summary(runs, labels)]
    parts += ["<p>Dotted lines mark resumes, and dashed lines rollbacks.</p>"]
    parts += [_grid(plots.curves(runs, *curve) for curve in CURVES), _settings(runs, labels)]
    for run, label in zip(runs, labels, strict=True):
        samples = [line for line in run.details if "sample" in line]
        samples = samples[:: -max(1, -(-len(samples) // MAX_SAMPLES))][::-1]
        parts += [
            f"<h2>{label}</h2>",
            _grid(plots.heat_map(run, *heat_map) for heat_map in HEAT_MAPS),
            _table(["Step", "Event"], [[f"{event.step:,}", event.text] for event in run.events]),
            _table(
                ["Step", "Sample"], [[f"{s['step']:,}", Html(f"<pre>\n{escape(s['sample'])}</pre>")] for s in samples]
            ),
        ]
    out.parent.mkdir(parents=True, exist_ok=True)
    replace_text(out, "".join(parts).encode(errors="replace").decode())


def _summary(runs: Sequence[RunRecords], labels: list[Html]) -> str:
    def number(value: float | None, form: str) -> str:
        return "" if value is None else format(value, form)

    rows = []
    for run, label in zip(runs, labels, strict=True):
        speed, mfu = (np.median(run.series[key][1]) if key in run.series else None for key in ("tokens_per_s", "mfu"))
        counts = [number(run.last(key), ",.0f") for key in ("step", "tokens")]
        losses = [number(run.last(key), ".4f") for key in ("loss", "val_loss", "val_bpb")]
        took = timedelta(seconds=round(run.last("seconds") or 0))
        rows.append([label, *counts, took, *losses, number(speed, ",.0f"), number(mfu, ".0%")])
    return _table(["Run", "Steps", "Tokens", "Time", "Loss", "Validation", "Bits per byte", "Tokens/s", "MFU"], rows)


def _settings(runs: Sequence[RunRecords], labels: list[Html]) -> str:
    """Of several runs, those that differ."""
    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "out")
    rows = [[key, *(str(run.settings.get(key, "")) for run in runs)] for key in keys]
    if len(runs) == 1:
        return f"<details><summary>Settings</summary>{_table(['Setting', 'Value'], rows)}</details>"
    return _table(["Settings that differ", *labels], [row for row in rows if len(set(row[1:])) > 1])


def _grid(figures: Iterable[str | None]) -> str:
    return f'<div class="plots">{"".join(filter(None, figures))}</div>'


def _table(header: Sequence[Any], rows: Sequence[Sequence[Any]]) -> str:
    def row(tag: str, cells: Sequence[Any]) -> str:
        texts = (cell if isinstance(cell, Html) else escape(str(cell)) for cell in cells)
        return f"<tr>{''.join(f'<{tag}>{text}</{tag}>' for text in texts)}</tr>\n"

    return f"<table>{row('th', header)}{''.join(row('td', cells) for cells in rows)}</table>" if rows else ""
