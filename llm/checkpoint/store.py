"""Saving beside training, so that a checkpoint exists whole or not at all: write aside, rename, and only then prune."""

import logging
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from llm.checkpoint.background import Background
from llm.checkpoint.manifest import FOLDER, CheckpointManifest, File, checkpoint_folder, list_checkpoints
from llm.checkpoint.mirror import Mirror, MirrorError
from llm.checkpoint.retention import kept_steps
from llm.checkpoint.tensors import write_tensors
from llm.config.schema import CheckpointConfig
from llm.data import tokenizer as tokenizer_files
from llm.data.tokenizer import Tokenizer
from llm.errors import Damaged, UserError
from llm.files import MANIFEST, STAGING, flush, read_manifest
from llm.parallel.pieces import Piece
from llm.parallel.world import World

log = logging.getLogger(__name__)

State = dict[str, Mapping[str, Piece]]


class Store:
    """Every rank makes the same calls. `records` are the run's other files, which are synced and mirrored too."""

    def __init__(
        self,
        run: Path,
        config: CheckpointConfig,
        tokenizer: Tokenizer,
        records: Sequence[Path],
        mirror: Mirror | None,
        world: World,
    ) -> None:
        self._run, self._config, self._tokenizer, self._records = run, config, tokenizer, records
        self._mirror, self._world, self._staging = mirror, world, run / FOLDER / STAGING
        self.background = Background(world, self._clean_up)

    def save(self, manifest: CheckpointManifest, state: State, trusted_step: int, wait: bool) -> None:
        """Unless told to wait, it returns once the state is copied."""
        self.background.finish()
        if not wait:
            state = {group: {name: p.snapshot() for name, p in pieces.items()} for group, pieces in state.items()}
        self.background.start(lambda: self._save(manifest, state, trusted_step))
        if wait:
            self.background.finish()

    def mirror_if_missing(self, manifest: CheckpointManifest) -> None:
        """For the checkpoint that a run resumes from, whose upload may have been cut short."""

        def job() -> None:
            missing = []
            self._on_mirror(lambda mirror: missing.append(not mirror.readable().get(manifest.position.step)))
            if self.background.gather(any(missing))[0]:
                self._upload(manifest, trusted_step=0)

        if self._mirror:
            self.background.start(job)

    def _save(self, manifest: CheckpointManifest, state: State, trusted_step: int) -> None:
        final, world, gather = checkpoint_folder(self._run, manifest.position.step), self._world, self.background.gather
        try:
            files = gather(self._prepare(trusted_step) if world.is_main else [])[0]
            own = [file for group in state for file in write_tensors(self._staging, group, state[group], world.rank)]
            state.clear()
            manifest = manifest.model_copy(update={"files": [file for part in (*gather(own), files) for file in part]})
            if world.is_main:
                (self._staging / MANIFEST).write_text(manifest.to_json(), "utf-8")
                for name in (MANIFEST, tokenizer_files.FOLDER, "."):
                    flush(self._staging / name)
                self._staging.rename(final)
                flush(final.parent)
                log.info("Saved %s", final)
                self._prune(trusted_step)
        except OSError as error:
            raise UserError(
                f"{final} could not be saved ({error}). Earlier checkpoints are intact. "
                "Make room on the disk, and run the same command again."
            ) from None
        if self._mirror:
            self._upload(manifest, trusted_step)

    def _clean_up(self) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)

    def _prepare(self, trusted_step: int) -> list[File]:
        self._clean_up()
        self._prune(trusted_step)  # one that was kept as the last good one may have a successor by now
        self._staging.mkdir(parents=True)
        for path in (*filter(Path.exists, self._records), self._run):
            flush(path)
        self._tokenizer.save(folder := self._staging / tokenizer_files.FOLDER)
        return [File.describe(path, tokenizer_files.FOLDER, {}) for path in sorted(folder.iterdir())]

    def _prune(self, trusted_step: int) -> None:
        manifests = {}
        for folder in list_checkpoints(self._run):
            with suppress(Damaged):  # it is neither counted nor removed
                manifests[folder] = read_manifest(folder, CheckpointManifest)
        kept = kept_steps(manifests.values(), self._config, trusted_step)
        for folder, manifest in manifests.items():
            if manifest.position.step not in kept:
                remove_checkpoint(folder)

    def _upload(self, manifest: CheckpointManifest, trusted_step: int) -> None:
        step, world = manifest.position.step, self._world
        folder = checkpoint_folder(self._run, step)

        def begin(mirror: Mirror) -> None:
            mirror.replace(filter(Path.exists, self._records))
            mirror.remove(step)

        def end(mirror: Mirror) -> None:
            mirror.put(self._run, [folder / MANIFEST])
            log.info("Mirrored step %d to %s", step, mirror.url)
            # Any later ones are damaged or were rolled back, or the run would have resumed from them.
            there = mirror.readable()
            kept = kept_steps([m for at, m in there.items() if m and at <= step], self._config, trusted_step)
            for old in there.keys() - kept:
                mirror.remove(old)

        own = [folder / file.place for file in manifest.files[world.rank :: world.size]]
        if self._on_mirror(begin) and self._on_mirror(lambda mirror: mirror.put(self._run, own), everywhere=True):
            self._on_mirror(end)

    def _on_mirror(self, action: Callable[[Mirror], object], everywhere: bool = False) -> bool:
        """Whether it worked. A mirror that fails never stops training."""
        problem = None
        try:
            if self._mirror and (everywhere or self._world.is_main):
                action(self._mirror)
        except MirrorError as error:
            problem = str(error)
        if problem := next(filter(None, self.background.gather(problem)), None):
            log.warning("%s The checkpoint is only on the local disk.", problem)
        return not problem


def remove_checkpoint(folder: Path) -> None:
    """Renamed first, so that no half-deleted checkpoint is ever seen."""
    trash = folder.with_name(f"{STAGING}-old")
    shutil.rmtree(trash, ignore_errors=True)
    shutil.rmtree(folder.rename(trash))
