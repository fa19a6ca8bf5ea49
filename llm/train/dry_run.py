"""A step of the real engine at any world size, on tensors without values, to learn what memory each rank needs."""

import os
import weakref
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from llm.config.layout import Grid, micro_batch_size
from llm.config.schema import RunConfig
from llm.data.batches import Batch, with_blank_images
from llm.engine.fsdp import FsdpEngine
from llm.parallel.world import World
from llm.plan.hardware import Device
from llm.plan.memory import GIB, estimate_memory


class RankMemory(NamedTuple):
    """In GiB, for the first of a run of ranks that hold the same layers. None of the others needs more."""

    ranks: range
    state: float  # FP32 weights, gradients and optimizer moments, wherever they are
    peak: float  # on the GPU


def dry_run(config: RunConfig, device: Device, num_ranks: int) -> Iterator[RankMemory]:
    grid = Grid.of(config, num_ranks)
    # DeepSpeed needs values, and offloading and compiling need a real device. Their effects come from the formulas.
    traced = config.but(
        train=config.train.but(compile=False), parallel=config.parallel.but(engine="fsdp", offload=False)
    )
    given, plain = (estimate_memory(either, device, num_ranks).total for either in (config, traced))
    each = num_ranks // grid.pipeline
    worlds = [World(torch.device("cpu"), first, num_ranks, simulated=True) for first in range(0, num_ranks, each)]
    # A process for each, because torch remembers things about the job that it is in.
    with ProcessPoolExecutor(min(len(worlds), os.cpu_count() or 1), max_tasks_per_child=1) as pool:
        for world, (state, peak) in zip(worlds, pool.map(_trace, repeat(traced), worlds), strict=True):
            yield RankMemory(range(world.rank, world.rank + each), state, peak + given - plain)


def _trace(config: RunConfig, world: World) -> tuple[float, float]:
    grid = Grid.of(config, world.size)
    share = config.train.batch_size // grid.data
    rows = micro_batch_size(config, share)
    # Memory stops growing once gradients are being summed and the pipeline is full, but for its receive buffers.
    count = min(-(-share // rows), 2 * grid.pipeline * config.parallel.interleave)
    ids = np.zeros((rows, config.data.seq_len), np.int64)  # no document masks: on a GPU they take next to no memory
    dist.init_process_group("fake", store=FakeStore(), rank=world.rank, world_size=world.size)
    with FakeTensorMode(allow_non_fake_inputs=True), _LiveBytes() as memory:
        engine = FsdpEngine(config, world)
        engine.train_step([with_blank_images(Batch(ids, ids), config, 1) for _ in range(count)], lr=0.0)
    weights, moments = ([p.local.nbytes for p in group.values()] for group in engine.state().values())
    stream = ids.size // grid.sequence * config.model.dim * engine.dtype.itemsize
    buffers = 2 * stream * config.parallel.interleave * (share // rows - count) if grid.pipeline > 1 else 0
    return (2 * sum(weights) + sum(moments)) / GIB, (memory.peak + buffers) / GIB


class _LiveBytes(TorchDispatchMode):
    """Follows every storage from the operator that makes it to its end. Any value that the host asks for is 1."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0
        self._sizes: dict[int, int] = {}
        resize = torch.UntypedStorage.resize_

        def noted_resize(storage: torch.UntypedStorage, size: int) -> None:  # FSDP frees gathered weights this way
            resize(storage, size)
            self._note(storage)

        self._resizing = patch.object(torch.UntypedStorage, "resize_", noted_resize)

    def __enter__(self) -> "_LiveBytes":
        self._resizing.start()
        return super().__enter__()

    def __exit__(self, *args: Any) -> None:
        self._resizing.stop()
        super().__exit__(*args)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not FakeTensor and kind is not torch.Tensor for kind in types):
            return NotImplemented  # a wrapper such as DTensor, which comes back here with its plain tensors
        if func is torch.ops.aten._local_scalar_dense.default and isinstance(args[0], FakeTensor):
            return 1.0 if args[0].is_floating_point() else 1
        if func is torch.ops._c10d_functional.wait_tensor.default:
            return args[0]  # as the real one does
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, FakeTensor) and tensor.fake_device.type != "meta":
                self._note(tensor.untyped_storage())
        return result

    def _note(self, storage: torch.UntypedStorage) -> None:
        if (key := id(storage)) not in self._sizes:
            weakref.finalize(storage, self._forget, key)
        self.live += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key], self.peak = storage.nbytes(), max(self.peak, self.live)

    def _forget(self, key: int) -> None:
        self.live -= self._sizes.pop(key)
