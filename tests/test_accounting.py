"""The scale of what a run counts: FLOPs, MFU and the balancing loss. A wrong factor in these breaks nothing else."""

from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from llm.model.moe import balance_loss
from llm.plan.counts import flops_per_token, run_flops_per_token
from llm.plan.hardware import GPUS
from llm.train import setup
from llm.train.loop import train
from tests.support import CPU, DEVICE, engine_for, on_ranks, random_batch, random_model, resolved

SHORT = {"train.steps": 2, "model.num_layers": 2, "log.sample_tokens": 0}


@pytest.mark.parametrize("top_k", [1, 2])
def test_an_even_router_has_a_balancing_loss_of_one(top_k):
    engine, batch = engine_for({"model.top_k": top_k}), random_batch()
    for name, piece in engine.weights.pieces().items():
        if "router" in name:
            piece.local.zero_()
    engine.train_step([batch], 0.0)
    _, stats = engine.stages[0].model(torch.from_numpy(batch.tokens_BT), torch.from_numpy(batch.targets_BT))
    assert balance_loss(stats[:, 1], engine.loads_LE, batch.tokens_BT.size).item() == pytest.approx(1)


def test_a_chunked_layer_costs_what_it_would_on_sequences_of_one_chunk():
    model = random_model({"model.num_experts": 0, "model.attention_chunk": None})

    def counted(length):
        ids, counter = torch.zeros(1, length, dtype=torch.long), FlopCounterMode(display=False)
        with counter, torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            model(ids, ids)[0].backward()
        return counter.get_total_flops() / length

    chunked = resolved({"model.num_experts": 0, "model.attention_chunk": 8, "model.nope_every": 4}).model
    assert flops_per_token(chunked, 32) == (3 * counted(8) + counted(32)) / 4


def test_recomputation_is_not_counted_as_work():
    assert len({run_flops_per_token(resolved({"train.recompute": mode})) for mode in ("none", "full")}) == 1


def train_on_a_known_device(world, config):
    setup.describe_device = lambda device: DEVICE
    return train(config, world)


def test_mfu_is_over_the_peak_of_all_ranks(run):
    last = on_ranks(2, train_on_a_known_device, run(SHORT))[0]
    assert last["mfu"] == pytest.approx(last["tokens_per_s"] * flops_per_token(resolved(SHORT).model, 37) / 2e12)


def test_peaks_are_dense_and_an_unknown_gpu_has_no_mfu(run, monkeypatch):
    assert (GPUS["a100"].tflops, GPUS["h100"].tflops) == (312, 989)
    monkeypatch.setattr(setup, "describe_device", lambda device: replace(DEVICE, is_gpu=True))
    assert train(run(SHORT), CPU)["mfu"] is None
