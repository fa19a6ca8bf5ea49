"""Weights under DeepSpeed's ZeRO. Everything that reaches into DeepSpeed is in this file.

DeepSpeed partitions, gathers and reduces. The optimizer that it is given only calls back, with the flat FP32
partition of the gradients. So the norm, the clipping and the update, Muon's too, are the code that FSDP runs.
"""

import logging
import math
import os
import warnings
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, TypeVar
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from llm.config.schema import RunConfig
from llm.model.decoder import Block, Decoder
from llm.model.vision import VisionBlock
from llm.parallel.pieces import Cut, Piece
from llm.parallel.world import DTYPES, World
from llm.plan.counts import total_params
from llm.plan.memory import BUCKET_ELEMENTS, zero_bucket_elements

T = TypeVar("T")


def deepspeed_config(config: RunConfig, world: World) -> dict[str, Any]:
    stage, on_gpu = int(config.parallel.engine[-1]), world.device.type == "cuda"
    block = total_params(config.model) // config.model.num_layers
    zero: dict[str, Any] = {
        "stage": stage,
        "overlap_comm": True,
        "reduce_bucket_size": zero_bucket_elements(config, world.size),
        "allgather_bucket_size": BUCKET_ELEMENTS,
        "use_multi_rank_bucket_allreduce": False,  # an all-reduce would double the traffic
        "parameter_alignment": True,  # grouped matmuls and compiled GPU kernels need weights that start at 16 bytes
        "compute_grad_norm": stage == 3 or config.parallel.offload,  # we take our own; these two cannot do without
        "sub_group_size": 10**18,  # one call of the optimizer, which needs the norm of all gradients
        "stage3_param_persistence_threshold": 0,  # a block's parameters are gathered in one message anyway
        "stage3_prefetch_bucket_size": block,
        "stage3_max_live_parameters": 3 * block,
        "stage3_max_reuse_distance": 2 * block,
        "memory_efficient_linear": False,  # a patch on torch's functions; see `_WeightsByName`
    }
    if config.parallel.offload:
        host = {"device": "cpu", "pin_memory": on_gpu}
        zero |= {"offload_optimizer": host} | ({"offload_param": host} if stage == 3 else {})
    return {
        # The loop sets the boundary of each step and scales the loss, so these two are only DeepSpeed's due.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 0.0,
        "bf16": {"enabled": DTYPES[config.train.precision] == torch.bfloat16},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,
    }


class _Callback(torch.optim.Optimizer):
    on_step: Callable[[Tensor], None]

    def step(self, closure: Any = None) -> Any:
        [[partition]] = (group["params"] for group in self.param_groups)
        self.on_step(partition.grad)


class ZeroWeights:
    def __init__(self, stage: nn.Module, model: Decoder, config: RunConfig, world: World) -> None:
        """`stage` is the module that is called from outside, with `model` in it, on the meta device."""
        deepspeed = connect_deepspeed(world)
        settings = deepspeed_config(config, world)
        self._gathers, self._size = config.parallel.engine == "zero3", world.size
        shapes = {name: tuple(param.shape) for name, param in model.named_parameters()}
        model.to(DTYPES[config.train.precision])
        for part in (*model.layers.values(), *(child for child in model.children() if child is not model.layers)):
            part.to_empty(device=world.device)  # one by one, because stage 3 may have no room for all
            if self._gathers:
                deepspeed.zero.Init(part, config_dict_or_path=settings)
        if self._gathers:
            deepspeed.utils.set_z3_leaf_modules(model, [Block, VisionBlock])  # keeps its hooks out of compiled code
            deepspeed.zero.register_external_parameter(model, model.head_weight)
        self._callback = _Callback(model.parameters(), {})
        # For stage 1 in BF16, DeepSpeed would pick a class that all-reduces whole gradients: two thirds more traffic.
        with patch.object(deepspeed.DeepSpeedEngine, "_do_optimizer_sanity_check", return_value="zero_optimization"):
            self.engine = deepspeed.initialize(model=stage, optimizer=self._callback, config=settings)[0]
        blocks = [*model.layers.values(), *model.vision_blocks]
        self._saving = _WeightsByName(blocks) if self._gathers else nullcontext()
        zero = self.engine.optimizer
        [flat] = zero.fp32_partitioned_groups_flat if self._gathers else self._callback.param_groups[0]["params"]
        self._flat, self._places, self._pieces = flat.detach(), {}, {}
        group, at = dist.group.WORLD, 0
        assert group is not None
        for name, shape in shapes.items():
            length = math.prod(shape)
            if self._gathers:  # each parameter is cut, and its parts are padded
                cut, start = Cut.chunks(None, length, group), at
                at += -(-length // world.size)
            else:  # all parameters are joined, with gaps, and then cut
                at = int(model.get_parameter(name).storage_offset())
                cut = Cut(None, (np.arange(world.size + 1) * len(flat) - at).clip(0, length), group)
                start = min(max(at - world.rank * len(flat), 0), len(flat))
            self._places[name] = slice(start, start + cut.length)
            self._pieces[name] = Piece(self._flat[self._places[name]], shape, (cut,))

    def pieces(self) -> dict[str, Piece]:
        return self._pieces

    def working(self) -> dict[str, Tensor]:
        return {}

    def forward_backward(self, batch: dict[str, Tensor], is_last: bool) -> None:
        self.engine.set_gradient_accumulation_boundary(is_last)
        with self._saving:
            objective = self.engine(**batch)
        self.engine.backward(objective * self._size)  # DeepSpeed averages over the ranks, and we want their sum

    def spend_grads(self, use: Callable[[dict[str, Tensor] | None], T]) -> T:
        results: list[T] = []
        self._callback.on_step = lambda grad: results.append(use({n: grad[at] for n, at in self._places.items()}))
        self.engine.step()
        return results.pop() if results else use(None)  # DeepSpeed skips a step whose norm is not finite

    @torch.no_grad()
    def publish(self) -> None:
        zero = self.engine.optimizer
        if self._gathers:
            zero._partition_all_parameters()
            zero._reassign_or_swap_out_partitioned_parameters(0)
        else:
            zero.update_lp_params()


class _WeightsByName(torch.autograd.graph.saved_tensors_hooks):
    """Autograd keeps views of weights for the backward pass, which would keep every gathered block alive.

    This keeps their places instead, and finds them in the block when it has been gathered again.
    """

    def __init__(self, blocks: Iterable[nn.Module]) -> None:
        super().__init__(self._pack, self._unpack)
        self._running: list[nn.Parameter] = []
        for block in blocks:
            block.register_forward_pre_hook(lambda block, args: setattr(self, "_running", list(block.parameters())))
            block.register_forward_hook(lambda block, args, out: setattr(self, "_running", []))

    def _pack(self, tensor: Tensor) -> Any:
        for param in self._running:
            if 0 <= (offset := tensor.data_ptr() - param.data_ptr()) < param.nbytes:
                return param, tensor.shape, tensor.stride(), offset // param.itemsize
        return tensor.detach()

    def _unpack(self, saved: Any) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        param, shape, stride, offset = saved
        return param.data.as_strided(shape, stride, param.storage_offset() + offset)


def connect_deepspeed(world: World) -> Any:
    os.environ["DS_ACCELERATOR"] = world.device.type
    os.environ.setdefault("LOCAL_RANK", str(world.device.index or 0))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import deepspeed
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")  # about DeepSpeed's own calls
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    # We use none of its extensions. Looking them up runs compilers, and a CPU would spend a minute building one.
    deepspeed.ops.__compatible_ops__ = {}
    world.connect(even_alone=True)
    deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, timeout=world.timeout)
    return deepspeed
