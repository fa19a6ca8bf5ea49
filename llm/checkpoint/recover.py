"""Finding the checkpoint to continue from: the latest, here or on the mirror, that is whole and was not rolled back."""

import logging
import math
import shutil
from functools import partial
from pathlib import Path

from llm.checkpoint.manifest import FOLDER, Checkpoint, checkpoint_folder, checkpoints_by_step
from llm.checkpoint.mirror import Mirror
from llm.checkpoint.retention import remove_checkpoint
from llm.data.order import Skips
from llm.errors import Damaged, UserError
from llm.files import MANIFEST, STAGING, first_free, flush
from llm.parallel.world import World

log = logging.getLogger(__name__)


def recover(run: Path, mirror: Mirror | None, skips: Skips, world: World, up_to: float = math.inf) -> Checkpoint | None:
    """Every rank calls this, and checks its share of the files. Nothing is moved unless the run can go on."""
    damaged: dict[Path | None, str] = {}
    undone: list[Path] = []
    found = None
    for step, folder in world.on_main(lambda: _candidates(run, mirror)):
        if step > up_to:
            continue
        try:
            checkpoint = Checkpoint(folder) if folder else _fetch(run, mirror, step, skips, world)
            if checkpoint is None or checkpoint.manifest.position.undone_by(skips):
                if folder:
                    undone.append(folder)
                continue
            found = verify(checkpoint, world)
            break
        except Damaged as error:
            damaged[folder] = str(error) if folder else f"The mirror's copy of step {step}: {error}"
    if damaged and not found:
        raise UserError(f"{' '.join(damaged.values())} The run has no other checkpoint, and nothing was changed.")
    world.on_main(partial(_tidy, run, damaged, undone, found))
    if found and found.folder.name == STAGING:  # rank 0 has moved it
        found.folder = checkpoint_folder(run, found.manifest.position.step)
    return found


def verify(checkpoint: Checkpoint, world: World) -> Checkpoint:
    def check() -> None:
        for file in checkpoint.manifest.files[world.rank :: world.size]:
            checkpoint.check(file)
        if world.is_main:
            checkpoint.tokenizer()

    world.together(check)
    checkpoint.verified = True
    return checkpoint


def _candidates(run: Path, mirror: Mirror | None) -> list[tuple[int, Path | None]]:
    """Latest first, and of one step the local copy first. The mirror's have no folder."""
    found: list[tuple[int, Path | None]] = list(checkpoints_by_step(run).items())
    found += [(step, None) for step in (mirror.steps() if mirror else ())]
    return sorted(found, key=lambda candidate: -candidate[0])


def _fetch(run: Path, mirror: Mirror | None, step: int, skips: Skips, world: World) -> Checkpoint | None:
    assert mirror is not None
    staging = run / FOLDER / STAGING
    manifest = world.on_main(lambda: mirror.manifest(step))
    if manifest is None or manifest.position.undone_by(skips):
        return None
    log.info("Fetching step %d from %s", step, mirror.url)
    world.on_main(lambda: shutil.rmtree(staging, ignore_errors=True))
    names = [MANIFEST, *manifest.places][world.rank :: world.size]

    def download() -> None:
        for name in names:
            mirror.get(f"{mirror.folder(step)}/{name}", staging / name)

    world.together(download)
    return Checkpoint(staging)


def _tidy(run: Path, damaged: dict[Path | None, str], undone: list[Path], found: Checkpoint | None) -> None:
    for folder, problem in damaged.items():
        if folder:
            aside = folder.rename(first_free(partial(_damaged_name, folder)))
            problem = f"{problem.removesuffix(' Restore it from a copy.')} Moved the checkpoint to {aside}."
        log.warning("%s Using the one before it.", problem)
    for folder in undone:
        remove_checkpoint(folder)
    if found and found.folder.name == STAGING:
        flush(found.folder)
        found.folder.rename(checkpoint_folder(run, found.manifest.position.step))


def _damaged_name(folder: Path, number: int) -> Path:
    return folder.with_name(f"damaged-{number}-{folder.name}" if number > 1 else f"damaged-{folder.name}")
