"""Small corpora, configs and engines, and a way to run a function on several ranks."""

import io
import json
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from PIL import Image

from llm.checkpoint.manifest import Checkpoint, list_checkpoints
from llm.config.load import build_config, merge
from llm.data.batches import Batch
from llm.data.tokenizer import TextStream
from llm.engine import build_engine
from llm.model.decoder import Decoder
from llm.parallel.world import World
from llm.plan.hardware import Device
from llm.plan.recipe import Setting, resolve
from llm.train.records import History

ROOT = Path(__file__).parents[1]
VOCAB = 301
CPU = World(torch.device("cpu"))
DEVICE = Device("test", tflops=1, memory_gib=16, is_gpu=False)

# Every feature is on, all sizes differ, and a sequence spans several chunks and temperature floors.
SETTINGS = {
    "out": "unused",
    "data.path": "unused",
    "data.seq_len": 37,
    "model.dim": 48,
    "model.num_layers": 4,
    "model.num_heads": 6,
    "model.num_kv_heads": 2,
    "model.head_dim": 16,
    "model.ffn_dim": 56,
    "model.expert_dim": 40,
    "model.num_experts": 5,
    "model.top_k": 2,
    "model.moe_every": 2,
    "model.attention_chunk": 8,
    "model.temperature_floor": 5,
    "model.temperature_scale": 0.3,
    "model.rope_theta": 1000.0,
    "model.rope_scaling.factor": 4.0,
    "model.rope_scaling.high_freq_factor": 3.0,
    "model.rope_scaling.original_context": 64,
    "model.norm_eps": 1e-4,
    "train.steps": 12,
    "train.batch_size": 6,
    "train.precision": "fp32",
    "train.compile": False,
    "eval.tokens": 500,
}

# An image takes 7 tokens as one tile, and 17 as two with their thumbnail.
TOWER = {"dim": 24, "num_layers": 2, "num_heads": 3, "adapter_dim": 20, "tile_size": 8, "patch_size": 2, "max_tiles": 2}
VISION = {f"model.vision.{key}": value for key, value in TOWER.items()}


def given(changes=None):
    return build_config(merge(SETTINGS, changes or {}))


def parallel(layout):
    """Settings from a text such as "tensor=2 expert=2"."""
    return {f"parallel.{key}": value for key, value in (setting.split("=") for setting in layout.split())}


def resolved(changes=None, num_ranks=1):
    return resolve(given(changes), Setting(DEVICE, num_ranks, VOCAB))


def random_model(changes=None, kernels=None):
    """With gains away from 1 and weights large enough for every part to matter."""
    torch.manual_seed(0)
    model = Decoder(resolved(changes).model, kernels)
    for name, param in model.named_parameters():
        torch.nn.init.normal_(param, *((1, 0.3) if "norm" in name else (0, 0.15)))
    return model


def random_batch(rows=6, length=37, seed=0, documents=False):
    rng = np.random.default_rng(seed)
    ids = rng.integers(VOCAB, size=(rows, length + 1))
    starts = np.maximum.accumulate(np.arange(length) * (rng.random((rows, length)) < 3 / length), axis=1)
    return Batch(ids[:, :-1].copy(), ids[:, 1:].copy(), np.arange(length) - starts if documents else None)


def share(batch, world, micro_size=None, grid=None):
    """One rank's micro-batches of a global batch."""
    rank, num_ranks = (grid.data_rank(world.rank), grid.data) if grid else (world.rank, world.size)
    rows = len(batch.tokens_BT) // num_ranks
    first, size = rank * rows, micro_size or rows
    parts = [slice(start, min(start + size, first + rows)) for start in range(first, first + rows, size)]
    return [Batch(*(None if array is None else array[part] for array in batch)) for part in parts]


def whole(pieces, world):
    """Gather every rank's pieces into whole tensors on the CPU. Each value has one original, and copies equal it."""
    own = [(name, p.shape, at, box.cpu().clone(), p.is_copy) for name, p in pieces.items() for at, box in p.boxes()]
    tensors = {}
    for name, shape, offset, box, is_copy in sorted(chain(*world.gather(own)), key=lambda entry: entry[-1]):
        tensor = tensors.setdefault(name, torch.full(shape, torch.nan, dtype=torch.float32))
        place = tensor[tuple(slice(at, at + size) for at, size in zip(offset, box.shape, strict=True))]
        assert torch.equal(place, box.float()) if is_copy else place.isnan().all(), name
        place[...] = box
    return tensors


def fill_pieces(pieces, values):
    """`values(name, shape)` gives a whole tensor, or None to leave it."""
    for name, piece in pieces.items():
        if (tensor := values(name, piece.shape)) is not None:
            for offset, box in piece.boxes():
                box.copy_(tensor[tuple(slice(at, at + size) for at, size in zip(offset, box.shape, strict=True))])


def set_weights(engine, values):
    fill_pieces(engine.weights.pieces(), values)
    engine.weights.publish()


def gradients(engine, micro_batches, world=CPU):
    tally = engine.accumulate(micro_batches)
    grads = engine.weights.spend_grads(lambda grads: {name: grad.float() / tally.scale for name, grad in grads.items()})
    pieces = {name: piece._replace(local=grads[name]) for name, piece in engine.weights.pieces().items()}
    return {"loss": (world.sum(tally.nats) / tally.num_targets).float().cpu(), **whole(pieces, world)}


def engine_for(changes=None, world=CPU):
    """Its expert loads are uneven, as after a step, so that the balancing loss has a gradient."""
    engine = build_engine(resolved(changes, world.size), world)
    uneven = torch.arange(1.0, engine.loads_LE.shape[1] + 1)
    engine.loads_LE[:] = uneven / uneven.sum()
    return engine


def relative_error(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-12)).item()


def prose(serial, num_words=60):
    """A document that carries its own serial number."""
    rng = random.Random(serial)
    words = ["the", "river", "keeps", "its", "own", "counsel", "while", "small", "boats", "drift", "past", "stones"]
    lines = [" ".join(rng.choices(words, k=10)).capitalize() + "." for _ in range(num_words // 10)]
    return f"Document {serial}.\n" + "\n".join(lines)


def streamed(tokenizer, ids):
    stream = TextStream(tokenizer)
    return [*map(stream.add, ids), stream.flush()]


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts), "utf-8")
    return path


def picture(serial):
    """A PNG file of noise, of one tile or two."""
    pixels = np.random.default_rng(serial).integers(256, size=(8 - serial % 2, 5 + 4 * (serial % 3), 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_captions(folder, texts):
    (folder / "pictures").mkdir(parents=True)
    for number in range(len(texts)):
        (folder / "pictures" / f"{number}.png").write_bytes(picture(number))
    lines = [json.dumps({"image": f"pictures/{number}.png", "text": text}) + "\n" for number, text in enumerate(texts)]
    (folder / "captions.jsonl").write_text("".join(lines))
    return folder / "captions.jsonl"


def stored(shards, split):
    return [shards.tokenizer.decode(ids.tolist()) for ids in shards.splits[split].documents()]


def sparse_shards(like, folder, num_tokens):
    """Full-sized shards of zeros that take no room, with another set's tokenizer."""
    shutil.copytree(like / "tokenizer", folder / "tokenizer")
    manifest, size = json.loads((like / "manifest.json").read_text()), 2**28
    shard = {"tokens": size, "documents": 2**18, "tokens_sha256": "0" * 64, "edges_sha256": "0" * 64}
    shards = [shard | {"name": f"train-{number:05d}"} for number in range(-(-num_tokens // size))]
    for entry in shards:
        for suffix, length in (("tokens", size * np.dtype(manifest["dtype"]).itemsize), ("edges", 8 * 2**18)):
            with (folder / f"{entry['name']}.{suffix}").open("wb") as file:
                file.truncate(length)
    (folder / "manifest.json").write_text(json.dumps(manifest | {"splits": {"train": shards, "val": []}}))
    return folder


def metrics(run):
    return [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]


def checksums(run):
    return [file.sha256 for file in Checkpoint.find(Path(run)).manifest.files]


def curve(run):
    return [(line["step"], line["loss"], line["grad_norm"], line["lr"]) for line in metrics(run)]


def saved_steps(run):
    return [int(folder.name.removeprefix("step-")) for folder in list_checkpoints(Path(run))]


def events(run, kind):
    return [event for event in History.read(Path(run)).events if event.kind == kind]


def forked():
    """Starts processes quickly, from one that has imported everything."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support", "llm.parallel.fsdp", "llm.train.loop", "torch._dynamo"])
    return context


def assert_same_curve(run, reference):
    for actual, expected in zip(metrics(run), metrics(reference), strict=True):
        for key in ("step", "tokens", "lr", "loss", "grad_norm", "val_loss", "val_bpb"):
            assert actual.get(key, 0) == pytest.approx(expected.get(key, 0), rel=1e-4), (expected["step"], key)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def run_llm(*args, ranks=1, cwd=None, gpu=False):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    command = [sys.executable, *(launcher if ranks > 1 else []), "-m", "llm", *map(str, args)]
    env = os.environ | {"PYTHONPATH": str(ROOT)} | ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""})
    return subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=cwd, env=env)


def on_ranks(size, function, *args, device="cpu"):
    """Call function(world, *args) on each rank, and return their results. A hang is a failure."""
    context = forked()
    with tempfile.TemporaryDirectory() as folder:
        ranks = [context.Process(target=_rank, args=(i, size, folder, device, function, args)) for i in range(size)]
        for rank in ranks:
            rank.start()
        deadline = time.monotonic() + 600
        while {rank.exitcode for rank in ranks} in ({None}, {None, 0}) and time.monotonic() < deadline:
            time.sleep(0.05)
        codes = [rank.exitcode for rank in ranks]
        for rank in ranks:
            rank.kill()
        assert codes == [0] * size
        return [torch.load(f"{folder}/{i}.pt", weights_only=False) for i in range(size)]


def _rank(rank, size, folder, device, function, args):
    torch.set_num_threads(1)
    world = World(torch.device(device, rank if device == "cuda" else None), rank, size)
    backend, bound = ("nccl", world.device) if device == "cuda" else ("gloo", None)  # as in `World.connect`
    if bound:
        torch.cuda.set_device(bound)
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=size, device_id=bound)
    torch.save(function(world, *args), f"{folder}/{rank}.pt")
    world.leave()
