"""Saving so that a checkpoint either exists whole or not at all: write aside, rename, and only then prune."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from llm.checkpoint.manifest import CheckpointManifest, File, checkpoint_folder, list_checkpoints
from llm.data import tokenizer as tokenizer_files
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.files import MANIFEST, STAGING, flush
from llm.parallel.world import World

T = TypeVar("T")


def save_checkpoint(
    run: Path,
    manifest: CheckpointManifest,
    tokenizer: Tokenizer,
    write: Callable[[Path], list[File]],
    world: World,
    keep: int,
) -> Path:
    """Every rank calls this; `write` stores one rank's tensors in the folder that it is given."""
    final = checkpoint_folder(run, manifest.position.step)
    staging = final.with_name(STAGING)

    def together(action: Callable[[], T]) -> list[T]:
        """Run on all ranks, and fail on all if any fails."""
        result, problem = None, None
        try:
            result = action()
        except OSError as error:
            problem = str(error)
        outcomes = world.gather((result, problem))
        if problems := [problem for _, problem in outcomes if problem]:
            if world.is_main:
                shutil.rmtree(staging, ignore_errors=True)
            raise UserError(
                f"{final} could not be saved ({problems[0]}). Earlier checkpoints are intact. "
                "Make room, on a disk that all ranks share, and run the same command again."
            )
        return [result for result, _ in outcomes]  # type: ignore[misc]

    def prepare() -> None:
        if world.is_main:
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir(parents=True)
            tokenizer.save(staging / tokenizer_files.FOLDER)

    def commit() -> None:
        if world.is_main:
            (staging / MANIFEST).write_text(manifest.model_copy(update={"files": files}).model_dump_json(), "utf-8")
            for path in (*staging.rglob("*"), staging):
                flush(path)
            staging.rename(final)
            flush(final.parent)
            for old in list_checkpoints(run)[:-keep]:
                shutil.rmtree(old.rename(staging))  # renamed first, so that no half-deleted checkpoint is ever seen

    together(prepare)
    files = [file for written in together(lambda: write(staging)) for file in written]
    together(commit)
    return final
