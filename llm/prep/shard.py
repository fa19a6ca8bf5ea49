"""From a corpus to shards: encode it into parts, decide what goes where, assemble, and publish.

Each step leaves its results in a staging folder, so the same command continues a job or joins it.
"""

import hashlib
import math
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path

import numpy as np

from llm.data import tokenizer as tokenizer_files
from llm.data.shards import SPLITS, ShardManifest, ShardSet, token_dtype
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.files import MANIFEST, STAGING, exclusive, finished_names, flush, folder_taken, replace_text
from llm.machine import own_cores
from llm.prep.assemble import Assembled, Placed, Rules, assemble
from llm.prep.dedup import mark_duplicates
from llm.prep.encode import BulkEncoder
from llm.prep.passages import Cutting
from llm.prep.sources import Corpus
from llm.prep.split import choose_threshold
from llm.prep.tasks import Task, encode_task, tasks_of
from llm.prep.team import Chore, Team

VAL_FRACTION = 0.01
SHARD_TOKENS = 1 << 28
MIN_SHARDS = 8  # so that workers can share the assembly of a small corpus too
REQUEST = ".llm-request"  # a digest of the inputs and options that the folder's shards come from


@dataclass(frozen=True)
class Workshop:
    """The chores. Each looks first whether it is done."""

    out: Path
    request: str
    tokenizer: Tokenizer
    skip_bad: bool

    @property
    def parts(self) -> Path:
        return self.out / STAGING / "parts"

    @property
    def folder(self) -> Path:
        return self.out / STAGING / f"job-{self.request}"

    @cached_property
    def _encoder(self) -> BulkEncoder:
        return BulkEncoder(self.tokenizer)

    def encode(self, task: Task) -> None:
        if not (self.folder / "encoded").exists():  # from then on, parts are deleted as they are used
            encode_task(task, self.parts, self._encoder, self.skip_bad)

    def decide(self, placed: list[Placed], rules: Rules) -> None:
        if rules.duplicates and not rules.duplicates.exists():
            indexes = (entry.part.index(self.parts) for entry in placed)
            mark_duplicates(indexes, sum(entry.part.documents for entry in placed), rules.duplicates)
        if rules.held_out and not (self.folder / "encoded").exists():
            hashes = [entry.part.index(self.parts)["hash"] for entry in placed if entry.is_val]
            np.save(rules.held_out, np.unique(np.concatenate(hashes)))
            flush(rules.held_out)
        (self.folder / "encoded").touch()

    def assemble(self, group: list[Placed], number: int, rules: Rules) -> None:
        if not (record := self.folder / f"{number}.json").exists():
            assembled = assemble(group, number, rules, self.tokenizer, self.parts, self.folder)
            replace_text(record, assembled.model_dump_json())
        for placed in group:
            for path in placed.part.contents(self.parts):
                path.unlink(missing_ok=True)

    def publish(self, manifest: ShardManifest) -> None:
        if _is_published(self.out, self.request):
            return
        replace_text(self.out / REQUEST, self.request)
        for path in [path for split in SPLITS for path in self.folder.glob(f"{split}-*")]:
            path.rename(self.out / path.name)
        self.tokenizer.save(self.out / tokenizer_files.FOLDER)
        for path in (*(self.out / tokenizer_files.FOLDER).iterdir(), self.out):
            flush(path)
        replace_text(self.out / MANIFEST, manifest.model_dump_json(indent=2, exclude_none=True) + "\n")
        flush(self.out)


def write_shards(
    corpus: Corpus,
    tokenizer: Tokenizer,
    out: Path,
    val: Corpus | float = VAL_FRACTION,
    *,
    dedup: bool = False,
    skip_bad: bool = False,
    workers: int | None = None,
    together: bool = False,
    on_progress: Callable[[float], None] = lambda share: None,
) -> ShardSet:
    """`val` is the user's own validation corpus, or the fraction of `corpus` to hold out.

    With `together`, other processes may be making the same call, and the work is shared with them.
    """
    if isinstance(val, Corpus) and (both := sorted(corpus.names & val.names)):
        raise UserError(f"{both[0]} is in both the input and --val. Leave it out of the input.")
    if not isinstance(val, Corpus) and not 0 <= val < 1:
        raise UserError(f"--val-fraction {val} must be at least 0 and below 1.")
    request = repr((corpus, val, tokenizer.fingerprint, dedup, skip_bad)).encode(errors="replace")
    shop = Workshop(out, hashlib.sha256(request).hexdigest()[:24], tokenizer, skip_bad)
    existed = out.exists()
    if _is_published(out, shop.request) and not (together or (out / STAGING).exists()):
        raise folder_taken(out)
    try:
        with nullcontext() if together else exclusive(out):
            try:
                if not _is_published(out, shop.request):
                    _work(shop, corpus, val, dedup, workers or own_cores(), on_progress)
            except Exception:
                if not _is_published(out, shop.request):  # else another has finished, and removed the staging folder
                    raise
            finally:
                if (out / MANIFEST).exists() or not (together or any(shop.parts.glob("*.json"))):
                    _clear(shop)
    finally:
        with suppress(OSError):
            if not (existed or together):
                out.rmdir()  # only if it is empty
    return ShardSet(out)


def _clear(shop: Workshop) -> None:
    shutil.rmtree(shop.out / STAGING, ignore_errors=True)


def _is_published(out: Path, request: str) -> bool:
    """Refuses a folder that holds anything but this job's work."""
    if out.is_file():
        raise folder_taken(out)
    names = finished_names(out)
    if names and not ((out / REQUEST).is_file() and (out / REQUEST).read_text("ascii") == request):
        raise folder_taken(out)
    return MANIFEST in names


def _work(
    shop: Workshop, corpus: Corpus, val: Corpus | float, dedup: bool, workers: int, on_progress: Callable[[float], None]
) -> None:
    for other in set((shop.out / STAGING).glob("job-*")) - {shop.folder}:
        shutil.rmtree(other, ignore_errors=True)
    for folder in (shop.parts, shop.folder):
        folder.mkdir(parents=True, exist_ok=True)
    own_val = tasks_of(val, Cutting(), shop.tokenizer) if isinstance(val, Corpus) else []
    tasks = {Cutting(): tasks_of(corpus, Cutting(), shop.tokenizer)}
    sizes = [task.size + 1 for task in own_val + tasks[Cutting()]]
    # A file that cannot be divided keeps one process busy, so the cores that have no task go to its threads.
    processes = min(workers, round(sum(sizes) / max(sizes)))
    with Team(shop, shop.out / STAGING / "claims", processes, math.ceil(workers / processes)) as team:

        def indexes(cutting: Cutting) -> Iterator[np.ndarray]:
            own = tasks[cutting] = tasks.get(cutting) or tasks_of(corpus, cutting, shop.tokenizer)
            done = iter(range(1, len(own_val + own) + 1))
            chores = [Chore(task.key, "encode", (task,)) for task in sorted(own_val + own, key=lambda t: -t.size)]
            team.do(chores, lambda chore: on_progress(next(done) / len(chores)))
            return (part.index(shop.parts) for task in own for part in task.progress(shop.parts).parts)

        cutting, threshold = choose_threshold(indexes, 0 if isinstance(val, Corpus) else val)
        placed = _placed(own_val, tasks[cutting], shop.parts)
        held_out, duplicates = (shop.folder / name for name in ("held-out.npy", "duplicates"))
        rules = Rules(threshold, held_out if own_val else None, duplicates if dedup else None)
        team.do([Chore("decide", "decide", (placed, rules))])
        groups = _groups(placed)
        team.do([Chore(f"shard {n}", "assemble", (group, n, rules)) for n, group in enumerate(groups)])
        results = [Assembled.model_validate_json((shop.folder / f"{n}.json").read_bytes()) for n in range(len(groups))]
        manifest = _manifest(results, sum(entry.part.documents for entry in placed), shop.tokenizer)
        if not manifest.splits["train"] or (own_val and not manifest.splits["val"]):
            _clear(shop)
            reasons = ", ".join(f"{count:,} {reason}" for reason, count in manifest.skipped.items())
            what = "--val" if manifest.splits["train"] else "The input"
            detail = f" to store; skipped: {reasons}" if reasons else ""
            raise UserError(f"{what} holds no text{detail}.")
        team.do([Chore("publish", "publish", (manifest,))])


def _placed(own_val: list[Task], tasks: list[Task], folder: Path) -> list[Placed]:
    parts = [(part, n < len(own_val)) for n, task in enumerate(own_val + tasks) for part in task.progress(folder).parts]
    firsts = accumulate((part.documents - sum(part.skipped.values()) for part, _ in parts), initial=0)
    return [Placed(part, is_val, first) for (part, is_val), first in zip(parts, firsts, strict=False)]


def _groups(placed: list[Placed]) -> list[list[Placed]]:
    groups: list[list[Placed]] = []
    room, total = 0, sum(entry.part.tokens + entry.part.image_bytes // 8 for entry in placed)
    for entry in placed:
        if room <= 0:
            groups.append([])
            room = min(SHARD_TOKENS, max(total // MIN_SHARDS, SHARD_TOKENS >> 6))
        groups[-1].append(entry)
        room -= entry.part.tokens + entry.part.image_bytes // 8
    return groups


def _manifest(results: list[Assembled], num_read: int, tokenizer: Tokenizer) -> ShardManifest:
    return ShardManifest(
        version=2 if any(shard.images for result in results for shard in result.shards.values()) else 1,
        tokenizer_fingerprint=tokenizer.fingerprint,
        vocab_size=tokenizer.vocab_size,
        dtype=token_dtype(tokenizer.vocab_size).str,  # type: ignore[arg-type]
        splits={split: [result.shards[split] for result in results if split in result.shards] for split in SPLITS},
        skipped=dict(sorted(sum((Counter(result.skipped) for result in results), Counter[str]()).items())),
        read=num_read,
        divided=sum(result.divided for result in results),
        trimmed=sum(result.trimmed for result in results),
    )
