"""Timing a few real steps of a plan on this computer, to correct the planner's speed."""

import logging
import time
from dataclasses import replace
from statistics import median

import numpy as np
import torch

from llm.config.layout import Grid
from llm.config.schema import ParallelConfig
from llm.data.batches import Batch, with_blank_images
from llm.engine import build_engine
from llm.machine import own_cores
from llm.parallel.world import World
from llm.plan.forecast import Plan
from llm.plan.hardware import Device
from llm.plan.memory import fits
from llm.plan.speed import tokens_per_second

log = logging.getLogger(__name__)

SECONDS = 3  # of timed steps, after as long of warming up
MIN_STEPS, MAX_MICRO_BATCHES = 3, 4


def measured_device(plan: Plan) -> Device:
    """One device runs a rank's share of a step on random tokens, with fewer layers if the model would not fit."""
    config, device, world = plan.config, replace(plan.setting.device, speed_factor=1), World.detect()
    train, model = config.train, config.model
    share = train.batch_size // Grid.of(config, plan.setting.num_ranks).data
    rows = min(train.micro_batch_size, share)
    count = min(-(-share // rows), MAX_MICRO_BATCHES)
    changes = {"parallel": ParallelConfig(), "train": train.but(batch_size=rows * count)}
    depths = (model.but(num_layers=n) for n in range(model.num_layers, model.moe_every - 1, -1))
    proxies = (config.but(model=shallower, **changes) for shallower in depths)
    if (proxy := next((proxy for proxy in proxies if fits(proxy, device, 1)), None)) is None:
        log.warning("Not even one layer fits on this device, so its speed was not measured.")
        return device
    log.info("Timing steps of width %d%s", model.dim, ", after compiling them" * train.compile)
    if not device.is_gpu and plan.setting.num_ranks > 1:  # they will share the cores
        torch.set_num_threads(max(1, own_cores() // plan.setting.num_ranks))
    engine, rng = build_engine(proxy, world), np.random.default_rng(0)

    def step() -> float:
        ids = rng.integers(model.vocab_size, size=(count, rows, config.data.seq_len + 1))
        texts = (Batch(part[:, :-1].copy(), part[:, 1:].copy()) for part in ids)
        batches = [with_blank_images(text, config, config.data.image_share) for text in texts]
        began = time.perf_counter()
        engine.train_step(batches, 0.0)
        if world.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - began

    def steps() -> list[float]:
        times: list[float] = []
        while len(times) < MIN_STEPS or sum(times) < SECONDS:
            times.append(step())
        return times

    step()  # compiles
    steps()  # warms up
    return replace(device, speed_factor=proxy.tokens_per_step / median(steps()) / tokens_per_second(proxy, device, 1))
