"""Saving beside training, so that a checkpoint exists whole or not at all: write aside, rename, and only then prune."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import TypeAdapter

from llm.checkpoint.background import Background
from llm.checkpoint.manifest import FOLDER, CheckpointManifest, File, checkpoint_folder, readable_manifests
from llm.checkpoint.mirror import Mirror
from llm.checkpoint.retention import kept_steps, remove_checkpoint
from llm.checkpoint.tensors import write_tensors
from llm.checkpoint.upload import Uploads
from llm.config.schema import CheckpointConfig
from llm.data import tokenizer as tokenizer_files
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.files import MANIFEST, STAGING, flush
from llm.parallel.pieces import Piece
from llm.parallel.world import World

log = logging.getLogger(__name__)

FILES = TypeAdapter(list[File])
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
        self._world, self._staging = world, run / FOLDER / STAGING
        self._saved: list[tuple[CheckpointManifest, int]] = []  # by the job, for the uploads
        self.saves = Background(world, self._clean_up)
        self.uploads = Uploads(run, config, records, mirror, world)

    @property
    def waiting(self) -> list[bool]:
        """Between steps, sum these over the ranks for `serve`."""
        return [self.saves.waiting, self.uploads.background.waiting]

    def serve(self, num_waiting: Sequence[float]) -> None:
        for job, count in zip((self.saves, self.uploads.background), num_waiting, strict=True):
            if count == self._world.size:
                job.serve()
        self._hand_over()

    def save(self, manifest: CheckpointManifest, state: State, trusted_step: int, wait: bool) -> None:
        """Unless told to wait, it returns once the state is copied."""
        self.finish_save()
        if not wait:
            state = {group: {name: p.snapshot() for name, p in pieces.items()} for group, pieces in state.items()}
        needed = self.uploads.steps
        self.saves.start(lambda: self._save(manifest, state, trusted_step, needed))
        if wait:
            self.finish()
            self._world.on_main(lambda: self._prune(trusted_step, set()))

    def finish_save(self) -> None:
        self.saves.finish()
        self._hand_over()

    def finish(self) -> None:
        self.finish_save()
        while self.uploads.background.running:
            self.uploads.background.finish()
            self.uploads.start_next()

    def _hand_over(self) -> None:
        if self._saved and not self.saves.running:
            self.uploads.add(*self._saved.pop())
        self.uploads.start_next()

    def _save(self, manifest: CheckpointManifest, state: State, trusted_step: int, needed: set[int]) -> None:
        final, world, gather = checkpoint_folder(self._run, manifest.position.step), self._world, self.saves.gather
        try:
            files = gather(self._prepare(trusted_step, needed) if world.is_main else [])[0]
            own = [file for group in state for file in write_tensors(self._staging, group, state[group], world.rank)]
            state.clear()
            # Only rank 0 needs the boxes of all ranks, which on thousands are too many to send to each.
            (self._staging / f"{world.rank}.json").write_bytes(FILES.dump_json(own))
            parts = gather([file.model_copy(update={"boxes": {}}) for file in own])
            for rank in range(world.size) if world.is_main else ():
                parts[rank] = FILES.validate_json((index := self._staging / f"{rank}.json").read_bytes())
                index.unlink()
            manifest = manifest.model_copy(update={"files": [file for part in (*parts, files) for file in part]})
            if world.is_main:
                (self._staging / MANIFEST).write_text(manifest.to_json(), "utf-8")
                for name in (MANIFEST, tokenizer_files.FOLDER, "."):
                    flush(self._staging / name)
                self._staging.rename(final)
                flush(final.parent)
                log.info("Saved %s", final)
                self._prune(trusted_step, needed)
        except OSError as error:
            raise UserError(
                f"{final} could not be saved ({error}). Earlier checkpoints are intact. "
                "Make room on the disk, and run the same command again."
            ) from None
        self._saved[:] = [(manifest, trusted_step)]

    def _clean_up(self) -> None:
        self._saved.clear()
        shutil.rmtree(self._staging, ignore_errors=True)

    def _prepare(self, trusted_step: int, needed: set[int]) -> list[File]:
        self._clean_up()
        self._prune(trusted_step, needed)  # one that was kept as the last good one may have a successor by now
        self._staging.mkdir(parents=True)
        for path in (*filter(Path.exists, self._records), self._run):
            flush(path)
        self._tokenizer.save(folder := self._staging / tokenizer_files.FOLDER)
        return [File.describe(path, tokenizer_files.FOLDER, {}) for path in sorted(folder.iterdir())]

    def _prune(self, trusted_step: int, needed: set[int]) -> None:
        manifests = readable_manifests(self._run)  # any other is neither counted nor removed
        kept = kept_steps(manifests.values(), self._config, trusted_step) | needed
        for folder, manifest in manifests.items():
            if manifest.position.step not in kept:
                remove_checkpoint(folder)
