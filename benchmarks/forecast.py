"""The planner's whole loop on real text: a ladder, a law, a plan, and the runs that it is then held to.

The same command continues where it stopped.
"""

import argparse
import json
import statistics
from pathlib import Path

from benchmarks.command import llm
from llm.config.load import load_config
from llm.data.shards import ShardSet
from llm.plan.counts import active_params, flops_per_token
from llm.plan.hardware import GPUS
from llm.plan.ladder import LADDER_WIDTHS
from llm.plan.recipe import Setting
from llm.plan.size import shape_near
from llm.train.records import METRICS, read_lines

REACH, RIVAL = 10, 3  # times the largest rung's compute, and times the planned size


def finished(run: Path) -> dict:
    config, lines = load_config(str(run / "config.yaml")), list(read_lines(run / METRICS))
    return {
        "params": active_params(config.model),
        "flops": lines[-1]["tokens"] * flops_per_token(config.model, config.data.seq_len),
        "minutes": (lines[-1]["seconds"] - lines[0]["seconds"]) / 60,
        "speed": statistics.median(line["tokens_per_s"] for line in lines),
        "loss": lines[-1]["val_loss"],
        "compiled": config.train.compile,
        "plan": config.plan,
    }


def made(path: Path, *command: object) -> Path:
    """The command's last argument names the path."""
    if not path.exists():
        llm(*command, path)
    return path


def trained(config: Path, run: Path, *overrides: str) -> dict:
    llm("train", config, f"out={run}", *overrides)
    return finished(run)


def forecast(texts: list[str], folder: Path, vocab_size: int, ladder_flops: float) -> dict:
    """The planned run with REACH times the compute of the largest rung."""
    tokenizer = made(folder / "tokenizer", "tokenizer", *texts, "--vocab-size", vocab_size, "--out")
    shards = made(folder / "shards", "shard", *texts, "--tokenizer", tokenizer, "--out")
    (base := folder / "base.yaml").write_text(json.dumps({"data": {"path": str(shards), "seq_len": 256}}))
    rungs = llm("sweep", base, "--flops", ladder_flops, "--out", folder / "sweep")
    made(folder / "law.json", "fit", folder / "sweep", "--out")
    flops = REACH * max(finished(Path(run))["flops"] for run in rungs["runs"])
    far = planned(folder, "far", "--flops", flops)
    return far | {"forecast": llm("plan", folder / "far.yaml", "--law", folder / "law.json")["loss"]}


def planned(folder: Path, name: str, *budget: object) -> dict:
    plan = ("plan", "--data", folder / "shards", "--law", folder / "law.json", "--dense", "--gpu", "local")
    return trained(made(folder / f"{name}.yaml", *plan, *budget, "--write"), folder / name)


def rivals(folder: Path, minutes: float) -> dict[str, dict]:
    """The model that is planned for this time, and two others that then get as long as it took."""
    results = {"planned": (ours := planned(folder, "timed", "--hours", minutes / 60))}
    setting = Setting(GPUS["h100"], 1, ShardSet(folder / "shards").manifest.vocab_size)
    for name, factor in (("smaller", 1 / RIVAL), ("larger", RIVAL)):
        model = shape_near({"out": "-", "data.path": "-"}, setting, factor * ours["params"], LADDER_WIDTHS).model
        shape = (f"model.dim={model.dim}", f"model.num_layers={model.num_layers}", f"train.compile={ours['compiled']}")
        results[name] = trained(folder / "base.yaml", folder / name, *shape, f"train.minutes={ours['minutes']:.3f}")
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="+", metavar="NAME=INPUT,INPUT")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--vocab-size", type=int, default=512)
    parser.add_argument("--ladder-flops", type=float, default=1e14)
    parser.add_argument("--minutes", type=float, default=3, help="for the planned model and each rival; 0 is none")
    args, errors = parser.parse_args(), []
    for name, _, texts in (corpus.partition("=") for corpus in args.corpora):
        far = forecast(texts.split(","), args.out / name, args.vocab_size, args.ladder_flops)
        errors.append(far["forecast"] / far["loss"] - 1)
        print(f"{name}: forecast {far['forecast']:.3f}, reached {far['loss']:.3f} ({errors[-1]:+.1%})", flush=True)
        for kind, run in rivals(args.out / name, args.minutes).items() if args.minutes else ():
            speed = (
                f", {run['plan'].tokens_per_s / run['speed'] - 1:+.1%} tokens/s foreseen" if kind == "planned" else ""
            )
            print(f"  {kind:8}{run['params']:10,} parameters, {run['minutes']:.1f} min, loss {run['loss']:.3f}{speed}")
    print(f"Median error of the forecast: {statistics.median(map(abs, errors)):.1%}")


if __name__ == "__main__":
    main()
