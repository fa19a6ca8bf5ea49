"""Parameter and FLOP counts. The planner and the trainer's MFU both use these, and there are no others."""

from llm.config.schema import ModelConfig


def muon_iterations(short_side: int) -> int:
    """A small matrix has few singular values, so none is tiny, and one iteration less will do."""
    return 5 if short_side >= 1024 else 4


def total_params(model: ModelConfig) -> int:
    return _params(model, model.num_experts)


def active_params(model: ModelConfig) -> int:
    """Those that one token meets, counting the embedding and the head in full."""
    return _params(model, model.top_k)


def embedding_params(model: ModelConfig) -> int:
    return model.vocab_size * model.dim * (1 if model.tie_embeddings else 2)


def flops_per_token(model: ModelConfig, seq_len: int) -> int:
    """Of training: 6 for each active matmul weight, and 12 x heads x head width x keys in each layer's attention.

    As in PaLM and nanochat, attention is not halved for being causal. Recomputation does not count.
    """
    chunk = min(model.attention_chunk or seq_len, seq_len)
    keys = sum(chunk if model.uses_rope(layer) else seq_len for layer in range(model.num_layers))
    weights = _block_matrices(model, model.top_k) + model.vocab_size * model.dim
    return 6 * weights + 12 * model.num_heads * model.head_dim * keys


def expert_muon_flops(model: ModelConfig) -> int:
    """Of orthogonalising every routed expert once. An iteration is three matmuls."""
    shapes = (sorted((model.dim, rows)) for rows in (2 * model.expert_dim, model.expert_dim))
    each = sum(muon_iterations(short) * short**2 * (4 * long + 2 * short) for short, long in shapes)
    return len(model.moe_layers) * model.num_experts * each


def layer_params(model: ModelConfig, layer: int) -> tuple[int, int]:
    """A block's matrices: those that every token meets, and those of one routed expert."""
    attention = 2 * model.head_dim * (model.num_heads + model.num_kv_heads)
    if not model.is_moe(layer):
        return model.dim * (attention + 3 * model.ffn_dim), 0
    return model.dim * (attention + model.num_experts + 3 * model.expert_dim), 3 * model.dim * model.expert_dim


def _params(model: ModelConfig, routed: int) -> int:
    return embedding_params(model) + (2 * model.num_layers + 1) * model.dim + _block_matrices(model, routed)


def _block_matrices(model: ModelConfig, routed: int) -> int:
    layers = (layer_params(model, layer) for layer in range(model.num_layers))
    return sum(common + routed * expert for common, expert in layers)
