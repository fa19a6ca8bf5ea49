import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm.config.layout import AXES, Grid, micro_batch_size, stage_layers
from llm.errors import UserError
from tests.support import parallel, resolved

MODEL = {"data.seq_len": 36, "model.num_experts": 4, "train.batch_size": "auto"}


@pytest.mark.parametrize(
    ("ranks", "layout", "more", "cause", "nearest"),
    [
        (4, "tensor=4", {}, "model.num_kv_heads=2", "tensor=2"),
        (4, "replicate=3", {}, "does not divide the 4 rank", "replicate=4"),
        (1, "pipeline=2", {}, "does not divide the 1 rank", "pipeline=1"),
        (3, "expert=3", {}, "model.num_experts=4", "expert=1"),
        (2, "expert=2", {"model.num_experts": 0}, "model.num_experts=0", "expert=1"),
        (4, "expert=4 pipeline=2", {}, "the 2 rank", "expert=2"),
        (4, "context=4", {}, "model.num_heads=6", "context=2"),
        (2, "context=2", {"data.seq_len": 37}, "data.seq_len=37", "context=1"),
        (2, "tensor=2", {"model.ffn_dim": 57}, "model.ffn_dim=57", "tensor=1"),
        (2, "engine=zero2 tensor=2", {}, "cannot take parallel.tensor=2", "engine=fsdp"),
        (2, "engine=zero1", {"train.precision": "fp16"}, "fp16", "engine=fsdp"),
        (2, "interleave=2", {}, "needs a pipeline", "interleave=1"),
        (2, "pipeline=2 interleave=3", {}, "model.num_layers=4", "interleave=2"),
    ],
)
def test_a_bad_layout_is_refused_with_the_nearest_good_one(ranks, layout, more, cause, nearest):
    with pytest.raises(UserError, match=f"{cause}.* has parallel.{nearest}.$"):
        resolved(MODEL | more | parallel(layout), ranks)


@pytest.mark.parametrize(
    ("ranks", "layout", "size", "options"),
    [(4, "", 10, "8 or 12"), (4, "pipeline=2", 2, "4"), (4, "pipeline=2 interleave=2", 6, "4 or 8")],
)
def test_a_batch_that_cannot_be_shared_is_refused(ranks, layout, size, options):
    with pytest.raises(UserError, match=f"train.batch_size={size} .* Use {options}.$"):
        resolved(MODEL | parallel(layout) | {"train.batch_size": size}, ranks)


@given(
    st.integers(1, 24),
    st.fixed_dictionaries(dict.fromkeys((*AXES, "interleave"), st.sampled_from([1, 1, 1, 2, 2, 3, 4]))),
    st.sampled_from(["fsdp", "fsdp", "zero2"]),
)
def test_any_layout_works_or_its_suggestion_does(ranks, sizes, engine):
    settings = MODEL | {f"parallel.{key}": size for key, size in sizes.items()} | {"parallel.engine": engine}
    try:
        config = resolved(settings, ranks)
    except UserError as error:
        config = resolved(settings | dict(re.findall(r"(parallel\.\w+)=(\w+)", str(error).split(" has ")[-1])), ranks)
    grid, stages = Grid.of(config, ranks), stage_layers(config)
    assert grid.data * grid.sequence * grid.pipeline == ranks
    assert sorted(map(grid.data_rank, range(ranks))) == sorted([*range(grid.data)] * (ranks // grid.data))
    assert all(stages) and [layer for stage in stages for layer in stage] == [0, 1, 2, 3]
    share = config.train.batch_size // grid.data
    assert share // micro_batch_size(config, share) >= grid.pipeline
