"""The FSDP engine, with every axis of parallelism. In one process it runs unsharded, as the reference for all."""

from collections.abc import Iterable, Sequence
from itertools import islice

import torch

from llm.config.layout import stage_layers
from llm.data.batches import IGNORE
from llm.engine.base import Engine
from llm.engine.stage import Stage
from llm.kernels.experts import grouped
from llm.parallel.inputs import Inputs
from llm.parallel.pieces import Cut
from llm.parallel.pipeline import Pipeline
from llm.parallel.weights import LocalWeights, Weights
from llm.plan.recipe import PIPELINE_FILL


class FsdpEngine(Engine):
    def _build(self) -> tuple[list[Stage], Weights]:
        config, world = self.config, self.world
        self._pipeline: Pipeline | None = None
        if world.size == 1 and not config.parallel.offload:
            stage = self._stage()
            self._before_backward = lambda is_last: None
            return [stage], LocalWeights(stage.model, self.dtype, world.device)

        # These take a second to import, which one process need not wait for.
        from llm.parallel import context, expert, tensor
        from llm.parallel.fsdp import ShardedWeights
        from llm.parallel.mesh import Meshes

        world.connect(even_alone=True)
        meshes = Meshes(self.grid, world)
        dispatch = grouped if meshes.expert is None else expert.Exchange(meshes.expert, world.simulated)
        part = None if meshes.tensor is None else tensor.vocab_part(config.model.vocab_size, meshes.tensor)
        first = 0 if meshes.pipeline is None else meshes.pipeline.get_local_rank()
        stages = [self._stage(layers, dispatch, part) for layers in stage_layers(config)[first :: self.grid.pipeline]]
        cuts: dict[str, Cut] = {}
        for stage in stages:
            if meshes.expert is not None:
                cuts |= expert.split_experts(stage.model, meshes.expert)
            if meshes.tensor is not None:
                cuts |= tensor.split_tensors(stage.model, meshes.tensor)
            if meshes.context is not None:
                context.split_sequences(stage.model, meshes.context)
        if meshes.pipeline is not None:
            self._pipeline = Pipeline(stages, meshes.pipeline, world.device)
        models = {stage: stage.model for stage in stages}
        weights = ShardedWeights(models, cuts, meshes, self.dtype, world.device, config.parallel.offload)
        self._before_backward = weights.before_backward
        return stages, weights

    def _train(self, inputs: Sequence[Inputs]) -> None:
        if self._pipeline:
            return self._pipeline.run(inputs, self._stream(inputs[0]), backward=True)
        for batch in inputs:
            self._before_backward(batch is inputs[-1])
            self.stages[0](**batch).backward()

    def _evaluate(self, inputs: Iterable[Inputs]) -> None:
        batches = iter(inputs)
        while self._pipeline and (group := list(islice(batches, PIPELINE_FILL * self.grid.pipeline))):
            empty = group[0] | {"targets_BT": torch.full_like(group[0]["targets_BT"], IGNORE)}
            group += [empty] * (-len(group) % self.grid.pipeline)
            self._pipeline.run(group, self._stream(empty), backward=False)
        for batch in batches:
            self.stages[0](**batch)
        self.weights.publish()

    def _stream(self, batch: Inputs) -> torch.Tensor:
        rows, length = batch["tokens_BT"].shape
        return torch.empty(rows, length // self.grid.sequence, self.config.model.dim, dtype=self.dtype, device="meta")
