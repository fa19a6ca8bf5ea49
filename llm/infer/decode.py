"""The decoding loop."""

from collections.abc import Iterator, Sequence

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from llm.data.tokenizer import Tokenizer
from llm.infer.sampling import Sampling
from llm.model.decoder import Decoder

# cuDNN plans anew for each number of keys, which here is for each token.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
PREFILL_TOKENS = 512  # a long prompt goes in by parts, which keeps its mask small


@torch.inference_mode()
def decode(
    model: Decoder, tokenizer: Tokenizer, prompts: Sequence[list[int]], sampling: Sampling
) -> Iterator[list[int | None]]:
    """Yield each prompt's next token, or None once it has reached EOS."""
    device = model.head_weight.device
    generator = torch.Generator(device)
    if sampling.seed is None:
        generator.seed()
    else:
        generator.manual_seed(sampling.seed)
    # Prompts are padded on the left. At position 0, each pad is a document of its own that no token sees.
    width = max(map(len, prompts))
    tokens_BT = torch.tensor([[0] * (width - len(ids)) + ids for ids in prompts], device=device)
    positions_BT = torch.tensor([[0] * (width - len(ids)) + list(range(len(ids))) for ids in prompts], device=device)
    cache, head_VD = model.new_cache(), model.head_weight[: tokenizer.vocab_size]
    ended = [False] * len(prompts)
    for _ in range(sampling.max_tokens):
        for part in zip(tokens_BT.split(PREFILL_TOKENS, 1), positions_BT.split(PREFILL_TOKENS, 1), strict=True):
            with sdpa_kernel(WITHOUT_CUDNN):
                hidden_BTD, _ = model.hidden(*part, cache)
        chosen_B = sampling.choose(hidden_BTD[:, -1] @ head_VD.T, generator)
        ids = chosen_B.tolist()
        ended = [done or index == tokenizer.eos_id for done, index in zip(ended, ids, strict=True)]
        if all(ended):
            return
        yield [None if done else index for done, index in zip(ended, ids, strict=True)]
        tokens_BT, positions_BT = chosen_B[:, None], positions_BT[:, -1:] + 1
