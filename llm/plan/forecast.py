"""What a resolved config is expected to take and to reach."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from llm.config.layout import Grid
from llm.config.schema import ModelConfig, RunConfig
from llm.plan.counts import active_params, run_flops_per_token, total_params
from llm.plan.laws import Law, batch_waste, expert_gain
from llm.plan.memory import Memory, estimate_memory, fits
from llm.plan.recipe import Setting, expected_steps
from llm.plan.speed import tokens_per_second

MOE_CREDIT = 0.5  # the power of the published gain that we count on: its law has no shared expert
OVERHEAD = 0.05  # of the time, for validation and checkpoints


def effective_params(model: ModelConfig, flops: float, law: Law) -> float:
    """Of the dense model that an MoE stands for. A law that was fitted to MoE runs has their gain in it."""
    if law.num_experts or not model.num_experts:
        return active_params(model)
    share = model.num_moe_layers(range(model.num_layers)) / model.num_layers
    sparsity = 1 + share * (model.num_experts - model.top_k) / (model.top_k + 1)
    return min(active_params(model) * expert_gain(sparsity, flops) ** MOE_CREDIT, total_params(model))


@dataclass(frozen=True)
class Plan:
    """A resolved config and what it is expected to take."""

    config: RunConfig
    setting: Setting

    @cached_property
    def tokens(self) -> int:
        return expected_steps(self.config, self.setting) * self.config.tokens_per_step

    @property
    def flops(self) -> int:
        return self.tokens * run_flops_per_token(self.config)

    @property
    def loss(self) -> float:
        return self.setting.law.loss(*self.worth)

    @cached_property
    def worth(self) -> tuple[float, float, int | None]:
        """What a law is asked: the parameters and the tokens that this run is worth, and the supply of tokens."""
        params = effective_params(self.config.model, self.flops, self.setting.law)
        return params, self.tokens / batch_waste(self.config.tokens_per_step, self.tokens), self.setting.data_tokens

    @cached_property
    def tokens_per_s(self) -> float:
        return tokens_per_second(self.config, self.setting.device, self.setting.num_ranks)

    @property
    def hours(self) -> float:
        minutes = self.config.train.minutes or float("inf")
        return min(self.tokens / self.tokens_per_s / (1 - OVERHEAD) / 3600, minutes / 60)

    @property
    def memory(self) -> Memory:
        return estimate_memory(self.config, self.setting.device, self.setting.num_ranks)

    @cached_property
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
            "loss_range": self.setting.law.loss_range(*self.worth),
            "tokens_per_s": self.tokens_per_s,
            "hours": self.hours,
            "dollars": None if price is None else price * self.setting.num_ranks * self.hours,
            "memory_gib": self.memory.total,
            "memory": self.memory._asdict(),
            "mesh": asdict(Grid.of(self.config, self.setting.num_ranks)),
            "fits": self.fits,
            "gpu": self.setting.device.name,
            "gpus": self.setting.num_ranks,
            "config": self.config.to_dict(),
        }
