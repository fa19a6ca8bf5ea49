"""Filling in a model's shape from its width."""

from llm.config.rules import check_model, divisors, vision_head_counts
from llm.config.schema import AUTO, ModelConfig
from llm.errors import UserError


def resolve_model(model: ModelConfig, vocab_size: int) -> ModelConfig:
    if model.num_heads == AUTO:
        # Never narrower: normalised queries and keys score at most the root of their width, which blurs attention.
        model = model.fill(head_dim=128 if model.dim >= 1024 else 64)
        group = 1 if model.num_kv_heads == AUTO else model.num_kv_heads
        model = model.fill(num_heads=_round_up(max(1, round(model.dim / model.head_dim)), group))
    if model.head_dim == AUTO and model.dim % model.num_heads:
        raise UserError(
            f"model.num_heads={model.num_heads} does not divide model.dim={model.dim}. "
            f"Choose one of {divisors(model.dim)[:12]}, or set model.head_dim."
        )
    unit = 128 if model.dim >= 768 else 32
    model = model.fill(
        head_dim=model.dim // model.num_heads,
        num_kv_heads=model.num_heads // max(size for size in divisors(model.num_heads) if size <= 4),
        ffn_dim=_round_up(8 * model.dim // 3, 2 * unit),
        vocab_size=vocab_size,
    )
    model = model.fill(expert_dim=_round_up(max(1, model.ffn_dim // (model.top_k + 1)), unit))
    if vision := model.vision:
        heads = min(vision_head_counts(vision.dim), key=lambda count: abs(vision.dim // count - 64))
        model = model.but(vision=vision.fill(num_heads=heads, adapter_dim=min(model.dim, 4096)))
    check_model(model)
    return model


def _round_up(number: int, multiple: int) -> int:
    return number + -number % multiple
