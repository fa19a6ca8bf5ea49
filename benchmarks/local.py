"""The tokens/s that `llm plan --gpu local` foresees, against those of a short run."""

import argparse
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.memory import overrides_of
from llm.config.load import load_config
from llm.data.mixture import Mixture
from llm.parallel.world import World
from llm.plan.forecast import Plan
from llm.train.loop import train
from llm.train.measure import measured_device
from llm.train.records import METRICS, read_lines
from llm.train.setup import plan_here

CASES = (
    "dim=64 num_layers=2 num_experts=0 batch_size=16",
    "dim=128 num_layers=4 num_experts=0 batch_size=16",
    "dim=128 num_layers=4 num_experts=4 batch_size=16",
    "dim=192 num_layers=3 num_experts=16 top_k=2 batch_size=16",
    "dim=256 num_layers=2 num_experts=0 batch_size=24 micro_batch_size=4 name=adamw",
    "dim=128 num_layers=3 num_experts=0 seq_len=1024 batch_size=4",
    "dim=192 num_layers=4 num_experts=0 batch_size=8 recompute=full",
    "dim=128 num_layers=4 num_experts=8 moe_every=2 batch_size=16 recompute=selective",
    "dim=192 num_layers=2 num_experts=0 batch_size=8 precision=fp32 tie_embeddings=true",
    "dim=512 num_layers=2 num_experts=0 seq_len=128 batch_size=8",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards")
    parser.add_argument("cases", nargs="*", default=CASES, help="changes to the preset `tiny`")
    parser.add_argument("--minutes", type=float, default=0.2)
    args, world = parser.parse_args(), World.detect()
    for case in args.cases:
        with tempfile.TemporaryDirectory() as out:
            fixed = [f"out={out}", f"data.path={args.shards}", f"train.minutes={args.minutes}", "eval.tokens=256"]
            config = load_config("tiny", [*fixed, "log.sample_tokens=0", *overrides_of(case.split())])
            plan = plan_here(config, Mixture(config.data), world)
            expected = Plan(plan.config, replace(plan.setting, device=measured_device(plan))).tokens_per_s
            train(plan.config, world)
            speeds = [line["tokens_per_s"] for line in read_lines(Path(out, METRICS))]
        actual = statistics.median(speeds[len(speeds) // 2 :])
        print(f"{expected / actual - 1:+6.1%}  {expected:7,.0f} for {actual:7,.0f} tokens/s  {case}", flush=True)


if __name__ == "__main__":
    main()
