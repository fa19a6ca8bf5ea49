"""One optimizer step, as far as all engines share it. They differ in where weights live and in who runs the passes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial

import numpy as np
import torch
from torch import Tensor

from llm.checkpoint.manifest import WEIGHTS, Checkpoint, Layout
from llm.checkpoint.tensors import TensorReader
from llm.config.layout import Grid
from llm.config.rules import FP8_MULTIPLE
from llm.config.schema import RunConfig
from llm.data.batches import IGNORE, Batch
from llm.engine.norms import GradNorms
from llm.engine.results import Details, StepResult
from llm.engine.scaling import LossScale
from llm.engine.stage import Stage, Tally
from llm.errors import UserError
from llm.interop.stored import StoredModel
from llm.kernels import fp8
from llm.kernels.attention import CORES, choose_attention
from llm.kernels.experts import GPU_MAX_GROUPS, Dispatcher, grouped
from llm.kernels.loss import ChunkedLoss, Loss, VocabPart, choose_softmax
from llm.model.decoder import Decoder, Kernels
from llm.model.init import initialize
from llm.optim.optimizer import Optimizer
from llm.parallel.blocks import prepare_blocks
from llm.parallel.inputs import Inputs, to_device
from llm.parallel.pieces import Piece
from llm.parallel.weights import Weights
from llm.parallel.world import DTYPES, World
from llm.plan.memory import loss_chunk_tokens

Start = Checkpoint | StoredModel | None  # a whole state, or before the first step: given weights, or random ones


class Engine(ABC):
    """Every rank makes the same calls with the batches that its loader gives it, and gets the same results."""

    def __init__(self, config: RunConfig, world: World, start: Start = None) -> None:
        self.config, self.world, self.grid = config, world, Grid.of(config, world.size)
        if world.kind == "cuda" and (held := config.model.num_experts // self.grid.expert) > GPU_MAX_GROUPS:
            raise UserError(
                f"A GPU can run {GPU_MAX_GROUPS:,} experts of a layer, and each would get {held:,}. "
                "Raise parallel.expert, or lower model.num_experts."
            )
        self.dtype = DTYPES[config.train.precision]
        self._attention = choose_attention(world.kind, self.dtype, config.data.seq_len)
        self._flex = world.device.type == "cuda" and config.data.mask_documents
        self._softmax = choose_softmax(world.device, config.train.compile)
        self._logits: Tensor | None = None
        if config.parallel.offload:
            world.use_own_cores()
        self.stages, self.weights = self._build()
        self.optimizer, pieces = Optimizer(self.weights, config, world), self.weights.pieces()
        self._norms = GradNorms(pieces, config, world.device)
        self.loss_scale = LossScale(enabled=config.train.precision == "fp16")
        shape = (len(config.model.moe_layers), config.model.num_experts)
        self.loads_LE = torch.empty(shape, device=world.device)
        self._begin(Tally(self.loads_LE))
        self.layout = Layout(
            engine=config.parallel.engine,
            mesh=asdict(self.grid),
            params_per_rank=sum(piece.local.numel() for piece in pieces.values()),
            device=torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else "cpu",
            kernels={
                "attention": "flex" if self._flex else self._attention,
                "experts": "grouped",
                "softmax": self._softmax,
            },
        )
        self.load(start)

    def train_step(self, micro_batches: Sequence[Batch], lr: float, detailed: bool = False) -> StepResult:
        """One update, from the gradient of the summed loss over the step's global count of targets."""
        result = self.weights.spend_grads(partial(self._update, self.accumulate(micro_batches, detailed), lr))
        if math.isfinite(result.loss) and not result.applied and self.loss_scale.shrink():
            return self.train_step(micro_batches, lr, detailed)  # an overflow costs time, but never a batch
        return result

    def accumulate(self, micro_batches: Sequence[Batch], detailed: bool = False) -> Tally:
        """Every backward pass of a step."""
        inputs = [to_device(batch, self.world.device) for batch in micro_batches]
        counted = torch.stack([(batch["targets_BT"] != IGNORE).sum() for batch in inputs]).sum()
        num_targets = (self.world.sum(counted) // (self.world.size // self.grid.data)).clamp(min=1)
        num_tokens = self.grid.data * sum(batch.tokens_BT.size for batch in micro_batches)
        tally = self._begin(Tally(self.loads_LE, num_targets, num_tokens, self.loss_scale.value))
        if detailed:
            tally.squares = torch.zeros(self.config.model.num_layers + 1, device=self.world.device)
        self._train(inputs)
        return tally

    @torch.no_grad()
    def eval_step(self, micro_batches: Iterable[Batch]) -> float:
        """The summed loss over all ranks."""
        tally = self._begin(Tally(self.loads_LE))
        self._evaluate(to_device(batch, self.world.device) for batch in micro_batches)
        return self.world.sum(tally.nats).item()

    @torch.no_grad()
    def next_logits(self, ids: Sequence[int], room: int) -> Tensor:
        """After these ids, on every rank. They are padded to `room`, so that a sample's calls are of one shape."""
        tokens = np.zeros((1, room + -room % (FP8_MULTIPLE * self.grid.sequence)), np.int64)
        targets = np.full_like(tokens, IGNORE)
        tokens[0, : len(ids)], targets[0, len(ids) - 1] = ids, 0
        self._logits = logits = torch.zeros(self.config.model.vocab_size, device=self.world.device)
        try:
            with torch.compiler.set_stance("force_eager") if self.config.train.compile else nullcontext():
                self.eval_step([Batch(tokens, targets)])
        finally:
            self._logits = None
        return self.world.sum(logits).cpu() / self.grid.data

    def load(self, start: Start) -> None:
        if isinstance(start, Checkpoint):
            for group, pieces in self.state().items():
                TensorReader(start, group).fill(pieces)
        else:
            fill = start.fill if start else self._draw
            fill(self.weights.pieces())
            for piece in self.state()["optimizer"].values():
                piece.local.zero_()
            self.loads_LE.fill_(1 / max(self.config.model.num_experts, 1))
            self.loss_scale.reset()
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

    def _draw(self, pieces: Mapping[str, Piece]) -> None:
        for name, piece in pieces.items():
            for offset, box in piece.boxes():
                initialize(name, piece.shape[-1], offset, box, self.config.model, self.config.seed)

    def _stage(
        self, layers: range | None = None, dispatch: Dispatcher = grouped, part: VocabPart | None = None
    ) -> Stage:
        """On the meta device."""
        model, train = self.config.model, self.config.train
        chunk_tokens = loss_chunk_tokens(model.vocab_size // self.grid.tensor, self.world.kind == "cuda")
        loss = partial(self._head, ChunkedLoss(self._softmax, chunk_tokens, part), part.first_id if part else 0)
        kernels = Kernels(CORES[self._attention], dispatch, loss, self._flex)
        with torch.device("meta"):
            decoder = Decoder(model, kernels, layers)
        if train.precision == "fp8":
            fp8.convert(decoder.layers)
        prepare_blocks(decoder, train.recompute, train.compile, communicates=self.grid.sequence * self.grid.expert > 1)
        return Stage(decoder, self.config)

    def _head(self, loss: Loss, first_id: int, hidden_ND: Tensor, head_VD: Tensor, targets_N: Tensor) -> Tensor:
        """The loss, unless logits are wanted. Only here are the head and its input at hand in every layout."""
        if self._logits is None:
            return loss(hidden_ND, head_VD, targets_N)
        self._logits[first_id : first_id + len(head_VD)] += (hidden_ND[targets_N != IGNORE] @ head_VD.T).sum(0)
        return self._logits.new_zeros(())

    def _begin(self, tally: Tally) -> Tally:
        for stage in self.stages:
            stage.tally = tally
        return tally

    def _update(self, tally: Tally, lr: float, grads: dict[str, Tensor] | None) -> StepResult:
        own = [(tally.nats / tally.num_targets).float()[None], self._norms.squared(grads), tally.counts_LE.flatten()]
        if tally.squares is not None:
            own.append(tally.squares)
        totals = self.world.sum(torch.cat(own))
        # In one process this is the step's only wait: the update then runs while the host fetches the next batch.
        on_host = np.full(len(totals), 1.0) if self.world.simulated else totals.cpu().double().numpy()
        (loss,), squares, counts, sizes = np.split(on_host, np.cumsum([len(part) for part in own[:3]]))
        norm, counts_LE = math.sqrt(squares.sum()) / tally.scale, counts.reshape(tally.counts_LE.shape)
        if applied := math.isfinite(loss + norm):
            assert grads is not None
            clip = self.config.optim.clip
            self.optimizer.step(grads, lr, (clip / norm if 0 < clip < norm else 1.0) / tally.scale)
            self.loss_scale.count_good_step()
            counted_LE = totals[1 + len(squares) :][: counts.size].view_as(self.loads_LE)
            torch.div(counted_LE, counted_LE.sum(-1, keepdim=True), out=self.loads_LE)
        loads_LE = counts_LE / counts_LE.mean(-1, keepdims=True) if counts.size else counts_LE
        busiest, dead = (float(loads_LE.max()), int((counts == 0).sum())) if counts.size else (None, None)
        if tally.squares is None:
            return StepResult(float(loss), norm, applied, busiest, dead)
        rms = np.sqrt(sizes / tally.num_tokens / self.config.model.dim)
        details = Details((np.sqrt(squares) / tally.scale).tolist(), rms.tolist(), loads_LE.round(3).tolist())
        return StepResult(float(loss), norm, applied, busiest, dead, details)
