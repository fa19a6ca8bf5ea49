"""The seconds that every command takes, from a shell and inside a running Python, at sizes a factor of ten apart."""

import argparse
import contextlib
import io
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import llm
from llm.cli.app import app
from llm.train.records import METRICS, read_lines

SIZES = {
    "small": {"bytes": 10**7, "gpus": 1600, "model": "model.dim=160 model.num_layers=5"},
    "large": {"bytes": 10**8, "gpus": 16000, "model": "model.dim=448 model.num_layers=9"},
}
TRAIN = "train tiny out=run data.path=shards {model} train.batch_size=8 train.steps=50 train.compile=false"
TRAIN += " eval.tokens=256 log.sample_tokens=0"
COMMANDS = {
    "--help": "--help",
    "tokenizer": "tokenizer ../text.jsonl --vocab-size 6000 --out tokenizer",
    "shard": "shard ../text.jsonl --tokenizer tokenizer --out shards",
    "inspect --verify": "inspect shards --verify",
    "plan": "plan --gpu a100 --gpus {gpus} --hours 300",
    "first step, and its save": TRAIN + " train.stop_at_step=1",
    "resume, 5 steps, save": TRAIN + " train.stop_at_step=6",
    "report": "report run",
    "eval, 16k tokens": "eval run --tokens 16384",
    "export": "export run --out exported",
    "load, first token": "generate run The --max-tokens 1",
}


def from_shell(words: list[str]) -> None:
    subprocess.run([sys.executable, "-m", "llm", *words], check=True, capture_output=True)


def from_python(words: list[str]) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        if words[0] == "generate":
            llm.load(words[1]).generate(words[2], max_tokens=1)
        else:
            app(words, standalone_mode=False)


def timings(call: Callable[[list[str]], None], size: dict, folder: Path) -> Iterator[tuple[str, float]]:
    folder.mkdir()
    with contextlib.chdir(folder):
        for name, line in COMMANDS.items():
            began = time.perf_counter()
            call(shlex.split(line.format(**size)))
            yield name, time.perf_counter() - began
        speed = statistics.median(line["tokens_per_s"] for line in read_lines(Path("run", METRICS)))
        yield "one of those steps", 8 * 256 / speed


def write_text(corpus: Path, size: int, path: Path) -> None:
    """Evenly from all files."""
    lines = [line for file in sorted(corpus.glob("*.jsonl")) for line in file.read_bytes().splitlines(keepends=True)]
    share = size / sum(map(len, lines))
    path.write_bytes(b"".join(line for at, line in enumerate(lines) if at * share % 1 < share))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder with at least 100 MB of JSONL")
    corpus, columns = parser.parse_args().corpus, {}
    for name, size in SIZES.items():
        with tempfile.TemporaryDirectory() as scratch:
            write_text(corpus, size["bytes"], Path(scratch, "text.jsonl"))
            if not columns:  # so that Python has imported everything
                list(timings(from_python, size, Path(scratch, "warm")))
            for way, call in (("shell", from_shell), ("Python", from_python)):
                columns[f"{name}, {way}"] = dict(timings(call, size, Path(scratch, way)))
    print("| Seconds", *columns, sep=" | ", end=" |\n")
    for row in (*COMMANDS, "one of those steps"):
        print(f"| {row}", *(f"{column[row]:.2f}" for column in columns.values()), sep=" | ", end=" |\n")


if __name__ == "__main__":
    main()
