"""One rank's peak memory under our own trainer, from formulas. The peak comes at one of a few moments in a step."""

from collections.abc import Iterator
from typing import NamedTuple

from llm.config.layout import Grid, micro_batch_size, stage_layers
from llm.config.schema import RunConfig
from llm.plan import activations
from llm.plan.counts import embedding_params, kinds_of_layer, layer_params, total_params, vision_params
from llm.plan.hardware import Device

GIB = 2**30
USABLE = 0.85  # the rest goes to the runtime, to fragmentation and to what the formulas miss
BUCKET_ELEMENTS = 200_000_000
STACK_ELEMENTS = {"cpu": 1 << 21, "cuda": 1 << 27}  # a rank orthogonalises about this much at once


class Memory(NamedTuple):
    """In GiB."""

    state: float  # FP32 weights, gradients and optimizer moments
    working: float  # weights and gradients in the compute type, and the optimizer's scratch space
    activations: float

    @property
    def total(self) -> float:
        return sum(self)


class Working(NamedTuple):
    """The bytes of an engine's copies of weights and gradients, at each moment."""

    lasting: float
    loss: float = 0
    block: float = 0  # in a block's backward pass
    end: float = 0  # of the backward pass


def loss_chunk_tokens(vocab_size: int, on_gpu: bool) -> int:
    """Tokens whose logits exist at once: enough to fill a GPU, or few enough to stay in a CPU's cache."""
    return max(4096, 2 ** (28 - (vocab_size - 1).bit_length())) if on_gpu else 1024


def zero_bucket_elements(config: RunConfig, num_ranks: int) -> int:
    """Stages 1 and 2 reduce a bucket owner by owner, and only the last of those overlaps the backward pass."""
    parts = config.model.num_layers if config.parallel.engine == "zero3" else 2 * num_ranks
    return max(1, min(BUCKET_ELEMENTS, total_params(config.model) // parts))


def estimate_memory(config: RunConfig, device: Device, num_ranks: int) -> Memory:
    """Of the rank that needs the most."""
    grid, stages = Grid.of(config, num_ranks), stage_layers(config)
    ranks = {0, max(0, grid.pipeline - 2), grid.pipeline - 1}  # the most activations, layers or logits
    moments = (m for rank in ranks for m in _Rank(config, device, grid, rank, stages[rank :: grid.pipeline]).moments())
    return Memory(*(part / GIB for part in max(moments, key=sum)))


def fits(config: RunConfig, device: Device, num_ranks: int) -> bool:
    return estimate_memory(config, device, num_ranks).total <= USABLE * device.memory_gib


class _Rank:
    def __init__(self, config: RunConfig, device: Device, grid: Grid, rank: int, stages: list[range]) -> None:
        model, self.config, self.device, self.grid = config.model, config, device, grid
        self.size, self.layers = activations.value_bytes(config), kinds_of_layer(model, *stages)
        self.later, self.shards = grid.pipeline - 1 - rank, grid.shard * grid.context
        self.alone = config.parallel.engine == "fsdp" and grid.data * grid.sequence * grid.pipeline == 1
        self.alone &= not config.parallel.offload
        share = config.train.batch_size // grid.data
        rows = micro_batch_size(config, share)
        self.count, self.tokens = -(-share // rows), rows * config.data.seq_len / grid.sequence
        # Parameters that this rank computes with.
        self.head = model.vocab_size * model.dim / grid.tensor
        self.outer = (
            embedding_params(model) / grid.tensor if grid.pipeline == 1 else self.head * (0 in (rank, self.later))
        )
        counts = [(count, *layer_params(model, layer)) for layer, count in self.layers]
        blocks = [(n, common / grid.tensor, expert * model.num_experts / grid.expert) for n, common, expert in counts]
        self.common, self.experts = (sum(block[0] * block[part] for block in blocks) for part in (1, 2))
        self.common += vision_params(model)
        self.held = self.outer + self.common + self.experts
        self.largest = max(common + experts for _, common, experts in blocks)
        self.owned = (self.outer + self.common) / self.shards + self.experts / grid.expert_shard

    def moments(self) -> Iterator[tuple[float, float, float]]:
        """State, working copies and activations, in bytes."""
        config, size, working = self.config, self.size, self._working()
        matrices = self.owned - self.outer / self.shards
        on_device = not (config.parallel.offload and self.device.is_gpu)
        state = on_device * (12 * self.owned - 4 * matrices * (config.optim.name == "muon"))
        # Gradients are there from the first backward pass. One process keeps those of a single pass as they come.
        after = on_device * self.owned * (size if self.alone and self.count == 1 else 4)
        before = after * (size / 4 if self.alone and self.count == 2 else self.count > 1)
        if config.parallel.engine == "zero3":
            before = after
        elif config.parallel.engine == "zero1" or self.grid.pipeline > 1:  # they stay whole until the last pass
            before = 0
        kept, live = self._activations()
        if not self.later:
            yield state + before, working.lasting + working.loss, kept + self._loss()
        head_grad = 0 if self.later or (self.alone and self.count > 1) else size * self.head
        yield state + before, working.lasting + working.block + head_grad, kept + live
        first = kept / sum(count for _, count in self.layers) + live
        yield state + after, working.lasting + working.block + head_grad * (not self.alone), first
        yield state + after, working.lasting + working.end, 0
        yield state + after, working.lasting + self._optimizer(), 0

    def _working(self) -> Working:
        engine, size, held, largest, outer = self.config.parallel.engine, self.size, self.held, self.largest, self.outer
        unmoved = 4 * self.owned * self.config.parallel.offload  # DeepSpeed sums its part of the gradients on the GPU
        # One fills while the other is reduced.
        buckets = 0 if engine == "fsdp" else 2 * zero_bucket_elements(self.config, self.grid.data)
        if engine == "zero1":
            summed = 4 * held * (self.count > 1) + 4 * buckets
            return Working(size * held + unmoved, summed, summed + (size + 4) * largest, 4 * held + 4 * buckets)
        if engine == "zero2":
            block, end = ((size + 2) * buckets + (size + 4) * part for part in (largest, outer))  # one also in FP32
            return Working(size * held + unmoved, size * buckets, block, end)
        if self.alone:
            return Working(size * held * (size < 4), end=size * self.head * (self.count > 1))
        if self.grid.pipeline > 1:  # all stays gathered, and the gradients are reduced once
            whole = (size + 4) * held
            return Working(0, whole, whole + size * largest, 4 * held + 4 * max(largest, outer) - 4 * self.owned)
        # A block computes and has its gradients, while the next one is gathered and the one before reduced.
        lasting = (size * self.owned + 4 * buckets) * (engine == "zero3")
        return Working(lasting, size * (outer + largest), size * outer + (3 * size + 4) * largest, (size + 4) * outer)

    def _activations(self) -> tuple[float, float]:
        """The bytes that all blocks keep, and those that one block's backward pass adds."""
        config, grid, on_gpu = self.config, self.grid, self.device.is_gpu
        stream, interleave = self.size * config.model.dim, config.parallel.interleave
        kept = sum(count * activations.kept_bytes(config, on_gpu, layer) for layer, count in self.layers)
        ahead = (
            1 + self.later if interleave == 1 else ((interleave - 1) * grid.pipeline + 2 * self.later + 1) / interleave
        )
        kept *= min(ahead, self.count)
        if grid.pipeline > 1:  # each micro-batch has its own buffers to receive into
            kept += 2 * stream * interleave * self.count
        live = max(activations.backward_bytes(config, on_gpu, layer) for layer, _ in self.layers)
        return self.tokens * (kept + activations.tower_bytes(config)), self.tokens * live

    def _loss(self) -> float:
        config, size, tensor = self.config, self.size, self.grid.tensor
        vocab_size = config.model.vocab_size // tensor
        logits = vocab_size * min(self.tokens * tensor, loss_chunk_tokens(vocab_size, self.device.is_gpu))
        softmax = 0 if config.train.compile else 4 * (size < 4) * logits
        streams = activations.norm_bytes(config) + 3 * size * tensor
        return size * logits + 4 * self.head + max(softmax, size * self.head) + self.tokens * config.model.dim * streams

    def _optimizer(self) -> float:
        config, model = self.config, self.config.model
        experts = 2 * model.num_experts * model.expert_dim * model.dim / self.grid.expert / self.grid.expert_shard
        unfused = (
            0 if config.train.compile else 12 * max(self.head / self.shards, experts * (config.optim.name != "muon"))
        )
        if config.optim.name != "muon":
            return unfused
        # Half of the dense weights are of one shape. A stack is there as given, in two iterates, and as a Gram matrix.
        alike = (self.owned - self.outer / self.shards) / 2 if not model.num_experts else experts
        stack = max(min(STACK_ELEMENTS["cuda" if self.device.is_gpu else "cpu"], alike), experts)
        return max(unfused, stack * (4 * self.size + (0 if config.train.compile else 2)))
