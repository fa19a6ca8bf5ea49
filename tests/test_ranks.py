"""Several ranks must train the model that one process trains."""

import pytest
import torch
from torch.testing import assert_close

from llm.checkpoint import tensors
from llm.checkpoint.manifest import list_checkpoints
from llm.errors import UserError
from llm.optim.updates import BETAS
from llm.train.loop import train
from tests.support import CPU, engine_for, gradients, metrics, on_ranks, random_batch, relative_error, share, whole
from tests.test_engine import STRONG_BALANCE, uneven_batch

BASE = STRONG_BALANCE | {"train.batch_size": 12}
VARIANTS = [
    {},
    {"model.num_experts": 2, "model.top_k": 1, "model.tie_embeddings": True, "train.recompute": "full"},
    {"model.num_experts": 12, "optim.expert_every": 2, "train.recompute": "selective"},
    {"model.num_experts": 0, "optim.name": "adamw"},
]


def first_steps(world, changes, micro=None):
    engine = engine_for(BASE | changes, world)
    start = whole(engine.weights.pieces(), world)
    batch = type(uneven_batch())(*(array.repeat(2, axis=0) for array in uneven_batch(documents=True)))
    grads = gradients(engine, share(batch, world, micro), world)
    results = [engine.train_step(share(random_batch(12, seed=step), world, micro), 0.003) for step in range(5)]
    return start, grads, torch.tensor([result[:2] for result in results]), whole(engine.weights.pieces(), world)


def all_variants(world):
    return [first_steps(world, changes, 2 if world.size > 1 else None) for changes in VARIANTS]


@pytest.mark.parametrize("size", [2, 3, 4])
def test_ranks_train_like_one_process(size):
    for actual, expected in zip(on_ranks(size, all_variants)[-1], all_variants(CPU), strict=True):
        assert_close(actual[0], expected[0], rtol=0, atol=0)
        assert_close(actual[1], expected[1], rtol=1e-4, atol=1e-6)
        assert_close(actual[2], expected[2], rtol=1e-4, atol=0)
        for name, start in expected[0].items():
            assert relative_error(actual[3][name] - start, expected[3][name] - start) < 5e-3, name


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_train_like_one_process():
    actual, expected = on_ranks(2, first_steps, {}, device="cuda")[0], first_steps(CPU, {})
    assert_close(actual[1:3], expected[1:3], rtol=1e-3, atol=1e-5)


def test_bf16_ranks_compute_like_one_bf16_process():
    changes = {"train.precision": "bf16", "train.recompute": "selective"}
    actual, expected = on_ranks(2, first_steps, changes, 3)[0][1], first_steps(CPU, changes, 3)[1]
    for name, grad in expected.items():
        assert relative_error(actual[name], grad) < 1e-4, name


def test_compiled_ranks_train_like_one_plain_process():
    changes = {"model.num_layers": 2, "model.moe_every": 1, "data.mask_documents": True}
    actual = on_ranks(2, first_steps, changes | {"train.compile": True, "train.recompute": "selective"}, 3)[0]
    assert_close(actual[1:3], first_steps(CPU, changes)[1:3], rtol=1e-4, atol=1e-6)


def starved_experts(world, precision):
    """Rank 0 uses expert 0, rank 1 expert 1, only the last micro-batch expert 2, and nothing expert 3."""
    changes = {"model.num_experts": 4, "model.top_k": 1, "train.precision": precision, "train.batch_size": 4}
    engine, batch = engine_for(changes, world), random_batch(4)
    batch.tokens_BT[:] = [[0], [0], [1], [2]]
    for name, piece in engine.weights.pieces().items():
        if "embedding" in name or "router" in name:
            rows = torch.eye(*piece.shape) * (50 if "embedding" in name else 0.3)
            piece.local.copy_(rows[piece.offset[0] : piece.offset[0] + len(piece.local)])
    engine.weights.publish()
    grads = gradients(engine, share(batch, world, 1), world)
    return grads, [engine.train_step(share(batch, world, 1), 0.003).applied for _ in range(3)]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_experts_without_tokens(precision):
    grads, applied = on_ranks(2, starved_experts, precision)[0]
    assert applied == [True] * 3
    for name in (name for name in grads if ".experts." in name):
        assert [bool(grad.any()) for grad in grads[name]] == [True, True, True, False]
    if precision == "fp32":
        assert_close(grads, starved_experts(CPU, precision)[0], rtol=1e-4, atol=1e-6)


def planted_gradients(world):
    engine = engine_for({"model.num_experts": 4, "optim.name": "adamw"}, world)
    grads = {name: torch.zeros_like(piece.local) for name, piece in engine.weights.pieces().items()}
    grads["norm.weight"][0] = 3 if world.is_main else 0
    grads["layers.1.ffn.experts.down"][0, 0, 0] = 4 if world.is_main else 12
    engine.weights.take_grads = lambda: grads
    norm = engine.train_step(share(random_batch(), world), 0.01).grad_norm
    state = whole(engine.optimizer.state, world)
    return norm, state["exp_avg.norm.weight"][0], *state["exp_avg.layers.1.ffn.experts.down"][::2, 0, 0]


def test_clipping_uses_the_norm_over_all_ranks():
    for norm, *moments in on_ranks(2, planted_gradients):
        assert norm == pytest.approx(13)
        assert [moment.item() / (1 - BETAS[0]) for moment in moments] == pytest.approx([3 / 13, 4 / 13, 12 / 13])


def nan_on_one_rank(world):
    engine = engine_for({"train.precision": "bf16"}, world)

    def state():
        return {name: piece.local.clone() for group in engine.state().values() for name, piece in group.items()}

    engine.train_step(share(random_batch(), world), 0.01)
    before = state()
    hook = engine.model.norm.register_forward_hook(lambda *args: args[-1] * (torch.nan if world.rank else 1))
    poisoned = engine.train_step(share(random_batch(), world), 0.01)
    after = state()
    hook.remove()
    return before, after, poisoned.applied, engine.train_step(share(random_batch(), world), 0.01).applied


def test_a_nan_on_one_rank_changes_nothing_on_any():
    for before, after, poisoned, next_step in on_ranks(2, nan_on_one_rank):
        assert_close(after, before, rtol=0, atol=0)
        assert (poisoned, next_step) == (False, True)


def train_on(world, config):
    return train(config, world)


def test_a_run_moves_between_rank_counts(run, tmp_path):
    common = {"eval.every": 4, "eval.tokens": 7 * 37}
    train(run(common | {"out": str(tmp_path / "straight")}), CPU)
    on_ranks(2, train_on, run(common | {"train.stop_at_step": 4}))
    on_ranks(3, train_on, run(common | {"train.stop_at_step": 8}))
    train(run(common), CPU)
    for actual, expected in zip(metrics(tmp_path / "run"), metrics(tmp_path / "straight"), strict=True):
        for key in ("step", "tokens", "lr", "loss", "grad_norm", "val_loss", "val_bpb"):
            assert actual.get(key, 0) == pytest.approx(expected.get(key, 0), rel=1e-4), key


def full_disk_on_rank_1(world, config):
    def fail(*args):
        raise OSError(28, "No space left on device")

    if world.rank == 1:
        tensors.flush = fail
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
