import math

import pytest
import torch
from torch.testing import assert_close

from llm.model.roles import role_of
from llm.optim import muon, optimizer, updates
from llm.optim.muon import orthogonalize
from llm.optim.schedule import Schedule
from llm.parallel.world import World
from tests.support import CPU, engine_for, gradients, random_batch, resolved, whole
from tests.test_engine import DEVICES


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(24, 80), (80, 24)])
@pytest.mark.parametrize("wide", [1, 1024])
def test_orthogonalize_is_close_to_the_svd(shape, dtype, wide, monkeypatch):
    monkeypatch.setattr(muon, "muon_iterations", lambda side: 4 + (side >= wide))
    torch.manual_seed(0)
    rank_one = torch.randn(50, shape[0], 1) * torch.randn(50, 1, shape[1])  # the largest singular value there can be
    assert torch.linalg.matrix_norm(orthogonalize(rank_one.to(dtype), dtype).float(), 2).max() < 1.3
    matrices = torch.randn(3, *shape) * torch.tensor([1e-6, 1.0, 1e4])[:, None, None]
    u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
    assert torch.linalg.matrix_norm(orthogonalize(matrices, dtype).float() - u @ vh, 2).max() < 0.35
    assert not orthogonalize(torch.zeros(1, *shape), dtype).any()


@pytest.mark.parametrize("name", ["muon", "adamw"])
def test_weight_decay_reaches_matrices_and_not_gains(name):
    engine = engine_for({"optim.name": name, "optim.weight_decay": 0.5})
    pieces = engine.weights.pieces()
    before = whole(pieces, CPU)
    engine.optimizer.step({key: torch.zeros_like(value) for key, value in before.items()}, 0.1, 1.0)
    for key, value in before.items():
        assert_close(pieces[key].local, value if "norm" in key else value * 0.95)


def test_clipped_adamw_equals_torchs():
    engine = engine_for({"optim.name": "adamw", "optim.clip": 0.05, "optim.weight_decay": 0.0})
    params = whole(engine.weights.pieces(), CPU)
    groups = [
        {"params": [p], "lr": 0.01 * optimizer.ADAMW_LR_FACTORS["adamw"][role_of(name, False)]}
        for name, p in params.items()
    ]
    theirs = torch.optim.AdamW(groups, betas=updates.BETAS, eps=updates.EPS, weight_decay=0)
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


def test_muon_equals_a_plain_loop_over_matrices():
    engine = engine_for({"optim.clip": 0, "optim.weight_decay": 0.3, "optim.expert_every": 2})
    params = {k: v for k, v in whole(engine.weights.pieces(), CPU).items() if role_of(k, False) in ("matrix", "expert")}
    momenta = {name: torch.zeros_like(param) for name, param in params.items()}
    for step in range(1, 4):
        batch = random_batch(seed=step)
        grads = gradients(engine, [batch])
        engine.train_step([batch], 0.01)
        for name, param in params.items():
            momenta[name] = updates.MOMENTUM * momenta[name] + grads[name]
            period = 2 if "experts" in name else 1
            if (step + int(name.split(".")[1])) % period == 0:
                directions = (grads[name] + updates.MOMENTUM * momenta[name]).view(-1, *param.shape[-2:])
                update = torch.cat([orthogonalize(matrix[None], torch.float32) for matrix in directions])
                size = 0.01 * 0.2 * math.sqrt(max(param.shape[-2:]) * period)
                param.mul_((1 - 0.003) ** period).sub_(size * update.view_as(param))
            assert_close(engine.weights.pieces()[name].local, param, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_compiled_updates_equal_plain_ones(device):
    states = []
    for compiled in (False, True):
        changes = {"train.precision": "bf16", "train.compile": compiled, "optim.expert_every": 2}
        engine, generator = engine_for(changes, World(torch.device(device))), torch.Generator().manual_seed(0)
        pieces = engine.weights.pieces()
        for step in range(3):
            grads = {name: torch.randn(piece.shape, generator=generator).to(device) for name, piece in pieces.items()}
            with torch.compiler.set_stance("fail_on_recompile" if step == 2 else "default"):
                engine.optimizer.step(grads, 0.001 * (step + 1), 0.5**step)
        assert all(
            torch.equal(p, pieces[name].local.bfloat16()) for name, p in engine.stages[0].model.named_parameters()
        )
        states.append((whole(pieces, CPU), whole(engine.optimizer.state, CPU)))
    assert_close(states[0][0], states[1][0], rtol=0, atol=3e-4)  # BF16's Newton-Schulz magnifies the last bit
    assert_close(states[0][1], states[1][1])
