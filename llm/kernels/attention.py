"""Causal attention with chunks and document masks.

Every mask of Llama 4 lets a query see one unbroken run of keys that ends at the query. So a mask is just the first
column of each run, and costs O(T).
"""

from collections.abc import Callable
from functools import cache
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from llm.plan.activations import BLOCKED_MAX_KEYS, QUERY_BLOCK

AttentionName = Literal["reference", "fused", "blocked"]

FLEX_BLOCK = 128


class Reach(NamedTuple):
    """The keys that each query sees."""

    chunk: int | None = None  # runs start at each multiple of this column...
    first_key_BT: Tensor | None = None  # ...or, if given, at these columns
    blocks: BlockMask | None = None  # the same mask for flex attention


AttentionCore = Callable[[Tensor, Tensor, Tensor, Reach], Tensor]


def make_reach(chunk: int | None, positions_BT: Tensor | None, flex: bool = False) -> Reach:
    """The reach of tokens at these positions in their documents."""
    if positions_BT is None:
        return Reach(chunk)
    columns_T = torch.arange(positions_BT.shape[1], device=positions_BT.device)
    first_key_BT = (columns_T - (positions_BT % chunk if chunk else positions_BT)).int()
    return Reach(None, first_key_BT, _block_mask(first_key_BT) if flex else None)


def reference(q_BTHC: Tensor, k_BSGC: Tensor, v_BSGC: Tensor, reach: Reach) -> Tensor:
    """Attention under an explicit mask. The queries are the last T of the S columns."""
    num_keys = k_BSGC.shape[1]
    visible = _visible(reach, num_keys - q_BTHC.shape[1], num_keys, q_BTHC.device)
    return sdpa(q_BTHC, k_BSGC, v_BSGC, visible[:, None])


def fused(q_BTHC: Tensor, k_BTGC: Tensor, v_BTGC: Tensor, reach: Reach) -> Tensor:
    """The device's fused kernels: flex attention across documents, and otherwise causal attention chunk by chunk."""
    qkv = (q_BTHC, k_BTGC, v_BTGC)
    if reach.blocks is not None:
        heads_first = (x.transpose(1, 2) for x in qkv)
        flex: Any = flex_attention if torch.compiler.is_compiling() else _compiled_flex()
        return flex(*heads_first, block_mask=reach.blocks, enable_gqa=True).transpose(1, 2)
    if reach.first_key_BT is not None:
        return reference(*qkv, reach)
    length = q_BTHC.shape[1]
    chunk = min(reach.chunk or length, length)
    whole = length - length % chunk
    out = sdpa(*(x[:, :whole].reshape(-1, chunk, *x.shape[2:]) for x in qkv)).reshape(-1, whole, *q_BTHC.shape[2:])
    return out if whole == length else torch.cat([out, sdpa(*(x[:, whole:] for x in qkv))], dim=1)


def blocked(q_BTHC: Tensor, k_BTGC: Tensor, v_BTGC: Tensor, reach: Reach) -> Tensor:
    """Batched matmuls over blocks of queries, which skip the future. On a CPU they beat the fused kernel."""
    batch, length, num_heads, width = q_BTHC.shape
    num_groups = k_BTGC.shape[2]
    # The query heads that share a key head become extra rows, so that keys are never repeated.
    q_BGTRC = (q_BTHC * width**-0.5).unflatten(2, (num_groups, -1)).transpose(1, 2)
    k_BGTC, v_BGTC = k_BTGC.transpose(1, 2), v_BTGC.transpose(1, 2)
    outputs = []
    for start, q_BGQRC in zip(range(0, length, QUERY_BLOCK), q_BGTRC.split(QUERY_BLOCK, dim=2), strict=True):
        stop = start + q_BGQRC.shape[2]
        part = reach if reach.first_key_BT is None else Reach(None, reach.first_key_BT[:, start:stop])
        visible = _visible(part, start, stop, q_BTHC.device)[:, None, :, None]
        scores_BGQRS = (q_BGQRC.flatten(2, 3) @ k_BGTC[:, :, :stop].mT).unflatten(2, (stop - start, -1))
        weights_BGQRS = scores_BGQRS.masked_fill(~visible, -torch.inf).softmax(-1)
        out_BGQRC = (weights_BGQRS.flatten(2, 3) @ v_BGTC[:, :, :stop]).view_as(q_BGQRC)
        outputs.append(out_BGQRC.transpose(1, 2))
    return torch.cat(outputs, dim=1).reshape(batch, length, num_heads, width)


CORES: dict[AttentionName, AttentionCore] = {"reference": reference, "fused": fused, "blocked": blocked}


def choose_attention(device_type: str, dtype: torch.dtype, seq_len: int) -> AttentionName:
    return "blocked" if device_type == "cpu" and dtype == torch.bfloat16 and seq_len <= BLOCKED_MAX_KEYS else "fused"


def sdpa(q_BTHC: Tensor, k_BSGC: Tensor, v_BSGC: Tensor, mask: Tensor | None = None) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q_BTHC, k_BSGC, v_BSGC))
    # The fused kernel for FP32, for older GPUs and for masks cannot share heads. Without it, all scores are stored.
    if q.is_cuda and (q.dtype != torch.bfloat16 or mask is not None):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True).transpose(1, 2)


def _visible(reach: Reach, start: int, stop: int, device: torch.device) -> Tensor:
    """[B or 1, queries, keys], for the queries in columns `start` to `stop` and the keys up to `stop`."""
    keys = torch.arange(stop, device=device)
    queries = keys[None, start:]
    first = queries - queries % (reach.chunk or stop) if reach.first_key_BT is None else reach.first_key_BT
    return (keys >= first[..., None]) & (keys <= queries[..., None])


@cache
def _compiled_flex() -> Callable[..., Tensor]:
    return torch.compile(flex_attention)  # uncompiled, it builds the whole score matrix


def _block_mask(first_key_BT: Tensor) -> BlockMask:
    """Flex attention's lists of key blocks, straight from the runs and without looking at any pair of tokens."""
    length = first_key_BT.shape[1]
    padded_BT = torch.cat([first_key_BT, first_key_BT[:, -1:].expand(-1, -length % FLEX_BLOCK)], dim=1)
    first_B1QS = padded_BT.unflatten(1, (1, -1, FLEX_BLOCK))
    blocks = torch.arange(first_B1QS.shape[2], device=first_key_BT.device)
    # First keys never fall along a row, so a block's first query reaches furthest back and its last one least.
    touched = (blocks >= first_B1QS[..., :1] // FLEX_BLOCK) & (blocks <= blocks[:, None])
    full = (blocks * FLEX_BLOCK >= first_B1QS[..., -1:]) & (blocks < blocks[:, None])

    def listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
        return chosen.sum(-1, dtype=torch.int32), chosen.int().argsort(dim=-1, descending=True, stable=True).int()

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key >= padded_BT[batch, query]) & (key <= query)

    return BlockMask.from_kv_blocks(
        *listed(touched & ~full), *listed(full), FLEX_BLOCK, visible, seq_lengths=(length, length)
    )
