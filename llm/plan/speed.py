"""How fast a config trains: the device's peak, times a share that grows with the model's width."""

from llm.config.schema import RunConfig
from llm.plan.counts import flops_per_token
from llm.plan.hardware import Device

# The share of the peak that a very wide model reaches, and the width at which a model reaches half of that.
# The GPU's pair follows other stacks' published runs; the CPU's is fitted to ours.
GPU_SHARE, GPU_HALF_WIDTH = 0.48, 256
CPU_SHARE, CPU_HALF_WIDTH = 0.9, 60
UNCOMPILED_FACTOR = 0.55
MOE_FACTOR = 0.85
RECOMPUTE_FACTORS = {"selective": 0.95, "full": 0.75}
GPU_FP32_FACTOR = 1 / 8


def tokens_per_second(config: RunConfig, device: Device, num_ranks: int) -> float:
    model = config.model
    share, half_width = (GPU_SHARE, GPU_HALF_WIDTH) if device.is_gpu else (CPU_SHARE, CPU_HALF_WIDTH)
    share *= model.dim / (model.dim + half_width) * RECOMPUTE_FACTORS.get(config.train.recompute, 1)
    if config.train.compile is False:
        share *= UNCOMPILED_FACTOR
    if model.num_experts:
        share *= MOE_FACTOR
    if device.is_gpu and config.train.precision == "fp32":
        share *= GPU_FP32_FACTOR
    return num_ranks * share * device.tflops * 1e12 / flops_per_token(model, config.data.seq_len)
