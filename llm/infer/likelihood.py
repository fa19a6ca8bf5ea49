"""How likely texts are. Tokens that several of them begin with are computed once, and logits only where they count."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from llm.infer.language_model import LanguageModel
from llm.infer.session import WITHOUT_CUDNN
from llm.kernels.attention import Reach, sdpa
from llm.model.attention import Attention
from llm.model.decoder import Decoder

T = TypeVar("T")

# A row costs the square of its length in attention. So a text joins one only if it shares this part of its tokens...
WORTH_SHARING = 1 / 8
SPARE_COLUMNS = 256  # ...and the row stays within twice the text's length, and this many more.


class Scored(NamedTuple):
    request: int
    columns: list[int]  # those that predict the targets
    targets: list[int]


@dataclass
class Row:
    """A tree of tokens, written depth first. A token sees only those on its path from the root."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)  # the column after each token's last descendant
    scored: list[Scored] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.tokens)


def rows_of(requests: Iterable[tuple[list[int], list[int]]], context_length: int) -> list[Row]:
    """For pairs of a context, which is never empty, and its continuation. What does not fit loses its beginning."""
    windows = []
    for request, (context, continuation) in enumerate(requests):
        ids = context + continuation
        for start in range(len(context), len(ids), context_length):
            stop = min(start + context_length, len(ids))
            windows.append((ids[max(0, stop - 1 - context_length) : stop - 1], request, ids[start:stop]))
    rows: list[Row] = []
    before, path = list[int](), list[int]()
    for inputs, request, targets in sorted(windows):
        shared = sum(takewhile(bool, map(eq, before, inputs)))
        if shared < WORTH_SHARING * len(inputs) or len(rows[-1]) - shared > len(inputs) + SPARE_COLUMNS:
            rows.append(Row())
            shared = 0
        row = rows[-1]
        before, path = inputs, [*path[:shared], *range(len(row), len(row) + len(inputs) - shared)]
        row.tokens += inputs[shared:]
        row.positions += range(shared, len(inputs))
        row.ends += [0] * (len(inputs) - shared)
        for column in path:
            row.ends[column] = len(row)
        row.scored.append(Scored(request, path[-len(targets) :], targets))
    return rows


def batch_tokens(device: torch.device) -> int:
    """Enough to fill a GPU, or few enough to stay in a CPU's cache."""
    return 8192 if device.type == "cuda" else 1024


def by_length(items: Iterable[T], length: Callable[[T], int], num_tokens: int) -> list[list[T]]:
    """Batches of about that many tokens, padding included. The longest go first, to run out of memory at once."""
    batches: list[list[T]] = []
    for item in sorted(items, key=length, reverse=True):
        if not batches or (len(batches[-1]) + 1) * length(batches[-1][0]) > num_tokens:
            batches.append([])
        batches[-1].append(item)
    return batches


@torch.inference_mode()
def score_rows(lm: LanguageModel, rows: Sequence[Row]) -> list[tuple[int, float, bool]]:
    """For each text: its request, its log-probability, and whether greedy decoding would write it."""
    width, device = max(map(len, rows)), lm.device
    padded = [[part + [0] * (width - len(row)) for part in (row.tokens, row.positions, row.ends)] for row in rows]
    tokens_BT, positions_BT, ends_BT = torch.tensor(padded, device=device).unbind(1)
    with _attending_along_paths(lm.model, positions_BT, ends_BT), sdpa_kernel(WITHOUT_CUDNN):
        hidden_BTD, _ = lm.model.hidden(tokens_BT, positions_BT)
    texts = [text for row in rows for text in row.scored]
    places = [n * width + column for n, row in enumerate(rows) for text in row.scored for column in text.columns]
    targets_N = torch.tensor([target for text in texts for target in text.targets], device=device)
    results = log_probs(lm.model, hidden_BTD.flatten(0, 1)[places], targets_N)
    own, greedy = (result.cpu().split([len(text.targets) for text in texts]) for result in results)
    return [(text.request, float(own[n].sum()), bool(greedy[n].all())) for n, text in enumerate(texts)]


def log_probs(model: Decoder, hidden_ND: Tensor, targets_N: Tensor) -> tuple[Tensor, Tensor]:
    """Of each target, and whether it is the likeliest token."""
    size, own, greedy = batch_tokens(hidden_ND.device) // 4, [], []
    for hidden, targets in zip(hidden_ND.split(size), targets_N.split(size), strict=True):
        logits_NV = model.unembed(hidden).float()
        own.append(-F.cross_entropy(logits_NV, targets, reduction="none").double())
        greedy.append(logits_NV.argmax(-1) == targets)
    return torch.cat(own), torch.cat(greedy)


@contextmanager
def _attending_along_paths(model: Decoder, positions_BT: Tensor, ends_BT: Tensor) -> Iterator[None]:
    """A tree's mask is not one run of keys, so it takes the place of the attention kernel."""
    keys = torch.arange(ends_BT.shape[1], device=ends_BT.device)
    queries = keys[:, None]
    whole_BTT = ((keys < queries) & (queries < ends_BT[:, None])) | (keys == queries)
    chunks_BT = positions_BT // (model.config.attention_chunk or len(keys))
    chunked_BTT = whole_BTT & (chunks_BT[:, None] == chunks_BT[:, :, None])
    cores: dict[Attention, Any] = {layer: layer.core for layer in model.modules() if isinstance(layer, Attention)}
    try:
        for layer in cores:
            layer.core = partial(_attend, chunked_BTT if layer.uses_rope else whole_BTT)
        yield
    finally:
        for layer, core in cores.items():
            layer.core = core


def _attend(visible_BTT: Tensor, q_BTHC: Tensor, k_BTGC: Tensor, v_BTGC: Tensor, reach: Reach) -> Tensor:
    return sdpa(q_BTHC, k_BTGC, v_BTGC, visible_BTT[:, None])
