"""One rank's peak memory under our own trainer, from formulas."""

from typing import NamedTuple

from llm.config.schema import ModelConfig, Recompute, RunConfig
from llm.plan.counts import embedding_params, total_params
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
    model, train = config.model, config.train
    size = 4 if train.precision == "fp32" else 2
    total, outer = total_params(model), embedding_params(model)
    largest_block = (total - outer) / (len(model.moe_layers) or model.num_layers)
    moments = 8 * outer + (4 if config.optim.name == "muon" else 8) * (total - outer)
    if num_ranks == 1:
        working = (size if size == 2 else 0) * total + 4 * size * largest_block
    else:  # this block and the next are gathered, while the one before reduces its gradients in FP32
        working = (3 * size + 4) * largest_block + (2 * size + 4) * outer
    tokens = min(train.micro_batch_size, train.batch_size // num_ranks) * config.data.seq_len
    layers = [_saved(config, device, layer, train.recompute) for layer in range(model.num_layers)]
    live = 2 * max(_saved(config, device, layer, "none") for layer in range(model.num_layers))
    logits = min(tokens, loss_chunk_tokens(model.vocab_size, device.is_gpu)) * (size + (0 if train.compile else 8))
    loss = model.vocab_size * (logits + (4 + size) * model.dim)
    activations = tokens * size * (sum(layers) + 4 * model.dim) + max(tokens * size * live, loss)
    return Memory((8 * total + moments) / num_ranks / GIB, working / GIB, activations / GIB)


def fits(config: RunConfig, device: Device, num_ranks: int) -> bool:
    return estimate_memory(config, device, num_ranks).total <= USABLE * device.memory_gib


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
    kept = results + 2 * model.dim + queries + keys + hidden + routed
    return kept if config.train.compile else 1.6 * kept  # unfused operations each keep an input
