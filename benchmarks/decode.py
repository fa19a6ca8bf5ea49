"""Decoding speed and the cost of quantizing, beside transformers and llama.cpp.

    python -m benchmarks.decode dense         # SmolLM2-135M
    python -m benchmarks.decode moe           # a Llama 4 with 16 experts and random weights
    python -m benchmarks.decode perplexity    # SmolLM2-135M; --text FILE

llama.cpp's figures need its programs on PATH. The exit status is 1 if a target is missed.
"""

import argparse
import json
import math
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
import transformers

import llm
from llm.interop.gguf import export_gguf
from llm.interop.stored import open_model

SMOL = "HuggingFaceTB/SmolLM2-135M"
PROMPT = "The history of the steam engine"
GGUF_TYPES = {None: "BF16", "int8": "Q8_0", "int4": "Q4_0"}
CPU_TARGETS = {("dense", None): 1.5, ("dense", "int8"): 2.5, ("moe", None): 4}
GPU_TARGET = 3
WINDOW = 512
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def random_llama4(folder: Path) -> str:
    """0.37B parameters, of which 0.09B are active; on a GPU, 8.9B and 1.3B."""
    dim, layers, hidden = (2048, 20, 4096) if DEVICE == "cuda" else (768, 8, 1024)
    if not folder.exists():
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
        shape = {"hidden_size": dim, "num_hidden_layers": layers, "intermediate_size": hidden, "head_dim": 128}
        shape |= {"num_attention_heads": dim // 128, "num_key_value_heads": 2, "num_local_experts": 16}
        ends = {"vocab_size": len(tokenizer), "tie_word_embeddings": True, "bos_token_id": 0, "eos_token_id": 0}
        torch.manual_seed(0)
        with torch.device(DEVICE):
            config = transformers.Llama4TextConfig(**shape, **ends)
            transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return str(folder)


def run(*command: object) -> subprocess.CompletedProcess:
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", check=True)


def gguf_file(name: str, quantize: str | None, work: Path) -> Path:
    whole, wanted = (work / f"{Path(name).name}-{GGUF_TYPES[kind]}.gguf" for kind in (None, quantize))
    if not whole.exists():
        export_gguf(open_model(name), whole, torch.bfloat16)
    if not wanted.exists():
        run("llama-quantize", whole, wanted, GGUF_TYPES[quantize])
    return wanted


def tokens_per_s(generate: Callable[[int], int], args: argparse.Namespace) -> float:
    """The median of whole calls, prompt included, after a short one."""
    generate(4)
    speeds = []
    for _ in range(args.repeats):
        start = time.perf_counter()
        assert generate(args.tokens) == args.tokens
        speeds.append(args.tokens / (time.perf_counter() - start))
    return statistics.median(speeds)


def transformers_speed(name: str, args: argparse.Namespace) -> float:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(DEVICE)
    inputs = transformers.AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt").to(DEVICE)

    def generate(count: int) -> int:
        out = model.generate(**inputs, max_new_tokens=count, do_sample=False, eos_token_id=None)
        return out.shape[1] - inputs.input_ids.shape[1]

    return tokens_per_s(generate, args)


def our_speed(name: str, quantize: str | None, args: argparse.Namespace) -> float:
    lm = llm.load(name, "bf16", quantize=quantize, compile=args.compile)
    lm.stop_ids = []
    return tokens_per_s(lambda count: len(list(lm.stream_ids(PROMPT, max_tokens=count, temperature=0))), args)


def speed(args: argparse.Namespace) -> bool:
    name, met = SMOL if args.part == "dense" else random_llama4(args.work / "llama4"), True
    theirs = transformers_speed(name, args)
    print(f"transformers BF16: {theirs:.1f} tokens/s", flush=True)
    for quantize, gguf_type in GGUF_TYPES.items():
        ours = our_speed(name, quantize, args)
        target = CPU_TARGETS.get((args.part, quantize), 0) if DEVICE == "cpu" else GPU_TARGET
        met &= ours >= target * theirs
        line = f"{quantize or 'bf16'}: {ours:.1f} tokens/s, {ours / theirs:.2f}x (target {target or 'none'})"
        if shutil.which("llama-bench"):
            options = ["-t", torch.get_num_threads(), "-p", 0, "-n", args.tokens, "-r", args.repeats, "-o", "json"]
            (result,) = json.loads(run("llama-bench", "-m", gguf_file(name, quantize, args.work), *options).stdout)
            line += f"; llama.cpp {gguf_type}: {statistics.median(result['samples_ts']):.1f}"
        print(line, flush=True)
    return met


def perplexity(args: argparse.Namespace) -> bool:
    """As llama-perplexity counts: the second half of each window. Each side is held against its own BF16."""
    text = args.text.read_text() if args.text else "\n".join(topics.values())
    (file := args.work / "text.txt").write_text(text := text[: 10 * WINDOW * args.windows])
    ours, theirs, sizes = {}, {}, {}
    for quantize, gguf_type in GGUF_TYPES.items():
        lm = llm.load(SMOL, "bf16", quantize=quantize)
        windows = torch.tensor(lm.encode(text)[: WINDOW * args.windows], device=DEVICE).view(-1, WINDOW)
        half = WINDOW // 2
        losses = [F.cross_entropy(lm.logits(ids[None])[0, half:-1].float(), ids[half + 1 :]) for ids in windows]
        ours[quantize] = math.exp(torch.stack(losses).mean())
        sizes[quantize] = sum(part.numel() * part.element_size() for part in lm.model.layers.buffers())
        line = f"{quantize or 'bf16'}: {ours[quantize]:.3f} ({ours[quantize] / ours[None] - 1:+.2%})"
        line += f", {sizes[quantize] / sizes[None]:.1%} of the size"
        if shutil.which("llama-perplexity"):
            options = ["-f", file, "-c", WINDOW, "--chunks", args.windows, "-t", torch.get_num_threads()]
            done = run("llama-perplexity", "-m", gguf_file(SMOL, quantize, args.work), *options)
            theirs[quantize] = float(re.findall(r"PPL = ([\d.]+)", done.stdout + done.stderr)[-1])
            line += f"; llama.cpp {gguf_type}: {theirs[quantize]:.3f} ({theirs[quantize] / theirs[None] - 1:+.2%})"
        print(line, flush=True)
    beats_q4_0 = not theirs or ours["int4"] / ours[None] <= theirs["int4"] / theirs[None]
    return ours["int8"] < 1.01 * ours[None] and sizes["int4"] < 0.35 * sizes[None] and beats_q4_0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["dense", "moe", "perplexity"])
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="compile our step first")
    parser.add_argument("--text", type=Path, help="default: Python's help topics")
    parser.add_argument("--windows", type=int, default=6)
    parser.add_argument("--work", type=Path, help="keeps the converted models for another time")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        args.work = args.work or Path(scratch)
        args.work.mkdir(exist_ok=True)
        sys.exit(0 if (perplexity if args.part == "perplexity" else speed)(args) else 1)


if __name__ == "__main__":
    main()
