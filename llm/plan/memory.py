"""One rank's peak memory under our own trainer, from formulas."""

from typing import NamedTuple

from llm.config.layout import Grid, micro_batch_size, stage_layers
from llm.config.schema import ModelConfig, Recompute, RunConfig
from llm.plan.counts import embedding_params, kinds_of_layer, layer_params
from llm.plan.hardware import Device

GIB = 2**30
BLOCKED_MAX_KEYS = 2048  # blocked attention keeps its probabilities for the backward pass, so it is for short contexts
USABLE = 0.85  # the rest goes to the runtime, to fragmentation and to what the formulas miss


class Memory(NamedTuple):
    """In GiB."""

    state: float  # FP32 weights, gradients and optimizer moments
    working: float  # weights and gradients in the compute type, and the optimizer's scratch space
    activations: float

    @property
    def total(self) -> float:
        return sum(self)


def loss_chunk_tokens(vocab_size: int, on_gpu: bool) -> int:
    """Tokens whose logits exist at once: enough to fill a GPU, or few enough to stay in a CPU's cache."""
    return max(4096, 2 ** (28 - (vocab_size - 1).bit_length())) if on_gpu else 1024


def estimate_memory(config: RunConfig, device: Device, num_ranks: int) -> Memory:
    """Of the rank that needs the most."""
    grid, stages = Grid.of(config, num_ranks), stage_layers(config)
    estimates = []
    for rank in {0, max(0, grid.pipeline - 2), grid.pipeline - 1}:  # the most activations, layers or logits
        layers = kinds_of_layer(config.model, *stages[rank :: grid.pipeline])
        state, working = _weights(config, grid, rank, layers)
        state *= not (config.parallel.offload and device.is_gpu)
        estimates.append(Memory(state / GIB, working / GIB, _activations(config, device, grid, rank, layers) / GIB))
    return max(estimates, key=lambda memory: memory.total)


def fits(config: RunConfig, device: Device, num_ranks: int) -> bool:
    return estimate_memory(config, device, num_ranks).total <= USABLE * device.memory_gib


def _value_bytes(config: RunConfig) -> int:
    return 4 if config.train.precision == "fp32" else 2


def _weights(config: RunConfig, grid: Grid, rank: int, layers: list[tuple[int, int]]) -> tuple[float, float]:
    """The bytes of state and of working copies on a pipeline rank."""
    model, engine, size = config.model, config.parallel.engine, _value_bytes(config)
    ends = embedding_params(model) if grid.pipeline == 1 else model.vocab_size * model.dim
    outer = ends / grid.tensor * (rank in (0, grid.pipeline - 1))
    counts = [layer_params(model, layer) for layer, _ in layers]
    blocks = [(common / grid.tensor, expert * model.num_experts / grid.expert) for common, expert in counts]
    common, experts = (sum(n * block[part] for (_, n), block in zip(layers, blocks, strict=True)) for part in (0, 1))
    held, largest = outer + common + experts, max(map(sum, blocks))
    shards, matrix_bytes = grid.shard * grid.context, 12 if config.optim.name == "muon" else 16
    state = (16 * outer + matrix_bytes * common) / shards + matrix_bytes * experts / grid.expert_shard
    gathered = (3 * size + 4) * largest + (2 * size + 4) * outer  # two blocks, while a third reduces its gradients
    unmoved = 4 * held / shards * config.parallel.offload  # DeepSpeed sums its part of the gradients on the GPU
    if engine == "zero1":
        return state, (size + 4) * held + size * largest + unmoved
    if engine == "zero2":
        return state, size * held + (size + 4) * max(largest, outer) + unmoved
    if engine == "zero3":
        return state, (size + 4) * held / shards + gathered
    if grid.pipeline > 1:  # everything stays gathered, and gradients are reduced once
        return state, (size + 4) * held + 4 * max(largest, outer)
    if grid.data * grid.sequence == 1 and not config.parallel.offload:
        return state, (size if size == 2 else 0) * held + 4 * size * largest
    return state, gathered


def _activations(config: RunConfig, device: Device, grid: Grid, rank: int, layers: list[tuple[int, int]]) -> float:
    model, train, size = config.model, config.train, _value_bytes(config)
    share, interleave = train.batch_size // grid.data, config.parallel.interleave
    rows = micro_batch_size(config, share)
    tokens, later = rows * config.data.seq_len / grid.sequence, grid.pipeline - 1 - rank
    in_flight = 1 + later if interleave == 1 else ((interleave - 1) * grid.pipeline + 2 * later + 1) / interleave
    kept = sum(count * _saved(config, device, layer, train.recompute) for layer, count in layers) + 4 * model.dim
    kept *= min(in_flight, share / rows)
    if grid.pipeline > 1:  # each micro-batch has its own buffers to receive into
        kept += 2 * model.dim * interleave * share / rows
    live = 2 * max(_saved(config, device, layer, "none") for layer, _ in layers)
    vocab_size = model.vocab_size // grid.tensor
    logits = min(tokens * grid.tensor, loss_chunk_tokens(vocab_size, device.is_gpu))
    loss = vocab_size * (logits * (size + (0 if train.compile else 8)) + (4 + size) * model.dim) * (later == 0)
    return tokens * size * kept + max(tokens * size * live, loss)


def _saved(config: RunConfig, device: Device, layer: int, recompute: Recompute) -> float:
    """Values that a layer keeps for the backward pass, for each token."""
    model: ModelConfig = config.model
    if recompute == "full":
        return model.dim
    hidden = (model.top_k + 1) * model.expert_dim if model.is_moe(layer) else model.ffn_dim
    routed = model.top_k * model.dim if model.is_moe(layer) else 0
    queries, keys = model.num_heads * model.head_dim, model.num_kv_heads * model.head_dim
    scores = 0 if device.is_gpu else model.num_heads * min(config.data.seq_len, BLOCKED_MAX_KEYS)
    results = 2 * model.dim + 2 * queries + 2 * keys + 2 * hidden + routed + scores
    if recompute == "selective":
        return results + routed
    normed = 2 * model.dim * config.parallel.tensor  # gathered over the sequence
    kept = results + normed + queries + keys + hidden + routed
    return kept if config.train.compile else 1.6 * kept  # unfused operations each keep an input
