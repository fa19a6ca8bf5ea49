"""Replacing every `auto` with a value that suits the model, the run's length and the device."""

import math
from dataclasses import dataclass

from llm.config.layout import Grid, check_layout
from llm.config.rules import check_length, check_optimizer, check_precision
from llm.config.schema import AUTO, RunConfig, Section
from llm.errors import UserError
from llm.plan.counts import active_params, expert_muon_flops, flops_per_token, run_flops_per_token
from llm.plan.hardware import Device
from llm.plan.laws import CHINCHILLA, Law, usual_batch
from llm.plan.memory import fits
from llm.plan.shapes import resolve_model
from llm.plan.speed import tokens_per_second

TOKENS_PER_PARAM = 20
MAX_PASSES = 4  # up to here, a repeated token is worth almost a new one
PRETRAINED_LR = 0.03  # of the rate for random weights, which would undo what a model has learnt
# Each expert sees few of a step's tokens, yet costs Muon as much as a dense layer. So experts wait their turn, until
# they take this share of a step's FLOPs.
EXPERT_MUON_SHARE, MAX_EXPERT_EVERY = 0.05, 8
# Past the first count a micro-batch gets no faster; below the second, recomputing in order to enlarge it pays.
MICRO_TOKENS = {"gpu": (65536, 4096), "cpu": (4096, 1)}
MICRO_TOKENS_PER_EXPERT = 1024
PIPELINE_FILL = 4  # micro-batches for each rank of a pipeline, which then idles less than a fifth of the time
# Training FLOPs for each rank from which compilation repays its time.
COMPILE_FLOPS = {"gpu": 3e15, "cpu": 4e13}


@dataclass(frozen=True)
class Setting:
    """All that a recipe depends on beside the config."""

    device: Device
    num_ranks: int
    vocab_size: int
    data_tokens: int | None = None
    can_compile: bool = True
    law: Law = CHINCHILLA
    image_share: float = 0.25  # of the tokens, if the model has vision

    @property
    def kind(self) -> str:
        return "gpu" if self.device.is_gpu else "cpu"


def resolve(config: RunConfig, setting: Setting) -> RunConfig:
    """Also checks the result. A resolved config comes back unchanged."""
    config = resolve_shape(config, setting)
    grid = check_layout(config, setting.num_ranks)
    config = _resolve_length(config, setting, grid)
    steps = expected_steps(config, setting)
    config = _resolve_optimizer(config, steps)
    check_optimizer(config.optim)
    tokens = steps * config.tokens_per_step
    flops = tokens * run_flops_per_token(config) / setting.num_ranks
    config = _fill(config, "train", compile=setting.can_compile and flops >= COMPILE_FLOPS[setting.kind])
    config = _fill(config, "eval", tokens=min(max(tokens // 100, 2**17), 2**24))
    config = _fill(config, "eval", every=max(1, steps // 10, 10 * config.eval.tokens // config.tokens_per_step))
    config = _fill(config, "log", every=max(10, steps // 200))
    return _resolve_memory(_fill(config, "checkpoint", every=None, minutes=15.0, keep=3), setting, grid)


def resolve_shape(config: RunConfig, setting: Setting) -> RunConfig:
    """What does not depend on the layout or the length: the model, its sequences and its precision."""
    check_length(config.train)
    device = setting.device
    model = resolve_model(config.model, setting.vocab_size)
    if model.vocab_size < setting.vocab_size:
        raise UserError(
            f"model.vocab_size={model.vocab_size} is smaller than the shards' tokenizer, which has "
            f"{setting.vocab_size} ids. Set model.vocab_size=auto."
        )
    config = config.but(model=model)
    share, seq_len = setting.image_share * bool(model.vision), min(8192, max(256, 2 ** math.ceil(math.log2(model.dim))))
    config = _fill(config, "data", seq_len=seq_len, image_share=share)
    if bool(config.data.image_share) != bool(share):
        raise UserError("data.image_share must be 0 exactly if the run has no images. Set it to auto.")
    if setting.data_tokens is not None and setting.data_tokens <= config.data.seq_len:
        raise UserError(
            f"{config.data.path or 'data.sources'} has {setting.data_tokens} training tokens, too few for one "
            f"sequence of data.seq_len={config.data.seq_len}. Lower it, or add text."
        )
    config = _fill(config, "train", precision="bf16" if device.has_bf16 else "fp16" if device.is_gpu else "fp32")
    check_precision(config)
    return config


def step_limit(config: RunConfig, data_tokens: int | None) -> int | None:
    """The step at which the run ends, unless its time is up before."""
    train = config.train
    limits = [train.steps, train.tokens and -(-train.tokens // config.tokens_per_step)]
    if train.max_passes and data_tokens:
        limits.append(max(1, int(train.max_passes * data_tokens / config.tokens_per_step)))
    return min((limit for limit in limits if limit), default=None)


def expected_steps(config: RunConfig, setting: Setting) -> int:
    limit = step_limit(config, setting.data_tokens)
    if config.train.minutes is None:
        assert limit is not None
        return limit
    in_time = max(1, round(_tokens_in_time(config, setting) / config.tokens_per_step))
    return min(in_time, limit or in_time)


def _tokens_in_time(config: RunConfig, setting: Setting) -> float:
    return 60 * (config.train.minutes or 0) * tokens_per_second(config, setting.device, setting.num_ranks)


def _resolve_length(config: RunConfig, setting: Setting, grid: Grid) -> RunConfig:
    train, seq_len, supply = config.train, config.data.seq_len, setting.data_tokens or math.inf
    tokens = train.tokens or _tokens_in_time(config, setting)
    if tokens:
        config = _fill(config, "train", steps=None)
    elif train.steps is None:
        raise UserError("train.steps is null, so the run has no length. Set it, train.tokens or train.minutes.")
    else:  # a run given in steps takes the batch of a run of the usual length
        tokens = min(TOKENS_PER_PARAM * active_params(config.model), (train.max_passes or MAX_PASSES) * supply)
    tokens = min(tokens, (train.max_passes or math.inf) * supply)
    # Step Law's batch, raised to what keeps the device busy as long as the run still has steps enough.
    busy = 16384 * setting.num_ranks if setting.device.is_gpu else 4096
    sequences = 2 ** max(0, round(math.log2(max(usual_batch(tokens), min(busy, tokens / 200)) / seq_len)))
    config = _fill(config, "train", batch_size=sequences + -sequences % (grid.data * grid.pipeline))
    return _fill(config, "train", steps=max(1, round(tokens / config.tokens_per_step)))


def _resolve_optimizer(config: RunConfig, steps: int) -> RunConfig:
    """docs/recipe.md has the sweeps behind these numbers, and says which are extrapolated."""
    model, muon = config.model, config.optim.name == "muon"
    lr = (0.18 if muon else 0.075) * model.dim**-0.5 * min(1, (1500 / steps) ** 0.25)
    lr *= PRETRAINED_LR if config.init_from else 1
    # Over the run, decay shrinks a weight by about e to this power: longer runs have more to forget.
    forgetting = 0.6 * math.sqrt(steps * config.tokens_per_step / active_params(model))
    muon_share = expert_muon_flops(model) / (config.tokens_per_step * flops_per_token(model, config.data.seq_len))
    expert_every = min(math.ceil(muon_share / EXPERT_MUON_SHARE), MAX_EXPERT_EVERY, steps // 10) if muon else 1
    return _fill(
        config,
        "optim",
        lr=_round(lr),
        weight_decay=_round(min(forgetting / (lr * steps), 0.1 if config.init_from else 0.3)),
        warmup_steps=min(steps // (50 if muon and not config.init_from else 10), 2000),
        decay_fraction=1.0 if config.optim.schedule == "cosine" else 0.5,
        expert_every=max(1, expert_every),
        balance_weight=0.01,
    )


def _resolve_memory(config: RunConfig, setting: Setting, grid: Grid) -> RunConfig:
    """The least recomputation, then the largest micro-batch, that fits. If none does, the smallest of all."""
    train, share = config.train, config.train.batch_size // grid.data
    most, least = MICRO_TOKENS[setting.kind]
    most = max(most, min(MICRO_TOKENS_PER_EXPERT * config.model.num_experts, 4 * most))
    most, least = (max(1, tokens * grid.sequence // config.data.seq_len) for tokens in (most, least))
    if grid.pipeline > 1:
        most = min(most, max(1, share // (PIPELINE_FILL * grid.pipeline)))
    sizes = [n for n in range(most, 0, -1) if share % n == 0] if train.micro_batch_size == AUTO else [share]
    large = [size for size in sizes if size >= min(least, sizes[0])]
    options = [(mode, size) for group in (large, sizes) for mode in ("none", "selective", "full") for size in group]
    for mode, size in dict.fromkeys(options):
        candidate = _fill(config, "train", recompute=mode, micro_batch_size=size)
        if fits(candidate, setting.device, setting.num_ranks):
            break
    return candidate


def _fill(config: RunConfig, name: str, **defaults: object) -> RunConfig:
    section: Section = getattr(config, name)
    return config.model_copy(update={name: section.fill(**defaults)})


def _round(number: float) -> float:
    return float(f"{number:.3g}")
