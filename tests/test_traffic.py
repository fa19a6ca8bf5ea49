"""The bytes that a step hands to collectives, against the textbook formulas."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from llm.plan.counts import total_params
from tests.support import engine_for, on_ranks, parallel, random_batch, resolved, share

LAYERS, DIM, TOP_K, ROWS, LENGTH, MICRO_BATCHES = 16, 48, 2, 8, 36, 2
MODEL = {
    "model.num_layers": LAYERS,
    "model.moe_every": 1,
    "model.num_experts": 4,
    "data.seq_len": LENGTH,
    "train.batch_size": ROWS,
    "train.precision": "bf16",
    "train.recompute": "none",
    "optim.name": "adamw",
}
PARAMS = total_params(resolved(MODEL).model)
# Weights travel in 2 bytes and gradients in 4. An all-reduce counts twice: it is a reduce-scatter and an all-gather.
FORMULAS = {
    "": 8 * PARAMS * MICRO_BATCHES,
    "engine=zero3": 8 * PARAMS * MICRO_BATCHES,
    "engine=zero2": (2 + 4 * MICRO_BATCHES) * PARAMS,
    "engine=zero1": (2 + 4) * PARAMS,
    "replicate=2": 2 * 4 * PARAMS,
    "expert=2": LAYERS * 4 * 2 * DIM * TOP_K * ROWS // 2 * LENGTH,
    "tensor=2": LAYERS * 4 * 2 * 2 * DIM * ROWS * LENGTH,
    "context=2": LAYERS * 2 * 2 * (6 + 2 + 2 + 6) * 16 * ROWS * LENGTH // 2,
    "pipeline=2": 2 * DIM * ROWS * LENGTH,
}


class Payloads(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.exchanged = self.total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented
        result, name = func(*args, **(kwargs or {})), func.__name__.replace("_", "")
        if "c10d" in func.namespace and any(word in name for word in ("all", "reduce", "send", "broadcast")):
            parts = (tree_leaves(part) for part in (*args, result))
            size = max(sum(t.nbytes for t in part if isinstance(t, torch.Tensor)) for part in parts)
            self.total += size * (2 if "allreduce" in name else 1)
            self.exchanged += size * ("alltoall" in name)
        return result


def measure(world):
    sizes = {}
    for layout in FORMULAS:
        engine = engine_for(MODEL | parallel(layout) | ({"model.num_experts": 0} if "tensor" in layout else {}), world)
        rows = ROWS // engine.grid.data // MICRO_BATCHES
        batches = share(random_batch(ROWS, LENGTH), world, rows, engine.grid)
        engine.train_step(batches, 0.01)
        with Payloads() as payloads:
            engine.train_step(batches, 0.01)
        # These two axes shard the weights as well.
        sizes[layout] = payloads.exchanged if layout.startswith(("expert", "context")) else payloads.total
    return sizes


@pytest.fixture(scope="module")
def measured():
    return on_ranks(2, measure)[0]


@pytest.mark.parametrize("layout", FORMULAS)
def test_payloads_follow_the_formulas(layout, measured):
    print(f"{layout or 'fsdp'}: {measured[layout] / FORMULAS[layout]:.3f}")
    assert measured[layout] == pytest.approx(FORMULAS[layout], rel=0.1)
