"""The groups of ranks along each axis of a layout."""

import math

from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from llm.config.layout import Grid
from llm.parallel.world import World


class Meshes:
    """Each axis is None where it has one rank. `dense` and `experts` are what FSDP shards and replicates over."""

    def __init__(self, grid: Grid, world: World) -> None:
        outer = {"pipeline": grid.pipeline, "replicate": grid.replicate}
        # The ranks of a context group hold different tokens, so to the weights they are data parallel.
        dense = _mesh(world, **outer, shard=grid.shard * grid.context, tensor=grid.tensor)
        self.pipeline, self.tensor = _axis(dense, "pipeline"), _axis(dense, "tensor")
        self.dense = self.experts = _data_axes(dense)
        self.expert = self.context = None
        # So are those of a tensor group to the routed experts, which it does not split.
        if grid.expert > 1 or grid.tensor > 1:
            experts = _mesh(world, **outer, shard=grid.expert_shard, expert=grid.expert)
            self.experts, self.expert = _data_axes(experts), _axis(experts, "expert")
        if grid.context > 1:
            others = world.size // grid.sequence
            self.context = _mesh(world, others=others, context=grid.context, tensor=grid.tensor)["context"]


def _mesh(world: World, **sizes: int) -> DeviceMesh:
    assert math.prod(sizes.values()) == world.size
    sizes = {name: size for name, size in sizes.items() if size > 1 or name == "shard"}
    with unset_fake_temporarily():  # the table of ranks has values even in a dry run
        mesh = init_device_mesh(world.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    for group in mesh.get_all_groups():
        world.limit_waiting(group)
    return mesh


def _axis(mesh: DeviceMesh, name: str) -> DeviceMesh | None:
    return mesh[name] if name in (mesh.mesh_dim_names or ()) else None


def _data_axes(mesh: DeviceMesh) -> DeviceMesh:
    return mesh["shard"] if _axis(mesh, "replicate") is None else mesh["replicate", "shard"]
