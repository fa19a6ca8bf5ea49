"""The fastest layout that fits, for a given model and length."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from llm.config.layout import Grid, is_valid
from llm.config.schema import AUTO, RunConfig
from llm.plan.forecast import Plan
from llm.plan.laws import batch_waste, usual_batch
from llm.plan.memory import fits
from llm.plan.recipe import PIPELINE_FILL, Setting, resolve
from llm.plan.speed import tokens_per_second

COMPLEXITY = 0.02  # the gain in time that each further axis must bring, because the estimates are no finer
MAX_RESOLVED = 20


def best_layouts(config: RunConfig, setting: Setting, count: int = 1) -> list[Plan]:
    """Soonest done first. `config` has its shape resolved, and keeps what it sets of `parallel.*` and the batch.

    If nothing fits, the config comes back as it is.
    """
    plain = Plan(resolve(config, setting), setting)
    if not setting.device.is_gpu or config.parallel.engine != "fsdp":
        return [plain]
    if config.train.steps not in (AUTO, None):  # then the batch sets the tokens, which must not change
        config = config.but(train=config.train.fill(batch_size=plain.config.train.batch_size))
    candidates = [found for layout in _layouts(config, setting) for found in _batches(config, layout, plain)]
    plans: list[tuple[float, Plan]] = []
    # What is still `auto` is costed at its best, so a candidate can only get worse when it is resolved.
    for hope, candidate in sorted(((_cost(c, plain), c) for c in candidates), key=lambda pair: pair[0]):
        if len(plans) >= count and (hope >= plans[count - 1][0] or len(plans) >= MAX_RESOLVED + count):
            break
        least = candidate.train.fill(micro_batch_size=1, recompute="full")
        if fits(candidate.but(train=least), setting.device, setting.num_ranks):
            plan = Plan(resolve(candidate, setting), setting)
            plans = sorted([*plans, (_cost(plan.config, plain), plan)], key=lambda pair: pair[0])
    return [plan for _, plan in plans[:count]] or [plain]


def _cost(config: RunConfig, plain: Plan) -> float:
    """The time for each token's worth of learning."""
    setting, grid = plain.setting, Grid.of(config, plain.setting.num_ranks)
    axes = sum(size > 1 for size in (grid.replicate, grid.tensor, grid.expert, grid.context, grid.pipeline))
    waste = batch_waste(config.tokens_per_step, plain.tokens) * (1 + COMPLEXITY * axes)
    return waste / tokens_per_second(config, setting.device, setting.num_ranks)


def _layouts(config: RunConfig, setting: Setting) -> Iterator[dict[str, Any]]:
    ranks, node, given = setting.num_ranks, setting.device.per_node, config.parallel
    options: dict[str, list[Any]] = {
        "tensor": [size for size in (1, 2, 4, 8) if size <= node],
        "context": [1, 4] if config.data.seq_len > 16384 else [1],
        "pipeline": [1, 4, 16] if ranks > node else [1],
        "expert": [1, node, "max"] if config.model.num_experts else [1],
    }
    options |= {key: [getattr(given, key)] for key in given.model_fields_set & set(options)}
    for values in product(*options.values()):
        layout = dict(zip(options, values, strict=True))
        inner, stage = layout["tensor"] * layout["context"], ranks // layout["pipeline"]
        if "interleave" not in given.model_fields_set:
            layout["interleave"] = 2 if 1 < layout["pipeline"] <= config.model.num_layers / 4 else 1
        # One copy of the model takes a rank, a node, some nodes, or all of them.
        copies = {stage // size for size in (inner, node, 8 * node, 64 * node, stage) if size and stage % size == 0}
        for replicate in [given.replicate] if "replicate" in given.model_fields_set else sorted(copies - {0}):
            yield layout | {"replicate": replicate}


def _batches(config: RunConfig, layout: dict[str, Any], plain: Plan) -> Iterator[RunConfig]:
    """With the usual batch, and with one that keeps the devices busier."""
    config = config.but(parallel=config.parallel.model_copy(update=layout))
    if not is_valid(config, plain.setting.num_ranks):
        return
    grid = Grid.of(config, plain.setting.num_ranks)
    chosen = config.parallel.expert == "max" and "expert" not in plain.config.parallel.model_fields_set
    if chosen and grid.expert in (1, plain.setting.device.per_node):  # another candidate is the same
        return
    unit = grid.data * grid.pipeline
    usual = round(usual_batch(plain.tokens) / config.data.seq_len)
    sizes = {max(1, round(size / unit)) * unit for size in (usual, plain.config.train.batch_size)}
    sizes |= {PIPELINE_FILL * unit} if grid.pipeline > 1 else set()
    for size in sorted(sizes) if config.train.batch_size == AUTO else [AUTO]:
        yield config.but(train=config.train.fill(batch_size=size))
