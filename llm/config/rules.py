"""Rules that tie settings together. The planner and the trainer both hold a config to them before any work."""

import math
from functools import lru_cache

from llm.config.schema import AUTO, DataConfig, ModelConfig, OptimConfig, RunConfig, TrainConfig, VisionConfig
from llm.errors import UserError

LENGTH_KEYS = ("train.steps", "train.tokens", "train.minutes")
# Grouped matmuls need rows of whole 16-byte units.
WIDTH_MULTIPLE = 8
FP8_MULTIPLE = 16


@lru_cache(maxsize=1024)
def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def check_model(model: ModelConfig) -> None:
    if model.num_heads % model.num_kv_heads:
        raise UserError(
            f"model.num_kv_heads={model.num_kv_heads} does not divide model.num_heads={model.num_heads}. "
            f"Set model.num_kv_heads to one of {divisors(model.num_heads)}."
        )
    if model.head_dim % 2:
        raise UserError(
            f"model.head_dim={model.head_dim} is odd, and RoPE rotates pairs of channels. "
            "Set model.head_dim, or change model.dim or model.num_heads."
        )
    if (scaling := model.rope_scaling) and scaling.low_freq_factor > scaling.high_freq_factor:
        raise UserError("model.rope_scaling.low_freq_factor must not exceed model.rope_scaling.high_freq_factor.")
    if model.num_experts:
        _check_experts(model)
    if model.vision:
        _check_vision(model.vision)


def _check_experts(model: ModelConfig) -> None:
    if model.top_k > model.num_experts:
        raise UserError(f"model.top_k={model.top_k} exceeds model.num_experts={model.num_experts}. Lower model.top_k.")
    if not model.moe_layers:
        raise UserError(
            f"model.moe_every={model.moe_every} leaves no MoE layer among model.num_layers={model.num_layers}. "
            "Lower it, or set model.num_experts=0."
        )
    for key, width in (("model.dim", model.dim), ("model.expert_dim", model.expert_dim)):
        if width % WIDTH_MULTIPLE:
            raise UserError(
                f"{key}={width} is not a multiple of {WIDTH_MULTIPLE}, which the expert matmuls need. "
                f"Use {width + -width % WIDTH_MULTIPLE}."
            )


def vision_head_counts(dim: int) -> list[int]:
    """A head turns pairs of channels, half of them by the row and half by the column, so it holds fours."""
    if dim % 4:
        raise UserError(f"model.vision.dim={dim} is not a multiple of 4, which 2-D RoPE needs. Use {dim + -dim % 4}.")
    return divisors(dim // 4)


def _check_vision(vision: VisionConfig) -> None:
    if vision.num_heads not in (fits := vision_head_counts(vision.dim)):
        raise UserError(
            f"model.vision.num_heads={vision.num_heads} does not cut model.vision.dim={vision.dim} into heads of a "
            f"multiple of 4 channels. Choose one of {fits[:12]}."
        )
    if vision.tile_size % (pair := 2 * vision.patch_size):
        raise UserError(
            f"model.vision.tile_size={vision.tile_size} must hold an even number of patches of "
            f"model.vision.patch_size={vision.patch_size}. Use {vision.tile_size + -vision.tile_size % pair}."
        )


def check_data(data: DataConfig) -> None:
    if not data.paths:
        raise UserError("data.path is required. Set it in the config, or add data.path=... to the command.")
    if data.path and data.sources:
        raise UserError("data.path and data.sources each name the data. Keep one.")
    if len(set(data.paths)) < len(data.paths):
        raise UserError("data.sources names one folder twice. Add up its weights.")
    steps = [stage.from_step for stage in data.stages]
    if steps != sorted(set(steps)) or (steps and not data.sources):
        raise UserError("data.stages needs data.sources, and each stage a later from_step than the one before.")
    for step in (1, *steps):
        if len(weights := data.weights_at(step)) != len(data.paths) or not any(weights):
            raise UserError(f"The weights from step {step} must be one for each of data.sources, and not all zero.")


def check_length(train: TrainConfig) -> None:
    given = [key for key in LENGTH_KEYS if getattr(train, key.removeprefix("train.")) not in (None, AUTO)]
    if len(given) > 1:
        raise UserError(f"{' and '.join(given)} each set the run's length. Keep one.")


def check_precision(config: RunConfig) -> None:
    if config.train.precision != "fp8":
        return
    model = config.model
    sizes = {"data.seq_len": config.data.seq_len, "model.dim": model.dim, "model.head_dim": model.head_dim}
    sizes |= {"model.ffn_dim": model.ffn_dim, "model.expert_dim": model.expert_dim}
    for key, size in sizes.items():
        if size % FP8_MULTIPLE:
            raise UserError(
                f"train.precision=fp8 needs multiples of {FP8_MULTIPLE}, and {key} is {size}. "
                f"Use {size + -size % FP8_MULTIPLE}."
            )


def check_optimizer(optim: OptimConfig) -> None:
    if optim.name == "adamw" and optim.expert_every != 1:
        raise UserError("optim.expert_every belongs to optim.name=muon. Remove it.")
    if optim.schedule == "cosine" and optim.decay_fraction != 1:
        raise UserError("optim.decay_fraction belongs to optim.schedule=wsd; a cosine decays throughout. Remove it.")
