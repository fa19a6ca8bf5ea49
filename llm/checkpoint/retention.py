"""Which checkpoints a run keeps."""

from collections.abc import Collection

from llm.checkpoint.manifest import CheckpointManifest
from llm.config.schema import CheckpointConfig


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


def _sample(manifest: CheckpointManifest) -> int:
    return manifest.config["eval"]["tokens"]
