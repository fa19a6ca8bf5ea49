"""Copying saved checkpoints to the mirror, beside training and beside further saves. A failure is only a warning."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from llm.checkpoint.background import Background
from llm.checkpoint.manifest import CheckpointManifest, checkpoint_folder
from llm.checkpoint.mirror import Mirror, MirrorError
from llm.checkpoint.retention import kept_steps
from llm.config.schema import CheckpointConfig
from llm.files import MANIFEST
from llm.parallel.world import World

log = logging.getLogger(__name__)


class Uploads:
    """Every rank makes the same calls, and sends its share of the files. `records` are the run's other files."""

    def __init__(
        self, run: Path, config: CheckpointConfig, records: Sequence[Path], mirror: Mirror | None, world: World
    ) -> None:
        self._run, self._config, self._records, self._mirror, self._world = run, config, records, mirror, world
        self._queue: list[tuple[CheckpointManifest, int]] = []
        self._current = 0
        self.background = Background(world)

    @property
    def steps(self) -> set[int]:
        """Of the checkpoints that are still needed on the disk."""
        waiting = {manifest.position.step for manifest, _ in self._queue}
        return waiting | {self._current} if self.background.running else waiting

    def add(self, manifest: CheckpointManifest, trusted_step: int) -> None:
        """A mirror that falls behind gets only what it would keep."""
        if self._mirror:
            self._queue.append((manifest, trusted_step))
            kept = kept_steps([queued for queued, _ in self._queue], self._config, trusted_step)
            self._queue = [entry for entry in self._queue if entry[0].position.step in kept]
            self.start_next()

    def forget_after(self, step: int) -> None:
        self._queue = [entry for entry in self._queue if entry[0].position.step <= step]

    def start_next(self) -> None:
        if self._queue and not self.background.running:
            manifest, trusted_step = self._queue.pop(0)
            self._current = manifest.position.step
            self.background.start(lambda: self._upload(manifest, trusted_step))

    def _upload(self, manifest: CheckpointManifest, trusted_step: int) -> None:
        at, world = manifest.position, self._world
        folder = checkpoint_folder(self._run, at.step)
        there: dict[int, CheckpointManifest | None] = {}  # read once, because a manifest grows with the ranks

        def standing() -> list[CheckpointManifest]:
            return [other for other in there.values() if other and not other.position.undone_by(at.skips)]

        def begin(mirror: Mirror) -> bool:
            there.update(mirror.readable())
            if any(there.values()) and mirror.stored_run_id() != mirror.run_id:
                raise MirrorError(f"checkpoint.mirror={mirror.url} holds another run.")
            if any(other.position.step > at.step for other in standing()):
                raise MirrorError(f"checkpoint.mirror={mirror.url} holds a later step than {at.step}.")
            if there.get(at.step) == manifest:
                return False
            mirror.replace(filter(Path.exists, self._records))
            mirror.remove(at.step)
            return True

        def send(mirror: Mirror) -> bool:
            mirror.put(self._run, [folder / place for place in manifest.places[world.rank :: world.size]])
            return True

        def end(mirror: Mirror) -> bool:
            mirror.put(self._run, [folder / MANIFEST])
            log.info("Mirrored step %d to %s", at.step, mirror.url)
            there[at.step] = manifest
            for step in there.keys() - kept_steps(standing(), self._config, trusted_step):
                mirror.remove(step)
            return True

        if self._agreed(begin) and self._agreed(send, everywhere=True):
            self._agreed(end)

    def _agreed(self, action: Callable[[Mirror], bool], everywhere: bool = False) -> bool:
        """Whether to go on."""
        outcome: bool | str = True
        try:
            if self._mirror and (everywhere or self._world.is_main):
                outcome = action(self._mirror)
        except MirrorError as error:
            outcome = str(error)
        outcomes = self.background.gather(outcome)
        if problems := [outcome for outcome in outcomes if isinstance(outcome, str)]:
            log.warning("%s The checkpoint is only on the local disk.", problems[0])
        return all(outcomes) and not problems
