"""One optimizer step, as far as all engines share it. They differ in where weights live and in who runs the passes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from llm.checkpoint.manifest import WEIGHTS, Checkpoint, File, Layout
from llm.checkpoint.tensors import TensorReader, write_tensors
from llm.config.layout import Grid
from llm.config.schema import RunConfig
from llm.data.batches import IGNORE, Batch
from llm.engine.scaling import LossScale
from llm.engine.stage import Stage, Tally
from llm.kernels import fp8
from llm.kernels.attention import CORES, choose_attention
from llm.kernels.experts import Dispatcher, grouped
from llm.kernels.loss import ChunkedLoss, VocabPart, choose_softmax
from llm.model.decoder import Decoder, Kernels
from llm.model.init import initialize
from llm.optim.optimizer import Optimizer
from llm.parallel.blocks import prepare_blocks
from llm.parallel.pieces import Piece
from llm.parallel.weights import Weights
from llm.parallel.world import DTYPES, World
from llm.plan.memory import loss_chunk_tokens

Inputs = dict[str, Tensor]  # a micro-batch on the device


class StepResult(NamedTuple):
    loss: float  # cross-entropy alone, over the global batch
    grad_norm: float  # before clipping
    applied: bool  # false if the gradient was not finite, and nothing was changed
    max_expert_load: float | None  # the busiest expert's tokens over the mean


class Engine(ABC):
    """Every rank makes the same calls with the batches that its loader gives it, and gets the same results."""

    def __init__(self, config: RunConfig, world: World, checkpoint: Checkpoint | None = None) -> None:
        self.config, self.world, self.grid = config, world, Grid.of(config, world.size)
        self.dtype = DTYPES[config.train.precision]
        self._attention = choose_attention(world.kind, self.dtype, config.data.seq_len)
        self._flex = world.device.type == "cuda" and config.data.mask_documents
        self._softmax = choose_softmax(world.device, config.train.compile)
        self.stages, self.weights = self._build()
        self.optimizer = Optimizer(self.weights, config, world)
        self.loss_scale = LossScale(enabled=config.train.precision == "fp16")
        shape = (len(config.model.moe_layers), config.model.num_experts)
        self.loads_LE = torch.full(shape, 1 / max(shape[1], 1), device=world.device)
        self.layout = Layout(
            engine=config.parallel.engine,
            mesh=asdict(self.grid),
            params_per_rank=sum(piece.local.numel() for piece in self.weights.pieces().values()),
            device=torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else "cpu",
            kernels={
                "attention": "flex" if self._flex else self._attention,
                "experts": "grouped",
                "softmax": self._softmax,
            },
        )
        if checkpoint:
            self.load(checkpoint)
        else:
            for name, piece in self.weights.pieces().items():
                for offset, box in piece.boxes():
                    initialize(name, piece.shape[-1], offset, box, config.model, config.seed)
            self.weights.publish()

    def train_step(self, micro_batches: Sequence[Batch], lr: float) -> StepResult:
        """One update, from the gradient of the summed loss over the step's global count of targets."""
        result = self.weights.spend_grads(partial(self._update, self.accumulate(micro_batches), lr))
        if math.isfinite(result.loss) and not result.applied and self.loss_scale.shrink():
            return self.train_step(micro_batches, lr)  # an overflow costs time, but never a batch
        return result

    def accumulate(self, micro_batches: Sequence[Batch]) -> Tally:
        """Every backward pass of a step."""
        inputs = [to_device(batch, self.world.device) for batch in micro_batches]
        counted = torch.stack([(batch["targets_BT"] != IGNORE).sum() for batch in inputs]).sum()
        num_targets = (self.world.sum(counted) // (self.world.size // self.grid.data)).clamp(min=1)
        num_tokens = self.grid.data * sum(batch.tokens_BT.size for batch in micro_batches)
        tally = self._begin(Tally(self.loads_LE, num_targets, num_tokens, self.loss_scale.value))
        self._train(inputs)
        return tally

    @torch.no_grad()
    def eval_step(self, micro_batches: Iterable[Batch]) -> float:
        """The summed loss over all ranks."""
        tally = self._begin(Tally(self.loads_LE))
        self._evaluate(to_device(batch, self.world.device) for batch in micro_batches)
        return self.world.sum(tally.nats).item()

    def save(self, folder: Path) -> list[File]:
        groups = self.state().items()
        return [file for group, pieces in groups for file in write_tensors(folder, group, pieces, self.world.rank)]

    def load(self, checkpoint: Checkpoint) -> None:
        for group, pieces in self.state().items():
            TensorReader(checkpoint, group).fill(pieces)
        self.weights.publish()

    def state(self) -> dict[str, Mapping[str, Piece]]:
        """All that a checkpoint must hold, by group."""
        common = {"updates": self.optimizer.count, "expert_loads": self.loads_LE, "loss_scale": self.loss_scale.state}
        others = {name: Piece.whole(tensor, is_copy=not self.world.is_main) for name, tensor in common.items()}
        return {WEIGHTS: self.weights.pieces(), "optimizer": self.optimizer.state | others}

    @abstractmethod
    def _build(self) -> tuple[list[Stage], Weights]:
        """This rank's stages, and their weights, uninitialised."""

    @abstractmethod
    def _train(self, inputs: Sequence[Inputs]) -> None:
        """The forward and backward passes."""

    @abstractmethod
    def _evaluate(self, inputs: Iterable[Inputs]) -> None:
        """The forward passes alone."""

    def _stage(
        self, layers: range | None = None, dispatch: Dispatcher = grouped, part: VocabPart | None = None
    ) -> Stage:
        """On the meta device."""
        model, train = self.config.model, self.config.train
        chunk_tokens = loss_chunk_tokens(model.vocab_size // self.grid.tensor, self.world.kind == "cuda")
        kernels = Kernels(CORES[self._attention], dispatch, ChunkedLoss(self._softmax, chunk_tokens, part), self._flex)
        with torch.device("meta"):
            decoder = Decoder(model, kernels, layers)
        if train.precision == "fp8":
            fp8.convert(decoder.layers)
        prepare_blocks(decoder, train.recompute, train.compile, communicates=self.grid.sequence * self.grid.expert > 1)
        return Stage(decoder, self.config)

    def _begin(self, tally: Tally) -> Tally:
        for stage in self.stages:
            stage.tally = tally
        return tally

    def _update(self, tally: Tally, lr: float, grads: dict[str, Tensor] | None) -> StepResult:
        square = torch.tensor(math.inf)
        if grads is not None:
            square = squared_norm(grads[name] for name, piece in self.weights.pieces().items() if not piece.is_copy)
        own = [(tally.nats / tally.num_targets).float()[None], square.to(self.world.device)[None]]
        totals = self.world.sum(torch.cat([*own, tally.counts_LE.flatten()]))
        counts_LE = totals[2:].view_as(tally.counts_LE)
        loads_LE = counts_LE / counts_LE.sum(-1, keepdim=True)
        busiest = [loads_LE.max() * loads_LE.shape[1]] if loads_LE.numel() else []
        # The step's only wait for the device. The update below then runs while the host fetches the next batch.
        loss, norm, *max_load = torch.stack([totals[0], totals[1].sqrt(), *busiest]).tolist()
        norm /= tally.scale
        if applied := math.isfinite(loss + norm):
            assert grads is not None
            clip = self.config.optim.clip
            self.optimizer.step(grads, lr, (clip / norm if 0 < clip < norm else 1.0) / tally.scale)
            self.loss_scale.count_good_step()
            self.loads_LE.copy_(loads_LE)
        return StepResult(loss, norm, applied, max_load[0] if max_load else None)


def to_device(batch: Batch, device: torch.device) -> Inputs:
    tensors = {name: torch.from_numpy(array) for name, array in batch._asdict().items() if array is not None}
    if device.type != "cuda":
        return tensors
    return {name: tensor.pin_memory().to(device, non_blocking=True) for name, tensor in tensors.items()}


def squared_norm(grads: Iterable[Tensor]) -> Tensor:
    # Row by row: a CPU sums a whole tensor on one thread, in an order that loses digits.
    norms = [torch.linalg.vector_norm(rows, dim=-1).flatten() for grad in grads for rows in _in_rows(grad)]
    return torch.cat(norms).float().square().sum() if norms else torch.zeros(())


def _in_rows(grad: Tensor, width: int = 1024) -> tuple[Tensor, ...]:
    if grad.ndim > 1 or len(grad) <= width:
        return (grad,)
    whole, rest = grad.tensor_split([len(grad) - len(grad) % width])
    return whole.view(-1, width), rest
