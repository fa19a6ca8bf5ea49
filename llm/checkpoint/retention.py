"""Which checkpoints a run keeps."""

import shutil
from collections.abc import Collection
from pathlib import Path

from llm.checkpoint.manifest import CheckpointManifest, checkpoints_by_step
from llm.config.schema import CheckpointConfig
from llm.files import STAGING


def kept_steps(manifests: Collection[CheckpointManifest], config: CheckpointConfig, trusted_step: int) -> set[int]:
    """The latest few, the best, and the last that is known to be good with all that might take its place.

    A bad update shows only in later losses, so the weights after `trusted_step` may yet be rolled back.
    """
    ordered = sorted(manifests, key=lambda manifest: manifest.position.step)
    steps = [manifest.position.step for manifest in ordered]
    good = max((step for step in steps if step <= trusted_step), default=0)
    kept = {step for step in steps if step >= good}
    kept.update([manifest.position.step for manifest in ordered if not manifest.extra][-config.keep :])
    # Losses can be compared only on the same validation tokens.
    alike = [manifest.position for manifest in ordered if _sample(manifest) == _sample(ordered[-1])]
    if config.best and (scored := [(at.val_loss, at.step) for at in alike if at.val_loss is not None]):
        kept.add(min(scored)[1])
    return kept


def remove_checkpoint(folder: Path) -> None:
    """Renamed first, so that no half-deleted checkpoint is ever seen."""
    trash = folder.with_name(f"{STAGING}-old")
    shutil.rmtree(trash, ignore_errors=True)
    shutil.rmtree(folder.rename(trash))


def remove_after(run: Path, step: int) -> None:
    for number, folder in checkpoints_by_step(run).items():
        if number > step:
            remove_checkpoint(folder)


def _sample(manifest: CheckpointManifest) -> int:
    return manifest.config["eval"]["tokens"]
