"""The DeepSpeed engine: ZeRO 1, 2 and 3."""

from collections.abc import Iterable, Sequence

from llm.engine.base import Engine
from llm.engine.stage import Stage
from llm.parallel.inputs import Inputs
from llm.parallel.weights import Weights
from llm.parallel.zero import ZeroWeights


class ZeroEngine(Engine):
    def _build(self) -> tuple[list[Stage], Weights]:
        stage = self._stage()
        self._zero = ZeroWeights(stage, stage.model, self.config, self.world)
        return [stage], self._zero

    def _train(self, inputs: Sequence[Inputs]) -> None:
        for batch in inputs:
            self._zero.forward_backward(batch, is_last=batch is inputs[-1])

    def _evaluate(self, inputs: Iterable[Inputs]) -> None:
        for batch in inputs:
            self._zero.engine(**batch)
