"""A training step with images: ours against transformers' Llama 4, on the same 16-expert model and batch."""

import argparse
import statistics
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import peers
from llm.config.load import build_config
from llm.config.schema import RunConfig
from llm.data.batches import Batch, with_blank_images
from llm.engine import build_engine
from llm.interop.settings import hf_config
from llm.interop.vision import tower_config
from llm.model.vision import normalize
from llm.parallel.device import describe_device
from llm.parallel.world import World
from llm.plan.recipe import Setting, resolve

MODEL = {"dim": 384, "num_layers": 4, "num_heads": 6, "num_kv_heads": 2, "expert_dim": 512, "num_experts": 16}
TOWER = {"dim": 192, "num_layers": 4, "num_heads": 3, "tile_size": 112}
VOCAB, ROWS, LENGTH, SHARE = 8192, 8, 512, 0.25
WARMUP_STEPS, STEPS = 3, 6


def transformers_model(config: RunConfig) -> tuple[nn.Module, peers.Forward]:
    from transformers import Llama4Config, Llama4ForConditionalGeneration

    fields = {"text_config": hf_config(config.model, LENGTH), "vision_config": tower_config(config.model.vision)}
    model = Llama4ForConditionalGeneration(Llama4Config.from_dict(fields | {"image_token_index": 0}))
    for layer in model.language_model.model.layers:
        nn.init.normal_(layer.feed_forward.router.weight, std=0.02)
    for layer in (*model.language_model.model.layers, *model.vision_model.model.layers) if config.train.compile else ():
        layer.compile(dynamic=False)

    def forward(tokens, targets, tiles, places):
        logits = model(input_ids=tokens, pixel_values=normalize(tiles), use_cache=False).logits
        return loss(logits, targets), 0.0

    def summed(logits, targets):
        return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")

    loss = torch.compile(summed) if config.train.compile else summed
    return model, forward


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--eager", action="store_true", help="compile neither")
    world, compiled = World.detect(), not parser.parse_args().eager
    settings = {f"model.{key}": value for key, value in MODEL.items()}
    settings |= {f"model.vision.{key}": value for key, value in TOWER.items()}
    settings |= {"out": "-", "data.path": "-", "data.seq_len": LENGTH, "optim.name": "adamw", "train.steps": 200}
    settings |= {"train.batch_size": ROWS, "train.micro_batch_size": ROWS, "train.compile": compiled}
    config = resolve(build_config(settings), Setting(describe_device(world.device), 1, VOCAB))
    rng = np.random.default_rng(0)
    batch = with_blank_images(Batch(*rng.integers(1, VOCAB, size=(2, ROWS, LENGTH))), config, SHARE)
    batch.tokens_BT.flat[batch.patch_places] = 0
    batch.tiles_N3SS[:] = rng.integers(256, size=batch.tiles_N3SS.shape)
    peers.BUILDERS["vision"] = transformers_model
    engines = {"ours": build_engine(config, world), "transformers": peers.Peer("vision", config, world)}
    times: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(WARMUP_STEPS + STEPS):
        for name, engine in engines.items():
            began = time.perf_counter()
            engine.train_step([batch], 0.0)
            torch.cuda.synchronize() if world.device.type == "cuda" else None
            times[name].append(time.perf_counter() - began)
    ours, theirs = (statistics.median(own[WARMUP_STEPS:]) for own in times.values())
    print(f"{len(batch.tiles_N3SS)} tiles: ours {ours:.3f} s, transformers {theirs:.3f} s, {theirs / ours:.2f}x")


if __name__ == "__main__":
    main()
