"""The planner's speed model against other stacks' published throughput, each run left out of its own calibration."""

import argparse
import csv
import math
import re
import statistics
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from llm.config.load import build_config
from llm.config.schema import RunConfig
from llm.plan.counts import total_params
from llm.plan.hardware import GPUS, Device, find_gpu
from llm.plan.recipe import Setting, resolve_shape
from llm.plan.speed import GPU_RATES, Rates, tokens_per_second

# The table gives widths, depths and parameters. By a word in the name: the vocabulary, and the key heads if fewer.
FAMILIES = {"Llama 3": (128256, 8), "MPT": (50368, None), "OLMo": (100352, None), "nanochat": (32768, None)}
CAPPED_H100 = replace(GPUS["h100"], memory_gib=94, memory_gbs=2400)
Run = tuple[str, RunConfig, Device, int, float]


def described(row: dict[str, str]) -> Run:
    layout = {key: int(value) for key, value in re.findall(r"(\w+)=(\d+)", row["layout"])}
    vocab, kv_heads = next((family for word, family in FAMILIES.items() if word in row["name"]), (32000, None))
    ranks, dim, layers = int(row["gpus"] or 8), int(row["d_model"]), int(row["layers"])
    device = CAPPED_H100 if "HBM2e" in row["gpu"] else find_gpu(row["gpu"])
    tensor, pipeline, micro = layout.get("tp", 1), layout.get("pp", 1), layout.get("mbs", 1)
    data = ranks // tensor // pipeline
    recompute = next((mode for mode in ("full", "selective") if f"ac={mode}" in row["layout"]), "none")
    settings = {
        **{"out": "-", "data.path": "-", "data.seq_len": row["seq_len"], "optim.name": "adamw", "model.nope_every": 1},
        **{"model.dim": dim, "model.num_layers": layers, "model.num_heads": dim // 128, "model.ffn_dim": 1},
        "model.tie_embeddings": "MPT" in row["name"],
        "model.num_kv_heads": kv_heads or dim // 128,
        "train.batch_size": data * layout.get("local_batch", micro),
        **{
            "train.micro_batch_size": micro,
            "train.recompute": recompute,
            "train.precision": row["precision"] or "bf16",
        },
        "train.compile": "eager" not in row["name"],
        **{"parallel.tensor": tensor, "parallel.pipeline": pipeline, "parallel.interleave": 1 + (pipeline > 1)},
        "parallel.replicate": data if "dp" in layout else 1,
    }
    setting = Setting(device, ranks, vocab)
    rest = total_params(resolve_shape(build_config(settings | {"train.precision": "bf16"}), setting).model)
    ffn_dim = 16 * round((int(row["active_params"]) - rest) / (48 * dim * layers))
    config = resolve_shape(build_config(settings | {"model.ffn_dim": ffn_dim}), setting)
    return row["name"], config, device, ranks, float(row["tokens_per_s_per_gpu"])


def log_error(run: Run, rates: Rates) -> float:
    _, config, device, ranks, speed = run
    return math.log(speed * ranks / tokens_per_second(config, device, ranks, rates))


def calibrated(runs: list[Run]) -> Rates:
    def errors(logs: np.ndarray) -> list[float]:
        return [log_error(run, Rates(*np.exp(logs))) for run in runs]

    return Rates(*np.exp(least_squares(errors, np.log([0.5, 0.5, 100]), loss="huber", f_scale=0.05).x).tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, help="a CSV of published runs")
    with parser.parse_args().runs.open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["tokens_per_s_per_gpu"]]
    runs = [described(row) for row in rows if row["total_params"] in ("", row["active_params"])]
    errors = [math.expm1(log_error(run, calibrated([other for other in runs if other is not run]))) for run in runs]
    for run, error in zip(runs, errors, strict=True):
        print(f"{error:+7.1%}  {run[0]}")
    sizes = list(map(abs, errors))
    print(f"Step time, left out: median error {statistics.median(sizes):.1%}, worst {max(sizes):.1%}")
    print(f"Fitted to all {len(runs)}: {calibrated(runs)}\nIn use: {GPU_RATES}")


if __name__ == "__main__":
    main()
