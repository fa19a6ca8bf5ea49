"""A copy of a run's checkpoints and records at an fsspec URL.

Object stores cannot rename, so there a checkpoint counts once it has its manifest, which comes last and goes first.
"""

import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from glob import has_magic
from pathlib import Path

from llm.checkpoint.manifest import FOLDER, CheckpointManifest, by_step, checkpoint_folder
from llm.errors import Damaged, UserError
from llm.files import MANIFEST, flush, parse_manifest

HISTORY = "history.json"  # the record that holds a run's id


class MirrorError(UserError):
    """The mirror cannot be reached, read or written."""


class Mirror:
    def __init__(self, url: str) -> None:
        import fsspec
        from fsspec.implementations.local import LocalFileSystem

        self.url = url
        self.run_id: str | None = None  # of the run that may write here
        try:
            self._fs, self._root = fsspec.url_to_fs(url)
        except Exception as error:  # each file system has errors of its own
            raise UserError(f"checkpoint.mirror={url}: {error}") from None
        self._is_local = isinstance(self._fs, LocalFileSystem)
        if has_magic(self._root) and not self._is_local:  # moving and removing would reach into other folders
            raise UserError(f"checkpoint.mirror={url}: fsspec reads *, ? and [ as a pattern. Give a path without them.")

    def is_folder(self, folder: Path) -> bool:
        return self._is_local and Path(self._root).resolve() == folder.resolve()

    def exists(self, name: str) -> bool:
        with self._reaching():
            return self._fs.exists(f"{self._root}/{name}")

    def read(self, name: str) -> bytes | None:
        with self._reaching(), suppress(FileNotFoundError):
            return self._fs.cat_file(f"{self._root}/{name}")
        return None

    def stored_run_id(self) -> str | None:
        text = self.read(HISTORY)
        with self._reaching():
            return json.loads(text)["id"] if text else None

    def put(self, run: Path, paths: Iterable[Path]) -> None:
        """Each goes to the place that it has in the run folder."""
        for path in paths:
            target = f"{self._root}/{path.relative_to(run).as_posix()}"
            with self._reaching():
                self._fs.makedirs(target.rpartition("/")[0], exist_ok=True)
                self._fs.put_file(str(path), target)

    def replace(self, paths: Iterable[Path]) -> None:
        """For the records, which change meanwhile, and of which a broken upload must not leave half."""
        for path in paths:
            target = f"{self._root}/{path.name}"
            with self._reaching(), tempfile.NamedTemporaryFile() as copy:
                self._fs.makedirs(self._root, exist_ok=True)
                self._fs.put_file(str(shutil.copyfile(path, copy.name)), f"{target}.partial")
                self._fs.mv(f"{target}.partial", target)

    def get(self, name: str, path: Path) -> None:
        """A file that the mirror lacks is left for the checksums to find."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._reaching(), suppress(FileNotFoundError):
            self._fs.get_file(f"{self._root}/{name}", str(path))
            flush(path)

    def steps(self) -> list[int]:
        """Of the checkpoints there, finished or not."""
        with self._reaching(), suppress(FileNotFoundError):
            paths = self._fs.ls(f"{self._root}/{FOLDER}", detail=False)
            return list(by_step(path.rstrip("/").rpartition("/")[2] for path in paths))
        return []

    def manifest(self, step: int) -> CheckpointManifest | None:
        """None if its upload was not finished."""
        name = f"{self.folder(step)}/{MANIFEST}"
        text = self.read(name)
        return parse_manifest(text, f"{self.url}/{name}", CheckpointManifest) if text else None

    def readable(self) -> dict[int, CheckpointManifest | None]:
        manifests: dict[int, CheckpointManifest | None] = dict.fromkeys(self.steps())
        for step in manifests:
            with suppress(Damaged):
                manifests[step] = self.manifest(step)
        return manifests

    def remove(self, step: int) -> None:
        for name in (f"{self.folder(step)}/{MANIFEST}", self.folder(step)):
            with self._reaching(), suppress(FileNotFoundError):
                self._fs.rm(f"{self._root}/{name}", recursive=True)

    @staticmethod
    def folder(step: int) -> str:
        return checkpoint_folder(Path(), step).as_posix()

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            self._fs.invalidate_cache()  # other ranks write here too, and not every file system can go without a cache
            yield
        except Exception as error:
            raise MirrorError(f"checkpoint.mirror={self.url} failed: {str(error) or type(error).__name__}.") from None
