"""FP16 and FP8. A CPU emulates both, which checks everything but their speed."""

import pytest

from llm.engine import scaling
from llm.errors import UserError
from llm.kernels.fp8 import Fp8Linear
from llm.train.loop import train
from tests.support import CPU, engine_for, gradients, metrics, on_ranks, random_batch, relative_error, resolved, share
from tests.test_engine import DEVICES, world_for

# Every token takes every expert, so that rounding cannot reroute one.
ALIGNED = {"model.ffn_dim": 80, "model.expert_dim": 32, "model.top_k": 5, "data.seq_len": 32, "model.num_layers": 2}


def low_gradients(world, changes):
    return gradients(engine_for(ALIGNED | changes, world), share(random_batch(length=32), world, 3), world)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [
        ({"train.precision": "fp16"}, 0.01),
        ({"train.precision": "fp8", "train.recompute": "selective"}, 0.25),
        ({"train.precision": "fp8", "train.compile": True, "model.num_layers": 1, "model.moe_every": 1}, 0.25),
    ],
    ids=["fp16", "fp8", "fp8-compiled"],
)
def test_gradients_are_close_to_fp32(changes, tolerance, device):
    actual = low_gradients(world_for(device, changes["train.precision"]), changes)
    for name, grad in low_gradients(CPU, changes | {"train.precision": "fp32", "train.compile": False}).items():
        assert relative_error(actual[name], grad) < tolerance, name


@pytest.mark.parametrize("precision", ["fp16", "fp8"])
def test_two_ranks_compute_like_one(precision):
    changes = {"train.precision": precision}
    actual = on_ranks(2, low_gradients, changes)[0]
    for name, grad in low_gradients(CPU, changes).items():
        assert relative_error(actual[name], grad) < 5e-3, name


def test_fp8_leaves_the_head_and_narrow_layers_alone():
    model = engine_for(ALIGNED | {"train.precision": "fp8", "model.dim": 96}).stages[0].model
    converted = {name.rpartition(".")[2] for name, module in model.named_modules() if isinstance(module, Fp8Linear)}
    assert converted == {"query", "output", "gate", "up", "down"}
    with pytest.raises(UserError, match=r"multiples of 16, and data\.seq_len is 37"):
        resolved({"train.precision": "fp8"})


def test_an_overflow_is_retried_at_a_smaller_scale(monkeypatch):
    monkeypatch.setattr(scaling, "INITIAL", 2**28)
    monkeypatch.setattr(scaling, "GROWTH_STEPS", 2)
    engine, batch = engine_for(ALIGNED | {"train.precision": "fp16"}), [random_batch(length=32)]
    result, expected = engine.train_step(batch, 0.01), engine_for(ALIGNED).train_step(batch, 0.01)
    assert result.applied and result.grad_norm == pytest.approx(expected.grad_norm, rel=0.01)
    assert 1 < engine.loss_scale.value < 2**28
    scale = engine.loss_scale.value
    engine.loss_scale.count_good_step()
    assert engine.loss_scale.value == 2 * scale


@pytest.mark.parametrize("precision", ["fp16", "fp8"])
def test_training_follows_fp32_and_resumes_exactly(run, tmp_path, precision, monkeypatch):
    monkeypatch.setattr(scaling, "INITIAL", 2**24)
    changes = ALIGNED | {"train.precision": precision, "train.steps": 20}
    exact = train(run(changes | {"train.precision": "fp32", "out": str(tmp_path / "exact")}), CPU)
    straight = train(run(changes | {"out": str(tmp_path / "straight")}), CPU)
    assert straight["val_loss"] == pytest.approx(exact["val_loss"], rel=0.03)
    train(run(changes | {"train.stop_at_step": 9}), CPU)
    train(run(changes), CPU)
    assert metrics(tmp_path / "run")[-1]["val_loss"] == straight["val_loss"]
