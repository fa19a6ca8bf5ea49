"""Parameter and FLOP counts. The planner and the trainer's MFU both use these, and there are no others."""

from llm.config.schema import ModelConfig, RunConfig


def muon_iterations(short_side: int) -> int:
    """A small matrix has few singular values, so none is tiny, and one iteration less will do."""
    return 5 if short_side >= 1024 else 4


def total_params(model: ModelConfig) -> int:
    return _params(model, model.num_experts) + vision_params(model)


def active_params(model: ModelConfig) -> int:
    """Those that one token of text meets, counting the embedding and the head in full."""
    return _params(model, model.top_k)


def embedding_params(model: ModelConfig) -> int:
    return model.vocab_size * model.dim * (1 if model.tie_embeddings else 2)


def flops_per_token(model: ModelConfig, seq_len: int) -> int:
    """Of training: 6 for each active matmul weight, and 12 x heads x head width x keys in each layer's attention.

    As in PaLM and nanochat, attention is not halved for being causal. Recomputation does not count.
    """
    weights = _block_matrices(model, model.top_k) + model.vocab_size * model.dim
    return 6 * weights + attention_flops(model, seq_len)


def run_flops_per_token(config: RunConfig) -> int:
    """With the run's images."""
    return flops_per_token(config.model, config.data.seq_len) + image_flops_per_token(config)


def image_flops_per_token(config: RunConfig) -> int:
    vision = config.model.vision
    return (
        round(config.data.image_share * vision_flops_per_tile(config.model) / vision.tokens_per_tile) if vision else 0
    )


def attention_flops(model: ModelConfig, seq_len: int) -> int:
    whole = model.num_layers // model.nope_every if model.nope_every else 0
    keys = whole * seq_len + (model.num_layers - whole) * min(model.attention_chunk or seq_len, seq_len)
    return 12 * model.num_heads * model.head_dim * keys


def vision_params(model: ModelConfig) -> int:
    """Of the image encoder, the adapter and the projector."""
    return encoder_params(model) + _adapter_params(model)


def encoder_params(model: ModelConfig) -> int:
    """Those that `model.vision.frozen` holds still."""
    if not (vision := model.vision):
        return 0
    outer_rows = 3 * vision.patch_size**2 + vision.patches_per_side**2 + 6  # with the class token and two norms
    return vision.dim * (outer_rows + vision.num_layers * (12 * vision.dim + 13))


def vision_flops_per_tile(model: ModelConfig) -> int:
    """Of training, counted like `flops_per_token`. A frozen encoder only runs forward, which is a third."""
    if not (vision := model.vision):
        return 0
    patches = vision.patches_per_side**2
    blocks = vision.num_layers * (patches + 1) * (12 * vision.dim + 2 * (patches + 1))
    encoder = vision.dim * (3 * vision.tile_size**2 + blocks)
    return (2 if vision.frozen else 6) * encoder + 6 * vision.tokens_per_tile * _adapter_params(model)


def expert_params(model: ModelConfig) -> int:
    """Of all routed experts."""
    return model.num_moe_layers(range(model.num_layers)) * model.num_experts * 3 * model.dim * model.expert_dim


def expert_muon_flops(model: ModelConfig) -> int:
    """Of orthogonalising every routed expert once."""
    each = _muon_flops(model.dim, 2 * model.expert_dim) + _muon_flops(model.dim, model.expert_dim)
    return model.num_moe_layers(range(model.num_layers)) * model.num_experts * each


def muon_flops(model: ModelConfig, expert_every: int, num_ranks: int) -> float:
    """Of a step, on the busiest rank. Ranks share the matrices of each shape, and none gets less than a whole one."""
    num_moe, heads = model.num_moe_layers(range(model.num_layers)), model.head_dim
    widths = [(model.num_heads * heads, 2 * model.num_layers), (model.num_kv_heads * heads, 2 * model.num_layers)]
    widths += [(model.ffn_dim, 3 * (model.num_layers - num_moe)), (model.expert_dim, 3 * num_moe)]
    common = sum(-(-count // num_ranks) * _muon_flops(model.dim, width) for width, count in widths)
    return common + expert_muon_flops(model) / expert_every / min(num_ranks, max(1, num_moe * model.num_experts))


def kinds_of_layer(model: ModelConfig, *stages: range) -> list[tuple[int, int]]:
    """A dense and an MoE layer, each with how many of its kind these stages hold, if any."""
    num_moe = sum(map(model.num_moe_layers, stages))
    kinds = ((0, sum(map(len, stages)) - num_moe), (model.moe_every - 1, num_moe))
    return [kind for kind in kinds if kind[1]]


def layer_params(model: ModelConfig, layer: int) -> tuple[int, int]:
    """A block's matrices: those that every token meets, and those of one routed expert."""
    attention = 2 * model.head_dim * (model.num_heads + model.num_kv_heads)
    if not model.is_moe(layer):
        return model.dim * (attention + 3 * model.ffn_dim), 0
    return model.dim * (attention + model.num_experts + 3 * model.expert_dim), 3 * model.dim * model.expert_dim


def _params(model: ModelConfig, routed: int) -> int:
    return embedding_params(model) + (2 * model.num_layers + 1) * model.dim + _block_matrices(model, routed)


def _adapter_params(model: ModelConfig) -> int:
    """With the projector."""
    vision = model.vision
    return vision.adapter_dim * (4 * vision.dim + vision.adapter_dim + model.dim) if vision else 0


def _block_matrices(model: ModelConfig, routed: int) -> int:
    kinds = ((count, *layer_params(model, layer)) for layer, count in kinds_of_layer(model, range(model.num_layers)))
    return sum(count * (common + routed * expert) for count, common, expert in kinds)


def _muon_flops(rows: int, columns: int) -> int:
    """An iteration is three matmuls."""
    short, long = sorted((rows, columns))
    return muon_iterations(short) * short**2 * (4 * long + 2 * short)
