"""Looking at the model without training it: validation loss, bits per byte, and sample text."""

import math
from collections.abc import Callable, Iterable, Iterator

import torch

from llm.data.batches import IGNORE, Batch
from llm.infer.sampling import Sampling
from llm.train.setup import Run


def evaluate(run: Run, batches: Iterable[Batch], give_up: Callable[[], bool] = bool) -> dict[str, float]:
    """Bits per byte charge the model for document separators too, which stand for no bytes.

    Nothing is returned once `give_up` holds on any rank.
    """
    token_bytes, world, counts = run.shards.tokenizer.token_bytes, run.world, [0, 0, 0]

    def counted() -> Iterator[Batch]:
        for batch in batches:
            if world.count(give_up()):
                counts[2] = 1
                return
            targets = batch.targets_BT[batch.targets_BT != IGNORE]
            counts[0] += len(targets)
            counts[1] += int(token_bytes[targets].sum())
            yield batch

    nats, copies = run.engine.eval_step(counted()), world.size // run.engine.grid.data
    num_targets, num_bytes, gave_up = (world.sum(torch.tensor(counts, device=world.device)) // copies).tolist()
    return {} if gave_up else {"val_loss": nats / num_targets, "val_bpb": nats / math.log(2) / max(num_bytes, 1)}


def sample_text(run: Run) -> str:
    """The start of a document. All ranks draw the same tokens, each with a whole forward pass."""
    tokenizer, length = run.shards.tokenizer, run.config.log.sample_tokens
    ids, generator = tokenizer.encode_prompt(""), torch.Generator().manual_seed(run.config.seed % 2**64)
    for _ in range(length):
        logits_V = run.engine.next_logits(ids, length)[: tokenizer.vocab_size].nan_to_num(0, 0, 0)
        ids.append(int(Sampling().choose(logits_V[None], generator)))
    return tokenizer.decode(ids)
