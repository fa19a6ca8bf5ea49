"""The whole `llm shard` command against `datasets.map` and datatrove, on the same files and cores; and the loader."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

MIB = 2**20


def with_datasets(folder: str, tokenizer: str, out: str) -> None:
    import datasets
    import tokenizers

    backend = tokenizers.Tokenizer.from_file(f"{tokenizer}/tokenizer.json")

    def encode(batch: dict) -> dict:
        return {"ids": [row.ids for row in backend.encode_batch_fast(batch["text"])]}

    text = datasets.load_dataset("json", data_files=f"{folder}/*.jsonl", split="train", cache_dir=out)
    text.map(encode, batched=True, num_proc=len(os.sched_getaffinity(0)), remove_columns=["text"])


def with_datatrove(folder: str, tokenizer: str, out: str) -> None:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    eos = json.loads(Path(tokenizer, "tokenizer_config.json").read_bytes())["eos_token"]
    encode = DocumentTokenizer(out, f"{tokenizer}/tokenizer.json", eos_token=eos, shuffle_documents=False)
    cores = len(os.sched_getaffinity(0))
    LocalPipelineExecutor([JsonlReader(folder), encode], tasks=cores, logging_dir=f"{out}/logs").run()


PEERS = {"datasets": with_datasets, "datatrove": with_datatrove}


def timed(*command: object) -> tuple[float, float]:
    """The seconds, and the MiB of its largest process."""
    began, peak = time.perf_counter(), 0
    job = psutil.Popen([sys.executable, *map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while job.poll() is None:
        try:
            peak = max(peak, *(process.memory_info().rss for process in (job, *job.children(recursive=True))))
            job.wait(0.2)
        except psutil.Error:
            continue
    if job.returncode:
        sys.exit(f"{command} failed.")
    return time.perf_counter() - began, peak / MIB


def copies(files: list[Path], count: int, folder: Path) -> Path:
    """Each copy's documents start with its number, so that none is a duplicate."""
    folder.mkdir()
    for number in range(count):
        for file in files:
            marked = file.read_bytes().replace(b'{"text": "', b'{"text": "%d ' % number)
            (folder / f"{number}-{file.name}").write_bytes(marked if number else file.read_bytes())
    return folder


def race(corpus: Path, tokenizer: Path, times: int, peers: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = copies(sorted(corpus.glob("*.jsonl")), times, Path(scratch, "text"))
        os.sync()
        options = ("--tokenizer", tokenizer, "--dedup", "--out", f"{scratch}/ours")
        ours, memory = timed("-m", "llm", "shard", folder, *options)
        print(f"{times}x  llm shard  {ours:6.1f} s  {memory:5.0f} MiB", flush=True)
        for peer in peers:
            seconds, memory = timed("-m", "benchmarks.shard", "--as", peer, folder, tokenizer, f"{scratch}/{peer}")
            print(f"{times}x  {peer:9}  {seconds:6.1f} s  {memory:5.0f} MiB  {seconds / ours:.1f}x ours", flush=True)


def serve(shards: Path, label: str) -> None:
    from llm.config.load import build_config
    from llm.data.batches import Loader
    from llm.data.mixture import Mixture

    for seq_len, batch_size, masked in ((256, 16, False), (2048, 32, False), (2048, 32, True)):
        settings = {"out": "-", "model.dim": 64, "model.num_layers": 1, "data.path": str(shards)}
        settings |= {"data.seq_len": seq_len, "data.mask_documents": masked}
        config = build_config(settings | {"train.batch_size": batch_size, "train.micro_batch_size": 8})
        began, before = time.perf_counter(), psutil.Process().memory_info().rss
        (loader := Loader(config, Mixture(config.data))).train_step(1)
        started, steps = time.perf_counter(), 2**24 // config.tokens_per_step
        for step in range(steps):
            loader.train_step(2 + step)
        speed = steps * config.tokens_per_step / (time.perf_counter() - started) / 1e6
        grown = (psutil.Process().memory_info().rss - before) / MIB
        shape = f"{batch_size} x {seq_len}{', masked' * masked}"
        print(f"{label}, {shape}: starts in {started - began:.2f} s, {speed:.0f}M tokens/s, {grown:+.0f} MiB")


def main() -> None:
    if sys.argv[1:2] == ["--as"]:
        return PEERS[sys.argv[2]](*sys.argv[3:])
    from benchmarks.command import llm
    from tests.support import sparse_shards

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder of JSONL files")
    parser.add_argument("tokenizer", type=Path)
    parser.add_argument("--times", type=int, nargs="*", default=[1, 10], help="copies of the corpus")
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=list(PEERS))
    args = parser.parse_args()
    for times in args.times:
        race(args.corpus, args.tokenizer, times, args.peers)
    with tempfile.TemporaryDirectory() as scratch:
        llm("shard", args.corpus / "*.jsonl", "--tokenizer", args.tokenizer, "--out", shards := Path(scratch, "shards"))
        serve(shards, "The corpus")
        serve(sparse_shards(shards, Path(scratch, "sparse"), 10**12), "A trillion tokens")


if __name__ == "__main__":
    main()
