"""The FSDP engine. In one process it runs unsharded, and is the reference for every other layout."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from llm.checkpoint.manifest import WEIGHTS, Checkpoint, File, Layout
from llm.checkpoint.tensors import TensorReader, write_tensors
from llm.config.schema import RunConfig
from llm.data.batches import IGNORE, Batch
from llm.engine.protocol import StepResult
from llm.engine.scaling import LossScale
from llm.kernels import fp8
from llm.kernels.attention import CORES, choose_attention
from llm.kernels.loss import ChunkedLoss, choose_softmax
from llm.model.decoder import Decoder, Kernels
from llm.model.init import initialize
from llm.model.moe import balance_loss
from llm.optim.optimizer import Optimizer
from llm.parallel.blocks import prepare_blocks
from llm.parallel.pieces import Piece
from llm.parallel.weights import place_weights
from llm.parallel.world import DTYPES, World


class FsdpEngine:
    def __init__(self, config: RunConfig, world: World, checkpoint: Checkpoint | None = None) -> None:
        self._config, self._world = config, world
        device, dtype, train = world.device, DTYPES[config.train.precision], config.train
        attention = choose_attention(device, dtype, config.data.seq_len)
        flex = device.type == "cuda" and config.data.mask_documents
        softmax = choose_softmax(device, train.compile)
        kernels = Kernels(CORES[attention], loss=ChunkedLoss(softmax), flex_masks=flex)
        with torch.device("meta"):
            self.model = Decoder(config.model, kernels)
        if train.precision == "fp8":
            fp8.convert(self.model.layers)
        prepare_blocks(self.model, train.recompute, train.compile)
        self.weights = place_weights(self.model, dtype, world)
        self.optimizer = Optimizer(self.weights, config, world)
        self.loss_scale = LossScale(enabled=train.precision == "fp16")
        shape = (len(config.model.moe_layers), config.model.num_experts)
        self.loads_LE = torch.full(shape, 1 / max(shape[1], 1), device=device)
        self.layout = Layout(
            engine="fsdp",
            mesh={"shard": world.size} | config.parallel.model_dump(exclude={"engine", "offload"}),
            params_per_rank=sum(piece.local.numel() for piece in self.weights.pieces().values()),
            device=torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            kernels={"attention": "flex" if flex else attention, "experts": "grouped", "softmax": softmax},
        )
        if checkpoint:
            self.load(checkpoint)
        else:
            for name, piece in self.weights.pieces().items():
                initialize(name, piece.local, piece.offset, config.model, config.seed)
            self.weights.publish()

    def train_step(self, micro_batches: Sequence[Batch], lr: float) -> StepResult:
        loss, counts_LE = self.accumulate(micro_batches)
        grads = self.weights.take_grads()
        totals = self._world.sum(torch.cat([loss[None], squared_norm(grads.values())[None], counts_LE.flatten()]))
        counts_LE = totals[2:].view_as(counts_LE)
        loads_LE = counts_LE / counts_LE.sum(-1, keepdim=True)
        busiest = [loads_LE.max() * loads_LE.shape[1]] if loads_LE.numel() else []
        # The step's only wait for the device. The update below then runs while the host fetches the next batch.
        mean_loss, norm, *max_load = torch.stack([totals[0], totals[1].sqrt(), *busiest]).tolist()
        norm /= self.loss_scale.value
        if math.isfinite(mean_loss) and not math.isfinite(norm) and self.loss_scale.shrink():
            del grads
            return self.train_step(micro_batches, lr)  # an overflow costs time, but never a batch
        if applied := math.isfinite(mean_loss + norm):
            clip = self._config.optim.clip
            self.optimizer.step(grads, lr, (clip / norm if 0 < clip < norm else 1.0) / self.loss_scale.value)
            self.loss_scale.count_good_step()
            self.loads_LE.copy_(loads_LE)
        return StepResult(mean_loss, norm, applied, max_load[0] if max_load else None)

    def accumulate(self, micro_batches: Sequence[Batch]) -> tuple[Tensor, Tensor]:
        """Every backward pass of a step. Returns this rank's part of the mean loss, and its tokens for each expert."""
        world = self._world
        inputs = [to_device(batch, self._world.device) for batch in micro_batches]
        num_targets = world.sum(torch.stack([(targets != IGNORE).sum() for _, targets, *_ in inputs]).sum()).clamp(
            min=1
        )
        num_tokens = world.size * sum(batch.tokens_BT.size for batch in micro_batches)
        loss, counts_LE = torch.zeros((), device=world.device), torch.zeros_like(self.loads_LE)
        for tensors in inputs:
            total, stats = self.model(*tensors)
            objective = total / num_targets
            loss += objective.detach()
            if stats is not None:
                counts_LE += stats[:, 0].detach()
                balance = balance_loss(stats[:, 1], self.loads_LE, num_tokens)
                objective = objective + self._config.optim.balance_weight * balance
            # FSDP averages over the ranks, and we want their sum.
            (objective * (world.size * self.loss_scale.value)).backward()
        return loss, counts_LE

    @torch.no_grad()
    def eval_step(self, micro_batches: Iterable[Batch]) -> float:
        total = torch.zeros((), dtype=torch.float64, device=self._world.device)
        for batch in micro_batches:
            total += self.model(*to_device(batch, self._world.device))[0]
        self.weights.publish()
        return self._world.sum(total).item()

    def save(self, folder: Path) -> list[File]:
        groups = self.state().items()
        return [file for group, pieces in groups for file in write_tensors(folder, group, pieces, self._world.rank)]

    def load(self, checkpoint: Checkpoint) -> None:
        for group, pieces in self.state().items():
            TensorReader(checkpoint, group).fill(pieces)
        self.weights.publish()

    def state(self) -> dict[str, Mapping[str, Piece]]:
        """All that a checkpoint must hold, by group."""
        others = {"expert_loads": Piece.whole(self.loads_LE), "loss_scale": Piece.whole(self.loss_scale.state)}
        return {WEIGHTS: self.weights.pieces(), "optimizer": self.optimizer.state | others}


def to_device(batch: Batch, device: torch.device) -> list[Tensor]:
    tensors = [torch.from_numpy(array) for array in batch if array is not None]
    return (
        [tensor.pin_memory().to(device, non_blocking=True) for tensor in tensors] if device.type == "cuda" else tensors
    )


def squared_norm(grads: Iterable[Tensor]) -> Tensor:
    # Row by row: a CPU sums a whole tensor on one thread, in an order that loses digits.
    return torch.cat([torch.linalg.vector_norm(grad, dim=-1).flatten() for grad in grads]).float().square().sum()
