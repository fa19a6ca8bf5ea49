"""Activation checkpointing and compilation, applied to each block's `forward` so that no parameter is renamed."""

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch._functorch.config
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from llm.config.schema import Recompute
from llm.model.decoder import Decoder

# The routing is always kept: recomputed with other rounding, a near-tie could go to another expert.
_ROUTING = ("topk",)
_COSTLY = ("mm", "addmm", "bmm", "_scaled_mm", "grouped_linear", "sort", "flex_attention", "_scaled_dot_product")
_COSTLY_MESSAGES = ("all_to_all_single", "reduce_scatter")  # gathered tokens are too large to keep
# Each kind of block compiles for training and for validation, and again for a smaller last micro-batch.
RECOMPILE_LIMIT = 32
# Start each collective as early, and wait for it as late, as the graph allows.
_OVERLAP: dict[str, Any] = {
    "reorder_for_compute_comm_overlap": True,
    "reorder_for_compute_comm_overlap_passes": ["sink_waits", "raise_comms"],
}


def _policy(kept: tuple[str, ...], context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if op.__name__.startswith(kept) else CheckpointPolicy.PREFER_RECOMPUTE


def _contexts(kept: tuple[str, ...]) -> Any:
    return create_selective_checkpoint_contexts(partial(_policy, kept))


_CONTEXTS = {
    "selective": partial(_contexts, _ROUTING + _COSTLY + _COSTLY_MESSAGES),
    "full": partial(_contexts, _ROUTING),
}


@cache
def compile_function(function: Callable[..., Any], dynamic: bool = False, overlap: bool = False) -> Callable[..., Any]:
    logging.getLogger("torch._higher_order_ops.wrap").setLevel(logging.ERROR)  # a caution for authors of policies
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, RECOMPILE_LIMIT)
    torch._dynamo.config.capture_scalar_outputs = True  # the sizes of the messages to the experts
    return torch.compile(function, fullgraph=True, dynamic=dynamic, options=_OVERLAP if overlap else None)


def _within_budget(budget: float, forward: Callable[..., Any], *args: Any) -> Any:
    with torch._functorch.config.patch(activation_memory_budget=budget):
        return forward(*args)


def _normalize(norm: torch.nn.RMSNorm, x: torch.Tensor) -> torch.Tensor:
    return torch.nn.RMSNorm.forward(norm, x)


def _any_count(forward: Callable[..., Any], x: torch.Tensor, *args: Any) -> Any:
    """Each micro-batch has its own number of tiles."""
    torch._dynamo.maybe_mark_dynamic(x, 0)
    return forward(x, *args)


def prepare_blocks(model: Decoder, recompute: Recompute, compiled: bool, communicates: bool) -> None:
    """Call before sharding, so that the weights' collectives stay outside the compiled and recomputed code."""

    def checkpointed(block: torch.nn.Module, *args: Any) -> Any:
        context_fn = _CONTEXTS[recompute]
        return checkpoint(
            type(block).forward, block, *args, use_reentrant=False, context_fn=context_fn, preserve_rng_state=False
        )

    def prepared(block: torch.nn.Module) -> Callable[..., Any]:
        forward: Any = type(block).forward if recompute == "none" else checkpointed
        if compiled:
            forward = compile_function(forward, overlap=communicates)
            if recompute == "none":
                # Any budget below 1 lets the backward pass redo norms and SwiGLU inside kernels that it runs anyway.
                forward = partial(_within_budget, 0.99, forward)
        return partial(forward, block)

    if compiled and model.is_last:
        model.norm.forward = partial(compile_function(_normalize), model.norm)  # type: ignore[method-assign]
    for block in model.layers.values():
        block.forward = prepared(block)
    for block in model.vision_blocks:
        block.forward = partial(_any_count, prepared(block)) if compiled else prepared(block)
