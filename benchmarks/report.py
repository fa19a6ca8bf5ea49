"""From a race's trials to its ratios and its plot."""

from pathlib import Path
from typing import Any

MOE_PEERS = ("qwen2-moe", "liger", "liger-loss", "torchtitan", "llama4", "llama4-eager")


def speeds(results: dict[str, Any]) -> dict[str, dict[str, dict[str, float]]]:
    """Each contestant's fastest trial, by shape."""
    table: dict[str, dict[str, dict[str, float]]] = {}
    for key, trial in results["trials"].items():
        if "tokens_per_s" in trial:
            label, name, _ = key.split("/")
            row = table.setdefault(label, {})
            row[name] = max(trial, row.get(name, trial), key=lambda trial: trial["tokens_per_s"])
    return table


def ratios(results: dict[str, Any]) -> dict[str, dict[str, float]]:
    table = {}
    for label, trials in speeds(results).items():
        row: dict[str, float] = {}
        if ours := trials.get("ours-adamw"):
            others = [name for name in (*MOE_PEERS, "ours-dense-adamw") if name in trials]
            row = {f"tokens/s over {name}": ours["tokens_per_s"] / trials[name]["tokens_per_s"] for name in others}
            if peers := [trials[name] for name in MOE_PEERS if name in trials]:
                fastest = max(peers, key=lambda trial: trial["tokens_per_s"])
                row["memory over the fastest MoE peer"] = ours["memory_gib"] / fastest["memory_gib"]
        table[label] = row
    for key, race in results["to_a_loss"].items():
        (label, peer), seconds = key.split("/"), race["seconds"]
        sooner = {f"{name} sooner than {peer}": seconds[peer] / s for name, s in seconds.items() if s and name != peer}
        table[label] = table.get(label, {}) | sooner
    for key, ratio in results.get("on_ranks", {}).items():
        label, name = key.split("/")
        table.setdefault(label, {})[name] = ratio
    for key, pair in results.get("moe_against_dense", {}).items():
        (label, steps), gain = key.split("/"), pair["dense"]["val_loss"] - pair["moe"]["val_loss"]
        table.setdefault(label, {})[f"loss of dense less that of MoE, in the time of {steps} MoE steps"] = gain
    return {label: {name: round(value, 2) for name, value in row.items()} for label, row in table.items()}


def write_plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    if not (table := speeds(results)):
        return
    figure = Figure(figsize=(4.2 * len(table), 6.4), layout="constrained")
    for (top, bottom), (label, trials) in zip(
        figure.subplots(2, len(table), squeeze=False).T, table.items(), strict=True
    ):
        names = sorted(trials, key=lambda name: trials[name]["tokens_per_s"])
        colours = ["tab:blue" if name.startswith("ours") else "tab:gray" for name in names]
        top.barh(names, [trials[name]["tokens_per_s"] for name in names], color=colours)
        top.set(title=f"{label} on {results['machine']['device']}", xlabel="tokens/s")
        for name in ("ours", "ours-dense", "llama", "qwen2-moe"):
            runs = [
                (trial["seconds"], trial["val_loss"])
                for key, trial in results["trials"].items()
                if key.startswith(f"{label}/{name}/") and trial.get("val_loss", 1e9) < 1e9
            ]
            if runs:
                bottom.plot(*zip(*sorted(runs), strict=True), "o-" if name.startswith("ours") else "x", label=name)
                bottom.legend()
        bottom.set(xlabel="training seconds of a finished run", ylabel="validation loss", xlim=(0, None))
    figure.savefig(path, dpi=80)
