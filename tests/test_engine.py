"""One process: the gradient of a step must not depend on how the step is carried out."""

import math

import pytest
import torch
from torch.testing import assert_close

from llm.data.batches import IGNORE
from llm.engine.fsdp import FsdpEngine
from llm.kernels import experts
from llm.model.decoder import Decoder, Kernels
from llm.model.moe import balance_loss
from llm.parallel.device import supports
from llm.parallel.world import World
from tests.support import CPU, VOCAB, engine_for, gradients, random_batch, relative_error, resolved, share, whole

STRONG_BALANCE = {"optim.balance_weight": 1.0}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def world_for(device, precision):
    if not supports(torch.device(device), precision):
        pytest.skip(f"this GPU has no {precision}")
    return World(torch.device(device))


def uneven_batch(documents=False):
    batch = random_batch(documents=documents)
    for row, count in enumerate([0, 3, 17, 31, 0, 37]):
        batch.targets_BT[row, count:] = IGNORE
    return batch


def plain_gradients(changes, batch):
    """The engine's starting weights, under reference kernels and autograd alone."""
    engine = engine_for(changes | {"train.precision": "fp32", "train.compile": False})
    model = Decoder(engine.stages[0].model.config, Kernels(dispatch=experts.reference))
    model.load_state_dict(whole(engine.weights.pieces(), CPU))
    total, stats = model(*(torch.from_numpy(array) for array in batch if array is not None))
    loss = total / (batch.targets_BT != IGNORE).sum()
    (loss + (0 if stats is None else balance_loss(stats[:, 1], engine.loads_LE, batch.tokens_BT.size))).backward()
    return {"loss": loss.detach()} | {name: param.grad for name, param in model.named_parameters()}


@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
@pytest.mark.parametrize(("micro", "documents"), [(6, False), (1, False), (4, True)])
def test_gradients_equal_the_plain_ones(micro, documents, recompute):
    changes, batch = STRONG_BALANCE | {"train.recompute": recompute}, uneven_batch(documents)
    actual = gradients(engine_for(changes), share(batch, CPU, micro))
    assert_close(actual, plain_gradients(changes, batch), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("precision", "recompute", "documents"),
    [("fp32", "full", True), ("bf16", "selective", False), ("bf16", "none", False)],
)
def test_compiled_gradients_equal_the_plain_ones_and_nothing_recompiles(precision, recompute, documents, device):
    changes = STRONG_BALANCE | {"model.num_layers": 2, "model.moe_every": 1, "model.nope_every": 0}
    changes |= {"train.compile": True, "train.precision": precision, "train.recompute": recompute}
    changes |= {"data.mask_documents": documents, "model.top_k": 2 if precision == "fp32" else 5}  # no ties to round
    world, batch = world_for(device, precision), uneven_batch(documents)
    engine = engine_for(changes, world)
    actual, expected = gradients(engine, share(batch, CPU, 3), world), plain_gradients(changes, batch)
    for name, tensor in expected.items():
        assert relative_error(actual[name], tensor) < (1e-4 if precision == "fp32" else 5e-2), name
    with torch.compiler.set_stance("fail_on_recompile"), torch.profiler.profile() as profile:
        engine.accumulate(share(random_batch(seed=1, documents=documents), CPU, 3))
    calls = sum(event.name == "aten::_grouped_mm" for event in profile.events())
    assert calls / (2 * 2) in ((7, 8) if recompute == "full" else (6,))


def test_recomputation_keeps_less():
    def peak(recompute):
        engine = engine_for({"train.recompute": recompute, "model.num_layers": 8})
        batch = random_batch(6, 128)
        with torch.profiler.profile(profile_memory=True) as profile:
            kept = engine.stages[0].model(torch.from_numpy(batch.tokens_BT), torch.from_numpy(batch.targets_BT))
        assert kept[0].requires_grad
        return sum(event.self_cpu_memory_usage for event in profile.events())

    none, selective, full = map(peak, ("none", "selective", "full"))
    assert full < 0.2 * none and full < selective < 0.7 * none


def test_a_step_does_not_read_tensors_on_the_host():
    """On the meta device there are no values, so any `.item()` or data-dependent shape raises."""
    kernels = engine_for().stages[0].model.kernels
    with torch.device("meta"):
        model = Decoder(resolved().model, kernels).bfloat16()
        ids = torch.zeros(2, 37, dtype=torch.long)
    total, stats = model(ids, ids, ids)
    (total + stats.sum()).backward()
    assert all(param.grad is not None for param in model.parameters())


@pytest.mark.gpu
@pytest.mark.parametrize("documents", [False, True])
def test_the_gpu_is_never_waited_for_inside_a_step(documents):
    major = torch.cuda.get_device_capability()[0]
    changes = {"train.precision": "bf16" if major >= 8 else "fp16", "data.mask_documents": documents}
    changes |= {} if major in (9, 10) else {"model.num_experts": 0}  # elsewhere, a grouped matmul loops on the host
    engine = engine_for(changes, World(torch.device("cuda")))
    batches = share(random_batch(documents=documents), CPU, 3)
    engine.train_step(batches, 0.01)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = engine.accumulate(batches).nats
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize("tied", [False, True])
def test_nothing_is_left_uninitialised(tied, request):
    torch.use_deterministic_algorithms(True)  # which fills all new memory with NaN
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    engine = FsdpEngine(resolved({"model.tie_embeddings": tied}), CPU)
    assert not list(engine.stages[0].model.buffers())
    assert all(param.isfinite().all() for param in engine.stages[0].model.parameters())
    matrices = [
        m for p in engine.stages[0].model.parameters() if p.ndim > 1 for m in p.detach().view(-1, *p.shape[-2:])
    ]
    assert len({matrix[0, 0].item() for matrix in matrices}) == len(matrices)
    assert engine.train_step([random_batch()], 0.01).loss == pytest.approx(math.log(VOCAB), rel=0.05)


def test_bf16_training_keeps_fp32_weights_and_state():
    engine = engine_for({"train.precision": "bf16"})
    for step in range(20):
        engine.train_step([random_batch(seed=step)], 1e-4)
    assert {param.dtype for param in engine.stages[0].model.parameters()} == {torch.bfloat16}
    pieces = {name: piece.local for group in engine.state().values() for name, piece in group.items()}
    assert {tensor.dtype for tensor in pieces.values() if tensor.is_floating_point()} == {torch.float32}
    assert all((pieces[name] != 1).any() for name in engine.weights.pieces() if "norm" in name)


def test_bf16_gradients_are_summed_in_fp32():
    engine = engine_for({"train.precision": "bf16"})
    for size in [1.0] + [2**-9] * 256:
        (size * sum(param.sum() for param in engine.stages[0].model.parameters())).backward()
    assert all((grad == 1.5).all() for grad in engine.weights.spend_grads(dict).values())


def test_a_batch_without_targets_is_not_nan():
    batch = random_batch()
    batch.targets_BT[:] = IGNORE
    result = engine_for().train_step([batch], 0.01)
    assert result.applied and result.loss == 0


def test_balancing_evens_out_the_experts():
    def busiest(weight):
        engine = engine_for({"model.top_k": 1, "optim.balance_weight": weight})
        for name, piece in engine.weights.pieces().items():
            if "embedding" in name:
                piece.local.add_(2)  # a common direction, which sends most tokens to one expert
        return [engine.train_step([random_batch(seed=step)], 0.003).max_expert_load for step in range(50)][-1]

    assert busiest(0.3) < 2.5 < busiest(0.0)
