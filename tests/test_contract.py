"""What every engine must do. Each check runs on two ranks, and once for each engine."""

import math
import traceback
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from llm.data.batches import IGNORE
from llm.optim.updates import BETAS
from tests.support import (
    VOCAB,
    engine_for,
    fill_pieces,
    gradients,
    on_ranks,
    parallel,
    random_batch,
    relative_error,
    set_weights,
    share,
    whole,
)

ENGINES = ["", "engine=zero1", "engine=zero2", "engine=zero3"]
OFFLOADED = [f"{engine} offload=1" for engine in ENGINES]
AXES = ["replicate=2", "tensor=2", "expert=2", "context=2", "pipeline=2"]
BASE = {"data.seq_len": 36, "model.num_experts": 4, "train.batch_size": 8, "train.micro_batch_size": 2}
BF16 = {"train.precision": "bf16"}
CHECKS = {}


def check(*more_layouts):
    def register(function):
        CHECKS.update({(function.__name__, layout): function for layout in (*ENGINES, *more_layouts)})

    return register


def batch_of(seed=0):
    return random_batch(8, 36, seed)


def own(engine, batch, micro=2):
    return share(batch, engine.world, micro, engine.grid)


def grads_of(engine, batch, micro=2):
    return gradients(engine, own(engine, batch, micro), engine.world)


def state_of(engine):
    return {name: piece.local.clone() for group in engine.state().values() for name, piece in group.items()}


def plant(engine, values):
    """Make the engine see these whole gradients, and zeros for the rest."""
    spend = engine.weights.spend_grads

    def planted(grads):
        pieces = {name: p._replace(local=grads[name].zero_()) for name, p in engine.weights.pieces().items()}
        fill_pieces(pieces, values)
        return grads

    engine.weights.spend_grads = lambda use: spend(lambda grads: use(planted(grads)))


@check(*OFFLOADED, *AXES)
def bf16_gradients_equal_those_of_one_bf16_process(build):
    changes = BF16 | {"model.top_k": 4}  # no ties to round
    engine = build(changes)
    actual, expected = grads_of(engine, batch_of()), grads_of(build(changes, alone=True), batch_of())
    exact = engine.grid.sequence * engine.grid.expert == 1  # the others split sums that are rounded to BF16
    for name, grad in expected.items():
        assert relative_error(actual[name], grad) < (1e-5 if exact else 3e-2), name


@check(*OFFLOADED, *AXES)
def a_nan_on_one_rank_changes_nothing_on_any(build):
    engine = build(BF16)
    engine.train_step(own(engine, batch_of()), 0.01)
    before, block = state_of(engine), [*engine.stages[0].model.layers.values()][-1]
    hook = block.register_forward_hook(
        lambda *args: (args[-1][0] * (math.nan if engine.world.rank else 1), args[-1][1])
    )
    assert not engine.train_step(own(engine, batch_of()), 0.01).applied
    assert_close(state_of(engine), before, rtol=0, atol=0)
    hook.remove()
    assert engine.train_step(own(engine, batch_of()), 0.01).applied


@check()
def decay_shrinks_matrices_and_spares_gains(build):
    for name in ("muon", "adamw"):
        engine = build({"optim.name": name, "optim.weight_decay": 0.5, "optim.expert_every": 1})
        before = whole(engine.weights.pieces(), engine.world)
        plant(engine, lambda name, shape: None)
        engine.train_step(own(engine, batch_of()), 0.1)
        expected = {name: weight * (1 if "norm" in name else 0.95) for name, weight in before.items()}
        assert_close(whole(engine.weights.pieces(), engine.world), expected, rtol=1e-7, atol=0)


def starved(engine, tokens):
    """Token t goes to expert t."""
    batch = batch_of()
    batch.tokens_BT[:] = np.array(tokens)[:, None]
    sizes = {"embedding.weight": 50, **{f"layers.{layer}.ffn.router.weight": 0.3 for layer in (1, 3)}}
    set_weights(engine, lambda name, shape: torch.eye(*shape) * sizes[name] if name in sizes else None)
    grads = grads_of(engine, batch)
    assert all(engine.train_step(own(engine, batch), 0.003).applied for _ in range(3))
    return grads


@check("expert=2", "tensor=2 expert=2")
def experts_and_ranks_without_tokens_hang_nothing(build):
    # First, expert 2 only in the last micro-batch and expert 3 never. Then nothing for the second rank's experts.
    for tokens in ([0, 0, 0, 0, 1, 1, 2, 2], [0] * 8):
        changes = {"model.top_k": 1, "train.recompute": "selective"}
        for precision in ("bf16", "fp32"):
            grads = starved(build(changes | {"train.precision": precision}), tokens)
            for name in (name for name in grads if ".experts." in name):
                assert [bool(grad.any()) for grad in grads[name]] == [expert in tokens for expert in range(4)]
        assert_close(grads, starved(build(changes, alone=True), tokens), rtol=1e-4, atol=1e-6)


@check()
def the_router_learns_from_the_loss_alone(build):
    grads = grads_of(build({"model.top_k": 1, "optim.balance_weight": 0}), batch_of())
    assert all(grad.any() for grad in grads.values())


@check()
def the_balancing_loss_does_not_depend_on_the_split(build):
    changes, batch = {"optim.balance_weight": 1.0}, batch_of()
    batch.targets_BT[:] = IGNORE
    expected = grads_of(build(changes, alone=True), batch, 8)
    assert expected["layers.1.ffn.router.weight"].any() and expected["loss"] == 0
    engine = build(changes)
    for micro in (1, 2, 4):
        assert_close(grads_of(engine, batch, micro), expected, rtol=1e-4, atol=1e-7)


@check(*AXES)
def expert_loads_are_global_and_validation_leaves_them(build):
    loads = []
    for engine in (build({}), build({}, alone=True)):
        for step in range(3):
            engine.train_step(own(engine, batch_of(step), 2 if engine.world.size > 1 else 8), 0.003)
        loads.append(engine.loads_LE.clone())
        engine.eval_step(own(engine, batch_of(9)))
        assert torch.equal(engine.loads_LE, loads[-1])
    assert torch.equal(*loads)


@check("expert=2")
def recomputation_keeps_tied_routes_and_counts_tokens_once(build):
    results = []
    for mode in ("none", "selective", "full"):
        engine = build({"train.recompute": mode})
        set_weights(engine, lambda name, shape: torch.ones(shape) if "router" in name else None)
        results.append(grads_of(engine, batch_of()))
        counts = engine.world.sum(engine.accumulate(own(engine, batch_of())).counts_LE)
        assert counts.sum(1).tolist() == [8 * 36 * 2] * 2
    assert_close(results[1:], results[:1] * 2)


@check()
def rope_stays_fp32(build):
    engine, seen = build(BF16 | {"model.rope_scaling": None}), []
    engine.stages[0].model.layers["0"].register_forward_pre_hook(lambda block, args: seen.append(args[1][0]))
    positions = np.arange(8192 - 36, 8192)
    engine.eval_step([batch_of()._replace(positions_BT=np.tile(positions, (8, 1)))])
    angles = torch.tensor(positions)[:, None] / 1000.0 ** (torch.arange(0, 16, 2).double() / 16)
    assert_close(seen[0][0, :, 0].double(), torch.stack([angles.cos(), angles.sin()], 1), rtol=0, atol=2e-3)


@check()
def close_router_logits_do_not_round_into_ties(build):
    for low, high in ((1, 0.001), (7, 1)):
        engine, router = build(BF16 | {"model.top_k": 1}), torch.zeros(4, 48)
        router[:, 0], router[2, 1] = low, high
        set_weights(engine, lambda name, shape: torch.full(shape, float("embedding" in name or "norm" in name)))
        set_weights(engine, lambda name, shape, router=router: router if "router" in name else None)
        assert engine.accumulate(own(engine, batch_of())).counts_LE.tolist() == [[0, 0, 4 * 36, 0]] * 2


@check(*OFFLOADED)
def bf16_training_keeps_fp32_weights_and_state(build):
    engine = build(BF16)
    for step in range(5):
        engine.train_step(own(engine, batch_of(step), 4), 1e-4)
    assert {tensor.dtype for tensor in state_of(engine).values() if tensor.is_floating_point()} == {torch.float32}
    gains = [weight for name, weight in whole(engine.weights.pieces(), engine.world).items() if "norm" in name]
    assert all(0 < (gain - 1).abs().max() < 2**-9 for gain in gains)  # BF16 could not hold such a change


@check(*OFFLOADED, "replicate=2")
def gradients_are_summed_and_reduced_in_fp32(build):
    engine = build(BF16 | {"model.num_layers": 2})
    stage, sizes, extra = engine.stages[0], iter([2**-9 if engine.world.rank else 1] + [2**-9] * 7), []

    def normalize(x):
        extra.append(next(sizes) * stage.model.norm.weight.float().sum())
        return F.rms_norm(x, (48,))

    stage.model.norm.forward = normalize
    stage.model.register_forward_hook(lambda *args: (args[-1][0] + extra.pop() * 16 * 36, args[-1][1]))
    assert_close(grads_of(engine, random_batch(16, 36), 1)["norm.weight"], torch.full((48,), 1 + 15 * 2**-9))


@check(*AXES)
def clipping_uses_the_norm_over_all_ranks(build):
    engine, down = build({"optim.name": "adamw"}), "layers.1.ffn.experts.down"
    planted = {"norm.weight": torch.zeros(48), down: torch.zeros(4, 48, 40)}
    planted["norm.weight"][0], planted[down][0, 0, 0], planted[down][3, -1, -1] = 3, 4, 12
    plant(engine, lambda name, shape: planted.get(name))
    assert engine.train_step(own(engine, batch_of()), 0.01).grad_norm == pytest.approx(13)
    state = whole(engine.optimizer.state, engine.world)
    for name, grad in planted.items():
        assert_close(state[f"exp_avg.{name}"] / (1 - BETAS[0]), grad / 13)


@check(*AXES)
def nothing_is_left_uninitialised(build):
    torch.use_deterministic_algorithms(True)  # which fills all new memory with NaN
    try:
        engine = build({"model.tie_embeddings": True})
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(tensor.isfinite().all() for tensor in state_of(engine).values())
    assert "head.weight" not in engine.weights.pieces()
    assert engine.train_step(own(engine, batch_of()), 0.01).loss == pytest.approx(math.log(VOCAB), rel=0.05)


@check()
def a_sharded_engine_frees_gathered_blocks_after_their_forward_pass(build):
    engine, storages = build({"model.num_layers": 16, "model.ffn_dim": 4096, "model.moe_every": 16}), []
    if engine.config.parallel.engine in ("zero1", "zero2"):
        return
    blocks, alive = list(engine.stages[0].model.layers.values()), []
    for block in blocks[:-1]:
        block.ffn.down.register_forward_hook(lambda m, *_: storages.append(weakref.ref(m.weight.untyped_storage())))
    blocks[-1].register_forward_hook(lambda *_: alive.append(sum(bool(s() and s().nbytes()) for s in storages)))
    for step in range(2):
        storages.clear()
        engine.train_step(own(engine, batch_of(step), 4), 0.01)
    assert len(storages) == 15 and max(alive) <= 3


@check(*AXES)
def details_and_logits_equal_those_of_one_process(build):
    results = []
    for engine in (build({}), build({}, alone=True)):
        results.append([engine.next_logits([5, 300, 7], 9), engine.next_logits(list(range(20)), 20)])
        results[-1] += [*map(torch.tensor, engine.train_step(own(engine, batch_of()), 0.01, detailed=True).details)]
    assert_close(*results, rtol=1e-4, atol=1e-5)
    model = build({}, alone=True).stages[0].model
    assert_close(results[0][0], model.logits(torch.tensor([[5, 300, 7]]))[0, -1].detach(), rtol=1e-4, atol=1e-5)


def run_checks(world):
    failures = {}
    for (name, layout), function in CHECKS.items():

        def build(changes, alone=False, layout=layout):
            return engine_for(BASE | changes) if alone else engine_for(BASE | changes | parallel(layout), world)

        try:
            function(build)
        except AssertionError:
            failures[name, layout] = traceback.format_exc()
    return failures


@pytest.fixture(scope="module")
def failures():
    first, second = on_ranks(2, run_checks)
    return first | second


@pytest.mark.parametrize(("name", "layout"), CHECKS)
def test_contract(name, layout, failures):
    assert (name, layout) not in failures, failures[name, layout]
