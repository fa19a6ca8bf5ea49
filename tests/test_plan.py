from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from llm.config.load import build_config, flatten, load_config, preset_names
from llm.errors import UserError
from llm.model.decoder import Decoder
from llm.plan.cost import config_for, cost_model, what_would_fit
from llm.plan.counts import active_params, flops_per_token, total_params
from llm.plan.hardware import GPUS, find_gpu, match_gpu
from llm.plan.laws import CHINCHILLA, Law, expert_gain
from llm.plan.recipe import Setting, resolve
from llm.plan.shapes import resolve_model
from llm.plan.size import Budget, plan_budget, rank_plans
from tests.support import random_model

BASE = {"out": "run", "data.path": "shards"}


def preset(name, *overrides):
    return resolve_model(load_config(name, overrides, BASE).model, 1000)


@pytest.mark.parametrize("tied", ["true", "false"])
@pytest.mark.parametrize("name", preset_names())
def test_counts_equal_the_built_models(name, tied):
    config = preset(name, f"model.tie_embeddings={tied}")
    with torch.device("meta"):
        assert total_params(config) == sum(param.numel() for param in Decoder(config).parameters())


def test_counts_equal_the_published_ones():
    scout, maverick = preset("llama4-scout"), preset("llama4-maverick")
    assert (total_params(scout), active_params(scout)) == (107_769_861_120, 17_172_894_720)
    assert (total_params(maverick), active_params(maverick)) == (400_711_848_960, 17_184_691_200)
    llama3 = "dim=4096 num_layers=32 num_kv_heads=8 ffn_dim=14336 vocab_size=128256"
    model = preset("small", *(f"model.{setting}" for setting in llama3.split()))
    assert flops_per_token(model, 8192) == pytest.approx(57.91e9, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
        ("Tesla T4", "t4"),
        ("NVIDIA H100 NVL", None),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_gpu_names(name, key):
    assert match_gpu(name) == GPUS.get(key)


@pytest.mark.parametrize(
    ("flops", "params", "tokens"),  # table 3 of the Chinchilla paper
    [
        (1.92e19, 4e8, 8e9),
        (1.21e20, 1e9, 20.2e9),
        (1.23e22, 1e10, 205.1e9),
        (5.76e23, 67e9, 1.5e12),
        (3.85e24, 175e9, 3.7e12),
    ],
)
def test_dense_plans_follow_chinchilla(flops, params, tokens):
    plan = plan_budget(BASE, Setting(GPUS["h100"], 1, 32768), None, flops, dense=True)
    assert 0.98 * flops < plan.flops <= flops
    assert (total_params(plan.config.model), plan.tokens) == pytest.approx((params, tokens), rel=0.15)


@settings(max_examples=30)
@given(
    st.sampled_from(sorted(GPUS)),
    st.sampled_from([1, 2, 3, 8, 24, 512, 16384]),
    st.floats(0.01, 2000),
    st.sampled_from([None, 10**6, 10**10]),
)
def test_every_plan_fits_stays_in_budget_and_passes_the_trainers_rules(gpu, num_ranks, hours, supply):
    setting = Setting(GPUS[gpu], num_ranks, 32768, supply and max(supply, 1000 * num_ranks))
    supply = setting.data_tokens
    plan = plan_budget(BASE, setting, hours)
    assert plan.fits and plan.hours <= hours * (1 + 1e-9)
    assert plan.tokens <= 4 * (supply or plan.tokens)
    assert plan.tokens >= 10 * active_params(plan.config.model) or plan.config.model.dim == 64
    assert resolve(build_config(flatten(plan.config.to_dict())), setting) == plan.config


def test_less_memory_means_smaller_micro_batches_and_then_recomputation():
    config = load_config("small", ["train.batch_size=64"], BASE)
    devices = [replace(GPUS["h100"], memory_gib=gib) for gib in (79, 12, 3.3)]
    roomy, tight, tiny = (resolve(config, Setting(device, 1, 32768)).train for device in devices)
    assert (roomy.recompute, tight.recompute) == ("none", "none") and tiny.recompute != "none"
    assert roomy.micro_batch_size > tight.micro_batch_size


def test_flops_equal_torchs_count_and_idle_experts_add_only_their_router():
    model = random_model({"model.num_experts": 0, "model.attention_chunk": None})
    ids = torch.zeros(1, 37, dtype=torch.long)
    with FlopCounterMode(display=False) as counter, torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        model(ids, ids)[0].backward()
    assert counter.get_total_flops() == 37 * flops_per_token(model.config, 37)
    few, many = (random_model({"model.num_experts": count}).config for count in (4, 9))
    assert flops_per_token(many, 37) - flops_per_token(few, 37) == 6 * 2 * 5 * 48


def test_the_corrections_reproduce_their_papers():
    gains = [expert_gain(experts, flops) for flops in (1e18, 1e20) for experts in (8, 16, 32)]
    assert gains == pytest.approx([1.46, 1.84, 2.42, 1.71, 2.21, 2.90], abs=0.01)
    scarce = Law(1.86914, 520.825, 1487.716, 0.3526596, 0.3526596)
    assert scarce.loss(6.34e9, 242e9, 25e9) == pytest.approx(2.225644, abs=1e-5)
    # To serve 1e13 tokens, a model of the quality of the usual 30B has 11.6B parameters and 4.25 times its tokens.
    flops = CHINCHILLA.flops_for_params(30e9) * 4.25 * 11.6 / 30
    assert CHINCHILLA.serving(1e13, flops).best_params(flops) == pytest.approx(11.6e9, rel=0.02)


def test_serving_and_scarce_text_each_make_the_model_smaller():
    def size(supply=None, served=0):
        budget = Budget(Setting(GPUS["h100"], 8, 32768, supply), 72, inference_tokens=served)
        return total_params(rank_plans(BASE, budget, dense=True)[0].config.model)

    assert size(served=1e13) < 0.5 * size() and size(supply=10**9) < 0.5 * size()


def test_a_large_model_gets_a_layout_that_fits_or_the_gpus_that_would_do():
    given = load_config("llama4-maverick", ["train.tokens=1T"], BASE)
    [small] = cost_model(given, Setting(GPUS["h100"], 8, 202048))
    count = int(what_would_fit(small).split()[3].rstrip(","))
    assert not small.fits and cost_model(given, Setting(GPUS["h100"], count, 202048))[0].fits
    [timely, *others] = cost_model(given, Setting(GPUS["h100"], 1, 202048), hours=100)
    assert 60 < timely.hours <= 100 and timely.fits and timely.config.parallel.expert == "max" and others


def test_slow_links_between_nodes_are_kept_out_of_each_micro_batch():
    setting = Setting(replace(GPUS["h100"], network_gbs=0.5), 64, 32768)
    parallel = cost_model(config_for(BASE, setting, 1e9, None), setting)[0].config.parallel
    assert parallel.replicate * parallel.pipeline >= 8


def test_a_gpu_from_a_file(tmp_path):
    (path := tmp_path / "mine.yaml").write_text("like: h100\nmemory_gib: 93\ndollars_per_hour: 2.1\n")
    gpu = find_gpu(str(path))
    assert (gpu.name, gpu.tflops, gpu.memory_gib, gpu.dollars_per_hour) == ("mine", 989, 93, 2.1)
    for text, message in (("tflops: 5", "memory_gib"), ("like: h100\nflops: 5", "flops"), ("like: x", "not known")):
        path.write_text(text)
        with pytest.raises(UserError, match=message):
            find_gpu(str(path))
