"""Race us against the peers on this device, and write results.json and results.png.

Each result is saved as it comes, and a failing contestant is recorded and passed over. Run the same command again
to continue. docs/benchmarks.md has the method.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import sysconfig
import time
from dataclasses import asdict, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.report import ratios, write_plot
from benchmarks.shapes import REHEARSAL, SHAPES, VOCAB_SIZES, Shape
from llm.data.shards import ShardSet
from llm.files import MANIFEST, replace_text
from llm.prep.bpe import sample, train_bpe
from llm.prep.shard import write_shards
from llm.prep.sources import Corpus

OURS = ["ours-adamw", "ours-dense-adamw", "ours"]
PEERS = ["qwen2-moe", "llama4", "llama4-eager"]
GPU_ONLY = ["torchtitan", "liger", "liger-loss", "ours-fp8"]
ENGINES, SHARDED = ["fsdp", "zero1", "zero2", "zero3"], ["ours-adamw", "qwen2-moe"]
LADDER = 1.25  # the ratio between the lengths of our runs
MOE_LENGTHS = (0.4, 1)  # in peers' runs
SOURCE_BYTES = {"cpu": 30e6, "cuda": 200e6}


class OutOfTime(Exception):
    pass


class Race:
    def __init__(self, out: Path, data: Path, machine: dict[str, Any], deadline: float) -> None:
        self._path, self._data, self._deadline = out / "results.json", data, deadline
        machine = machine | {"data": ShardSet(data).fingerprint}
        self.results = {"machine": machine, "trials": {}, "to_a_loss": {}}
        if self._path.exists():
            self.results = json.loads(self._path.read_text())
        if self.results["machine"] != machine:
            raise SystemExit(f"{self._path} is from another machine, data or versions. Choose another --out.")
        self._failed: set[str] = set()

    def trial(self, label: str, shape: Shape, name: str, **options: float | str) -> dict[str, Any]:
        key = "/".join([label, name, *(f"{option}={value}" for option, value in options.items())])
        key += "" if options else f"/micro={shape.micro_batch_size}"
        trials = self.results["trials"]
        if key not in trials or ("error" in trials[key] and key not in self._failed):
            trials[key] = self._run({"name": name, "shape": asdict(shape), "data": str(self._data), **options})
            if "out of memory" in trials[key].get("error", "") and shape.micro_batch_size > 1:
                trials[key] = self.trial(label, _micro(shape, 2), name, **options)
            self._failed.add(key)
            print(key, json.dumps(trials[key]), flush=True)
            self.save()
        return trials[key]

    def speed(self, label: str, shape: Shape, name: str) -> None:
        """Peers also try a smaller micro-batch. Llama 4 runs every expert, and has room for no other."""
        small = _micro(shape, 4) if shape.micro_batch_size * shape.seq_len >= 16384 else shape
        for option in [shape] if name.startswith("ours") else [small] if "llama4" in name else [shape, small]:
            self.trial(label, option, name)

    def on_ranks(self, label: str, shape: Shape, ranks: int) -> None:
        """Each of our engines against the fastest MoE peer under the same library."""
        for engine in ENGINES:
            ours, peer = (self.trial(label, shape, name, engine_name=engine, ranks=ranks) for name in SHARDED)
            if "step_seconds" in ours and "step_seconds" in peer:
                ratio = peer["step_seconds"] / ours["step_seconds"]
                self.results.setdefault("on_ranks", {})[f"{label}/{ranks} ranks, {engine}, over {SHARDED[1]}"] = ratio

    def to_a_loss(self, label: str, shape: Shape, peer: str) -> None:
        """Tune the peer, then find how long a finished run of ours must be to match its loss."""
        races = self.results["to_a_loss"]
        first = next(iter(races), f"{label}/{peer}")  # this race chooses the schedule for the rest
        schedules = ["wsd", "cosine"] if first == f"{label}/{peer}" else [races[first]["schedule"]]
        lr = races.get(f"{label}/llama", {}).get("lr", float(f"{0.22 / shape.dim:.3g}"))
        best, target = self._tune(label, shape, peer, lr, schedules)
        if math.isfinite(target):
            twin = "ours-dense" if peer == "llama" else "ours"
            seconds = {twin: self._seconds_to(target, label, shape, twin)}
            seconds[peer] = self.trial(label, shape, peer, **best)["seconds"]
            races[f"{label}/{peer}"] = {**best, "val_loss": target, "seconds": seconds}
            self.save()

    def moe_against_dense(self, label: str, shape: Shape) -> None:
        """Our MoE's loss, and that of its dense twin when given the same wall time."""
        for steps in (round(share * shape.peer_steps) for share in MOE_LENGTHS):
            moe, dense = (self.trial(label, shape, "ours", steps=steps), self._rung(label, shape, "ours-dense", 0))
            if "seconds" in moe and "seconds" in dense:
                dense_steps = round(_rung_steps(shape, 0) * moe["seconds"] / dense["seconds"])
                dense = self.trial(label, shape, "ours-dense", steps=dense_steps)
                self.results.setdefault("moe_against_dense", {})[f"{label}/{steps}"] = {"moe": moe, "dense": dense}
                self.save()

    def save(self) -> None:
        self.results["ratios"] = ratios(self.results)
        replace_text(self._path, json.dumps(self.results, indent=1) + "\n")

    def _tune(
        self, label: str, shape: Shape, peer: str, lr: float, schedules: list[str]
    ) -> tuple[dict[str, Any], float]:
        """Walk the rate by factors of two until both neighbours, and the other schedules, are worse."""
        best: dict[str, Any] = {"steps": shape.peer_steps, "lr": lr, "schedule": schedules[0]}

        def loss(options: dict[str, Any]) -> float:
            return self.trial(label, shape, peer, **options).get("val_loss", math.inf)

        while loss(best) < math.inf:
            changes = [{"lr": best["lr"] * 2}, {"lr": best["lr"] / 2}] + [{"schedule": s} for s in schedules]
            if not (better := next((best | change for change in changes if loss(best | change) < loss(best)), None)):
                break
            best = better
        return best, loss(best)

    def _seconds_to(self, target: float, label: str, shape: Shape, name: str) -> float | None:
        """Interpolated, in log time, between two finished runs whose losses lie on either side of the target."""

        def rung(index: int) -> tuple[float, float]:
            result = self._rung(label, shape, name, index)
            return result.get("seconds", math.inf), result.get("val_loss", math.inf)

        index = 0
        while abs(index) < 8 and math.isfinite(rung(index)[1]):
            if rung(index)[1] > target:
                index += 1
            elif rung(index - 1)[1] <= target:
                index -= 1
            else:
                (short, above), (long, below) = rung(index - 1), rung(index)
                return long * (short / long) ** ((target - below) / (above - below))
        return None

    def _rung(self, label: str, shape: Shape, name: str, index: int) -> dict[str, Any]:
        return self.trial(label, shape, name, steps=_rung_steps(shape, index))

    def _run(self, request: dict[str, Any]) -> dict[str, Any]:
        ranks = request.pop("ranks", None)
        launcher = [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={ranks}",
        ]
        command = [sys.executable, *(launcher if ranks else []), "-m", "benchmarks.trial", json.dumps(request)]
        # A CPU compiles a kernel for each row count that an expert meets. With this, a peer keeps them all.
        env = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "8192"} if not request["name"].startswith("ours") else {}
        try:
            timeout = None if math.isinf(self._deadline) else self._deadline - time.monotonic()
            done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=os.environ | env)
        except subprocess.TimeoutExpired:
            raise OutOfTime from None
        if done.returncode:
            return {"error": done.stderr.strip()[-1500:] or f"exit status {done.returncode}"}
        return json.loads(done.stdout.splitlines()[-1])


def _rung_steps(shape: Shape, index: int) -> int:
    return max(2, round(0.4 * shape.peer_steps * LADDER**index))


def _micro(shape: Shape, divisor: int) -> Shape:
    return replace(shape, micro_batch_size=shape.micro_batch_size // divisor)


def installed_source(out: Path, vocab_size: int, num_bytes: float) -> Path:
    """Shards of the installed Python packages' source: real text that needs no download."""
    if not (out / MANIFEST).exists():
        files = []
        for path in sorted(Path(sysconfig.get_path("purelib")).rglob("*.py"), key=lambda path: str(path)[::-1]):
            if num_bytes > 0 and path.is_file() and path.read_bytes().isascii():
                files.append(path)
                num_bytes -= path.stat().st_size
        corpus = Corpus.find(files)
        write_shards(corpus, train_bpe(sample(corpus, 30_000_000), vocab_size), out, val=0.02)
    return out


def describe_machine() -> dict[str, Any]:
    # In a process of its own, so that this one holds no memory on the GPU.
    probe = "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else 'cpu')"
    device = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True, check=True).stdout.strip()
    wanted = {"torch", "triton", "transformers", "torchtitan", "liger_kernel", "liger-kernel"}
    versions = {package.name: package.version for package in metadata.distributions() if package.name in wanted}
    return {"device": device, "cores": os.cpu_count(), **versions}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/race"))
    parser.add_argument("--data", type=Path, help="shards; by default, the installed packages' source code")
    parser.add_argument("--part", choices=["speed", "ranks", "loss", "moe"], help="only this part")
    parser.add_argument("--ranks", type=int, default=2, help="for the part `ranks`, which runs only when named")
    parser.add_argument("--shapes", help="only these, separated by commas")
    parser.add_argument("--minutes", type=float, default=math.inf, help="stop after this long")
    parser.add_argument("--rehearse", action="store_true", help="try every contestant on a toy shape")
    args = parser.parse_args()
    deadline, machine = time.monotonic() + 60 * args.minutes, describe_machine()
    kind = "cpu" if machine["device"] == "cpu" else "cuda"
    shapes = REHEARSAL if args.rehearse else SHAPES[kind]
    if args.shapes and not set(args.shapes.split(",")) <= set(shapes):
        parser.error(f"--shapes must be among {', '.join(shapes)}")
    shapes = {label: shapes[label] for label in (args.shapes.split(",") if args.shapes else shapes)}
    args.out.mkdir(parents=True, exist_ok=True)
    sizes = (512, 1e6) if args.rehearse else (VOCAB_SIZES[kind], SOURCE_BYTES[kind])
    race = Race(args.out, args.data or installed_source(args.out / "shards", *sizes), machine, deadline)
    raced = {label: shape for label, shape in shapes.items() if shape.peer_steps}
    try:
        for label, shape in shapes.items() if args.part in (None, "speed") else ():
            for name in OURS + PEERS + (GPU_ONLY if kind == "cuda" or args.rehearse else []):
                race.speed(label, shape, name)
        for label, shape in raced.items() if args.part == "ranks" else ():
            race.on_ranks(label, shape, args.ranks)
        for peer in ("llama", "qwen2-moe") if args.part in (None, "loss") else ():
            for label, shape in raced.items():
                race.to_a_loss(label, shape, peer)
        for label, shape in raced.items() if args.part in (None, "moe") else ():
            race.moe_against_dense(label, shape)
    except OutOfTime:
        print("Out of time. Run the same command again to continue.")
    race.save()
    write_plot(race.results, args.out / "results.png")
    print(json.dumps(race.results["ratios"], indent=1))


if __name__ == "__main__":
    main()
