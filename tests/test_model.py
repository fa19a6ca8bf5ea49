import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from llm.kernels import attention, experts
from llm.model import rope
from llm.model.decoder import Kernels
from llm.model.moe import Router, balance_loss
from llm.plan.counts import flops_per_token
from tests.support import VOCAB, random_batch, random_model, resolved


def tokens(rows=2, length=37, seed=0):
    return torch.from_numpy(random_batch(rows, length, seed).tokens_BT)


def test_a_token_cannot_change_earlier_logits():
    model, ids = random_model(), tokens()
    changed = ids.clone()
    changed[:, 20] = (ids[:, 20] + 1) % VOCAB
    before, after = model.logits(ids), model.logits(changed)
    assert_close(before[:, :20], after[:, :20])
    assert (before - after)[:, 20:].abs().amax(-1).min() > 1e-4


@pytest.mark.parametrize("core", attention.CORES)
def test_a_packed_document_has_the_logits_that_it_has_alone(core):
    model = random_model(kernels=Kernels(attention.CORES[core]))
    documents = [tokens(1, length, seed=length) for length in (11, 1, 27)]
    positions = torch.cat([torch.arange(ids.shape[1]) for ids in documents])[None]
    alone = torch.cat([model.logits(ids) for ids in documents], dim=1)
    assert_close(model.logits(torch.cat(documents, dim=1), positions), alone, rtol=1e-4, atol=1e-5)


def test_moe_equals_a_loop_over_tokens_and_its_router_learns():
    moe = random_model({"model.top_k": 1}).layers["1"].ffn
    x = torch.randn(1, 9, 48)
    expected = []
    for row in x[0]:
        logit, expert = (moe.router.weight @ row).max(0)
        gate, up = (moe.experts.gate_up[expert] @ (row * logit.sigmoid())).chunk(2)
        expected.append(moe.shared(row) + moe.experts.down[expert] @ (F.silu(gate) * up))
    out, stats = moe(x)
    assert_close(out[0], torch.stack(expected))
    assert_close(stats.sum(-1), torch.tensor([9.0, 9.0]))
    out.square().sum().backward()
    assert moe.router.weight.grad.abs().max() > 0


@pytest.mark.parametrize("x", [[1.0, 0.001], [7.0, 1.0]])
def test_a_bf16_router_tells_close_logits_apart(x):
    router = Router(2, num_experts=2, top_k=1).bfloat16()
    for order in ([0, 1], [1, 0]):
        router.weight.data = torch.tensor([[1.0, 0.0], [1.0, 1.0]]).bfloat16()[order]
        assert router(torch.tensor([x]).bfloat16())[0].experts_NK.item() == order.index(1)


def test_the_balance_loss_is_per_layer():
    even, opposite = torch.full((2, 4), 0.25), torch.eye(2)
    assert balance_loss(10 * even, even, 10) == 1
    assert balance_loss(10 * opposite, opposite, 10) == 2


def test_rope_angles_stay_exact_under_a_bf16_cast_and_autocast():
    model = random_model({"model.rope_scaling": None}).bfloat16()
    with torch.autocast("cpu"):
        table = model._contexts(torch.zeros(1, 8192), None, None)[True].position_effect[0, :, 0]
    angles = torch.arange(8192).double()[:, None] * 1000 ** (-torch.arange(0, 16, 2).double() / 16)
    assert_close(table.double(), torch.stack([angles.cos(), angles.sin()], dim=1), rtol=0, atol=1e-3)
    assert len(table.flatten(1).unique(dim=0)) == 8192


def test_the_temperature_first_steps_one_token_before_the_floor():
    config = resolved({"model.temperature_floor": 8192, "model.temperature_scale": 0.1}).model
    assert rope.temperature(config, torch.tensor([8190, 8191])).flatten().tolist() == pytest.approx(
        [1, 1 + 0.1 * math.log(2)]
    )


def test_planned_flops_equal_counted_ones():
    """With as many choices as experts and no chunks, the reference kernels do exactly the planned work."""
    changes = {"model.top_k": 5, "model.attention_chunk": None}
    model, ids = random_model(changes, Kernels(attention.blocked, experts.reference)), tokens()
    with FlopCounterMode(display=False) as counter:
        model(ids, ids)[0].backward()
    assert counter.get_total_flops() == flops_per_token(model.config, 37) * ids.numel()
