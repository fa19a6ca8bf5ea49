"""Running the model over a cache: each prompt by itself, then one token for all rows at a time."""

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from llm.infer.frozen import GATHER_CHOICES, FrozenDecoder
from llm.model.attention import Context
from llm.model.cache import Cache, LayerCache, Window
from llm.model.decoder import Block, Decoder

log = logging.getLogger(__name__)

# cuDNN plans anew for each number of keys.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
PREFILL_TOKENS = 512  # a long prompt goes in by parts, which keeps its mask small
COMPILE_AFTER_STEPS = 4096  # by when plain steps have cost about as much as compiling does


class Compiler:
    """Compiles a model's decoding step once that many steps have run without; never if None."""

    def __init__(self, model: Decoder, after_steps: int | None) -> None:
        self._model, self._steps_left, self.active = model, after_steps, False

    def count_step(self) -> None:
        if self._steps_left == 0:
            log.info("Compiling the decoding step.")
            for block in self._model.layers.values():
                assert isinstance(block, Block)
                block.forward = partial(_run_block, block)  # type: ignore[method-assign]
            self.active = True
        if self._steps_left is not None:
            self._steps_left -= 1


class Session:
    """Rows of tokens that grow together. Call its methods under `torch.inference_mode`."""

    def __init__(self, model: Decoder, num_rows: int, compiler: Compiler | None = None) -> None:
        self.model, self.compiler = model, compiler or Compiler(model, None)
        config, self.device = model.config, model.norm.weight.device
        self.cache, self.lengths = Cache.empty(config, num_rows, model.norm.weight), [0] * num_rows
        # Training's experts run through a grouped matmul, which on most GPUs and types waits for the host.
        gathers = isinstance(model, FrozenDecoder) and num_rows * config.top_k <= GATHER_CHOICES
        self._can_be_static = gathers or not config.moe_layers
        self._inputs_2B1 = torch.zeros(2, num_rows, 1, dtype=torch.long, device=self.device)  # tokens and positions
        self._replay: Callable[[], Tensor] | None = None

    def feed(self, row: int, tokens_T: Tensor, x_TD: Tensor | None = None) -> Tensor:
        """Append tokens to one row, and return its next logits, [V]. `x_TD` stands in for their embeddings."""
        first, chunk = self.lengths[row], self.model.config.attention_chunk
        end = first + len(tokens_T)
        self._reserve(end)
        while (start := self.lengths[row]) < end:
            self.lengths[row] = stop = min(end, start + PREFILL_TOKENS, (start // chunk + 1) * chunk if chunk else end)
            part, positions_1T = (None, slice(start - first, stop - first)), torch.arange(start, stop)[None]
            inputs = (tokens_T[part].to(self.device), positions_1T.to(self.device), self.cache.row(row))
            with sdpa_kernel(WITHOUT_CUDNN):
                hidden_1TD, _ = self.model.hidden(*inputs, x_BTD=None if x_TD is None else x_TD[part])
        return self.model.unembed(hidden_1TD[:, -1])[0]

    def step(self, tokens: list[int]) -> Tensor:
        """Append a token to each row, and return the next logits, [B, V]. The next step may overwrite them."""
        self._inputs_2B1.copy_(torch.tensor([tokens, self.lengths])[..., None])
        self.lengths = [length + 1 for length in self.lengths]
        self._reserve(max(self.lengths))
        if self._can_be_static and not self.compiler.active:
            self.compiler.count_step()
            if self.compiler.active:
                self._replay = None
        self.cache.static = self._can_be_static and (self.compiler.active or self.device.type == "cuda")
        if not (self.cache.static and self.device.type == "cuda"):
            return self._step()
        with torch.cuda.device(self.device):
            self._replay = self._replay or _capture(self._step)
            return self._replay()

    def reorder(self, sources: list[int]) -> None:
        """Make each row a copy of its source."""
        if sources != list(range(len(sources))):
            self.lengths = [self.lengths[source] for source in sources]
            self.cache.reorder(torch.tensor(sources, device=self.device), max(self.lengths))

    def _reserve(self, length: int) -> None:
        if self.cache.reserve(length):
            self._replay = None

    def _step(self) -> Tensor:
        with sdpa_kernel(WITHOUT_CUDNN):
            hidden_B1D, _ = self.model.hidden(self._inputs_2B1[0], self._inputs_2B1[1], self.cache)
        unembed = type(self.model).unembed
        if self.cache.static and self.compiler.active:
            unembed = _compiled(unembed)
        return unembed(self.model, hidden_B1D[:, 0])


def _capture(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """The step as a CUDA graph, which launches all of its kernels at once. Repeating a step rewrites the same slots."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # compiling and tuning cannot happen inside a capture
    # By default, a call to CUDA from any other thread, such as one that saves a checkpoint, would spoil the capture.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        logits_BV = step()

    def replay() -> Tensor:
        graph.replay()
        return logits_BV

    return replay


def _run_block(block: Block, x_BTD: Tensor, context: Context, cache: LayerCache | None) -> Any:
    """Blocks of one kind share their compiled code, whatever the cache's room. Prompts run without it."""
    window = context.reach
    if cache is None or not isinstance(window, Window) or window.num_keys is not None:
        return Block.forward(block, x_BTD, context, cache)
    for tensor, dim in ((cache.keys_BGSC, 2), (cache.values_BGSC, 2), (window.bias_B1QS, 3)):
        torch._dynamo.maybe_mark_dynamic(tensor, dim)
    return _compiled(Block.forward)(block, x_BTD, context, cache)


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # Only tuned does a GPU's matrix-vector product reach the memory's speed.
    return torch.compile(function, options={"coordinate_descent_tuning": True})
