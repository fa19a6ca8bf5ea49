"""From a budget to the model that reaches the lowest loss within it."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from llm.config.layout import is_valid
from llm.config.load import ANY_SIZE, build_config
from llm.config.rules import LENGTH_KEYS
from llm.config.schema import AUTO, ParallelConfig, RunConfig
from llm.errors import UserError
from llm.plan.counts import active_params, run_flops_per_token, total_params
from llm.plan.forecast import OVERHEAD, Plan, effective_params
from llm.plan.laws import MOE_NO_GAIN, Law
from llm.plan.layouts import best_layouts
from llm.plan.memory import GIB, USABLE
from llm.plan.recipe import MAX_PASSES, Setting, resolve, resolve_shape
from llm.plan.speed import tokens_per_second

EXPERT_COUNTS = (8, 16, 32, 64)
# The law would always spend spare budget on size, but past this point a model only learns scarce data by heart.
MIN_TOKENS_PER_PARAM = 10
MIN_GAIN = 0.002  # of the loss, that more experts must bring for the memory that they cost whoever uses the model
FLAT = 0.002  # sizes whose loss is this close count as equal
FLAT_POINT = 0.4  # among those, a little under the middle, because a smaller model is cheaper to use
STATE_BYTES = 16  # for each parameter, with room for the rest
WIDTHS = (
    64,
    96,
    128,
    192,
    256,
    384,
    512,
    768,
    1024,
    1280,
    1536,
    1792,
    *range(2048, 8192, 512),
    *range(8192, 32769, 1024),
)

FOLLOW_THE_SIZE = (*LENGTH_KEYS, "model.num_heads", "model.ffn_dim", "model.expert_dim")

Option = tuple[RunConfig, float]  # a shape, and its tokens/s if no rank waited for another


@dataclass(frozen=True)
class Budget:
    """Wall time on the setting's devices, or training FLOPs, which no device's memory binds."""

    setting: Setting
    hours: float | None = None
    flops: float | None = None
    inference_tokens: float = 0

    @cached_property
    def rough_flops(self) -> float:
        setting = self.setting
        return self.flops or 3600 * (self.hours or 0) * setting.num_ranks * setting.device.tflops * 0.4e12

    @cached_property
    def law(self) -> Law:
        """That sizes are chosen by."""
        return self.setting.law.serving(self.inference_tokens, self.rough_flops)

    def tokens(self, config: RunConfig, tokens_per_s: float) -> float:
        """The most that this config can train on."""
        per_token = run_flops_per_token(config)
        tokens = self.flops / per_token if self.flops else 3600 * (self.hours or 0) * (1 - OVERHEAD) * tokens_per_s
        return min(tokens, MAX_PASSES * (self.setting.data_tokens or tokens))


def plan_budget(
    base: Mapping[str, Any], setting: Setting, hours: float | None, flops: float | None = None, dense: bool = False
) -> Plan:
    return rank_plans(base, Budget(setting, hours, flops), dense)[0]


def rank_plans(base: Mapping[str, Any], budget: Budget, dense: bool = False) -> list[Plan]:
    """The best plan for each number of experts, the chosen one first. `base` holds what is not ours to choose."""
    fixed = base.get("model.num_experts", budget.setting.law.num_experts or None)
    counts = [0] if dense or budget.rough_flops <= MOE_NO_GAIN else [0, *EXPERT_COUNTS]
    plans = [plan for count in (counts if fixed is None else [fixed]) if (plan := _size(base, budget, count))]
    if not plans:
        supply, ranks = budget.setting.data_tokens, budget.setting.num_ranks
        if supply and MAX_PASSES * supply < 256 * ranks:
            raise UserError(f"{supply:,} tokens are too few for one step on {ranks:,} GPUs. Add text, or use fewer.")
        raise UserError("The budget is too small for one step of the smallest model. Raise it.")
    losses = [budget.law.loss(*plan.worth) for plan in plans]
    chosen = next(plan for plan, loss in zip(plans, losses, strict=True) if loss <= min(losses) * (1 + MIN_GAIN))
    return [chosen, *sorted((plan for plan in plans if plan is not chosen), key=lambda plan: plan.loss)]


def shape_near(base: Mapping[str, Any], setting: Setting, params: float, widths: tuple[int, ...] = WIDTHS) -> RunConfig:
    """The hardware-friendly shape with about so many active parameters."""
    shapes = _configs(base, setting, widths, params / 2, params * 2) or _configs(base, setting, widths)
    if not shapes:
        raise UserError("No shape suits the shards and the settings. Add text, or set less of model.* and data.*.")
    return min(shapes, key=lambda config: abs(math.log(active_params(config.model) / params)))


def _size(base: Mapping[str, Any], budget: Budget, num_experts: int) -> Plan | None:
    """Shapes are compared by their speed on one device. What the best one's layout costs then counts for them all."""
    setting, device = budget.setting, budget.setting.device
    best = budget.law.best_params(budget.rough_flops)
    room = math.inf if budget.flops else USABLE * setting.num_ranks * device.memory_gib * GIB / STATE_BYTES
    highest = min(3 * best, room, MAX_PASSES * (setting.data_tokens or math.inf) / MIN_TOKENS_PER_PARAM)
    lowest = highest / (30 + 3 * num_experts * (highest == room))
    # All shapes get one context length, because a law cannot tell what a shorter one would lose.
    base = {**base, "model.num_experts": num_experts}
    if setting.law.seq_len:
        base.setdefault("data.seq_len", setting.law.seq_len)
    # That nearest to the width keeps attention to about a seventh of the FLOPs.
    usual = shape_near(base, setting, min(best, highest))
    base.setdefault("data.seq_len", min(usual.data.seq_len, max(256, 2 ** round(math.log2(usual.model.dim)))))
    shapes = _configs(base, setting, WIDTHS, lowest, highest) or _configs(base, setting, WIDTHS[:1])[:1]
    shapes = [config for config in shapes if is_valid(config, setting.num_ranks)] or shapes
    options = [
        (c, setting.num_ranks * tokens_per_second(c.but(parallel=ParallelConfig()), device, 1))
        for c in shapes
        if total_params(c.model) <= room
    ]

    found, efficiency = None, 0.9 if setting.num_ranks > 1 else 1.0
    while options:
        config, speed = _choose(options, budget, efficiency)
        if found and found.config.model == config.model:
            break
        if (plan := _spend(config, budget, efficiency * speed)) and (budget.flops or plan.fits):
            if found:
                return plan
            found, efficiency = plan, plan.tokens_per_s / speed
        elif found:
            break
        else:
            options = [option for option in options if total_params(option[0].model) < 0.7 * total_params(config.model)]
    return found


def _choose(options: list[Option], budget: Budget, efficiency: float) -> Option:
    """The loss is so flat at its minimum that rounding in the shapes would decide. So go by the whole flat."""
    scored = []
    for config, speed in options:
        tokens, params = max(1, budget.tokens(config, efficiency * speed)), active_params(config.model)
        worth = effective_params(config.model, 6 * params * tokens, budget.setting.law)
        loss = budget.law.loss(worth, tokens, budget.setting.data_tokens)
        ratio = MIN_TOKENS_PER_PARAM if tokens > (budget.setting.data_tokens or tokens) else budget.law.least_ratio
        scored.append((math.log(params), loss, tokens >= ratio * params, (config, speed)))
    least = min(loss for _, loss, _, _ in scored)
    flat = [size for size, loss, _, _ in scored if loss <= least * (1 + FLAT)]
    middle = min(flat) + FLAT_POINT * (max(flat) - min(flat))
    allowed = [(abs(size - middle), option) for size, _, fed, option in scored if fed]
    return min(allowed or [(size, option) for size, _, _, option in scored], key=lambda entry: entry[0])[1]


def _spend(config: RunConfig, budget: Budget, speed: float) -> Plan | None:
    """The longest run of this model within the budget, if one step fits in it."""
    setting, train = budget.setting, config.train

    def with_train(config: RunConfig, **changes: Any) -> RunConfig:
        return config.but(train=train.but(**changes))

    # The batch follows from the length, the speed from how the batch fits, and the length from the speed.
    first = best_layouts(with_train(config, tokens=max(1, int(budget.tokens(config, speed)))), setting)[0]
    chosen = first.config.train.model_dump(include={"batch_size", "micro_batch_size", "recompute", "compile"})
    config, steps = config.but(parallel=first.config.parallel), AUTO
    for _ in range(4):  # a shorter run may update its experts more often, and so be slower
        if not (fitting := int(budget.tokens(config, first.tokens_per_s) / first.config.tokens_per_step)):
            return None
        if steps != AUTO and steps <= fitting:
            return first
        steps = fitting
        first = Plan(resolve(with_train(config, steps=steps, **chosen), setting), setting)
    return None


def _configs(
    base: Mapping[str, Any], setting: Setting, widths: tuple[int, ...], low: float = 0, high: float = math.inf
) -> list[RunConfig]:
    """With active parameters from about `low` to `high`."""
    configs, template = [], build_config({**base, **ANY_SIZE})
    for dim, num_layers in _shapes(widths):
        if low / 2 <= 11 * num_layers * dim**2 + 2 * setting.vocab_size * dim <= 1.3 * high:
            model = template.model.but(dim=dim, num_layers=num_layers)
            with suppress(UserError):  # its sequences are longer than the data
                configs.append(resolve_shape(template.but(model=model), setting))
    return configs


def _shapes(widths: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """Widths that suit matmul tiles, each with the depths that lead up to the next."""
    for dim in widths:
        depth = max(2, round(0.28 * dim**0.6))
        yield from ((dim, layers) for layers in sorted({max(2, round(depth * f)) for f in (0.8, 0.9, 1.0, 1.1, 1.2)}))
