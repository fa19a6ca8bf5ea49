"""Whole runs on several ranks."""

import shutil

import pytest
import torch
from torch.testing import assert_close

from llm.checkpoint import tensors
from llm.checkpoint.manifest import list_checkpoints
from llm.errors import UserError
from llm.optim import muon
from llm.optim.optimizer import Optimizer
from llm.train.loop import train
from tests.support import CPU, assert_same_curve, events, metrics, on_ranks, parallel
from tests.test_layouts import assert_same_training, first_steps

COMMON = {"data.seq_len": 36, "model.num_experts": 4, "train.batch_size": 12, "eval.every": 2, "eval.tokens": 7 * 36}


def turned(matrices, dtype):
    """Like Muon, it needs whole matrices. Unlike Muon, it does not magnify the rounding of nearly singular ones."""
    return matrices.flip(1, 2)


def turned_steps(world, changes):
    muon.orthogonalize = turned
    return first_steps(world, changes)


@pytest.mark.parametrize("layout", ["", "engine=zero2", "engine=zero3"])
def test_ranks_with_empty_shards(layout, monkeypatch):
    monkeypatch.setattr(muon, "orthogonalize", turned)
    model = COMMON | {"model.dim": 2, "model.num_experts": 0, "model.num_heads": 2, "model.ffn_dim": 1}
    assert_same_training(on_ranks(3, turned_steps, model | parallel(layout))[2], first_steps(CPU, model))


def train_on(world, *configs):
    return [train(config, world) for config in configs]


def test_a_run_moves_between_engines_and_layouts(run, tmp_path):
    """Also through the mirror: each leg begins on an empty disk."""
    legs = {
        2: ["", "engine=zero1", "pipeline=2 interleave=2"],
        3: ["engine=zero3", "engine=zero2 offload=1", "replicate=3"],
        4: ["expert=4", "tensor=2 context=2", "pipeline=2 replicate=2"],
    }
    common, stops = (
        COMMON | {"train.steps": 20, "model.tie_embeddings": True, "model.num_heads": 4},
        iter(range(2, 20, 2)),
    )
    train(run(common | {"out": str(tmp_path / "straight")}), CPU)
    common |= {"checkpoint.mirror": f"file://{tmp_path}/mirror", "checkpoint.every": 1}
    for size, layouts in legs.items():
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        on_ranks(size, train_on, *(run(common | parallel(x) | {"train.stop_at_step": next(stops)}) for x in layouts))
    train(run(common), CPU)
    assert_same_curve(tmp_path / "run", tmp_path / "straight")
    assert len(events(tmp_path / "run", "resume")) == 9


def applied_rates(world, configs):
    rates, step = [], Optimizer.step
    Optimizer.step = lambda self, grads, lr, scale: (rates.append(lr), step(self, grads, lr, scale))
    train_on(world, *configs)
    return rates


def test_the_schedule_advances_once_in_each_update(run, tmp_path):
    common = {"train.steps": 20, "train.batch_size": 8, "optim.lr": 0.01, "optim.warmup_steps": 4}
    common |= {"model.num_layers": 1, "model.moe_every": 1}
    configs = [
        run(common | {"out": str(tmp_path / engine), "parallel.engine": engine, "train.micro_batch_size": micro})
        for engine, micro in (("fsdp", 1), ("zero1", 1), ("zero2", 1), ("zero3", 4))
    ]
    formula = [0.01 * min(1, step / 4) * min(1, (21 - step) / 10) for step in range(1, 21)]
    assert on_ranks(2, applied_rates, configs)[1] == pytest.approx(formula * 4)
    assert metrics(tmp_path / "zero3")[-1]["tokens"] == 20 * 8 * 37


@pytest.mark.parametrize("tied", [False, True])
def test_a_zero3_checkpoint_exports_whole(run, tmp_path, tied):
    from transformers import AutoModelForCausalLM

    import llm
    from llm.cli import export

    common = {"model.tie_embeddings": tied, "train.steps": 3}
    on_ranks(2, train_on, run(common | {"parallel.engine": "zero3"}))
    train(run(common | {"out": str(tmp_path / "alone")}), CPU)
    export.command(str(tmp_path / "run"), tmp_path / "hf", dtype="fp32")
    ids = torch.arange(37)[None]
    expected = llm.load(tmp_path / "alone", dtype="fp32", device="cpu").logits(ids)
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "hf")(ids).logits, expected, rtol=1e-3, atol=1e-3)


def full_disk_on_rank_1(world, config):
    def fail(*args):
        raise OSError(28, "No space left on device")

    if world.rank == 1:
        tensors.save_file = fail
    with pytest.raises(UserError) as error:
        train(config, world)
    return str(error.value)


def test_one_ranks_failed_write_fails_the_save_and_keeps_the_last(run, tmp_path):
    train(run({"train.stop_at_step": 2, "checkpoint.keep": 1}), CPU)
    for message in on_ranks(2, full_disk_on_rank_1, run({"train.stop_at_step": 4, "checkpoint.keep": 1})):
        assert "No space left" in message
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["step-000002"]
    train(run({"train.stop_at_step": 4, "checkpoint.keep": 1}), CPU)
    assert [path.name for path in list_checkpoints(tmp_path / "run")] == ["step-000004"]


def train_in_own_folder(world, config):
    with pytest.raises(UserError) as error:
        train(config.model_copy(update={"out": f"{config.out}{world.rank}"}), world)
    return str(error.value)


def test_ranks_that_do_not_share_the_run_folder_are_found_before_the_first_step(run, tmp_path):
    assert all("Rank 1 does not see" in message for message in on_ranks(2, train_in_own_folder, run()))
    assert not list(tmp_path.glob("run*/*"))
