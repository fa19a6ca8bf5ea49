"""The sizes, tokens and losses of finished runs, for fitting a law."""

import logging
from collections.abc import Sequence
from pathlib import Path

from llm.checkpoint.manifest import Checkpoint, list_checkpoints
from llm.errors import UserError
from llm.plan.counts import active_params
from llm.plan.law_file import Point, read_table
from llm.train.records import METRICS, last_line

log = logging.getLogger(__name__)


def read_points(paths: Sequence[Path]) -> tuple[list[tuple[str, Point]], int, int | None]:
    """From tables, runs and folders of runs: each point with a name for it, and the runs' experts and context."""
    points: list[tuple[str, Point]] = []
    kinds: dict[tuple[int, int | None, str, str], Path] = {}
    for path in dict.fromkeys(paths):
        if not path.is_dir():
            points += [(f"run {number} of {path}", point) for number, point in enumerate(read_table(path), 1)]
            continue
        if not (runs := [file.parent for file in (*path.glob(METRICS), *sorted(path.glob(f"*/{METRICS}")))]):
            raise UserError(f"{path} holds no run. Give run folders, the folder of a sweep, or a CSV file.")
        for run in runs[:1] if runs[0] == path else runs:
            checkpoint, line = Checkpoint.find(run) if list_checkpoints(run) else None, last_line(run / METRICS)
            if not (checkpoint and checkpoint.manifest.position.finished and line and line.get("val_loss")):
                log.warning("Left out %s, which has not finished with a validation loss.", run)
                continue
            manifest, model = checkpoint.manifest, checkpoint.config.model
            seq_len = checkpoint.config.data.seq_len
            kinds[model.num_experts, seq_len, manifest.tokenizer_fingerprint, manifest.data_fingerprint] = run
            points.append((str(run), (active_params(model), line["tokens"], line["val_loss"])))
    if len(kinds) > 1:
        first, second, *_ = kinds.values()
        raise UserError(
            f"{first} and {second} differ in shards, context or number of experts. One law cannot cover both."
        )
    return points, *next(iter(kinds), (0, None))[:2]
