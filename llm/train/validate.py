"""Looking at the model without training it: validation loss, bits per byte, and sample text."""

from collections.abc import Callable, Iterable, Iterator

import torch

from llm.data.batches import Batch, Loader
from llm.infer.evaluate import count, score_mixture, scores_of
from llm.infer.sampling import Sampling
from llm.train.setup import Run


def validate(run: Run, loader: Loader, give_up: Callable[[], bool]) -> dict[str, float]:
    return score_mixture(run.data, lambda split: evaluate(run, loader.validation(split), give_up))


def evaluate(run: Run, batches: Iterable[Batch], give_up: Callable[[], bool] = bool) -> dict[str, float]:
    """Nothing is returned once `give_up` holds on any rank."""
    world, counts = run.world, [0, 0, 0]

    def counted() -> Iterator[Batch]:
        for batch in batches:
            if world.count(give_up()):
                counts[2] = 1
                return
            counts[:2] = map(sum, zip(counts, count(batch, run.data.tokenizer), strict=False))
            yield batch

    nats, copies = run.engine.eval_step(counted()), world.size // run.engine.grid.data
    num_targets, num_bytes, gave_up = (world.sum(torch.tensor(counts, device=world.device)) // copies).tolist()
    return {} if gave_up else scores_of(nats, num_targets, num_bytes)


def sample_text(run: Run) -> str:
    """The start of a document. All ranks draw the same tokens, each with a whole forward pass."""
    tokenizer, length = run.data.tokenizer, run.config.log.sample_tokens
    ids, generator = tokenizer.encode_prompt(""), torch.Generator().manual_seed(run.config.seed % 2**64)
    for _ in range(length):
        logits_V = run.engine.next_logits(ids, length)[: tokenizer.vocab_size].nan_to_num(0, 0, 0)
        ids.append(int(Sampling().choose(logits_V[None], generator)))
    return tokenizer.decode(ids)
