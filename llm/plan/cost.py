"""From a given model or token count to the GPUs, the time and the money that it takes."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from llm.config.schema import AUTO, ParallelConfig, RunConfig
from llm.errors import UserError
from llm.plan.counts import active_params, total_params
from llm.plan.forecast import Plan
from llm.plan.layouts import best_layouts
from llm.plan.memory import GIB
from llm.plan.recipe import Setting, resolve, resolve_shape
from llm.plan.size import shape_near

NUM_SHOWN = 4
LEAST_STATE_BYTES = 12
# Powers of two, and the quarters between them.
RANK_COUNTS = sorted({2**power * part // 4 for power in range(18) for part in (4, 5, 6, 7)})


def config_for(base: Mapping[str, Any], setting: Setting, params: float | None, tokens: float | None) -> RunConfig:
    """Whichever of the two is not given is the one that suits the other."""
    law = setting.law
    params = params or law.best_params(law.flops_for_tokens(tokens or 1))
    config = shape_near({"model.num_experts": law.num_experts, **base}, setting, params)
    if not 0.5 < (found := active_params(config.model)) / params < 2:
        raise UserError(f"No shape has about {params:,.0f} parameters; the nearest has {found:,}. Give a CONFIG.")
    length = {"tokens": math.ceil(tokens or law.flops_for_params(found) / 6 / found)}
    return config.but(train=config.train.model_copy(update=length))


def cost_model(config: RunConfig, setting: Setting, hours: float | None = None) -> list[Plan]:
    """Its best layouts: on the setting's devices or, given `hours`, on the fewest that end in time."""
    config = resolve_shape(config, setting)
    if hours:
        if not (count := fewest_ranks(config, setting, hours)):
            raise UserError(f"No number of {setting.device.name} trains this in {hours:g} hours. Allow more time.")
        setting = replace(setting, num_ranks=count)
    return best_layouts(config, setting, NUM_SHOWN)


def what_would_fit(plan: Plan) -> str:
    config, setting = plan.config, plan.setting
    free = config.train.model_copy(update=dict.fromkeys(("batch_size", "micro_batch_size", "recompute"), AUTO))
    if count := fewest_ranks(config.but(parallel=ParallelConfig(), train=free), setting):
        return f"It would fit {count:,}, with the layout, the batch and recomputation left to the planner."
    return "No number of them would. Use a GPU with more memory, or a shorter data.seq_len."


def fewest_ranks(config: RunConfig, setting: Setting, hours: float = math.inf) -> int | None:
    device, one = setting.device, replace(setting, num_ranks=1)
    alone = Plan(resolve(config.but(parallel=ParallelConfig()), one), one)
    state_gib = 0 if config.parallel.offload else LEAST_STATE_BYTES * total_params(config.model) / GIB
    least = max(
        1, state_gib / device.memory_gib, 0 if config.train.minutes else alone.flops / hours / 3600e12 / device.tflops
    )
    for count in RANK_COUNTS:
        # Past the upper end, more ranks would only wait for each other.
        if least <= count <= 16 * max(least, device.per_node) and not min(
            count % device.per_node, device.per_node % count
        ):
            with suppress(UserError):  # its own layout or batch does not suit so many
                plan = best_layouts(config, replace(setting, num_ranks=count))[0]
                if plan.fits and plan.hours <= hours:
                    return count
    return None
