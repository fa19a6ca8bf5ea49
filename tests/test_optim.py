import math

import pytest
import torch
from torch.testing import assert_close

from llm.model.roles import role_of
from llm.optim import optimizer
from llm.optim.muon import orthogonalize
from llm.optim.schedule import Schedule
from tests.support import CPU, engine_for, gradients, random_batch, resolved, whole


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(24, 80), (80, 24)])
def test_orthogonalize_is_close_to_the_svd(shape, dtype):
    torch.manual_seed(0)
    matrices = torch.randn(3, *shape) * torch.tensor([1e-6, 1.0, 1e4])[:, None, None]
    u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
    assert torch.linalg.matrix_norm(orthogonalize(matrices.to(dtype)).float() - u @ vh, 2).max() < 0.35
    assert not orthogonalize(torch.zeros(1, *shape, dtype=dtype)).any()


@pytest.mark.parametrize("name", ["muon", "adamw"])
def test_weight_decay_reaches_matrices_and_not_gains(name):
    engine = engine_for({"optim.name": name, "optim.weight_decay": 0.5})
    pieces = engine.weights.pieces()
    before = whole(pieces, CPU)
    engine.optimizer.step(pieces, {key: torch.zeros_like(value) for key, value in before.items()}, 0.1, 1.0)
    for key, value in before.items():
        assert_close(pieces[key].local, value if "norm" in key else value * 0.95)


def test_clipped_adamw_equals_torchs():
    engine = engine_for({"optim.name": "adamw", "optim.clip": 0.05, "optim.weight_decay": 0.0})
    params = whole(engine.weights.pieces(), CPU)
    groups = [{"params": [p], "lr": 0.01 * optimizer.LR_FACTORS[role_of(name, False)]} for name, p in params.items()]
    theirs = torch.optim.AdamW(groups, betas=optimizer.BETAS, eps=optimizer.EPS, weight_decay=0)
    for step in range(3):
        batch = random_batch(seed=step)
        grads = gradients(engine, [batch])
        for name, param in params.items():
            param.grad = grads[name]
        norm = torch.nn.utils.clip_grad_norm_(params.values(), 0.05)
        theirs.step()
        assert engine.train_step([batch], 0.01).grad_norm == pytest.approx(norm.item(), rel=1e-5)
        assert norm > 0.05
    assert_close(whole(engine.weights.pieces(), CPU), params)


def test_schedules():
    def rates(changes, steps=10, minutes=None, seconds=lambda step: 0):
        optim = resolved({"optim.lr": 2.0, "optim.warmup_steps": 2} | changes).optim
        return [Schedule(optim, steps, minutes).lr(step, seconds(step)) / 2 for step in range(1, 11)]

    wsd = [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    assert rates({"optim.decay_fraction": 0.4}) == pytest.approx(wsd)
    assert rates({"optim.decay_fraction": 0.4}, None, 1, lambda step: 6 * (step - 1)) == pytest.approx(wsd)
    assert rates({"optim.decay_fraction": 0}) == [0.5] + [1] * 9
    cosine = [0.5] + [(1 + math.cos(math.pi * done / 10)) / 2 for done in range(1, 10)]
    assert rates({"optim.schedule": "cosine"}) == pytest.approx(cosine)
