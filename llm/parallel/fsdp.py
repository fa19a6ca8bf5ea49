"""Weights under FSDP2: sharded, replicated or both, on top of what tensor and expert parallelism have cut."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import Shard

from llm.model.decoder import Decoder
from llm.model.roles import is_expert
from llm.parallel.collectives import sum_over
from llm.parallel.mesh import Meshes
from llm.parallel.pieces import Cut, Piece
from llm.parallel.pipeline import sum_at_ends
from llm.parallel.weights import replace_param

T = TypeVar("T")

MAX_PADDING = 0.01
TIED = "embedding.weight"


class ShardedWeights:
    """Each block is one unit, and so is the rest of a stage. Routed experts with ranks of their own are another."""

    def __init__(
        self,
        stages: Mapping[Any, Decoder],
        cuts: Mapping[str, Cut],
        meshes: Meshes,
        dtype: torch.dtype,
        device: torch.device,
        offload: bool,
    ) -> None:
        """`stages` holds each module that is called from outside, with the decoder in it, on the meta device."""
        self._meshes, self._roots = meshes, list(stages)
        self._units: list[Any] = []
        # Casting a block's inputs would round the RoPE angles.
        self._precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        self._offload = CPUOffloadPolicy(pin_memory=device.type == "cuda") if offload else OffloadPolicy()
        self._params: dict[str, Any] = {}
        self._shapes = {name: p.shape for model in stages.values() for name, p in model.named_parameters()}
        self._joined: set[str] = set()
        for stage, model in stages.items():
            for name, param in list(model.named_parameters()):
                if param.ndim == 3 and len(param) % meshes.experts["shard"].size():  # whole experts do not go round
                    replace_param(model, name, param.flatten(0, 1).clone())
                    self._joined.add(name)
            self._shard_stage(stage, model)
            stage.to_empty(device="cpu" if offload else device)
            self._params |= model.named_parameters()
        tied = any(model.config.tie_embeddings for model in stages.values())
        self._tied_across = meshes.pipeline if tied and TIED in self._params else None
        # Norms and routers are whole on each rank of a tensor group, and there see only a part of the tokens.
        self._uncut = {name: None for name in self._params if name not in cuts and not is_expert(name)}
        self._pieces = {name: self._piece(name, cuts.get(name)) for name in self._params}

    @torch.no_grad()
    def pieces(self) -> dict[str, Piece]:
        return {
            name: piece._replace(local=self._local(name, self._params[name])) for name, piece in self._pieces.items()
        }

    def working(self) -> dict[str, Tensor]:
        return {}

    def before_backward(self, is_last: bool) -> None:
        """Replicas add up their gradients once a step. A pipeline's schedule sees to that by itself."""
        for root in self._roots if self._meshes.dense.ndim > 1 else ():
            root.set_requires_all_reduce(is_last)

    @torch.no_grad()
    def spend_grads(self, use: Callable[[dict[str, Tensor]], T]) -> T:
        grads = {name: self._local(name, param.grad) for name, param in self._params.items() if param.grad is not None}
        for param in self._params.values():
            param.grad = None
        if self._meshes.tensor is not None:
            sum_over([grads[name] for name in self._uncut], self._meshes.tensor)
        if self._tied_across is not None:
            sum_at_ends(grads[TIED], self._tied_across)
        return use(grads)

    def publish(self) -> None:
        for unit in self._units:
            unit.reshard()

    def _local(self, name: str, tensor: Any) -> Tensor:
        local = tensor.to_local().detach()
        return local.view(-1) if name in self._joined else local

    def _shard_stage(self, stage: nn.Module, model: Decoder) -> None:
        meshes, blocks = self._meshes, list(model.layers.values())
        groups: list[list[Any]] = []
        for block in blocks:
            # The backward pass starts with the last block, and a pipeline would gather for every small micro-batch.
            reshard = block is not blocks[-1] and meshes.pipeline is None
            groups.append([block])
            if block.is_moe and meshes.experts is not meshes.dense:
                # The experts' unit is entered around the whole block, which keeps its hooks out of compiled code.
                experts = block.get_submodule("ffn.experts")
                experts.forward, block.forward = block.forward, experts.__call__
                self._shard(experts, meshes.experts, reshard)
                groups[-1].append(experts)
            self._shard(block, meshes.dense, reshard)
        for block in model.vision_blocks:
            self._shard(block, meshes.dense, reshard=True)
        self._shard(stage, meshes.dense, reshard=False)
        if meshes.experts is not meshes.dense:
            _prefetch(groups)
            if hasattr(stage, "set_reduce_scatter_max_input_buffers"):  # from torch 2.13
                # A block's two units finish together, and the second would wait for the first's reduction.
                stage.set_reduce_scatter_max_input_buffers(2)  # type: ignore[operator]

    def _shard(self, module: Any, mesh: DeviceMesh, reshard: bool) -> None:
        size = mesh["shard"].size()
        experts = {param for name, param in module.named_parameters() if name.endswith(("gate_up", "down"))}
        fully_shard(
            module,
            mesh=mesh,
            reshard_after_forward=reshard,
            shard_placement_fn=lambda param: Shard(0 if param in experts else _shard_dim(param.shape, size)),
            mp_policy=self._precision,
            offload_policy=self._offload,
        )
        # Sums, not means: units differ in their number of ranks.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
        self._units.append(module)

    def _piece(self, name: str, outer: Cut | None) -> Piece:
        param, meshes = self._params[name], self._meshes
        mesh, dim, shape = param.device_mesh, param.placements[-1].dim, list(self._shapes[name])
        cuts = [Cut.chunks(dim, param.shape[dim], mesh.get_group("shard"))] if mesh["shard"].size() > 1 else []
        if outer and outer.dim is not None:
            shape[outer.dim] = int(outer.bounds[-1])
            cuts.insert(0, outer)
        if name in self._joined:
            first = outer.start * shape[1] if outer else 0
            cuts = [Cut(None, (first + cuts[-1].bounds) * shape[2], cuts[-1].group)]
        replicas = mesh.get_group("replicate") if mesh.ndim > 1 else None
        is_copy = replicas is not None and replicas.rank() > 0
        for axis in (meshes.tensor if name in self._uncut else None, self._tied_across if name == TIED else None):
            is_copy |= axis is not None and axis.get_local_rank() > 0
        return Piece(torch.empty(0), tuple(shape), tuple(cuts), is_copy, replicas)


def _shard_dim(shape: Sequence[int], size: int) -> int:
    """The first dimension that needs next to no padding. Only dimension 0 can be padded at all."""
    if -shape[0] % size <= MAX_PADDING * shape[0]:
        return 0
    return next((dim for dim, length in enumerate(shape) if length % size == 0), 0)


def _prefetch(groups: list[list[Any]]) -> None:
    """Gather a block's units while its neighbour computes. FSDP counts on a host that runs ahead, and on one unit."""
    for before, after in pairwise(groups):
        before[-1].set_modules_to_forward_prefetch(after)
        after[-1].set_modules_to_backward_prefetch(before)
