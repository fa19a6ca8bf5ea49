"""Looking at the model without training it: validation loss, bits per byte, and sample text."""

import math
from collections.abc import Callable, Iterable, Iterator
from statistics import fmean

import torch

from llm.data.batches import IGNORE, Batch, Loader
from llm.infer.sampling import Sampling
from llm.train.setup import Run

SCORES = ("val_loss", "val_bpb")


def validate(run: Run, loader: Loader, give_up: Callable[[], bool]) -> dict[str, float]:
    """Of a mixture: each source's scores, and their mean under the first weights, which no stage changes."""
    scores, weights = {}, list[float]()
    for name, source, weight in zip(run.data.names, run.data.sources, run.data.weights, strict=True):
        if source.val.num_tokens:
            scores[name], weights = evaluate(run, loader.validation(source.val), give_up), [*weights, weight]
            if not scores[name] or not run.data.sources[1:]:
                return scores[name]
    means = {key: fmean([own[key] for own in scores.values()], weights if any(weights) else None) for key in SCORES}
    return means | {f"{key}/{name}": own[key] for name, own in scores.items() for key in SCORES}


def evaluate(run: Run, batches: Iterable[Batch], give_up: Callable[[], bool] = bool) -> dict[str, float]:
    """Bits per byte charge the model for document separators too, which stand for no bytes.

    Nothing is returned once `give_up` holds on any rank.
    """
    token_bytes, world, counts = run.data.tokenizer.token_bytes, run.world, [0, 0, 0]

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
    tokenizer, length = run.data.tokenizer, run.config.log.sample_tokens
    ids, generator = tokenizer.encode_prompt(""), torch.Generator().manual_seed(run.config.seed % 2**64)
    for _ in range(length):
        logits_V = run.engine.next_logits(ids, length)[: tokenizer.vocab_size].nan_to_num(0, 0, 0)
        ids.append(int(Sampling().choose(logits_V[None], generator)))
    return tokenizer.decode(ids)
