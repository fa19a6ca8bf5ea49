"""Validation loss and bits per byte."""

import math
from collections.abc import Iterator

import torch

from llm.data.batches import IGNORE, Batch, Loader
from llm.train.setup import Run


def validate(run: Run, loader: Loader) -> dict[str, float]:
    """Bits per byte charge the model for document separators too, which stand for no bytes."""
    token_bytes, counts = run.shards.tokenizer.token_bytes, [0, 0]

    def counted() -> Iterator[Batch]:
        for batch in loader.validation(run.shards.val):
            targets = batch.targets_BT[batch.targets_BT != IGNORE]
            counts[0] += len(targets)
            counts[1] += int(token_bytes[targets].sum())
            yield batch

    nats = run.engine.eval_step(counted())
    num_targets, num_bytes = (run.world.sum(torch.tensor(counts, device=run.world.device)) // loader.copies).tolist()
    return {"val_loss": nats / num_targets, "val_bpb": nats / math.log(2) / max(num_bytes, 1)}
