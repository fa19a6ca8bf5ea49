import json

import pytest

from benchmarks.memory import real_peak
from llm.config.load import load_config
from llm.plan.counts import total_params
from llm.plan.hardware import GPUS
from llm.plan.memory import estimate_memory
from llm.plan.recipe import Setting, resolve
from llm.train.dry_run import dry_run
from tests.support import DEVICE, on_ranks, parallel, resolved, run_llm

MODEL = {"model.dim": 256, "model.num_experts": 4, "model.expert_dim": 256, "data.seq_len": 256, "train.batch_size": 8}
MODEL |= {"train.micro_batch_size": 2, "train.recompute": "selective", "optim.name": "adamw"}


@pytest.mark.parametrize(("size", "layout"), [(1, ""), (2, "pipeline=2")])
def test_the_traced_and_the_estimated_peak_are_those_of_a_real_step(size, layout):
    config = resolved(MODEL | parallel(layout), size)
    traced = [rank.peak for rank in dry_run(config, GPUS["h100"], size)]
    assert traced == pytest.approx(real := on_ranks(size, real_peak, config), rel=0.1)
    assert estimate_memory(config, DEVICE, size).total == pytest.approx(max(real), rel=0.1)


def test_a_plan_that_fits_only_when_compiled_passes_its_dry_run():
    config, device = resolved(MODEL | {"train.recompute": "none", "train.compile": True}), GPUS["h100"]
    [rank], eager = dry_run(config, device, 1), config.but(train=config.train.but(compile=False))
    assert rank.peak == pytest.approx(estimate_memory(config, device, 1).total, rel=0.1)
    assert rank.peak < 0.9 * estimate_memory(eager, device, 1).total


def test_maverick_fits_512_gpus_only_with_expert_parallelism():
    command = ("check", "llama4-maverick", "model.num_layers=2", "train.compile=true", "--gpus", 512, "--json")
    done = run_llm(*command)
    report = json.loads(done.stdout)
    assert done.returncode == 0 and report["mesh"]["expert"] == 128 and 10 < report["memory_gib"] < 79
    given = load_config(command[1], [command[2], "train.compile=true"], {"out": "x", "data.path": "y"})
    estimate = estimate_memory(resolve(given, Setting(GPUS["h100"], 512, 202048)), GPUS["h100"], 512)
    assert estimate.total == pytest.approx(report["memory_gib"], rel=0.1)
    done = run_llm(*command, "parallel.expert=1")
    assert done.returncode == 2 and "A rank needs" in done.stderr and not json.loads(done.stdout)["fits"]


@pytest.mark.parametrize(("ranks", "expert", "padding"), [(512, 1, 1e-4), (512, "max", 1e-4), (384, "max", 0.01)])
def test_experts_are_not_padded(ranks, expert, padding):
    overrides = [f"parallel.expert={expert}", "model.num_layers=1", "model.vocab_size=1536", "data.seq_len=16"]
    given = load_config("llama4-scout", [*overrides, "optim.name=adamw"], {"out": "x", "data.path": "y"})
    config = resolve(given, Setting(GPUS["h100"], ranks, 1536))
    [first] = dry_run(config, GPUS["h100"], ranks)  # the first rank has the largest shard, to which all are padded
    assert first.state == pytest.approx(16 * total_params(config.model) / ranks / 2**30, rel=padding)
