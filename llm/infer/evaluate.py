"""Loss and bits per byte on shards, counted in one way for a run and for `llm eval`."""

import logging
import math
from collections.abc import Callable
from statistics import fmean
from typing import Any

import torch

from llm.config.schema import DataConfig, EvalConfig, RunConfig, TrainConfig
from llm.data.batches import IGNORE, Batch, Loader
from llm.data.mixture import Mixture
from llm.data.shards import Split
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.infer.jobs import shown
from llm.infer.language_model import LanguageModel
from llm.infer.likelihood import batch_tokens, log_probs
from llm.interop.stored import StoredModel
from llm.parallel.inputs import to_device

log = logging.getLogger(__name__)

SCORES = ("val_loss", "val_bpb")


def count(batch: Batch, tokenizer: Tokenizer) -> tuple[int, int]:
    """The targets, and the bytes of text that they stand for."""
    targets = batch.targets_BT[batch.targets_BT != IGNORE]
    return len(targets), int(tokenizer.token_bytes[targets].sum())


def scores_of(nats: float, num_targets: int, num_bytes: int) -> dict[str, float]:
    """Bits per byte charge the model for document separators too, which stand for no bytes."""
    return {"val_loss": nats / num_targets, "val_bpb": nats / math.log(2) / max(num_bytes, 1)}


def score_mixture(data: Mixture, score: Callable[[Split], dict[str, float]], split: str = "val") -> dict[str, float]:
    """Each source's scores, and their mean under the first weights, which no stage changes. Empty if any one's are."""
    scores, weights = {}, list[float]()
    for name, source, weight in zip(data.names, data.sources, data.weights, strict=True):
        if source.splits[split].num_tokens:
            scores[name] = score(source.splits[split])
            weights.append(weight)
            if not scores[name] or len(data.sources) == 1:
                return scores[name]
    means = {key: fmean([own[key] for own in scores.values()], weights if any(weights) else None) for key in SCORES}
    return means | {f"{key}/{name}": own[key] for name, own in scores.items() for key in SCORES}


def open_data(stored: StoredModel, path: str | None, split: str) -> Mixture:
    """The shards at `path`, or else those that the model was trained on."""
    checkpoint = stored.checkpoint
    if path is not None:
        data = Mixture(DataConfig(path=path or "."), stored.config.vision)
    elif checkpoint is None:
        raise UserError(f"{stored.name} has no data of its own. Give --data with shards, or --tasks.")
    else:
        try:
            data = Mixture(checkpoint.config.data, stored.config.vision)
        except UserError as error:
            raise UserError(f"The run's data cannot be opened, so give --data. {error}") from None
    if data.tokenizer_fingerprint != stored.tokenizer.fingerprint:
        raise UserError(
            f"{data.sources[0].folder} has tokenizer {data.tokenizer_fingerprint}, and {stored.name} has "
            f"{stored.tokenizer.fingerprint}. Shard the text again with the model's tokenizer."
        )
    if not any(source.splits[split].num_tokens for source in data.sources):
        raise UserError(f"{data.sources[0].folder} has no validation text. Give other --data, or --split train.")
    if checkpoint and path is None and data.fingerprint != checkpoint.manifest.data_fingerprint:
        log.warning("The shards have changed since this run was trained on them.")
    return data


@torch.inference_mode()
def score_data(lm: LanguageModel, data: Mixture, split: str, length: int, tokens: int, masked: bool) -> dict[str, Any]:
    """On the sequences that a run with these settings validates on."""
    device, counted = lm.device, []
    rows = max(1, batch_tokens(device) // length)
    config = RunConfig(
        out=".",
        model=lm.model.config,
        data=data.config.but(seq_len=length, mask_documents=masked),
        train=TrainConfig(batch_size=rows, micro_batch_size=rows),
        eval=EvalConfig(tokens=tokens),
    )

    def score(part: Split) -> dict[str, float]:
        totals, most = torch.zeros(3, dtype=torch.float64), min(part.num_tokens, tokens // len(data.sources))
        for batch in shown(Loader(config, data).validation(part), "loss", math.ceil(most / length / rows)):
            inputs = to_device(batch, device)
            images = [inputs[key] for key in ("tiles_N3SS", "patch_places") if key in inputs]
            x_BTD = lm.model.embed(inputs["tokens_BT"], *images) if images else None
            hidden_BTD, _ = lm.model.hidden(inputs["tokens_BT"], inputs.get("positions_BT"), x_BTD=x_BTD)
            kept_BT = inputs["targets_BT"] != IGNORE
            nats = -log_probs(lm.model, hidden_BTD[kept_BT], inputs["targets_BT"][kept_BT])[0].sum().item()
            totals += totals.new_tensor([nats, *count(batch, lm.tokenizer)])
        counted.append(int(totals[1]))
        return scores_of(*totals.tolist())

    scores = score_mixture(data, score, split)
    names = [key.removeprefix("val_loss/") for key in scores if key.startswith("val_loss/")]
    sources = {"sources": {name: _named(scores, f"/{name}") for name in names}} if names else {}
    return _named(scores, "") | {"tokens": sum(counted)} | sources


def _named(scores: dict[str, float], suffix: str) -> dict[str, float]:
    loss, bits = (scores[key + suffix] for key in SCORES)
    return {"loss": loss, "perplexity": math.inf if loss > 700 else math.exp(loss), "bits_per_byte": bits}
