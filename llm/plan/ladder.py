"""A ladder of small runs, from which a law can be fitted."""

from collections.abc import Mapping
from typing import Any

from llm.config.load import build_config
from llm.errors import UserError
from llm.plan.counts import active_params, run_flops_per_token
from llm.plan.recipe import MAX_PASSES, Setting, resolve
from llm.plan.size import WIDTHS, shape_near

LEVELS = (1, 2.5, 6.25, 15.6)  # the compute of each rung, relative to the first
RATIOS = (4, 13, 45)  # tokens for each parameter, on every rung
LADDER_WIDTHS = (16, 24, 32, 48, *WIDTHS)
MIN_STEPS = 20
# What follows from a run's size and length. All other settings of the config go to every run.
SIZED = (
    *(
        f"model.{key}"
        for key in ("dim", "num_layers", "num_heads", "num_kv_heads", "head_dim", "ffn_dim", "expert_dim")
    ),
    *(f"train.{key}" for key in ("steps", "tokens", "minutes", "max_passes", "stop_at_step", "batch_size")),
    *(f"optim.{key}" for key in ("lr", "weight_decay", "warmup_steps", "expert_every")),
    *("eval.patience", "eval.tasks", "plan.", "cooldown_from", "checkpoint.mirror"),
)


def plan_ladder(settings: Mapping[str, Any], setting: Setting, flops: float) -> list[dict[str, Any]]:
    """Each run's own settings, cheapest first. Together they cost at most `flops`."""
    runs: dict[tuple[int, ...], dict[str, Any]] = {}
    for level in LEVELS:
        share = flops * level / sum(LEVELS) / len(RATIOS)
        for ratio in RATIOS:
            config = shape_near(settings, setting, (share / 6 / ratio) ** 0.5, LADDER_WIDTHS)
            tokens = int(share / run_flops_per_token(config))
            if tokens > MAX_PASSES * (setting.data_tokens or tokens):
                raise UserError(
                    f"The ladder's runs would read the data {tokens / (setting.data_tokens or 1):.3g} times, and a law "
                    "does not hold for so many repeats. Lower the budget, or add text."
                )
            own = {"model.dim": config.model.dim, "model.num_layers": config.model.num_layers}
            config = resolve(build_config({**settings, **own, "train.tokens": max(1, tokens)}), setting)
            steps = tokens // config.tokens_per_step
            own |= {"train.steps": steps, "train.batch_size": config.train.batch_size}
            if steps >= MIN_STEPS:
                runs[active_params(config.model), steps * config.tokens_per_step] = own
    sizes = [params for params, _ in runs]
    if len(runs) < 8 or max(sizes) < 3 * min(sizes):
        raise UserError("The budget is too small for a ladder of models of different sizes. Raise it.")
    return list(runs.values())
