"""How `parallel.*` divides the ranks, and the rules that a layout must meet. The planner and the trainer share them.

From the outside in, ranks are numbered by pipeline, replicate, shard, context and tensor, so that the axes with the
most traffic stay inside a node. Expert parallelism takes no ranks of its own: it regroups the inner three.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations, product
from typing import Any

from llm.config.rules import FP8_MULTIPLE, divisors
from llm.config.schema import AUTO, ParallelConfig, RunConfig
from llm.errors import UserError

AXES = ("replicate", "tensor", "expert", "context", "pipeline")


@dataclass(frozen=True)
class Grid:
    """The number of ranks on each axis."""

    shard: int
    replicate: int
    tensor: int
    expert: int
    context: int
    pipeline: int

    @classmethod
    def of(cls, config: RunConfig, num_ranks: int) -> "Grid":
        parallel = config.parallel
        stage = num_ranks // (parallel.pipeline * parallel.replicate)
        expert = math.gcd(config.model.num_experts or 1, stage) if parallel.expert == "max" else parallel.expert
        shard = stage // (parallel.context * parallel.tensor)
        return cls(shard, parallel.replicate, parallel.tensor, expert, parallel.context, parallel.pipeline)

    @property
    def data(self) -> int:
        """Groups of ranks that read different sequences."""
        return self.replicate * self.shard

    @property
    def sequence(self) -> int:
        """Ranks that each hold a part of every sequence."""
        return self.context * self.tensor

    @property
    def expert_shard(self) -> int:
        """Ranks over which one expert's weights are sharded."""
        return self.shard * self.sequence // self.expert

    def data_rank(self, rank: int) -> int:
        return rank // self.sequence % self.data


def micro_batch_size(config: RunConfig, share: int) -> int:
    """For a rank's `share` of the batch. A pipeline needs equal micro-batches, and enough of them to fill it."""
    most, parallel = min(config.train.micro_batch_size, share), config.parallel
    if parallel.pipeline == 1:
        return most
    sizes = divisors(share // parallel.pipeline if parallel.interleave > 1 else share)
    return max(size for size in sizes if size <= min(most, share // parallel.pipeline))


def stage_layers(config: RunConfig) -> list[range]:
    """The layers of each pipeline stage. Stage s is on pipeline rank s mod `pipeline`."""
    model, num_stages = config.model, config.parallel.pipeline * config.parallel.interleave
    # The head costs as much as some layers, so the last stage gets fewer.
    head = model.vocab_size / (2 * model.head_dim * (model.num_heads + model.num_kv_heads) + 3 * model.ffn_dim)
    last = min(max(1, round((model.num_layers + head) / num_stages - head)), model.num_layers - num_stages + 1)
    bounds = [(model.num_layers - last) * i // max(num_stages - 1, 1) for i in range(num_stages)]
    return [range(*pair) for pair in zip(bounds, [*bounds[1:], model.num_layers], strict=True)]


def check_layout(config: RunConfig, num_ranks: int) -> Grid:
    """The model and `data.seq_len` must be resolved."""
    if problem := next(_problems(config, num_ranks), None):
        nearest = " ".join(f"parallel.{key}={value}" for key, value in _nearest(config, num_ranks).items())
        raise UserError(f"{problem}. The nearest layout that works on {num_ranks} rank(s) has {nearest}.")
    if problem := _batch_problem(config, num_ranks):
        raise UserError(problem)
    return Grid.of(config, num_ranks)


def is_valid(config: RunConfig, num_ranks: int) -> bool:
    return not (any(_problems(config, num_ranks)) or _batch_problem(config, num_ranks))


def _problems(config: RunConfig, num_ranks: int) -> Iterator[str]:
    parallel, model, seq_len = config.parallel, config.model, config.data.seq_len

    def named(*keys: str) -> str:
        return " x ".join(f"parallel.{key}={getattr(parallel, key)}" for key in keys if getattr(parallel, key) != 1)

    if math.prod(getattr(parallel, key) for key in AXES if key != "expert") not in divisors(num_ranks):
        yield f"{named('pipeline', 'replicate', 'context', 'tensor')} does not divide the {num_ranks} rank(s)"
    grid = Grid.of(config, num_ranks)
    if parallel.engine != "fsdp":
        if used := [key for key in AXES if getattr(grid, key) > 1]:
            yield f"parallel.engine={parallel.engine} only shards over the data, and cannot take {named(used[0])}"
        if config.train.precision == "fp16":
            yield f"parallel.engine={parallel.engine} does not train in train.precision=fp16"
    if model.vision and (used := [key for key in ("tensor", "context", "pipeline") if getattr(grid, key) > 1]):
        yield f"a model with model.vision cannot take {named(used[0])}"
    if grid.expert > 1 and model.num_experts not in range(grid.expert, model.num_experts + 1, grid.expert):
        yield f"{named('expert')} cannot share model.num_experts={model.num_experts} equally"
    if (stage := grid.shard * grid.sequence) % grid.expert:
        yield f"{named('expert')} does not divide the {stage} rank(s) that hold one copy of a layer"
    widths = {"model.ffn_dim": model.ffn_dim} if model.moe_every > 1 or not model.num_experts else {}
    widths |= {"model.expert_dim": model.expert_dim} if model.num_experts else {}
    unit = FP8_MULTIPLE if config.train.precision == "fp8" else 1
    for keys, name, size, multiple in (
        (["tensor"], "model.num_kv_heads", model.num_kv_heads, 1),
        *((["tensor"], name, size, unit) for name, size in widths.items()),
        (["context", "tensor"], "model.num_heads", model.num_heads, 1),
        (["context", "tensor"], "data.seq_len", seq_len, unit),
    ):
        if size % (multiple * math.prod(getattr(grid, key) for key in keys)):
            into = f" into multiples of {multiple}, which FP8 needs" if multiple > 1 else ""
            yield f"{named(*keys)} does not divide {name}={size}{into}"
    if parallel.interleave > 1 and grid.pipeline == 1:
        yield f"{named('interleave')} needs a pipeline"
    if grid.pipeline * parallel.interleave > model.num_layers:
        yield f"{named('pipeline', 'interleave')} makes more stages than model.num_layers={model.num_layers}"


def _batch_problem(config: RunConfig, num_ranks: int) -> str | None:
    size, grid = config.train.batch_size, Grid.of(config, num_ranks)
    least = grid.data * grid.pipeline
    multiple = least if config.parallel.interleave > 1 else grid.data
    if size == AUTO or (size >= least and size % multiple == 0):
        return None
    below = size - size % multiple
    options = " or ".join(map(str, sorted({max(least, option) for option in (below, below + multiple)})))
    ranks = f"{grid.data} pipeline(s) of {grid.pipeline} ranks" if grid.pipeline > 1 else f"{grid.data} ranks"
    return f"train.batch_size={size} cannot be shared equally by {ranks}. Use {options}."


def _nearest(config: RunConfig, num_ranks: int) -> dict[str, Any]:
    """The fewest and smallest changes that make the layout work, if possible with this batch size."""
    given, plain = config.parallel.to_dict(), ParallelConfig().to_dict()
    sizes = divisors(num_ranks)
    choices = {**dict.fromkeys(AXES, sizes), "interleave": range(1, min(given["interleave"], 64)), "engine": ["fsdp"]}
    keys = [key for key in choices if given[key] != plain[key]]
    candidates = [
        dict(zip(changed, values, strict=True))
        for count in (1, 2)
        for changed in combinations(keys, count)
        for values in product(*(choices[key] for key in changed))
    ] + [{key: plain[key] for key in keys}]

    def distance(changes: dict[str, Any]) -> tuple[bool, bool, int, float]:
        changed = config.but(parallel=config.parallel.but(**changes))
        broken = any(_problems(changed, num_ranks))
        steps = sum(abs(math.log(new / given[key])) for key, new in changes.items() if isinstance(given[key], int))
        return broken, broken or bool(_batch_problem(changed, num_ranks)), len(changes), steps

    return min(candidates, key=distance)
