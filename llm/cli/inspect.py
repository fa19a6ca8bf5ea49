from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from llm.cli.common import Json, show
from llm.errors import UserError

if TYPE_CHECKING:
    from llm.data.shards import ShardSet

QUANTILES = {"min": 0, "median": 0.5, "p90": 0.9, "p99": 0.99, "max": 1}
MEASURED_DOCUMENTS, SAMPLES, SAMPLE_TOKENS = 100_000, 3, 24


def command(
    path: Annotated[Path, typer.Argument(help="Shards, a run, a checkpoint or a transformers folder.")],
    verify: Annotated[bool, typer.Option("--verify", help="Check every file against its checksum.")] = False,
    documents: Annotated[bool, typer.Option("--documents", help="Print each document as a JSON line.")] = False,
    as_json: Json = False,
) -> None:
    """Describe shards, a run, a checkpoint or a transformers model."""
    from llm.checkpoint.manifest import FOLDER, WEIGHTS
    from llm.data.shards import ShardSet
    from llm.files import MANIFEST

    manifest = path / MANIFEST
    is_checkpoint = manifest.is_file() and (
        b'"llm-checkpoint"' in manifest.read_bytes() or any(path.glob(f"{WEIGHTS}-*"))
    )
    if is_checkpoint or (path / FOLDER).is_dir() or (path / "metrics.jsonl").is_file():
        if documents:
            raise UserError(f"--documents needs shards, and {path} is a run or a checkpoint.")
        show(_describe_checkpoint(path, verify), as_json)
        return
    if (path / "config.json").is_file():
        if documents or verify:
            raise UserError(f"{path} is a transformers folder, which has no documents or checksums.")
        show(_describe_transformers(path), as_json)
        return
    if documents and as_json:
        raise UserError("--documents prints many JSON lines, and --json one object. Keep one.")
    shards = ShardSet(path)
    for split in shards.splits.values():
        split.check(checksums=verify)
    if not documents:
        lengths, samples = _lengths_and_samples(shards)
        listed = {"samples": samples} if as_json else {f"sample {n}": repr(text) for n, text in enumerate(samples, 1)}
        show(describe_shards(shards) | {"verified": verify, "document_tokens": lengths} | listed, as_json)
        return
    for name, split in shards.splits.items():
        for ids in split.documents():
            print(json.dumps({"text": shards.tokenizer.decode(ids.tolist()), "split": name}))


def describe_shards(shards: ShardSet) -> dict[str, Any]:
    splits = {name: {"documents": s.num_documents, "tokens": s.num_tokens} for name, s in shards.splits.items()}
    return {
        "path": str(shards.folder),
        "documents": sum(split["documents"] for split in splits.values()),
        "tokens": sum(split["tokens"] for split in splits.values()),
        "images": sum(split.num_images for split in shards.splits.values()) or None,
        **splits,
        "read": shards.manifest.read,
        "skipped": shards.manifest.skipped,
        "divided": shards.manifest.divided or None,
        "trimmed": shards.manifest.trimmed or None,
        "vocab_size": shards.manifest.vocab_size,
        "tokenizer_fingerprint": shards.manifest.tokenizer_fingerprint,
    }


def _lengths_and_samples(shards: ShardSet) -> tuple[dict[str, int], list[str]]:
    """Of evenly spread training documents."""
    import numpy as np

    train, count = shards.train, min(shards.train.num_documents, MEASURED_DOCUMENTS)
    spans = train.spans(np.arange(count) * train.num_documents // count)
    lengths = np.quantile(np.diff(spans), list(QUANTILES.values()), method="nearest").tolist()
    shown = spans[np.unique(np.arange(SAMPLES) * count // SAMPLES)].tolist()
    samples = [shards.tokenizer.decode(train.tokens(a, min(b, a + SAMPLE_TOKENS)).tolist()) for a, b in shown]
    return dict(zip(QUANTILES, lengths, strict=True)), samples


def _describe_transformers(path: Path) -> dict[str, Any]:
    from llm.interop.stored import open_model
    from llm.plan.counts import active_params, total_params

    stored = open_model(path)
    return {
        "total_params": total_params(stored.config),
        "active_params": active_params(stored.config),
        "context_length": stored.context_length,
        "model": stored.config.to_dict(),
        "tokenizer_fingerprint": stored.tokenizer.fingerprint,
    }


def _describe_checkpoint(path: Path, verify: bool) -> dict[str, Any]:
    from llm.checkpoint.manifest import Checkpoint
    from llm.plan.counts import active_params, total_params

    checkpoint = Checkpoint.find(path)
    manifest, config = checkpoint.manifest, checkpoint.config
    for file in manifest.files:
        checkpoint.check(file, checksum=verify)
    return {
        "checkpoint": str(checkpoint.folder),
        "step": manifest.position.step,
        "finished": manifest.position.finished,
        "tokens": manifest.position.step * config.tokens_per_step,
        "total_params": total_params(config.model),
        "active_params": active_params(config.model),
        **manifest.layout.model_dump(),
        "tokenizer_fingerprint": checkpoint.tokenizer().fingerprint,
        "verified": verify,
    }
