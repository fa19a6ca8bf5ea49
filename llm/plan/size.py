"""From a budget to the model that reaches the lowest loss within it, and from a config to its cost."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from llm.config.load import build_config
from llm.config.schema import RunConfig
from llm.errors import UserError
from llm.plan.counts import active_params, flops_per_token, total_params
from llm.plan.laws import CHINCHILLA
from llm.plan.memory import Memory, estimate_memory, fits
from llm.plan.recipe import MAX_PASSES, Setting, expected_steps, resolve
from llm.plan.speed import tokens_per_second

# Below this many training FLOPs an MoE gains too little to repay its slower steps.
MOE_FLOPS = 1e19
EXPERT_COUNTS = (16, 8)
# A rank must compute for long enough to hide the gathering of all the experts' weights.
MIN_TOKENS_PER_EXPERT = 512
# The law would always spend spare budget on size, but past this point a model only learns scarce data by heart.
MIN_TOKENS_PER_PARAM = 10
OVERHEAD = 0.05  # of the time, for validation and checkpoints


@dataclass(frozen=True)
class Plan:
    """A resolved config and what it is expected to take."""

    config: RunConfig
    setting: Setting

    @property
    def tokens(self) -> int:
        return expected_steps(self.config, self.setting) * self.config.tokens_per_step

    @property
    def flops(self) -> int:
        return self.tokens * flops_per_token(self.config.model, self.config.data.seq_len)

    @property
    def loss(self) -> float:
        """For an MoE, that of a dense model of its active size, which it should beat."""
        return CHINCHILLA.loss(active_params(self.config.model), self.tokens, self.setting.data_tokens)

    @property
    def tokens_per_s(self) -> float:
        return tokens_per_second(self.config, self.setting.device, self.setting.num_ranks)

    @property
    def hours(self) -> float:
        minutes = self.config.train.minutes or float("inf")
        return min(self.tokens / self.tokens_per_s / (1 - OVERHEAD) / 3600, minutes / 60)

    @property
    def memory(self) -> Memory:
        return estimate_memory(self.config, self.setting.device, self.setting.num_ranks)

    @property
    def fits(self) -> bool:
        return fits(self.config, self.setting.device, self.setting.num_ranks)

    def summary(self) -> dict[str, Any]:
        price = self.setting.device.dollars_per_hour
        return {
            "total_params": total_params(self.config.model),
            "active_params": active_params(self.config.model),
            "tokens": self.tokens,
            "flops": float(self.flops),
            "loss": self.loss,
            "tokens_per_s": self.tokens_per_s,
            "hours": self.hours,
            "dollars": None if price is None else price * self.setting.num_ranks * self.hours,
            "memory_gib": self.memory.total,
            "fits": self.fits,
            "gpu": self.setting.device.name,
            "gpus": self.setting.num_ranks,
            "config": self.config.to_dict(),
        }


def plan_budget(
    base: Mapping[str, Any], setting: Setting, hours: float | None, flops: float | None = None, dense: bool = False
) -> Plan:
    """`base` holds the settings that are not ours to choose. A budget in FLOPs is bound by no device's memory."""
    for num_experts in (*(() if dense else EXPERT_COUNTS), 0):
        plans: list[Plan] = []
        for shape in _shapes():
            if plan := _spend({**base, **shape, "model.num_experts": num_experts}, setting, hours, flops):
                if plans and plan.tokens < MIN_TOKENS_PER_PARAM * active_params(plan.config.model):
                    break
                plans.append(plan)
            elif plans:
                break
        if not num_experts:
            plans = [plan for plan in plans if flops or plan.fits]
        if plans:
            best = min(plans, key=lambda plan: plan.loss)
            if not num_experts or (best.flops >= MOE_FLOPS and (flops or _experts_pay(best))):
                return best
    raise UserError("The budget is too small for one step of the smallest model. Raise it.")


def _experts_pay(plan: Plan) -> bool:
    train, model = plan.config.train, plan.config.model
    micro_tokens = train.micro_batch_size * plan.config.data.seq_len
    return plan.fits and train.recompute != "full" and micro_tokens >= MIN_TOKENS_PER_EXPERT * model.num_experts


def _shapes() -> Iterator[dict[str, int]]:
    """Widths that suit matmul tiles, each with the depths that lead up to the next."""
    widths = [64, 96, 128, 192, 256, 384, 512, 768, 1024, 1280, 1536, *range(2048, 8192, 512)]
    for dim in (*widths, *range(8192, 32769, 1024)):
        depth = max(2, round(0.28 * dim**0.6))
        for num_layers in sorted({max(2, round(depth * factor)) for factor in (0.8, 1.0, 1.2)}):
            yield {"model.dim": dim, "model.num_layers": num_layers}


def _spend(settings: dict[str, Any], setting: Setting, hours: float | None, flops: float | None) -> Plan | None:
    """The longest run of this model within the budget, if one step fits in it."""

    def affordable(config: RunConfig) -> float:
        if flops:
            tokens = flops / flops_per_token(config.model, config.data.seq_len)
        else:
            tokens = 3600 * (hours or 0) * (1 - OVERHEAD) * tokens_per_second(config, setting.device, setting.num_ranks)
        return min(tokens, MAX_PASSES * (setting.data_tokens or tokens))

    # The batch follows from the length, the speed from how the batch fits, and the length from the speed.
    try:
        config = resolve(build_config(settings), setting)
        config = resolve(build_config(settings | {"train.tokens": max(1, int(affordable(config)))}), setting)
    except UserError:  # its sequences are longer than the data
        return None
    if not (steps := int(affordable(config) / config.tokens_per_step)):
        return None
    keys = ("batch_size", "micro_batch_size", "recompute", "compile")
    chosen = {f"train.{key}": getattr(config.train, key) for key in keys}
    return Plan(resolve(build_config(settings | chosen | {"train.steps": steps}), setting), setting)
