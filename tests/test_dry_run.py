import json

import pytest
import torch

from llm.engine.fsdp import FsdpEngine
from llm.plan.hardware import GPUS
from llm.train.dry_run import dry_run
from tests.support import on_ranks, parallel, random_batch, resolved, run_llm, share

MODEL = {"model.dim": 256, "model.num_experts": 4, "model.expert_dim": 256, "data.seq_len": 256, "train.batch_size": 8}
MODEL |= {"train.micro_batch_size": 2, "train.recompute": "selective", "optim.name": "adamw"}


def real_peak(world, config):
    with torch.profiler.profile(profile_memory=True) as profile:
        engine = FsdpEngine(config, world)
        engine.train_step(share(random_batch(8, 256), world, 2, engine.grid), 0.01)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    return changes.cumsum(0).max().item() / 2**30


@pytest.mark.parametrize(("size", "layout"), [(1, ""), (2, "pipeline=2")])
def test_the_traced_peak_is_that_of_a_real_step(size, layout):
    config = resolved(MODEL | parallel(layout), size)
    traced = [rank.peak for rank in dry_run(config, GPUS["h100"], size)]
    assert traced == pytest.approx(on_ranks(size, real_peak, config), rel=0.1)


def test_maverick_fits_512_gpus_only_with_expert_parallelism():
    command = ("check", "llama4-maverick", "model.num_layers=2", "--gpus", 512, "--json")
    done = run_llm(*command)
    report = json.loads(done.stdout)
    assert done.returncode == 0 and report["mesh"]["expert"] == 128 and 10 < report["memory_gib"] < 79
    done = run_llm(*command, "parallel.expert=1")
    assert done.returncode == 2 and "A rank needs" in done.stderr and not json.loads(done.stdout)["fits"]
