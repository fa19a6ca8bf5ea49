"""Looking at the model without training it: validation loss, bits per byte, and sample text."""

from collections.abc import Callable, Iterable, Iterator

import torch

from llm.data.batches import Batch, Loader
from llm.infer.evaluate import count, score_mixture, scores_of
from llm.infer.sampling import Sampling
from llm.train.setup import Run


def validate(run: Run, loader: Loader, give_up: Callable[[], bool]) -> dict[str, float]:
    return score_mixture(run.data, lambda split: evaluate(run, loader.validation(split), give_up))


def evaluate(run: Run, batches: Iterable[Batch], give_up: Callable[[], bool] = lambda: False) -> dict[str, float]:
    """Nothing is returned once `give_up` holds on any rank."""
    world, num_targets, num_bytes, gave_up = run.world, 0, 0, False

    def counted() -> Iterator[Batch]:
        nonlocal num_targets, num_bytes, gave_up
        for batch in batches:
            if gave_up := world.count(give_up()) > 0:
                return
            own_targets, own_bytes = count(batch, run.data.tokenizer)
            num_targets, num_bytes = num_targets + own_targets, num_bytes + own_bytes
            yield batch

    nats = run.engine.eval_step(counted())
    copies = world.size // run.engine.grid.data  # ranks that read the same sequences
    totals = world.sum(torch.tensor([num_targets, num_bytes], device=world.device)) // copies
    return {} if gave_up else scores_of(nats, *totals.tolist())


def sample_text(run: Run) -> str:
    """The start of a document. All ranks draw the same tokens, each with a whole forward pass."""
    tokenizer, length = run.data.tokenizer, run.config.log.sample_tokens
    ids, generator = tokenizer.encode_prompt(""), torch.Generator().manual_seed(run.config.seed % 2**64)
    for _ in range(length):
        logits_V = run.engine.next_logits(ids, length)[: tokenizer.vocab_size].nan_to_num(0, 0, 0)
        ids.append(int(Sampling().choose(logits_V[None], generator)))
    return tokenizer.decode(ids)
