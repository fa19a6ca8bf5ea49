import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from llm.config.load import build_config, flatten, load_config, preset_names
from llm.model.decoder import Decoder
from llm.plan.counts import active_params, flops_per_token, total_params
from llm.plan.hardware import GPUS, match_gpu
from llm.plan.recipe import Setting, resolve
from llm.plan.shapes import resolve_model
from llm.plan.size import plan_budget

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


@pytest.mark.parametrize("flops", [1.92e19, 1.23e22, 5.76e23])
def test_dense_plans_train_on_about_twenty_tokens_a_parameter(flops):
    plan = plan_budget(BASE, Setting(GPUS["h100"], 1, 32768), None, flops, dense=True)
    assert 0.98 * flops < plan.flops <= flops
    assert 12 < plan.tokens / total_params(plan.config.model) < 32


@settings(max_examples=30)
@given(
    st.sampled_from(sorted(GPUS)),
    st.sampled_from([1, 2, 3, 8, 24, 512]),
    st.floats(0.01, 2000),
    st.sampled_from([None, 10**6, 10**10]),
)
def test_every_plan_fits_stays_in_budget_and_passes_the_trainers_rules(gpu, num_ranks, hours, supply):
    setting = Setting(GPUS[gpu], num_ranks, 32768, supply)
    plan = plan_budget(BASE, setting, hours)
    assert plan.fits and plan.hours <= hours * (1 + 1e-9)
    assert plan.tokens <= 4 * (supply or plan.tokens)
    assert plan.tokens >= 10 * active_params(plan.config.model) or plan.config.model.dim == 64
    assert resolve(build_config(flatten(plan.config.to_dict())), setting) == plan.config


def test_less_memory_means_smaller_micro_batches_and_then_recomputation():
    from dataclasses import replace

    config = load_config("small", ["train.batch_size=64"], BASE)
    devices = [replace(GPUS["h100"], memory_gib=gib) for gib in (79, 12, 3.3)]
    roomy, tight, tiny = (resolve(config, Setting(device, 1, 32768)).train for device in devices)
    assert (roomy.recompute, tight.recompute) == ("none", "none") and tiny.recompute != "none"
    assert roomy.micro_batch_size > tight.micro_batch_size
