"""The planner's memory formulas against real steps on this computer, and against dry runs of large jobs."""

import argparse
import gc
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
import torch.distributed as dist

from llm.config.layout import Grid, micro_batch_size
from llm.config.load import load_config
from llm.config.schema import AUTO, RunConfig
from llm.data.batches import Batch
from llm.engine import build_engine
from llm.parallel.device import describe_device
from llm.parallel.world import World
from llm.plan.hardware import GPUS, Device
from llm.plan.memory import GIB, estimate_memory
from llm.plan.recipe import Setting, resolve
from llm.train.dry_run import dry_run

# Ranks, a preset and its overrides. Of a setting's key, the last part is enough.
REAL = (
    "1 tiny dim=256 num_layers=4 num_experts=0 seq_len=256 batch_size=16",
    "1 tiny dim=256 num_layers=4 num_experts=8 seq_len=512 batch_size=12 micro_batch_size=4",
    "1 tiny dim=512 num_layers=6 num_experts=0 seq_len=128 batch_size=2 name=adamw",
    "1 tiny dim=384 num_layers=2 num_experts=16 top_k=2 seq_len=256 batch_size=4 precision=fp32",
    "1 tiny dim=192 num_layers=8 num_experts=0 seq_len=1024 batch_size=4 recompute=full",
    "1 tiny dim=256 num_layers=6 num_experts=4 moe_every=2 seq_len=256 batch_size=16 recompute=selective",
    "1 tiny dim=128 num_layers=2 num_experts=0 vocab_size=32768 tie_embeddings=true seq_len=256 batch_size=8",
    "1 tiny dim=256 num_layers=3 num_experts=0 seq_len=256 batch_size=16 compile=true",
    "1 tiny dim=256 num_layers=3 num_experts=8 seq_len=256 batch_size=16 compile=true",
    "1 tiny dim=256 num_layers=3 num_experts=0 seq_len=256 batch_size=16 compile=true recompute=selective",
    "2 tiny dim=384 num_layers=4 num_experts=0 seq_len=256 batch_size=8",
    "2 tiny dim=256 num_layers=4 num_experts=8 seq_len=256 batch_size=12 micro_batch_size=2 expert=2",
    "2 tiny dim=256 num_layers=4 num_experts=0 num_kv_heads=2 seq_len=256 batch_size=8 tensor=2",
    "2 tiny dim=256 num_layers=6 num_experts=0 seq_len=256 batch_size=8 micro_batch_size=2 pipeline=2",
    "2 tiny dim=384 num_layers=4 num_experts=0 seq_len=256 batch_size=4 engine=zero1",
    "2 tiny dim=384 num_layers=4 num_experts=0 seq_len=256 batch_size=4 engine=zero2",
    "2 tiny dim=384 num_layers=4 num_experts=0 seq_len=256 batch_size=4 engine=zero3",
    *(f"2 tiny dim=256 num_layers=8 seq_len=128 batch_size=12 micro_batch_size=2 engine=zero{n}" for n in (1, 2, 3)),
)
DRY = (
    "512 llama4-scout train.tokens=1T",
    "2048 llama4-maverick train.tokens=1T",
    "64 small dim=4096 num_layers=32 ffn_dim=14336 vocab_size=128256 seq_len=8192 batch_size=128",
    "8 small dim=2048 num_layers=16 seq_len=2048 batch_size=256 name=adamw",
    "256 small dim=8192 num_layers=20 num_kv_heads=8 seq_len=8192 batch_size=128 tensor=8 recompute=selective",
    "128 small dim=4096 num_layers=16 seq_len=4096 batch_size=256 micro_batch_size=1 pipeline=4 recompute=full",
    "64 small-moe dim=2048 num_layers=12 num_experts=64 seq_len=2048 batch_size=512 expert=8 replicate=2",
    "32 small dim=3072 num_layers=12 seq_len=32768 batch_size=8 context=4 recompute=selective",
)
SECTIONS = ("model", "data", "train", "optim", "parallel")


def overrides_of(settings: list[str]) -> list[str]:
    owners = {key: name for name in SECTIONS for key in RunConfig.model_fields[name].annotation.model_fields}
    return [f"{owners[key]}.{s}" if (key := s.partition("=")[0]) in owners else s for s in settings]


def case(text: str, device: Device) -> tuple[RunConfig, int]:
    ranks, preset, *settings = text.split()
    overrides = ["train.compile=false", *overrides_of(settings)]
    if "adamw" not in text:
        overrides.append("optim.expert_every=1")  # or the few steps that are measured may update no expert
    config = load_config(preset, overrides, {"out": "-", "data.path": "-"})
    usual = 32768 if device.is_gpu else 4096
    vocab_size = usual if config.model.vocab_size == AUTO else config.model.vocab_size
    return resolve(config, Setting(device, int(ranks), vocab_size)), int(ranks)


def real_peak(world: World, config: RunConfig) -> float:
    """The GiB of tensors at the worst moment of a step.

    The profiler misses what gloo's threads free. So this adds the least growth in three steps to what lives between.
    """
    share = config.train.batch_size // Grid.of(config, world.size).data
    rows, rng = micro_batch_size(config, share), np.random.default_rng(0)
    ids = rng.integers(config.model.vocab_size, size=(share // rows, rows, config.data.seq_len))
    before = _live_bytes()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        engine = build_engine(config, world)
        for _ in range(4 if world.size > 1 else 2):
            with torch.profiler.record_function("step"):
                engine.train_step([Batch(part, part) for part in ids], 0.01)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    held = np.cumsum([event.nbytes() if event.name() == "[memory]" else 0 for event in events])
    steps = np.split(held, [at for at, event in enumerate(events) if event.name() == "step"])[2:]
    return (_live_bytes() - before + min(step.max() - step[0] for step in steps)) / GIB


def _live_bytes() -> int:
    gc.collect()
    plain = (x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter) and x.is_cpu)
    return sum({storage.data_ptr(): storage.nbytes() for storage in map(torch.Tensor.untyped_storage, plain)}.values())


def _rank(rank: int, size: int, store: str, config: RunConfig) -> float:
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    peak = real_peak(World(torch.device("cpu"), rank, size), config)
    dist.barrier()
    return peak


def measured(config: RunConfig, size: int) -> float:
    context = multiprocessing.get_context("forkserver")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(size, context, max_tasks_per_child=1) as pool:
        ranks = [pool.submit(_rank, rank, size, f"{folder}/store", config) for rank in range(size)]
        return max(rank.result() for rank in ranks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[*REAL, *DRY], help="more than 2 ranks make a dry run")
    multiprocessing.set_forkserver_preload(["llm.train.dry_run", "llm.parallel.fsdp", "torch._dynamo"])
    for text in parser.parse_args().cases:
        is_dry = int(text.split()[0]) > 2
        device = GPUS["h100"] if is_dry else describe_device(torch.device("cpu"))
        config, size = case(text, device)
        peak = max(rank.peak for rank in dry_run(config, device, size)) if is_dry else measured(config, size)
        expected = estimate_memory(config, device, size).total
        print(f"{expected / peak - 1:+6.1%}  {expected:7.3f} for {peak:7.3f} GiB  {text}", flush=True)


if __name__ == "__main__":
    main()
