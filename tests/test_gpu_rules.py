"""What CUDA and NCCL demand or report, as far as a CPU can check it."""

import pytest
import torch
import torch.distributed as dist

from llm.engine.fsdp import FsdpEngine
from llm.errors import UserError
from llm.parallel.device import missing_compiler
from llm.parallel.world import World
from tests.support import CPU, engine_for, gradients, on_ranks, parallel, random_batch, relative_error, resolved, share

# Gains of 50 numbers would leave every later weight of a flat buffer off the 16-byte grid.
ODD = {"model.dim": 50, "model.num_experts": 0, "model.num_layers": 2, "train.precision": "bf16", "optim.name": "adamw"}


def odd_steps(world, layouts):
    results = []
    for layout in layouts:
        engine, batches = engine_for(ODD | parallel(layout), world), share(random_batch(), world, 2)
        remainders = {param.data_ptr() % 16 for param in engine.stages[0].parameters()}
        engine.train_step(batches, 0.003)
        results.append((remainders, gradients(engine, batches, world)))
    return results


def test_zero_keeps_weights_aligned_and_finds_them_between_the_gaps():
    [(_, expected)] = odd_steps(CPU, [""])
    for remainders, grads in on_ranks(2, odd_steps, ["engine=zero1", "engine=zero2", "engine=zero2 offload=1"])[1]:
        assert remainders == {0}
        for name, grad in expected.items():
            assert relative_error(grads[name], grad) < 5e-2, name


def test_more_experts_than_a_grouped_matmul_takes_are_refused():
    with pytest.raises(UserError, match=r"each would get 1,024\. Raise parallel\.expert"):
        FsdpEngine(resolved({"model.num_experts": 1024}), World(CPU.device, simulated=True))


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("The NVIDIA driver on your system is too old (found version 12040). Please update it.", r"12040\)\. Install"),
        (
            "CUDA error: no kernel image is available\nCUDA kernel errors might be reported later",
            r"available\. Install",
        ),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_not_passed_over_for_the_cpu(message, shown, monkeypatch):
    def fail(device):
        raise RuntimeError(message)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", fail)
    with pytest.raises(UserError, match=f"cannot use GPU 0: .*{shown}"):
        World.detect()


def test_a_gpu_too_old_for_triton_is_not_compiled_for(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (6, 0))
    assert "7.0" in missing_compiler(torch.device("cuda"))


def test_an_error_of_nccl_keeps_its_cause():
    message = (
        "NCCL error in: NCCLUtils.cpp:94, unhandled system error\nncclSystemError: \nLast error:\n/dev/shm is full"
    )
    with pytest.raises(UserError, match="system error: /dev/shm is full"), World(CPU.device, 0, 2).explaining_losses():
        raise dist.DistBackendError(message)


def test_tasks_of_srun_are_not_taken_for_ranks(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    with pytest.raises(UserError, match="torchrun"):
        World.detect()
    monkeypatch.setenv("RANK", "1")
    assert World.detect().rank == 1
