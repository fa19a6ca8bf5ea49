"""Every engine, every axis and every pair of axes must train the model that one process trains."""

from contextlib import suppress
from functools import cache
from itertools import combinations

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from llm.config.layout import micro_batch_size
from llm.data.batches import IGNORE
from tests.support import CPU, engine_for, gradients, on_ranks, parallel, random_batch, relative_error, share, whole

SIZES = {
    "data.seq_len": 36,
    "model.num_heads": 12,
    "model.head_dim": 6,
    "model.ffn_dim": 60,
    "model.expert_dim": 24,
    "model.num_experts": 12,
    "train.batch_size": 12,
    "train.micro_batch_size": 3,
    "optim.balance_weight": 1.0,
}
VARIANTS = {
    "adamw": {"optim.name": "adamw"},
    "muon": {"optim.expert_every": 2, "model.tie_embeddings": True, "data.mask_documents": True},
    "odd": {"model.num_experts": 5, "optim.expert_every": 1},  # whole experts do not go round
    "odd halves": {"model.num_experts": 6, "optim.expert_every": 1},
    "dense": {"model.num_experts": 0, "train.recompute": "selective"},
}
RECOMPUTE = ("full", "selective")
AXES = ("replicate", "tensor", "expert", "context", "pipeline")
ENGINES = [f"engine=zero{stage}{offload}" for stage in (1, 2, 3) for offload in ("", " offload=1")]
LAYOUTS = {
    1: ["offload=1", "engine=zero1", "engine=zero3 offload=1"],
    2: ["", *(f"{axis}=2{offload}" for axis in AXES for offload in ("", " offload=1")), "offload=1", *ENGINES],
    3: ["", *(f"{axis}=3" for axis in AXES), "pipeline=3 interleave=2", *ENGINES[::2]],
    4: [
        "",
        *(f"{axis}={size}" for axis in AXES for size in (2, 4)),  # at 2, paired with sharding
        *(f"{first}=2 {second}=2" for first, second in combinations(AXES, 2)),
        "pipeline=2 interleave=2",
        "pipeline=2 interleave=2 tensor=2 expert=2",
        "context=2 tensor=2 expert=4",
        *ENGINES[::2],
    ],
}


def model_for(size, layout):
    """Context parallelism gets too few key heads to go round."""
    kv_heads = 2 if "context" in layout else 6 if size == 3 else 4
    return SIZES | {"model.num_kv_heads": kv_heads, "model.num_layers": 6 if size == 3 else 4}


def own_share(engine, batch):
    grid, rows = engine.grid, len(batch.tokens_BT) // engine.grid.data
    size = micro_batch_size(engine.config, rows) if grid.pipeline > 1 else -(-rows // 2)
    return share(batch, engine.world, size, grid)


def first_steps(world, changes):
    engine = engine_for(changes, world)
    masked = engine.config.data.mask_documents
    batches = [random_batch(12, engine.config.data.seq_len, seed, masked) for seed in range(4)]
    batches[0].targets_BT[np.arange(36) >= np.array([0, 0, 0, 0, 0, 0, 3, 17, 31, 0, 36, 9])[:, None]] = IGNORE
    start = whole(engine.weights.pieces(), world)
    grads = gradients(engine, own_share(engine, batches[0]), world)
    curve = []
    for batch in batches[1:]:
        result = engine.train_step(own_share(engine, batch), 0.003)
        curve.append([result.loss, result.grad_norm, result.max_expert_load or 0])
        curve[-1].append(engine.eval_step(own_share(engine, batches[0])) if batch is batches[2] else 0)
    return start, grads, torch.tensor(curve), whole(engine.weights.pieces(), world)


def cases(size):
    for index, layout in enumerate(LAYOUTS[size]):
        yield layout, "adamw", {}
        if size < 4 or " " in layout or "zero3" in layout:  # on four ranks, Muon is tried on the pairs
            yield layout, "muon", {"train.recompute": RECOMPUTE[index % 2]}
        if size == 4 and layout in ("", "replicate=2", "expert=2", "tensor=2 expert=2"):
            yield layout, "odd halves" if "expert" in layout else "odd", {}
        if size == 3 and layout in ("", "tensor=3", "pipeline=3"):
            yield layout, "dense", {}


def all_cases(world):
    return {
        (layout, variant): first_steps(
            world, model_for(world.size, layout) | VARIANTS[variant] | more | parallel(layout)
        )
        for layout, variant, more in cases(world.size)
    }


@cache
def results(size):
    """All cases of a size share one job. A crash is remembered too, as no results."""
    with suppress(AssertionError):
        return on_ranks(size, all_cases)[-1]


@cache
def reference(settings):
    return first_steps(CPU, dict(settings) | {"train.micro_batch_size": 12, "train.recompute": "none"})


def assert_same_training(actual, expected):
    assert_close(actual[0], expected[0], rtol=0, atol=0)
    assert_close(actual[1], expected[1], rtol=1e-4, atol=1e-6)
    assert_close(actual[2], expected[2], rtol=1e-4, atol=0)
    for name, start in expected[0].items():
        assert relative_error(actual[3][name] - start, expected[3][name] - start) < 5e-3, name


@pytest.mark.parametrize(("size", "layout", "variant"), [(n, *case[:2]) for n in LAYOUTS for case in cases(n)])
def test_a_layout_trains_like_one_process(size, layout, variant):
    assert results(size), "a rank has crashed; the first case of this size shows how"
    expected = reference(tuple((model_for(size, layout) | VARIANTS[variant]).items()))
    assert_same_training(results(size)[layout, variant], expected)


@pytest.mark.parametrize(
    ("size", "layout", "recompute"),
    [
        (2, "engine=zero3", "none"),
        (2, "pipeline=2", "full"),
        (2, "tensor=2 expert=2", "selective"),
        (2, "context=2", "none"),
    ],
)
def test_a_compiled_layout_trains_like_one_plain_process(size, layout, recompute):
    model = model_for(size, layout) | VARIANTS["muon"] | {"model.num_layers": 2, "model.moe_every": 1}
    model |= {"model.nope_every": 0}
    compiled = model | parallel(layout) | {"train.compile": True, "train.recompute": recompute}
    assert_same_training(on_ranks(size, first_steps, compiled)[0], reference(tuple(model.items())))


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "layout"), [(size, layout) for size in (1, 2) for layout in LAYOUTS[size]])
def test_a_layout_of_gpus_trains_like_one_process(size, layout):
    if torch.cuda.device_count() < size:
        pytest.skip("needs two GPUs")
    model = model_for(size, layout) | VARIANTS["muon"] | {"model.head_dim": 16}
    actual = on_ranks(size, first_steps, model | parallel(layout), device="cuda")[0]
    assert_close(actual[1:3], reference(tuple(model.items()))[1:3], rtol=1e-3, atol=1e-5)
