"""The time that a step spends on messages. docs/parallelism.md has the volumes, which tests hold to the trainer."""

from llm.config.layout import Grid
from llm.config.schema import RunConfig
from llm.plan.counts import expert_params, total_params
from llm.plan.hardware import Device

LINK_SHARE = 0.8  # of the datasheet's rate, on large messages
HOP_SECONDS = 5e-6
UNHIDDEN = 0.1  # of traffic that has computation enough to hide behind


def exposed_seconds(config: RunConfig, device: Device, grid: Grid, num_micro_batches: int, compute: float) -> float:
    model, size = config.model, 4 if config.train.precision == "fp32" else 2
    layers, stage_ranks = model.num_layers / grid.pipeline, grid.shard * grid.sequence

    def ring(volume: float, ranks: int, stride: int, messages: float) -> float:
        """Gathers and reductions, in which all members in a node share its links to other nodes."""
        rate = device.link_gbs
        if ranks * stride > device.per_node:
            rate = min(rate, device.network_gbs * max(1, device.per_node // stride))
        return (ranks - 1) * (volume / ranks / (LINK_SHARE * rate * 1e9) + messages * HOP_SECONDS)

    def exchange(volume: float, ranks: int, stride: int) -> float:
        near = max(1, min(ranks, device.per_node // stride))
        slowest = max((near - 1) / device.link_gbs, (ranks - near) / device.network_gbs)
        return volume / ranks * slowest / (LINK_SHARE * 1e9)

    experts = expert_params(model) / grid.expert / grid.pipeline
    common = (total_params(model) - expert_params(model)) / grid.tensor / grid.pipeline
    units = [(common, grid.shard * grid.context, grid.tensor), (experts, grid.expert_shard, grid.expert)]
    # The bytes of a parameter that travel in each micro-batch, and those that travel once in a step.
    each, once = {"zero1": (0, size + 4), "zero2": (4, size)}.get(config.parallel.engine, (2 * size + 4, 0))
    if grid.pipeline > 1:
        each, once = 0, size + 4
    hidden = at_the_end = 0.0
    for params, ranks, stride in units:
        hidden += num_micro_batches * ring(each * params, ranks, stride, 3 * layers * bool(each * params))
        at_the_end += ring(once * params, ranks, stride, 2 * layers * bool(once * params))
        at_the_end += ring(2 * 4 * params / ranks, grid.replicate, stage_ranks, layers * bool(params))
    # Replicas reduce during the last backward pass, unless a pipeline's schedule leaves that to the end.
    cover = 2 / 3 * compute / num_micro_batches if grid.pipeline == 1 and not once else 0
    seconds = max(hidden - compute, UNHIDDEN * hidden) + max(at_the_end - cover, UNHIDDEN * at_the_end)

    tokens = config.tokens_per_step / grid.data / grid.sequence
    stream = size * tokens * (1.5 if config.train.recompute == "full" else 1)
    heads = (model.num_heads + max(model.num_kv_heads, grid.sequence)) * model.head_dim
    moe_layers = model.num_moe_layers(range(model.num_layers)) / grid.pipeline
    seconds += ring(8 * model.dim * stream * grid.tensor * layers, grid.tensor, 1, 8 * layers * num_micro_batches)
    seconds += exchange(4 * heads * stream * layers, grid.context, grid.tensor)
    return seconds + exchange(4 * model.dim * model.top_k * stream * moe_layers, grid.expert, 1)
