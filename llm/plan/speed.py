"""How long a step takes, from what it computes, what it reads from memory, and what it sends."""

from typing import NamedTuple

from llm.config.layout import Grid, micro_batch_size
from llm.config.schema import AUTO, RunConfig
from llm.plan.counts import (
    attention_flops,
    expert_params,
    flops_per_token,
    image_flops_per_token,
    muon_flops,
    run_flops_per_token,
    total_params,
)
from llm.plan.hardware import Device
from llm.plan.traffic import exposed_seconds


class Rates(NamedTuple):
    matmul: float  # share of the peak
    attention: float  # share of the peak, counting only the causal half
    channel_bytes: float  # that norms, RoPE, SwiGLU and additions move, for each token, layer and channel


# Fitted to other stacks' published throughput by benchmarks/planner.py.
GPU_RATES = Rates(0.683, 0.221, 471)
FP8_SPEEDUP = 1.5  # of the matmuls that it covers
EAGER_BYTES, MOE_BYTES = 2.0, 0.5  # more memory traffic: without fusion, and for each routed expert
LOGIT_BYTES, WEIGHT_BYTES, UPDATE_BYTES = 12, 12, 30  # for each logit, each weight in a micro-batch, and each update
LAUNCH_SECONDS = {True: 0.0006, False: 0.0015}  # the least for a layer and a micro-batch, compiled or not
FP32_SHARE, MUON_SHARE = 1 / 8, 0.5
HOST_UPDATES_PER_SECOND = 1e9
NOMINAL_MICRO_TOKENS = 16384

# A CPU's share of its measured peak grows with the width. These are fitted to our own runs.
CPU_SHARE, CPU_HALF_WIDTH = 0.9, 60
CPU_FACTORS = {"uncompiled": 0.55, "moe": 0.85, "selective": 0.95, "full": 0.75}


class StepTime(NamedTuple):
    """In seconds."""

    compute: float
    update: float
    traffic: float  # that no computation hides
    idle: float  # of a pipeline, while it fills and drains

    @property
    def total(self) -> float:
        return sum(self)


def tokens_per_second(config: RunConfig, device: Device, num_ranks: int, rates: Rates = GPU_RATES) -> float:
    """Settings that are still `auto` are taken to be good ones."""
    if config.train.batch_size == AUTO:
        grid = Grid.of(config, num_ranks)
        rows = -(-NOMINAL_MICRO_TOKENS * grid.sequence // config.data.seq_len)
        batch = {"batch_size": rows * grid.data * (4 * grid.pipeline - 3)}
        config = config.but(train=config.train.model_copy(update=batch))
    return config.tokens_per_step / step_time(config, device, num_ranks, rates).total


def step_time(config: RunConfig, device: Device, num_ranks: int, rates: Rates = GPU_RATES) -> StepTime:
    model, train, grid = config.model, config.train, Grid.of(config, num_ranks)
    tokens = config.tokens_per_step / num_ranks
    if not device.is_gpu:
        return StepTime(tokens * _cpu_seconds(config, device) / device.speed_factor, 0, 0, 0)
    share = train.batch_size // grid.data
    nominal = max(1, min(share // grid.pipeline, NOMINAL_MICRO_TOKENS * grid.sequence // config.data.seq_len))
    count = -(-share // (nominal if train.micro_batch_size == AUTO else micro_batch_size(config, share)))
    experts, memory = expert_params(model), device.memory_gbs * 1e9
    held = ((total_params(model) - experts) / grid.tensor + experts / grid.expert) / grid.pipeline
    compute = tokens * gpu_seconds(config, device, rates) + count * WEIGHT_BYTES * held / memory
    compute = max(compute, count * model.num_layers / grid.pipeline * LAUNCH_SECONDS[train.compile is not False])
    owned = total_params(model) * grid.replicate / num_ranks
    update = owned / HOST_UPDATES_PER_SECOND if config.parallel.offload else owned * UPDATE_BYTES / memory
    if config.optim.name == "muon":
        period = 8 if config.optim.expert_every == AUTO else config.optim.expert_every
        update += muon_flops(model, period, num_ranks) / (MUON_SHARE * device.tflops * 1e12)
    compute, update = compute / device.speed_factor, update / device.speed_factor
    traffic = exposed_seconds(config, device, grid, count, compute) if num_ranks > 1 else 0
    return StepTime(compute, update, traffic, compute * (grid.pipeline - 1) / (config.parallel.interleave * count))


def gpu_seconds(config: RunConfig, device: Device, rates: Rates = GPU_RATES) -> float:
    """For one token, in a large micro-batch."""
    model, train = config.model, config.train
    attention, head = attention_flops(model, config.data.seq_len), 6 * model.vocab_size * model.dim
    blocks: float = flops_per_token(model, config.data.seq_len) - attention - head
    if train.precision == "fp8":
        routed = 6 * expert_params(model) * model.top_k / max(model.num_experts, 1)
        blocks = routed + (blocks - routed) / FP8_SPEEDUP
    again = 4 / 3 if train.recompute == "full" else 1
    flops = (
        again * (blocks + image_flops_per_token(config)) + head
    ) / rates.matmul + again * attention / 2 / rates.attention
    layers = model.num_layers + MOE_BYTES * model.top_k * model.num_moe_layers(range(model.num_layers))
    moved = layers * model.dim * rates.channel_bytes * (4 / 3 if train.recompute in ("selective", "full") else 1)
    moved = (moved + LOGIT_BYTES * model.vocab_size) * (EAGER_BYTES if train.compile is False else 1)
    peak = device.tflops * 1e12 * (FP32_SHARE if train.precision == "fp32" else 1)
    return flops / peak + moved / (device.memory_gbs * 1e9)


def _cpu_seconds(config: RunConfig, device: Device) -> float:
    model = config.model
    share = CPU_SHARE * model.dim / (model.dim + CPU_HALF_WIDTH) * CPU_FACTORS.get(config.train.recompute, 1)
    share *= CPU_FACTORS["uncompiled"] if config.train.compile is False else 1
    share *= CPU_FACTORS["moe"] if model.num_experts else 1
    return run_flops_per_token(config) / (share * device.tflops * 1e12)
